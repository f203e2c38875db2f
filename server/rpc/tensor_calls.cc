#include "server/rpc/tensor_calls.h"

#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "kernels/wrappers.h"
#include "proto/wire.h"
#include "server/methods/methods.h"

namespace quantd::server {
namespace {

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
template <class Response>
absl::Status AdmitAndRun(Resources& resources, const Caller& caller, TensorPeer& peer,
                         const Plan& plan, const Job& job, bool dry_run, Response admitted = {}) {
  const v1::Admission& admission = plan.admitted().admission();
  if (!admitted.has_admitted()) *admitted.mutable_admitted()->mutable_admission() = admission;
  const std::string label =
      LayerLabel(plan.tensors()[admission.inputs().empty() ? 0 : admission.inputs(0)].layer());
  RETURN_IF_ERROR(Within(label, CheckReplySize(admitted)));
  RETURN_IF_ERROR(Within(label, CheckFits(resources, plan)));
  if (dry_run) return peer.Reply(admitted);
  ASSIGN_OR_RETURN(const auto reservation,
                   Within(label, resources.memory.Reserve(admission.reserved_bytes(), caller)));
  ASSIGN_OR_RETURN(auto of_device,
                   Within(label, resources.NewStream(resources.backend, plan.gpu_bytes(), caller)));
  ASSIGN_OR_RETURN(auto of_host, resources.backend.host().NewStream(plan.host_bytes()));
  const auto is_cancelled = [&caller] {
    return caller.is_cancelled() || absl::Now() > caller.deadline;
  };
  kernels::CancellableStream device(std::move(of_device), is_cancelled);
  kernels::CancellableStream host(std::move(of_host), is_cancelled);
  RETURN_IF_ERROR(peer.Reply(admitted));
  peer.Begin(plan);
  Exchange io{peer, std::bind_front(&TensorPeer::Send, &peer), device, host};
  const absl::Status status = job(io);
  if (absl::IsCancelled(status) && absl::Now() > caller.deadline)
    return absl::DeadlineExceededError("the deadline passed");
  return status.ok() ? peer.End() : status;
}

}  // namespace

absl::Status RunTensorCall(Resources& resources, const Caller& caller,
                           const v1::QuantizeRequest::Start& start, TensorPeer& peer) {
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
  RETURN_IF_ERROR(AdmitAndRun<v1::QuantizeResponse>(resources, caller, peer, plan, job,
                                                    start.dry_run(), std::move(first)));
  if (start.dry_run()) return absl::OkStatus();

  v1::QuantizeResponse response;
  const auto& layers = plan.admitted().layers();
  *response.mutable_result()->mutable_layers() = layers;
  RETURN_IF_ERROR(CheckReplySize(response));
  if (session.session() && !start.defer_reports()) {
    RETURN_IF_ERROR(resources.store.PutReports(*session.session(), {layers.begin(), layers.end()}));
  }
  return peer.Reply(response);
}

absl::Status RunTensorCall(Resources& resources, const Caller& caller,
                           const v1::DequantizeRequest::Start& start, TensorPeer& peer) {
  ASSIGN_OR_RETURN(Plan plan, Plan::Create(start.tensors()));
  ASSIGN_OR_RETURN(const Job job, PlanDequantize(start, resources.backend, plan));
  RETURN_IF_ERROR(plan.Seal());
  RETURN_IF_ERROR(
      AdmitAndRun<v1::DequantizeResponse>(resources, caller, peer, plan, job, start.dry_run()));
  v1::DequantizeResponse response;
  response.mutable_result();
  return start.dry_run() ? absl::OkStatus() : peer.Reply(response);
}

absl::Status RunTensorCall(Resources& resources, const Caller& caller,
                           const v1::ClipWeightsRequest::Start& start, TensorPeer& peer) {
  ASSIGN_OR_RETURN(Plan plan, Plan::Create(start.tensors()));
  v1::ClipWeightsResponse response;
  ASSIGN_OR_RETURN(const Job job,
                   PlanClip(start, plan, *response.mutable_result()->mutable_clipping()));
  RETURN_IF_ERROR(plan.Seal());
  RETURN_IF_ERROR(
      AdmitAndRun<v1::ClipWeightsResponse>(resources, caller, peer, plan, job, start.dry_run()));
  return start.dry_run() ? absl::OkStatus() : peer.Reply(response);
}

}  // namespace quantd::server
