#include "client/model_runs.h"

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "client/bundles.h"
#include "client/formats/assets.h"
#include "client/formats/nnue_trainer.h"
#include "client/resolve.h"
#include "client/rewrite.h"
#include "client/target_bits.h"
#include "kernels/status.h"
#include "kernels/text.h"
#include "proto/wire.h"
#include "quantd/report.h"

namespace quantd::client {
namespace {

// Gathers the faults of many calls into one status, with alike ones together.
class Faults {
 public:
  static bool MayBeOfOneUnit(const absl::Status& status) {
    return absl::IsInvalidArgument(status) || absl::IsFailedPrecondition(status) ||
           absl::IsResourceExhausted(status);
  }

  // Returns whether other calls may still have faults of their own.
  bool Add(const absl::Status& status, const v1::Unit& unit) {
    if (code_ == absl::StatusCode::kOk) code_ = status.code();
    const std::string message(status.message());
    std::vector<std::pair<std::string, std::string>> blanks;
    for (const v1::Consumer& consumer : unit.consumers())
      blanks.emplace_back(Quote(consumer.layer()), "");
    const std::string pattern = absl::StrReplaceAll(message, blanks);
    const auto [kind, is_new] = kinds_.try_emplace(pattern, groups_.size());
    if (is_new) groups_.push_back({message});
    const bool names_a_layer = pattern != message;
    for (size_t i = 0; !is_new && names_a_layer && i < blanks.size(); ++i) {
      groups_[kind->second].others.push_back(blanks[i].first);
    }
    return (is_new || names_a_layer) && MayBeOfOneUnit(status);
  }

  absl::Status status() const {
    std::vector<std::string> lines;
    for (const Group& group : groups_) {
      lines.push_back(group.message);
      if (group.others.empty()) continue;
      lines.push_back(absl::StrCat("  likewise ", group.others.size(),
                                   " more: ", absl::StrJoin(group.others, ", ")));
    }
    return {code_, absl::StrJoin(lines, "\n")};
  }

 private:
  struct Group {
    std::string message;
    std::vector<std::string> others = {};
  };

  absl::StatusCode code_ = absl::StatusCode::kOk;
  std::map<std::string, size_t> kinds_;
  std::vector<Group> groups_;
};

// A model's calls, once the server has checked them all.
struct CheckedCalls {
  std::vector<v1::QuantizeRequest::Start> calls;
  std::vector<v1::Encoding> encodings = {};
  v1::Report report = {};
};

// Makes a dry run of every call, and readies each for the real one.
absl::Status CheckCalls(const Connection& connection, const v1::SessionRef* session,
                        const QuantizeOptions& options, Bundle calls, CheckedCalls& checked,
                        Rewrite& rewrite) {
  Faults faults;
  v1::Report& report = checked.report;
  absl::Duration wait = options.writer_wait;
  std::vector<Bundle> left = Bundled(calls);
  std::ranges::reverse(left);
  while (!left.empty()) {
    const Bundle bundle = left.back();
    left.pop_back();
    v1::QuantizeRequest::Start start = Joined(bundle);
    if (session != nullptr) *start.mutable_session() = *session;
    *start.mutable_writer_wait() = wire::ToProto(std::exchange(wait, absl::ZeroDuration()));
    start.set_allow_partial(options.allow_partial);
    start.set_dry_run(true);
    start.set_assume_gram(options.dry_run);
    auto replies = RunCall(connection, start, {}, options.call);
    if (bundle.size() > 1 && Faults::MayBeOfOneUnit(replies.status())) {
      for (size_t i = bundle.size(); i-- > 0;) left.push_back(bundle.subspan(i, 1));
      continue;
    }
    if (!replies.ok()) {
      if (faults.Add(replies.status(), start.unit())) continue;
      break;
    }
    v1::QuantizeResponse::Admitted& admitted = replies->admitted;
    RETURN_IF_ERROR(rewrite.Declare(start.tensors(), admitted.admission()));
    std::ranges::move(*admitted.mutable_encodings(), std::back_inserter(checked.encodings));
    if (options.dry_run) report.mutable_layers()->MergeFrom(admitted.layers());
    report.set_peak_reserved_bytes(
        std::max(report.peak_reserved_bytes(), admitted.admission().reserved_bytes()));
    if (admitted.has_calibration()) *report.mutable_calibration() = admitted.calibration();
    // From here on the pins, not the writers, decide whether the state will do.
    *start.mutable_pinned() = admitted.revisions();
    start.set_allow_partial(true);
    start.set_dry_run(false);
    checked.calls.push_back(std::move(start));
  }
  return faults.status();
}

void ListUnquantized(const Model& model, const ModelSink::Manifest& output, v1::Report& report) {
  std::unordered_set<std::string> quantized;
  for (const v1::Encoding& encoding : output.encodings)
    quantized.insert(wire::TensorName(encoding.tensor()));
  for (const v1::TensorHeader& header : output.tensors) {
    const std::string name = wire::TensorName(header);
    if (!quantized.contains(name) && model.tensors.contains(name)) report.add_unquantized(name);
  }
}

}  // namespace

void FinishReport(v1::Report& report) {
  auto& layers = *report.mutable_layers();
  std::sort(layers.pointer_begin(), layers.pointer_end(),
            [](const auto* a, const auto* b) { return NaturalLess(a->name(), b->name()); });
  report.mutable_totals()->Clear();
  for (const v1::LayerReport& layer : layers) wire::AddToTotals(layer, *report.mutable_totals());
}

absl::StatusOr<v1::Report> QuantizeModel(const Connection& connection,
                                         const v1::SessionRef* session, Model model,
                                         v1::Recipe recipe, std::vector<v1::Unit> units,
                                         ModelSink& output, const QuantizeOptions& options) {
  if (!model.encodings.empty()) {
    return Invalid(
        "the model is quantized already (%s is); start from the original, or dequantize it",
        wire::TensorLabel(model.encodings[0].tensor()));
  }
  if (!model.files.empty()) RETURN_IF_ERROR(formats::CheckConfigBeside(model.files[0]));
  if (options.min_sqnr && (options.dry_run || !std::isfinite(*options.min_sqnr))) {
    return Invalid("a least SQNR of %g dB cannot be checked%s", *options.min_sqnr,
                   options.dry_run ? " in a dry run; leave one out" : "; give a finite one");
  }
  if (std::ranges::any_of(recipe.rules(),
                          [](const auto& rule) { return rule.method().has_nnue(); })) {
    RETURN_IF_ERROR(LayersOf(model).status());
    ASSIGN_OR_RETURN(model, formats::FromTrainer(model));
  }
  ASSIGN_OR_RETURN(const Layers layers, LayersOf(model));
  RETURN_IF_ERROR(output.Adapt(model, recipe, units));
  CheckedCalls checked;
  if (options.target_bits) {
    const auto trial = [&](const v1::Recipe& tried, bool observed, ModelSink& sink) {
      return QuantizeModel(connection, observed ? session : nullptr, model, tried, units, sink,
                           {.writer_wait = options.writer_wait,
                            .allow_partial = options.allow_partial,
                            .progress = options.progress,
                            .call = options.call,
                            .concurrency = options.concurrency});
    };
    ASSIGN_OR_RETURN(checked.report,
                     ChooseFormats(recipe, layers, units, *options.target_bits, trial));
    recipe = checked.report.recipe();
  }
  ASSIGN_OR_RETURN(const auto calls, Resolve(recipe, layers, units));
  Rewrite rewrite(model);
  RETURN_IF_ERROR(CheckCalls(connection, session, options, calls, checked, rewrite));
  const ModelSink::Manifest manifest = rewrite.Result(std::move(checked.encodings));
  ASSIGN_OR_RETURN(const auto warnings, output.Check(manifest));
  checked.report.mutable_warnings()->Add(warnings.begin(), warnings.end());

  v1::Report& report = checked.report;
  ListUnquantized(model, manifest, report);
  report.set_model_bytes_before(rewrite.bytes_before());
  report.set_model_bytes_after(rewrite.bytes_after());
  report.set_dry_run(options.dry_run);
  if (!options.dry_run) {
    std::vector<v1::QuantizeResponse::Result> results(checked.calls.size());
    const auto run = [&](size_t number, const TensorTraffic& traffic, const CallOptions& call) {
      ASSIGN_OR_RETURN(auto replies, RunCall(connection, checked.calls[number], traffic, call));
      results[number] = std::move(replies.result);
      return absl::OkStatus();
    };
    RETURN_IF_ERROR(
        rewrite.Run(output, manifest, run, options.concurrency, options.progress, options.call));
    for (auto& result : results) {
      for (v1::LayerReport& layer : *result.mutable_layers())
        *report.add_layers() = std::move(layer);
    }
    output.Describe(report);
  }
  FinishReport(report);
  if (options.on_report) RETURN_IF_ERROR(options.on_report(report));
  if (options.min_sqnr) RETURN_IF_ERROR(CheckSqnr(report, *options.min_sqnr));
  if (!options.dry_run) RETURN_IF_ERROR(output.Commit());
  return std::move(report);
}

absl::StatusOr<std::vector<std::string>> WriteModel(const Model& model, ModelSink& output,
                                                    const CallOptions& call) {
  RETURN_IF_ERROR(LayersOf(model).status());
  v1::Recipe no_rules;
  std::vector<v1::Unit> units;
  RETURN_IF_ERROR(output.Adapt(model, no_rules, units));
  Rewrite copy(model);
  const ModelSink::Manifest manifest = copy.Result(model.encodings);
  ASSIGN_OR_RETURN(auto warnings, output.Check(manifest));
  const auto no_calls = [](size_t, const TensorTraffic&, const CallOptions&) {
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(copy.Run(output, manifest, no_calls, 1, nullptr, call));
  RETURN_IF_ERROR(output.Commit());
  return warnings;
}

absl::Status DequantizeModel(const Connection& connection, const Model& model, ModelSink& output,
                             const DequantizeOptions& options) {
  if (model.encodings.empty()) {
    return Invalid(
        "the model has no encodings, so it is not in quantd's raw format; give a file that "
        "quantize wrote");
  }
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
    ASSIGN_OR_RETURN(const auto replies, RunCall(connection, start, {}, options.call));
    for (const std::string& role : encoding.auxiliary_roles()) {
      rewrite.Drop(encoding.tensor().layer() + "." + role);
    }
    RETURN_IF_ERROR(rewrite.Declare(start.tensors(), replies.admitted.admission()));
    start.set_dry_run(false);
  }
  const auto run = [&](size_t number, const TensorTraffic& traffic, const CallOptions& call) {
    return RunCall(connection, calls[number], traffic, call).status();
  };
  const std::unique_ptr<ModelSink> trainer = formats::ToTrainer(model, output);
  ModelSink& sink = trainer != nullptr ? *trainer : output;
  RETURN_IF_ERROR(rewrite.Run(sink, rewrite.Result({}), run, options.concurrency, options.progress,
                              options.call));
  return sink.Commit();
}

}  // namespace quantd::client
