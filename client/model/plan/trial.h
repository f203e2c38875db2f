#pragma once

#include "client/model/plan/model_plan.h"
#include "client/model/plan/target_bits.h"

namespace quantd::client {

// Quantizes some of the job's layers into nothing, for their figures. Their rules must not fold.
absl::Status TrySelection(const TensorService& service, const RunSession* session, const Job& job,
                          Selection selection, const QuantizeOptions& options, TakeFigures take);

}  // namespace quantd::client
