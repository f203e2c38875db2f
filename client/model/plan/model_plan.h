// Settles a model's calls, by having the server check each in a dry run. It reads no weights.
#pragma once

#include "client/model/plan/selection.h"
#include "client/model/plan/tensor_service.h"
#include "quantd/v1/run.pb.h"

namespace quantd::client {

// `job` is prepared, and `selection` is its own or one to try. `session` is null to run without
// one. An error lists the faults of all units.
absl::StatusOr<v1::PackedPlan> PlanModel(const TensorService& service, const RunSession* session,
                                         const Job& job, const Selection& selection,
                                         const QuantizeOptions& options);

// One of the serialized messages in a plan or a checkpoint.
template <class Message>
absl::StatusOr<Message> Parsed(const std::string& bytes) {
  Message message;
  if (message.ParseFromString(bytes)) return message;
  return absl::DataLossError("the run's stored plan or results are damaged; run it again");
}

// Gives their memory back, which a container that is only cleared would keep.
template <class... Values>
void Free(Values&... values) {
  (static_cast<void>(Values(std::move(values))), ...);
}

}  // namespace quantd::client
