// Sequences of calls and stream messages, on a server without its transport.
#include <algorithm>
#include <deque>

#include "proto/statistics.h"
#include "proto/wire.h"
#include "script.pb.h"
#include "server/rpc/calls.h"
#include "server/sessions/sessions.h"
#include "tests/fuzz/fuzz.h"

namespace quantd::fuzz {
namespace {

using google::protobuf::RepeatedPtrField;

void CheckReadable(const google::protobuf::Message& reply) {
  const std::string bytes = reply.SerializeAsString();
  const std::unique_ptr<google::protobuf::Message> read(reply.New());
  Require(bytes.size() <= wire::kMaxMessageBytes && read->ParseFromString(bytes),
          "a client can read every reply");
}

template <class Request, class Response>
class Scripted final : public server::Messages {
 public:
  Scripted(std::deque<Request>& requests, std::function<bool(const Response&)> receive)
      : requests_(requests), receive_(std::move(receive)) {}

  bool Read(google::protobuf::Message& request) override {
    if (requests_.empty()) return false;
    static_cast<Request&>(request) = std::move(requests_.front());
    requests_.pop_front();
    return true;
  }
  bool Write(const google::protobuf::Message& response) override {
    return receive_(static_cast<const Response&>(response));
  }
  bool WriteSerialized(SharedBytes bytes) override {
    Response response;
    Require(response.ParseFromArray(bytes.bytes.data(), static_cast<int>(bytes.bytes.size())),
            "a serialized reply can be read");
    return receive_(response);
  }
  bool WriteChunk(int tensor, Bytes data) override {
    Response response;
    if constexpr (requires { response.chunk(); }) {
      response.mutable_chunk()->set_tensor(tensor);
      response.mutable_chunk()->set_data(data.data(), data.size());
    }
    return receive_(response);
  }

 private:
  std::deque<Request>& requests_;
  const std::function<bool(const Response&)> receive_;
};

class Player {
 public:
  explicit Player(const Script& script) : script_(script) {}

  void Play(const Step& step) {
    leave_at_ = step.leave_at();
    if (step.has_create_session()) Ask<v1::CreateSessionResponse>(step.create_session());
    if (step.has_set_units()) Ask<v1::SetUnitsResponse>(step.set_units());
    if (!step.observe().empty()) Observe(step.observe());
    if (step.has_abandon_writer()) Ask<v1::AbandonWriterResponse>(step.abandon_writer());
    if (!step.quantize().empty())
      Exchange<v1::QuantizeResponse>(server::ServeQuantize, step.quantize());
    if (!step.dequantize().empty())
      Exchange<v1::DequantizeResponse>(server::ServeDequantize, step.dequantize());
    if (!step.clip_weights().empty())
      Exchange<v1::ClipWeightsResponse>(server::ServeClipWeights, step.clip_weights());
    if (step.has_put_reports()) Ask<v1::PutReportsResponse>(step.put_reports());
    if (step.has_get_session()) Ask<v1::GetSessionResponse>(step.get_session());
    if (step.has_list_sessions()) Ask<v1::ListSessionsResponse>(step.list_sessions());
    if (step.has_list_writers()) Ask<v1::ListWritersResponse>(step.list_writers());
    if (step.has_list_entries()) Ask<v1::ListEntriesResponse>(step.list_entries());
    if (step.has_list_units()) Ask<v1::ListUnitsResponse>(step.list_units());
    if (step.has_get_summary()) Ask<v1::GetSummaryResponse>(step.get_summary());
    if (step.has_get_statistics()) {
      Accepted(SendStatistics(resources_, caller_, step.get_statistics(),
                              [&](const auto& reply) { return server::Sent(Receive(reply)); }));
    }
    if (step.has_delete_statistics()) Ask<v1::DeleteStatisticsResponse>(step.delete_statistics());
    if (step.has_delete_session()) Ask<v1::DeleteSessionResponse>(step.delete_session());
    Require(memory_.reserved() == 0, "a call that has ended holds no memory");
  }

 private:
  static kernels::Backend& Cpu() {
    static kernels::Backend* const backend = kernels::NewCpuBackend(1).release();
    return *backend;
  }

  bool Receive(const google::protobuf::Message& reply) {
    CheckReadable(reply);
    return --leave_at_ != 0;
  }

  template <class Response, class Request>
  void Ask(const Request& request) {
    Response response;
    if (Accepted(Answer(resources_, caller_, request, response))) CheckReadable(response);
  }

  std::vector<std::string> Pieces(DType dtype, int64_t bytes) const {
    const std::string data = Filling(
        dtype, bytes, {script_.values().data(), static_cast<size_t>(script_.values_size())});
    const size_t size = script_.chunk_bytes() == 0
                            ? data.size()
                            : std::max<size_t>(script_.chunk_bytes(), data.size() / 64);
    std::vector<std::string> pieces;
    for (size_t at = 0; at < data.size(); at += size) pieces.push_back(data.substr(at, size));
    return pieces;
  }

  std::vector<std::string> DataOf(const v1::Batch::Part& part) const {
    if (part.has_raw()) {
      const DType dtype = wire::FromProto(part.raw().dtype());
      return Pieces(dtype, ByteSize(dtype, wire::ToShape(part.raw().shape())).value_or(0));
    }
    if (part.has_points())
      return Pieces(DType::kF32, std::clamp<int64_t>(part.points().count(), 0, 1 << 16) * 8);
    const absl::StatusOr<StatisticsSpec> spec = wire::SpecOf(part.reduced());
    return Pieces(DType::kF32, spec.ok() ? wire::StatisticsDataSize(*spec) : 0);
  }

  void Observe(const RepeatedPtrField<v1::ObserveRequest>& requests) {
    std::deque<v1::ObserveRequest> queue;
    for (int i = 0; i < requests.size(); ++i) {
      queue.push_back(requests[i]);
      if (i + 1 < requests.size() && requests[i + 1].has_data()) continue;
      for (const v1::Batch::Part& part : requests[i].batch().parts()) {
        for (const std::string& piece : DataOf(part)) queue.emplace_back().set_data(piece);
      }
    }
    Scripted<v1::ObserveRequest, v1::ObserveResponse> stream(
        queue, [&](const auto& reply) { return Receive(reply); });
    Accepted(server::ServeObserve(resources_, caller_, stream));
  }

  template <class Response, class Request>
  void Exchange(decltype(server::ServeQuantize)& serve, const RepeatedPtrField<Request>& requests) {
    std::deque<Request> queue(requests.begin(), requests.end());
    const typename Request::Start& start = requests[0].start();
    std::vector<int64_t> owed;
    const auto admit = [&](const v1::Admission& admission) {
      for (const v1::TensorHeader& output : admission.outputs())
        owed.push_back(wire::ByteSize(output).value());
      if (requests.size() > 1) return;
      for (const int input : admission.inputs()) {
        const v1::TensorHeader& tensor = start.tensors().at(input);
        for (const std::string& piece :
             Pieces(wire::FromProto(tensor.dtype()), wire::ByteSize(tensor).value())) {
          v1::Chunk& chunk = *queue.emplace_back().mutable_chunk();
          chunk.set_tensor(input);
          chunk.set_data(piece);
        }
      }
    };
    const auto write = [&](const Response& reply) {
      if (reply.has_admitted()) admit(reply.admitted().admission());
      if (reply.has_chunk()) owed.at(reply.chunk().tensor()) -= std::ssize(reply.chunk().data());
      return Receive(reply);
    };
    Scripted<Request, Response> stream(queue, write);
    if (!Accepted(serve(resources_, caller_, stream)) || start.dry_run()) return;
    Require(std::ranges::all_of(owed, [](int64_t bytes) { return bytes == 0; }),
            "a call sends exactly the outputs that it declared");
  }

  const Script& script_;
  int64_t leave_at_ = 0;
  const std::unique_ptr<server::Store> store_ =
      server::Store::Open(server::OpenDatabase("sqlite::memory:", 1).value()).value();
  server::Budget memory_{{.capacity = 64 << 20, .max_waiting = 1}};
  server::Metrics metrics_{memory_};
  server::Resources resources_{*store_, Cpu(), memory_, metrics_, absl::Hours(1)};
  const server::Caller caller_;
};

}  // namespace

void FuzzStreams(const std::string& input) {
  Script script;
  if (!ParseText(input, script)) return;
  // Nobody else would end the wait.
  for (Step& step : *script.mutable_steps()) {
    for (v1::QuantizeRequest& request : *step.mutable_quantize()) {
      if (request.has_start()) request.mutable_start()->mutable_writer_wait()->Clear();
    }
  }
  Player player(script);
  for (const Step& step : script.steps()) player.Play(step);
}

}  // namespace quantd::fuzz
