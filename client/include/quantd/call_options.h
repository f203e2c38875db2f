#pragma once

#include <stop_token>

#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace quantd {

// Bounds one call of the library, with all its retries. It then returns
// DeadlineExceeded or Cancelled.
struct CallOptions {
  absl::Time deadline = absl::InfiniteFuture();
  std::stop_token stop = {};

  static CallOptions Within(absl::Duration timeout) { return {.deadline = absl::Now() + timeout}; }
};

}  // namespace quantd
