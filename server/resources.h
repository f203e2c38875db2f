#pragma once

#include "kernels/backend.h"
#include "server/metrics.h"
#include "server/scheduling/budget.h"
#include "server/sessions/bounds_desk.h"
#include "server/sessions/writer_watch.h"
#include "server/store/store.h"

namespace quantd::server {

// What all calls share.
struct Resources {
  Store& store;
  kernels::Backend& backend;
  Budget& memory;
  Metrics& metrics;
  // The longest that an Observe stream keeps batches uncommitted.
  absl::Duration commit_interval;
  WriterWatch writer_watch = {};
  BoundsDesk bounds_desk = {};
};

}  // namespace quantd::server
