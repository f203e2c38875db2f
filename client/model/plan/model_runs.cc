#include "client/model/plan/model_runs.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "client/model/formats/compressed_tensors/packing.h"
#include "client/model/formats/compressed_tensors/quantized_source.h"
#include "client/model/formats/formats.h"
#include "client/model/plan/forecast.h"
#include "client/model/plan/partial_tiles.h"
#include "client/model/plan/resume.h"
#include "client/model/plan/rewrite.h"
#include "client/model/plan/target_bits.h"
#include "client/model/report/findings.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/units.h"
#include "proto/wire.h"
#include "quantd/report.h"

namespace quantd::client {
namespace {

// Writes the model's tensors as they are, and returns the format's warnings.
absl::StatusOr<std::vector<std::string>> Copy(const Model& model, ModelSink& output,
                                              const Progress& progress, const CallOptions& call) {
  Rewrite copy(model);
  const ModelSink::Manifest manifest = copy.Result(model.encodings);
  ASSIGN_OR_RETURN(auto warnings, output.Check(manifest));
  const auto no_calls = [](size_t, const TensorTraffic&, const CallOptions&) {
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(copy.Run(output, manifest, no_calls, 1, progress, call));
  RETURN_IF_ERROR(output.Commit());
  return warnings;
}

absl::Status DequantizeCheckpoint(Model model, ModelSink& output,
                                  const DequantizeOptions& options) {
  RETURN_IF_ERROR(LayersOf(model).status());
  if (options.dtype && !IsQuantizable(*options.dtype))
    return Invalid("the type to restore is %s; use F32, F16 or BF16", DTypeName(*options.dtype));
  ASSIGN_OR_RETURN(const int64_t restored, formats::RestoreFloats(model, options.dtype));
  if (restored == 0) {
    return Invalid(
        "the model has no encodings, so it is not in quantd's raw format, and no weight in FP8, "
        "MXFP4 or compressed-tensors; give a quantized model");
  }
  RETURN_IF_ERROR(output.Arrange(model));
  ASSIGN_OR_RETURN(const auto warnings, Copy(model, output, options.progress, options.call));
  if (options.on_done) options.on_done({restored, warnings});
  return absl::OkStatus();
}

class DiscardingSink final : public ModelSink {
 public:
  absl::Status Begin(const Manifest& /*manifest*/) override { return absl::OkStatus(); }
  absl::Status Write(size_t /*tensor*/, int64_t /*offset*/, Bytes /*data*/) override {
    return absl::OkStatus();
  }
  absl::Status Commit() override { return absl::OkStatus(); }
};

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
  const auto trial = [&](const v1::Recipe& recipe, bool observed) -> absl::StatusOr<v1::Report> {
    ASSIGN_OR_RETURN(const Selection selection, Match(recipe, layers));
    const Job tried{job.model, recipe, job.units, selection};
    ASSIGN_OR_RETURN(const v1::ModelPlan plan,
                     PlanModel(service, observed ? session : nullptr, tried, of_trials));
    DiscardingSink nowhere;
    return RunPlan(service, plan, tried, nowhere, of_trials);
  };
  v1::Checkpoint choice;
  if (work != nullptr && !work->earlier().empty()) choice = work->earlier().front();
  if (!choice.has_choice()) {
    ASSIGN_OR_RETURN(*choice.mutable_choice(),
                     ChooseFormats(job.selection, layers, job.units, bits, trial));
    if (work != nullptr) RETURN_IF_ERROR(work->Add(choice));
  }
  const v1::Report& report = choice.choice();
  ASSIGN_OR_RETURN(const Selection chosen, Match(report.recipe(), layers));
  job.selection.rules = chosen.rules;
  return report;
}

// Returns the calls' results, in the plan's order.
absl::StatusOr<std::vector<v1::QuantizeResponse::Result>> MakeCalls(
    const TensorService& service, const v1::ModelPlan& plan, Rewrite& rewrite,
    const ModelSink::Manifest& manifest, ModelSink& output, const QuantizeOptions& options,
    formats::WorkFolder* work) {
  std::vector<v1::QuantizeResponse::Result> results(plan.calls_size());
  std::optional<CallJournal> journal;
  if (work != nullptr) {
    RETURN_IF_ERROR(work->Require(IdentityOf(manifest)));
    RETURN_IF_ERROR(work->Require(IdentityOf(plan)));
    std::set<size_t> finished;
    for (const v1::Checkpoint& checkpoint : work->earlier()) {
      for (const auto& [number, result] : checkpoint.calls()) {
        if (number >= results.size()) continue;
        results[number] = result;
        finished.insert(number);
      }
    }
    rewrite.Skip(finished);
    journal.emplace(*work);
  }
  const auto run = [&](size_t number, const TensorTraffic& traffic, const CallOptions& call) {
    ASSIGN_OR_RETURN(auto replies,
                     service.Call(plan.calls(static_cast<int>(number)).start(), traffic, call));
    results[number] = std::move(replies.result);
    return journal ? journal->Add(number, results[number]) : absl::OkStatus();
  };
  CroppingSink cropped(output);
  RETURN_IF_ERROR(
      rewrite.Run(cropped, manifest, run, options.concurrency, options.progress, options.call));
  if (journal) RETURN_IF_ERROR(journal->Finish());
  return results;
}

absl::StatusOr<v1::Report> PlanAndRun(const TensorService& service, const RunSession* session,
                                      Job job, ModelSink& output, const QuantizeOptions& options,
                                      formats::WorkFolder* work) {
  v1::Report choice;
  if (options.target_bits) {
    ASSIGN_OR_RETURN(choice, FitToBits(service, session, *options.target_bits, options, work, job));
  }
  ASSIGN_OR_RETURN(v1::ModelPlan plan, PlanModel(service, session, job, options));
  plan.mutable_report()->MergeFrom(choice);
  return RunPlan(service, plan, job, output, options, work);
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

absl::StatusOr<v1::Report> RunPlan(const TensorService& service, const v1::ModelPlan& plan,
                                   const Job& job, ModelSink& output,
                                   const QuantizeOptions& options, formats::WorkFolder* work) {
  Model model = job.model;
  const PartialTiles tiles = PartialTiles::Pad(job.selection, model);
  Rewrite rewrite(model);
  for (const v1::ModelPlan::Call& call : plan.calls())
    RETURN_IF_ERROR(rewrite.Declare(call.start().tensors(), call.admission()));
  ModelSink::Manifest manifest = rewrite.Result({plan.encodings().begin(), plan.encodings().end()});
  tiles.Crop(manifest);

  v1::Report report = plan.report();
  report.set_model(options.model_name);
  report.set_recipe_name(options.recipe_name);
  *report.mutable_given_recipe() = job.recipe;
  ASSIGN_OR_RETURN(const auto warnings, output.Check(manifest));
  report.mutable_warnings()->Add(warnings.begin(), warnings.end());
  report.mutable_warnings()->Add(job.warnings.begin(), job.warnings.end());
  for (v1::Runtime& runtime : output.Runtimes()) *report.add_runtimes() = std::move(runtime);
  int64_t bytes_before = 0;
  for (const auto& [name, tensor] : job.model.tensors) {
    if (!name.ends_with(absl::StrCat(".", wire::kInputSquaresRole)))
      bytes_before += ByteSize(tensor.dtype, tensor.shape).value_or(0);
  }
  report.set_model_bytes_before(bytes_before);
  const auto saved = [&](const v1::Encoding& encoding) {
    return job.selection.for_runtimes ? formats::BytesSavedByPacking(encoding) : 0;
  };
  int64_t bytes_after = wire::TotalBytes(manifest.tensors);
  for (const v1::Encoding& encoding : manifest.encodings) bytes_after -= saved(encoding);
  report.set_model_bytes_after(bytes_after);
  ListUnquantized(job, manifest, report);

  if (report.dry_run()) {
    AddForecast(plan, options.concurrency, output, report);
  } else {
    ASSIGN_OR_RETURN(auto results,
                     MakeCalls(service, plan, rewrite, manifest, output, options, work));
    for (auto& result : results) {
      for (v1::LayerReport& layer : *result.mutable_layers())
        *report.add_layers() = std::move(layer);
    }
    output.Describe(report);
  }
  std::map<std::string, const v1::Encoding*> encodings;
  for (const v1::Encoding& encoding : plan.encodings())
    encodings[encoding.tensor().layer()] = &encoding;
  for (v1::LayerReport& layer : *report.mutable_layers()) {
    tiles.Crop(layer);
    const auto found = encodings.find(layer.name());
    if (found == encodings.end()) continue;
    layer.set_format(FormatInWords(*found->second));
    layer.set_bytes_after(layer.bytes_after() - saved(*found->second));
  }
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

absl::Status DequantizeModel(const TensorService& service, Model model, ModelSink& output,
                             const DequantizeOptions& options) {
  if (model.encodings.empty()) return DequantizeCheckpoint(std::move(model), output, options);
  const PartialTiles tiles = PartialTiles::PadCodes(model);
  ASSIGN_OR_RETURN(Layers layers, LayersOf(model));
  Rewrite rewrite(model);
  std::vector<v1::DequantizeRequest::Start> calls;
  for (const v1::Encoding& encoding : model.encodings) {
    v1::DequantizeRequest::Start& start = calls.emplace_back();
    *start.mutable_encoding() = encoding;
    const std::vector<v1::TensorHeader>& tensors = layers[encoding.tensor().layer()];
    if (tensors.empty()) {
      return Invalid("%s has an encoding but no tensors; use the file as it was written",
                     wire::TensorLabel(encoding.tensor()));
    }
    start.mutable_tensors()->Add(tensors.begin(), tensors.end());
    if (options.dtype) start.set_dtype(wire::ToProto(*options.dtype));
    start.set_dry_run(true);
    ASSIGN_OR_RETURN(const auto replies, service.Call(start, {}, options.call));
    for (const std::string& role : encoding.auxiliary_roles()) {
      rewrite.Drop(encoding.tensor().layer() + "." + role);
    }
    RETURN_IF_ERROR(rewrite.Declare(start.tensors(), replies.admitted.admission()));
    start.set_dry_run(false);
  }
  const auto run = [&](size_t number, const TensorTraffic& traffic, const CallOptions& call) {
    return service.Call(calls[number], traffic, call).status();
  };
  const std::unique_ptr<ModelSink> as_source = UndoArrangement(model, output);
  CroppingSink sink(as_source != nullptr ? *as_source : output);
  ModelSink::Manifest manifest = rewrite.Result({});
  tiles.Crop(manifest);
  RETURN_IF_ERROR(
      rewrite.Run(sink, manifest, run, options.concurrency, options.progress, options.call));
  RETURN_IF_ERROR(sink.Commit());
  if (options.on_done) options.on_done({std::ssize(model.encodings)});
  return absl::OkStatus();
}

}  // namespace quantd::client
