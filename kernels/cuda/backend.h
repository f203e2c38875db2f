#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "kernels/backend.h"

namespace quantd::kernels {

struct CudaOptions {
  // For each GPU. 0 for nine tenths of what is free on it.
  int64_t memory_budget = 0;
  // The GPUs to use. Empty for all that CUDA shows.
  std::vector<int> devices = {};
  // Told of each GPU that is left out, and why.
  std::function<void(const absl::Status&)> on_refusal = {};
};

// Uses the GPUs that give the same answers as `trusted` for every kernel.
// FailedPrecondition, with the reason, if there are none.
absl::StatusOr<std::unique_ptr<Backend>> NewCudaBackend(const CudaOptions& options,
                                                        Backend& trusted);

}  // namespace quantd::kernels
