#include "client/rpc/tensor_calls.h"

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "client/model/plan/waiting.h"
#include "client/rpc/chunk_pool.h"
#include "client/rpc/connection.h"
#include "client/rpc/tensor_attempt.h"
#include "proto/direct_calls.h"
#include "proto/transport/payloads.h"

namespace quantd::client {
namespace {

// An attempt over gRPC.
template <class Request, class Response>
class StreamedCall {
 public:
  using Attempt = TensorAttempt<typename Request::Start, Response>;

  StreamedCall(Attempt& attempt, grpc::ClientContext& context,
               std::unique_ptr<Connection::Stream<Response>> stream)
      : attempt_(attempt), context_(context), stream_(std::move(stream)) {}

  absl::Status Run() {
    const absl::Status own = Converse();
    if (!own.ok()) context_.TryCancel();
    for (Response rest; stream_->Read(&rest);) continue;
    const absl::Status status = Outcome(context_, stream_->Finish());
    return own.ok() ? status : own;
  }

 private:
  // Returns this side's failures, and those that the server announces. The stream's
  // status has the others.
  absl::Status Converse() {
    Request request;
    *request.mutable_start() = attempt_.start();
    const bool is_dry = attempt_.start().dry_run();
    Response response;
    if (!stream_->Write(wire::Serialized(request))) return absl::OkStatus();
    if (is_dry) stream_->WritesDone();
    if (!stream_->Read(&response)) return absl::OkStatus();
    RETURN_IF_ERROR(FailureIn(response));
    RETURN_IF_ERROR(attempt_.Admit(response));
    if (is_dry) return absl::OkStatus();

    // Both sides write while the other does, so reading needs a thread to itself.
    absl::Status sending;
    std::jthread sender([&](const std::stop_token& stop) {
      sending = Send(stop);
      if (!sending.ok()) context_.TryCancel();
    });
    const absl::Status receiving = Receive();
    if (!receiving.ok()) context_.TryCancel();
    sender.request_stop();
    sender.join();
    return receiving.ok() ? sending : receiving;
  }

  absl::Status Send(const std::stop_token& stop) {
    ChunkPool pool;
    for (const int input : attempt_.admission().inputs()) {
      ASSIGN_OR_RETURN(const int64_t bytes, wire::ByteSize(attempt_.start().tensors(input)));
      for (int64_t offset = 0; offset < bytes; offset += wire::kChunkBytes) {
        SharedBytes chunk;
        RETURN_IF_ERROR(attempt_.WithSource(input, [&](const TensorSource& source) {
          ASSIGN_OR_RETURN(chunk, pool.Read(source, offset, bytes));
          return absl::OkStatus();
        }));
        const int64_t size = std::ssize(chunk.bytes);
        if (!AwaitRoom(size, stop) ||
            !stream_->Write(wire::ChunkMessage(input, wire::SliceOf(std::move(chunk)))))
          return absl::OkStatus();
        sent_ += size;
      }
    }
    stream_->WritesDone();
    return absl::OkStatus();
  }

  // False if the call has ended first.
  bool AwaitRoom(int64_t bytes, const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    return room_.wait(lock, stop,
                      [&] { return sent_ + bytes - consumed_ <= wire::kMaxUnconsumedBytes; });
  }

  absl::Status Receive() {
    for (Response response; stream_->Read(&response);) {
      RETURN_IF_ERROR(FailureIn(response));
      RETURN_IF_ERROR(attempt_.TellProgress(sent_));
      if (response.has_consumed()) {
        const std::lock_guard lock(mutex_);
        consumed_ = response.consumed().bytes();
        room_.notify_one();
      } else if (response.has_result()) {
        attempt_.TakeResult(response);
      } else {
        const v1::Chunk& chunk = response.chunk();
        RETURN_IF_ERROR(attempt_.Receive(chunk.tensor(), wire::AsBytes(chunk.data())));
      }
    }
    return absl::OkStatus();
  }

  Attempt& attempt_;
  grpc::ClientContext& context_;
  const std::unique_ptr<Connection::Stream<Response>> stream_;
  std::atomic<int64_t> sent_ = 0;
  std::mutex mutex_;  // Guards `consumed_`.
  std::condition_variable_any room_;
  int64_t consumed_ = 0;
};

// An attempt at a server in this process.
template <class Start, class Response>
class DirectCall final : public wire::DirectClient {
 public:
  DirectCall(TensorAttempt<Start, Response>& attempt, const CallOptions& call)
      : attempt_(attempt), call_(call) {}

  absl::Status Reply(google::protobuf::Message& message) override {
    auto& response = static_cast<Response&>(message);
    if (!response.has_result()) return attempt_.Admit(response);
    attempt_.TakeResult(response);
    return absl::OkStatus();
  }

  absl::StatusOr<std::optional<Loan>> Lend(int tensor, std::optional<int> gpu) override {
    std::optional<Loan> loan;
    RETURN_IF_ERROR(attempt_.WithSource(tensor, [&](const TensorSource& source) {
      if (source.lender() == nullptr) return absl::OkStatus();
      ASSIGN_OR_RETURN(loan, (*source.lender())(gpu));
      ASSIGN_OR_RETURN(const int64_t bytes, wire::ByteSize(attempt_.start().tensors(tensor)));
      if (loan->is_on_gpu && !gpu)
        return Invalid(
            "it was lent on a GPU, where the host's memory was wanted; correct its lender");
      if (std::ssize(loan->data) == bytes) return absl::OkStatus();
      return Invalid("it takes %d bytes, but %d were lent; correct its type, shape or lender",
                     bytes, loan->data.size());
    }));
    return loan;
  }

  absl::Status Read(int tensor, int64_t offset, MutableBytes out) override {
    return attempt_.WithSource(
        tensor, [&](const TensorSource& source) { return source.read(offset, out); });
  }

  absl::Status Advance(int64_t bytes) override {
    sent_ += bytes;
    if (sent_ - told_ >= wire::kConsumedStepBytes)
      RETURN_IF_ERROR(attempt_.TellProgress(told_ = sent_));
    return CheckCall(call_);
  }

  absl::Status Write(int output, Bytes data) override {
    return data.empty() ? absl::OkStatus() : attempt_.Receive(output, data);
  }

 private:
  TensorAttempt<Start, Response>& attempt_;
  const CallOptions& call_;
  int64_t sent_ = 0;
  int64_t told_ = 0;
};

template <class Request, class Response>
absl::StatusOr<Replies<Response>> RunWithRetries(const Connection& connection, const char* path,
                                                 const typename Request::Start& start,
                                                 const TensorTraffic& traffic,
                                                 const CallOptions& call) {
  Replies<Response> replies;
  CallersFailure caller;
  const absl::Status status =
      connection.Retry(call, [&](grpc::ClientContext& context, bool& /*progressed*/) {
        TensorAttempt attempt(start, traffic, caller, replies);
        if (connection.direct() != nullptr) {
          DirectCall client(attempt, call);
          RETURN_IF_ERROR(connection.direct()->Run(&start, client, call.deadline, call.stop));
        } else {
          StreamedCall<Request, Response> streamed(attempt, context,
                                                   connection.OpenStream<Response>(path, context));
          RETURN_IF_ERROR(streamed.Run());
        }
        return attempt.CheckComplete();
      });
  RETURN_IF_ERROR(caller.Check());
  RETURN_IF_ERROR(status);
  return replies;
}

}  // namespace

absl::StatusOr<Replies<v1::QuantizeResponse>> TensorCalls::Call(
    const v1::QuantizeRequest::Start& start, const TensorTraffic& traffic,
    const CallOptions& call) const {
  return RunWithRetries<v1::QuantizeRequest, v1::QuantizeResponse>(
      connection_, "/quantd.v1.QuantizationService/Quantize", start, traffic, call);
}

absl::StatusOr<Replies<v1::DequantizeResponse>> TensorCalls::Call(
    const v1::DequantizeRequest::Start& start, const TensorTraffic& traffic,
    const CallOptions& call) const {
  return RunWithRetries<v1::DequantizeRequest, v1::DequantizeResponse>(
      connection_, "/quantd.v1.QuantizationService/Dequantize", start, traffic, call);
}

absl::StatusOr<Replies<v1::ClipWeightsResponse>> TensorCalls::Call(
    const v1::ClipWeightsRequest::Start& start, const TensorTraffic& traffic,
    const CallOptions& call) const {
  return RunWithRetries<v1::ClipWeightsRequest, v1::ClipWeightsResponse>(
      connection_, "/quantd.v1.QuantizationService/ClipWeights", start, traffic, call);
}

}  // namespace quantd::client
