#include "client/model/plan/model_runs.h"

#include <algorithm>
#include <cmath>

#include "client/model/formats/compressed_tensors/packing.h"
#include "client/model/plan/forecast.h"
#include "client/model/plan/resume.h"
#include "client/model/plan/rewrite.h"
#include "client/model/plan/target_bits.h"
#include "client/model/plan/trial.h"
#include "client/model/report/findings.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/wire.h"
#include "quantd/report.h"

namespace quantd::client {
namespace {

using Result = v1::QuantizeResponse::Result;
// Serialized, in the order of the plan's calls.
using Results = google::protobuf::RepeatedPtrField<std::string>;

absl::Status DeclareCalls(const v1::PackedPlan& plan, Rewrite& rewrite) {
  for (const std::string& bytes : plan.calls()) {
    ASSIGN_OR_RETURN(const auto call, Parsed<v1::ModelPlan::Call>(bytes));
    RETURN_IF_ERROR(rewrite.Declare(call.start().tensors(), call.admission()));
  }
  return absl::OkStatus();
}

// Gives the job's layers the formats that ChooseFormats chooses, and returns its report.
absl::StatusOr<v1::Report> FitToBits(const TensorService& service, const RunSession* session,
                                     double bits, const QuantizeOptions& options,
                                     formats::WorkFolder* work, Job& job) {
  ASSIGN_OR_RETURN(const Layers layers, LayersOf(job.model));
  const QuantizeOptions of_trials{.writer_wait = options.writer_wait,
                                  .allow_partial = options.allow_partial,
                                  .progress = options.progress,
                                  .call = options.call,
                                  .concurrency = options.concurrency};
  const auto trial = [&](Selection selection, bool observed, TakeFigures take) {
    return TrySelection(service, observed ? session : nullptr, job, std::move(selection), of_trials,
                        take);
  };
  v1::Checkpoint choice;
  if (work != nullptr && !work->earlier().empty()) choice = work->earlier().front();
  if (!choice.has_choice()) {
    ASSIGN_OR_RETURN(*choice.mutable_choice(),
                     ChooseFormats(job.selection, layers, job.units, bits, trial));
    if (work != nullptr) RETURN_IF_ERROR(work->Add(choice));
  }
  const v1::Report& report = choice.choice();
  ASSIGN_OR_RETURN(Selection chosen, Match(report.recipe(), layers));
  job.selection.rules = std::move(chosen.rules);
  return report;
}

absl::StatusOr<Results> MakeCalls(const TensorService& service, const v1::PackedPlan& plan,
                                  Rewrite& rewrite, const Inventory& inventory, ModelSink& output,
                                  const QuantizeOptions& options, formats::WorkFolder* work) {
  Results results;
  while (results.size() < plan.calls_size()) results.Add();
  std::optional<CallJournal> journal;
  if (work != nullptr) {
    ASSIGN_OR_RETURN(const formats::Identity of_plan, IdentityOf(plan));
    RETURN_IF_ERROR(work->Require(IdentityOf(inventory)));
    RETURN_IF_ERROR(work->Require(of_plan));
    std::vector<bool> finished(results.size());
    for (const v1::Checkpoint& checkpoint : work->earlier()) {
      for (const auto& [number, result] : checkpoint.results()) {
        if (number >= finished.size()) continue;
        results[static_cast<int>(number)] = result;
        finished[number] = true;
      }
    }
    rewrite.Skip(finished);
    journal.emplace(*work);
  }
  const auto run = [&](size_t number, TensorTraffic& traffic, const CallOptions& call) {
    const int place = static_cast<int>(number);
    ASSIGN_OR_RETURN(const auto planned, Parsed<v1::ModelPlan::Call>(plan.calls(place)));
    traffic.expected = &planned.admission();
    ASSIGN_OR_RETURN(const auto replies, service.Call(planned.start(), traffic, call));
    const std::string& bytes = results[place] = replies.result.SerializeAsString();
    return journal ? journal->Add(number, bytes) : absl::OkStatus();
  };
  RETURN_IF_ERROR(
      rewrite.Run(output, inventory, run, options.concurrency, options.progress, options.call));
  if (journal) RETURN_IF_ERROR(journal->Finish());
  return results;
}

int64_t BytesSaved(const Job& job, const v1::Encoding& encoding) {
  return job.selection.for_runtimes ? formats::BytesSavedByPacking(encoding) : 0;
}

void DescribeTensors(const Job& job, const Inventory& inventory, v1::Report& report) {
  *report.mutable_given_recipe() = job.recipe;
  report.mutable_warnings()->Add(job.warnings.begin(), job.warnings.end());
  int64_t bytes_after = TotalBytes(inventory.tensors);
  for (size_t i = 0; i < inventory.encodings.size(); ++i)
    bytes_after -= BytesSaved(job, inventory.encodings.form(i));
  report.set_model_bytes_before(job.model_bytes);
  report.set_model_bytes_after(bytes_after);
  ListUnquantized(job, inventory, report);
}

absl::Status AddLayers(const Job& job, const EncodingTable& encodings, Results results,
                       v1::Report& report) {
  absl::btree_map<absl::string_view, const v1::Encoding*> by_layer;
  for (size_t i = 0; i < encodings.size(); ++i) by_layer[encodings.layer(i)] = &encodings.form(i);
  for (std::string& bytes : results) {
    ASSIGN_OR_RETURN(Result result, Parsed<Result>(bytes));
    Free(bytes);
    for (v1::LayerReport& layer : *result.mutable_layers()) {
      job.tiles.Crop(layer);
      if (const auto found = by_layer.find(layer.name()); found != by_layer.end()) {
        layer.set_format(FormatInWords(*found->second));
        layer.set_bytes_after(layer.bytes_after() - BytesSaved(job, *found->second));
      }
      *report.add_layers() = std::move(layer);
    }
  }
  return absl::OkStatus();
}

// Each step frees what the later ones do not need, since all of it grows with the layers.
absl::StatusOr<v1::Report> WriteOutput(const TensorService& service, v1::PackedPlan plan, Job& job,
                                       ModelSink& output, const QuantizeOptions& options,
                                       formats::WorkFolder* work, Inventory& inventory) {
  Free(job.selection.rules, job.selection.fused, job.units);
  EncodingTable encodings;
  for (const std::string& bytes : plan.encodings()) {
    ASSIGN_OR_RETURN(auto encoding, Parsed<v1::Encoding>(bytes));
    job.tiles.Crop(*encoding.mutable_tensor());
    encodings.Add(std::move(encoding));
  }
  Free(*plan.mutable_encodings());
  std::optional<Rewrite> rewrite(job.model);
  RETURN_IF_ERROR(DeclareCalls(plan, *rewrite));
  inventory = rewrite->Settle(job.tiles);
  inventory.encodings = std::move(encodings);

  v1::Report report = std::move(*plan.mutable_report());
  DescribeTensors(job, inventory, report);
  Free(job.model);
  ASSIGN_OR_RETURN(const auto warnings, CheckOutput(output, inventory));
  report.mutable_warnings()->Add(warnings.begin(), warnings.end());
  for (v1::Runtime& runtime : output.Runtimes()) *report.add_runtimes() = std::move(runtime);
  Results results = std::move(*plan.mutable_results());
  if (report.dry_run()) {
    RETURN_IF_ERROR(AddForecast(plan, options.concurrency, output, report));
  } else {
    ASSIGN_OR_RETURN(results, MakeCalls(service, plan, *rewrite, inventory, output, options, work));
  }
  rewrite.reset();
  Free(plan, inventory.tensors);
  RETURN_IF_ERROR(AddLayers(job, inventory.encodings, std::move(results), report));
  Free(inventory.encodings);
  if (!report.dry_run()) output.Describe(report);
  return report;
}

absl::StatusOr<v1::Report> PlanAndRun(const TensorService& service, const RunSession* session,
                                      Job job, ModelSink& output, const QuantizeOptions& options,
                                      formats::WorkFolder* work) {
  v1::Report choice;
  if (options.target_bits) {
    ASSIGN_OR_RETURN(choice, FitToBits(service, session, *options.target_bits, options, work, job));
  }
  Free(job.selection.fused);
  ASSIGN_OR_RETURN(v1::PackedPlan plan, PlanModel(service, session, job, job.selection, options));
  plan.mutable_report()->MergeFrom(std::exchange(choice, {}));
  return RunPlan(service, std::move(plan), std::move(job), output, options, work);
}

}  // namespace

void FinishReport(v1::Report& report) {
  auto& layers = *report.mutable_layers();
  std::sort(layers.pointer_begin(), layers.pointer_end(),
            [](const auto* a, const auto* b) { return NaturalLess(a->name(), b->name()); });
  report.mutable_totals()->Clear();
  for (const v1::LayerReport& layer : layers) wire::AddToTotals(layer, *report.mutable_totals());
  AddFindings(report);
}

absl::StatusOr<v1::Report> RunPlan(const TensorService& service, v1::PackedPlan plan, Job job,
                                   ModelSink& output, const QuantizeOptions& options,
                                   formats::WorkFolder* work) {
  Inventory inventory;
  ASSIGN_OR_RETURN(v1::Report report,
                   WriteOutput(service, std::move(plan), job, output, options, work, inventory));
  report.set_model(options.model_name);
  report.set_recipe_name(options.recipe_name);
  FinishReport(report);
  if (options.on_report) RETURN_IF_ERROR(options.on_report(report));
  const absl::Status enough =
      options.min_sqnr ? CheckSqnr(report, *options.min_sqnr) : absl::OkStatus();
  if (!enough.ok() && work != nullptr) work->Discard();
  RETURN_IF_ERROR(enough);
  if (!report.dry_run()) RETURN_IF_ERROR(output.Commit());
  return report;
}

absl::StatusOr<v1::Report> QuantizeModel(const TensorService& service, const RunSession* session,
                                         Job job, ModelSink& output,
                                         const QuantizeOptions& options) {
  if (options.min_sqnr && (options.dry_run || !std::isfinite(*options.min_sqnr))) {
    return Invalid("a least SQNR of %g dB cannot be checked%s", *options.min_sqnr,
                   options.dry_run ? " in a dry run; leave one out" : "; give a finite one");
  }
  ASSIGN_OR_RETURN(job, Prepare(std::move(job), output, options));
  const std::vector<std::string> files = job.model.files;
  const std::optional<ModelSink::Destination> destination = output.destination();
  if (!options.resume || options.dry_run || files.empty() || !destination)
    return PlanAndRun(service, session, std::move(job), output, options, nullptr);

  ASSIGN_OR_RETURN(const auto work, formats::WorkFolder::Open(destination->path, options.restart));
  ASSIGN_OR_RETURN(const formats::Identity of_files, formats::IdentityOfFiles(files));
  RETURN_IF_ERROR(work->Require({{"the kind of run", "of a whole model"}}));
  RETURN_IF_ERROR(work->Require(of_files));
  RETURN_IF_ERROR(work->Require(destination->settings));
  RETURN_IF_ERROR(work->Require(IdentityOf(job.recipe, job.units, options)));
  output.StageIn(work->staging());
  absl::StatusOr<v1::Report> report =
      PlanAndRun(service, session, std::move(job), output, options, work.get());
  RETURN_IF_ERROR(Conclude(*work, report.status()));
  return report;
}

}  // namespace quantd::client
