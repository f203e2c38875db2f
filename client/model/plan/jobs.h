#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "quantd/call_options.h"

namespace quantd::client {

absl::Status CheckConcurrency(int concurrency);

// Runs job i for each entry of `needs`, which lists the earlier jobs that it must
// follow. Up to `concurrency` run at once, and they start in order. The first
// failure cancels the others through their CallOptions, and is returned.
absl::Status RunJobs(const std::vector<std::vector<size_t>>& needs, int concurrency,
                     const CallOptions& call,
                     absl::FunctionRef<absl::Status(size_t, const CallOptions&)> job);

}  // namespace quantd::client
