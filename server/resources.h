#pragma once

#include "kernels/backend.h"
#include "kernels/base/status.h"
#include "server/metrics.h"
#include "server/scheduling/budget.h"
#include "server/sessions/bounds_desk.h"
#include "server/sessions/writer_watch.h"
#include "server/store/store.h"

namespace quantd::server {

// What all calls share.
struct Resources {
  // A GPU that is full makes a thread wait. Calls queue here instead, so that only one does.
  absl::StatusOr<std::unique_ptr<kernels::Stream>> NewStream(kernels::Backend& of, int64_t bytes,
                                                             const Caller& caller) {
    ASSIGN_OR_RETURN(const auto turn,
                     device_queue.Reserve(&of == &of.host() ? 0 : 1, caller.Finishing()));
    return of.NewStream(bytes);
  }

  Store& store;
  kernels::Backend& backend;
  Budget& memory;
  Metrics& metrics;
  // The longest that an Observe stream keeps batches uncommitted.
  absl::Duration commit_interval;
  Budget device_queue{{.capacity = 1}};
  WriterWatch writer_watch = {};
  BoundsDesk bounds_desk = {};
};

}  // namespace quantd::server
