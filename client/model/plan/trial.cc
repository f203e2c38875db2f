#include "client/model/plan/trial.h"

#include <algorithm>
#include <mutex>

#include "client/model/plan/jobs.h"
#include "kernels/base/status.h"

namespace quantd::client {
namespace {

int64_t InputBytes(const v1::ModelPlan::Call& call) {
  int64_t bytes = 0;
  for (const int input : call.admission().inputs())
    bytes += wire::ByteSize(call.start().tensors(input)).value_or(0);
  return bytes;
}

}  // namespace

absl::Status TrySelection(const TensorService& service, const RunSession* session, const Job& job,
                          Selection selection, const QuantizeOptions& options, TakeFigures take) {
  ASSIGN_OR_RETURN(v1::PackedPlan plan, PlanModel(service, session, job, selection, options));
  Free(selection, *plan.mutable_encodings());
  int64_t done = 0, total = 0;
  for (const std::string& bytes : plan.calls()) {
    ASSIGN_OR_RETURN(const auto call, Parsed<v1::ModelPlan::Call>(bytes));
    total += InputBytes(call);
  }
  std::mutex mutex;
  const auto run = [&](size_t number, const CallOptions& each) {
    ASSIGN_OR_RETURN(const auto call,
                     Parsed<v1::ModelPlan::Call>(plan.calls(static_cast<int>(number))));
    TensorTraffic traffic{.expected = &call.admission(),
                          .receive = [](int, int64_t, Bytes) { return absl::OkStatus(); }};
    for (const v1::TensorHeader& tensor : call.start().tensors())
      traffic.sources.push_back(&job.model.tensors.at(wire::TensorName(tensor)));
    ASSIGN_OR_RETURN(const auto replies, service.Call(call.start(), traffic, each));
    const std::lock_guard lock(mutex);
    std::ranges::for_each(replies.result.layers(), take);
    if (options.progress) options.progress(done += InputBytes(call), total);
    return absl::OkStatus();
  };
  const std::vector<std::vector<size_t>> none_follows(plan.calls_size());
  return RunJobs(none_follows, options.concurrency, options.call, run);
}

}  // namespace quantd::client
