// Quantize, Dequantize and ClipWeights: declare, admit, exchange chunks.
#include <algorithm>

#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "kernels/wrappers.h"
#include "proto/wire.h"
#include "server/methods/methods.h"
#include "server/rpc/calls.h"

namespace quantd::server {
namespace {

// Checks that chunks bring exactly the plan's inputs, in order.
class InputOrder {
 public:
  explicit InputOrder(const Plan& plan) : plan_(plan) { Expect(0); }

  bool complete() const { return position_ == inputs().size(); }

  absl::Status Accept(const v1::Chunk& chunk) {
    const auto size = static_cast<int64_t>(chunk.data().size());
    if (size == 0) return absl::OkStatus();
    if (inputs().empty()) return Invalid("the call has no `inputs`; send it no chunks");
    if (position_ > 0 && chunk.tensor() == inputs()[position_ - 1] && received_ == 0) {
      return Mismatch(position_ - 1, SizeOf(position_ - 1) + size);
    }
    if (received_ > 0 && chunk.tensor() != inputs()[position_]) return Ended();
    if (complete() || chunk.tensor() != inputs()[position_]) {
      return Invalid(
          "%s: a chunk of tensor %d is out of turn; send those in `inputs`, in that order",
          wire::TensorLabel(Header(complete() ? position_ - 1 : position_)), chunk.tensor());
    }
    received_ += size;
    if (received_ > expected_) return Mismatch(position_, received_);
    if (received_ == expected_) Expect(position_ + 1);
    return absl::OkStatus();
  }

  // The error for data that stops here.
  absl::Status Ended() const { return Mismatch(position_, received_); }

 private:
  const google::protobuf::RepeatedField<int32_t>& inputs() const {
    return plan_.admitted().admission().inputs();
  }
  const v1::TensorHeader& Header(int position) const { return plan_.tensors()[inputs()[position]]; }
  int64_t SizeOf(int position) const { return wire::ByteSize(Header(position)).value_or(0); }

  void Expect(int position) {
    position_ = position;
    received_ = 0;
    expected_ = complete() ? 0 : SizeOf(position);
  }

  absl::Status Mismatch(int position, int64_t sent) const {
    const v1::TensorHeader& header = Header(position);
    return Invalid("%s: %s %s takes %d bytes, but %d were sent; correct the type, shape or data",
                   wire::TensorLabel(header), DTypeName(wire::FromProto(header.dtype())),
                   ShapeString(wire::ToShape(header.shape())), SizeOf(position), sent);
  }

  const Plan& plan_;
  int position_ = 0;
  int64_t expected_ = 0;
  int64_t received_ = 0;
};

template <class Request>
absl::StatusOr<typename Request::Start> ReadStart(Messages& stream) {
  Request request;
  if (stream.Read(request) && request.has_start()) return std::move(*request.mutable_start());
  return Invalid("the first message must be `start`; declare the tensors before sending them");
}

template <class Request, class Response>
absl::Status ExchangeTensors(Messages& stream, const Plan& plan, const Job& job,
                             kernels::Stream& device, kernels::Stream& host) {
  InputOrder order(plan);
  Request request;
  const auto accept = [&] {
    if (request.has_chunk()) return order.Accept(request.chunk());
    return Invalid("only chunks may follow `start`; use a call for each unit");
  };
  int64_t consumed = 0;
  Response credit;
  wire::ChunkReader inputs([&]() -> absl::StatusOr<Bytes> {
    if (!stream.ReadData(request)) return order.Ended();
    RETURN_IF_ERROR(accept());
    consumed += std::ssize(request.chunk().data());
    if (stream.is_proxy_safe() &&
        consumed - credit.consumed().bytes() >= wire::kConsumedStepBytes) {
      credit.mutable_consumed()->set_bytes(consumed);
      RETURN_IF_ERROR(Sent(stream.Write(credit)));
    }
    return wire::AsBytes(request.chunk().data());
  });
  Response response;
  const auto send = [&](Output output, Bytes data) {
    v1::Chunk& chunk = *response.mutable_chunk();
    chunk.set_tensor(output);
    for (absl::string_view rest = wire::AsText(data); !rest.empty();) {
      const absl::string_view piece = rest.substr(0, wire::kChunkBytes);
      chunk.mutable_data()->assign(piece.data(), piece.size());
      RETURN_IF_ERROR(Sent(stream.Write(response)));
      rest.remove_prefix(piece.size());
    }
    return absl::OkStatus();
  };
  Exchange io{inputs, send, device, host};
  RETURN_IF_ERROR(job(io));
  while (stream.ReadData(request)) RETURN_IF_ERROR(accept());
  return absl::OkStatus();
}

// The client could not read it, and gRPC's own error would not say why.
absl::Status CheckReplySize(const google::protobuf::Message& reply) {
  if (reply.ByteSizeLong() <= wire::kMaxMessageBytes) return absl::OkStatus();
  return Invalid(
      "the reply would take %d bytes, beyond the limit of %d; put fewer layers in a unit",
      reply.ByteSizeLong(), wire::kMaxMessageBytes);
}

absl::Status CheckFits(const Resources& resources, const Plan& plan) {
  RETURN_IF_ERROR(resources.memory.CheckFits(plan.admitted().admission().reserved_bytes()));
  return resources.backend.CheckFits(plan.gpu_bytes());
}

// Admits the call and, unless it is a dry run, runs its job. `admitted` is the
// reply, if it has more than the plan's admission.
template <class Request, class Response>
absl::Status AdmitAndRun(Resources& resources, const Caller& caller, Messages& stream,
                         const Plan& plan, const Job& job, bool dry_run, Response admitted = {}) {
  const v1::Admission& admission = plan.admitted().admission();
  if (!admitted.has_admitted()) *admitted.mutable_admitted()->mutable_admission() = admission;
  const std::string label =
      LayerLabel(plan.tensors()[admission.inputs().empty() ? 0 : admission.inputs(0)].layer());
  RETURN_IF_ERROR(Within(label, CheckReplySize(admitted)));
  RETURN_IF_ERROR(Within(label, CheckFits(resources, plan)));
  if (dry_run) return Sent(stream.Write(admitted));
  ASSIGN_OR_RETURN(const auto reservation,
                   Within(label, resources.memory.Reserve(admission.reserved_bytes(), caller)));
  ASSIGN_OR_RETURN(auto of_device,
                   Within(label, resources.NewStream(resources.backend, plan.gpu_bytes(), caller)));
  ASSIGN_OR_RETURN(auto of_host, resources.backend.host().NewStream(plan.host_bytes()));
  const auto is_cancelled = [&caller] { return caller.is_cancelled(); };
  kernels::CancellableStream device(std::move(of_device), is_cancelled);
  kernels::CancellableStream host(std::move(of_host), is_cancelled);
  RETURN_IF_ERROR(Sent(stream.Write(admitted)));
  return ExchangeTensors<Request, Response>(stream, plan, job, device, host);
}

}  // namespace

absl::Status ServeQuantize(Resources& resources, const Caller& caller, Messages& stream) {
  ASSIGN_OR_RETURN(const auto start, ReadStart<v1::QuantizeRequest>(stream));
  ASSIGN_OR_RETURN(Plan plan, Plan::Create(start.tensors()));
  ASSIGN_OR_RETURN(Snapshot session,
                   Snapshot::Take(resources.store, resources.writer_watch, caller, start));
  const Snapshot unread = session;
  ASSIGN_OR_RETURN(Job job,
                   PlanQuantize(start, resources.backend, plan, session, /*is_lean=*/false));
  RETURN_IF_ERROR(plan.Seal());
  if (!CheckFits(resources, plan).ok()) {
    ASSIGN_OR_RETURN(plan, Plan::Create(start.tensors()));
    session = unread;
    ASSIGN_OR_RETURN(job, PlanQuantize(start, resources.backend, plan, session, /*is_lean=*/true));
    RETURN_IF_ERROR(plan.Seal());
  }
  v1::QuantizeResponse first;
  v1::QuantizeResponse::Admitted& admitted = *first.mutable_admitted();
  admitted = plan.admitted();
  if (resources.backend.Name() != resources.backend.host().Name())
    admitted.mutable_admission()->set_device_bytes(plan.gpu_bytes());
  admitted.mutable_revisions()->Add(session.revisions().begin(), session.revisions().end());
  if (session.session()) *admitted.mutable_calibration() = session.calibration();
  RETURN_IF_ERROR(
      (AdmitAndRun<v1::QuantizeRequest, v1::QuantizeResponse>)(resources, caller, stream, plan, job,
                                                               start.dry_run(), std::move(first)));
  if (start.dry_run()) return absl::OkStatus();

  v1::QuantizeResponse response;
  const auto& layers = plan.admitted().layers();
  *response.mutable_result()->mutable_layers() = layers;
  RETURN_IF_ERROR(CheckReplySize(response));
  if (session.session() && !start.defer_reports()) {
    RETURN_IF_ERROR(resources.store.PutReports(*session.session(), {layers.begin(), layers.end()}));
  }
  return Sent(stream.Write(response));
}

absl::Status ServeDequantize(Resources& resources, const Caller& caller, Messages& stream) {
  ASSIGN_OR_RETURN(const auto start, ReadStart<v1::DequantizeRequest>(stream));
  ASSIGN_OR_RETURN(Plan plan, Plan::Create(start.tensors()));
  ASSIGN_OR_RETURN(const Job job, PlanDequantize(start, resources.backend, plan));
  RETURN_IF_ERROR(plan.Seal());
  RETURN_IF_ERROR((AdmitAndRun<v1::DequantizeRequest, v1::DequantizeResponse>)(resources, caller,
                                                                               stream, plan, job,
                                                                               start.dry_run()));
  v1::DequantizeResponse response;
  response.mutable_result();
  return Sent(start.dry_run() || stream.Write(response));
}

absl::Status ServeClipWeights(Resources& resources, const Caller& caller, Messages& stream) {
  ASSIGN_OR_RETURN(const auto start, ReadStart<v1::ClipWeightsRequest>(stream));
  ASSIGN_OR_RETURN(Plan plan, Plan::Create(start.tensors()));
  v1::ClipWeightsResponse response;
  ASSIGN_OR_RETURN(const Job job,
                   PlanClip(start, plan, *response.mutable_result()->mutable_clipping()));
  RETURN_IF_ERROR(plan.Seal());
  RETURN_IF_ERROR((AdmitAndRun<v1::ClipWeightsRequest, v1::ClipWeightsResponse>)(resources, caller,
                                                                                 stream, plan, job,
                                                                                 start.dry_run()));
  return Sent(start.dry_run() || stream.Write(response));
}

}  // namespace quantd::server
