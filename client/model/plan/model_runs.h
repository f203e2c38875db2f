// Quantizing whole models.
#pragma once

#include "client/io/work_folder.h"
#include "client/model/plan/model_plan.h"

namespace quantd::client {

// Prepares the job, plans it and runs the plan. `session` is null to run without one.
absl::StatusOr<v1::Report> QuantizeModel(const TensorService& service, const RunSession* session,
                                         Job job, ModelSink& output,
                                         const QuantizeOptions& options);

// Has `output` check what the plan will make and, unless that is a dry run's, makes its calls and
// commits. `job` must be prepared as for the plan, and with this output. With `work`, in which the
// output is staged, it records each call, and leaves out those that are recorded already.
absl::StatusOr<v1::Report> RunPlan(const TensorService& service, v1::PackedPlan plan, Job job,
                                   ModelSink& output, const QuantizeOptions& options,
                                   formats::WorkFolder* work = nullptr);

// Puts the layers in natural order, and adds their totals and what else follows from them.
void FinishReport(v1::Report& report);

}  // namespace quantd::client
