#pragma once

#include "quantd/model.h"
#include "quantd/v1/run.pb.h"

namespace quantd::client {

// Adds to a dry run's report what the real one will need, and a warning if the disk lacks it.
absl::Status AddForecast(const v1::PackedPlan& plan, int concurrency, const ModelSink& output,
                         v1::Report& report);

}  // namespace quantd::client
