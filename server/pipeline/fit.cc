#include "server/pipeline/fit.h"

#include <map>

#include "absl/strings/str_join.h"
#include "kernels/base/text.h"
#include "kernels/fitting/across_rows.h"
#include "proto/options.h"

namespace quantd::server {
namespace {

bool IsFor(const UnitInput::Found& entry, const BlockLayer& layer) {
  return layer.pass.input.shape.size() == 2 && layer.inputs() == entry.spec.width;
}

// The layers' `signal` is so far that of their moments.
absl::Status FindGrams(const MethodRequest& request, const NeededStatistics& needed,
                       std::vector<BlockLayer>& layers) {
  std::map<UnitInput::Id, UnitInput::Found> distinct;
  for (BlockLayer& layer : layers) {
    const Input& weight = layer.pass.input;
    v1::LayerReport& report = request.plan.Report(weight.layer);
    ASSIGN_OR_RETURN(std::optional<UnitInput::Found> gram, request.input.FindGram(weight.layer));
    const bool is_needed = !needed.gram.empty() || (!needed.importance.empty() && !layer.signal);
    if (!gram && request.assume_gram && is_needed && weight.shape.size() == 2) {
      gram = UnitInput::Found{.spec = {.width = layer.inputs(), .gram = true}};
      RETURN_IF_ERROR(Within(weight.Label(), gram->spec.Validate()));
      report.add_fallbacks("its Gram matrix is yet to be observed");
    }
    if (gram && distinct.try_emplace(UnitInput::IdOf(*gram), *gram).second)
      report.set_gram_bytes(gram->spec.bytes());
    layer.gram = std::move(gram);
  }
  for (BlockLayer& layer : layers) {
    // A unit shares its input, so one matrix serves all. Only experts each have their own.
    if (distinct.size() == 1) layer.gram = distinct.begin()->second;
    if (!layer.gram || IsFor(*layer.gram, layer)) continue;
    const Input& weight = layer.pass.input;
    const std::string mismatch =
        absl::StrFormat("has shape %s, but its Gram matrix is for a matrix with %d input channels",
                        ShapeString(weight.shape), layer.gram->spec.width);
    if (!needed.empty())
      return Unready("%s %s; check input_axis, or delete those statistics", weight.Label(),
                     mismatch);
    request.plan.Report(weight.layer)
        .add_fallbacks("its output's error is unknown: it " + mismatch);
    layer.gram.reset();
  }
  return absl::OkStatus();
}

// `stages` are those that lack what they need.
absl::Status GoWithout(const std::vector<std::string>& stages, const MethodRequest& request,
                       const Input& weight) {
  if (stages.empty()) return absl::OkStatus();
  const std::string names = absl::StrJoin(stages, ", ");
  if (request.rule.allow_missing_gram() || request.rule.skip_fitting()) {
    request.plan.Report(weight.layer).add_fallbacks("no Gram matrix, so without " + names);
    return absl::OkStatus();
  }
  if (weight.shape.size() != 2) {
    return Invalid(
        "%s has shape %s, but only matrices take %s; give it another rule, or set this one's "
        "allow_missing_gram to round it to nearest",
        weight.Label(), ShapeString(weight.shape), names);
  }
  return Unready(
      "%s needs the Gram matrix of its input, for %s; observe it in a session with the role "
      "\"gram\" (in Python, calibrate with gram=True), or set the rule's allow_missing_gram",
      LayerLabel(weight.layer), names);
}

// A Gram matrix of few rows has directions that seem free only because no row happened to go that
// way. Its sampling error grows with the channels for each row, and so must the damping.
absl::StatusOr<double> LeastDamping(const MethodRequest& request, const UnitInput::Found& gram) {
  constexpr double kForEachChannelPerRow = 0.25;
  int64_t rows = gram.rows;
  if (rows == 0) {  // It came with the call, and only the session's ranges tell of its rows.
    ASSIGN_OR_RETURN(const auto ranges, request.input.FindRanges(gram.entry.key().layer()));
    if (ranges) rows = ranges->rows;
  }
  if (rows == 0) return 0;
  return kForEachChannelPerRow * static_cast<double>(gram.spec.width) / static_cast<double>(rows);
}

}  // namespace

absl::StatusOr<Fit> Fit::Create(const MethodRequest& request, const Scheme& scheme,
                                std::vector<BlockLayer>& layers) {
  Fit fit;
  fit.plan_ = &request.plan;
  const v1::Rounding::Gptq& gptq = request.rule.rounding().gptq();
  fit.searches_ = scheme.searches_scales();
  fit.gptq_ = request.rule.rounding().has_gptq() && !request.rule.skip_fitting();
  fit.orders_ = !gptq.has_activation_order() || gptq.activation_order();
  ASSIGN_OR_RETURN(const double damping,
                   Within(request.Label(), Option<double>("damping", gptq.has_damping(),
                                                          gptq.damping(), {0.05, 1e-9, 1e6})));
  ASSIGN_OR_RETURN(
      fit.output_damping_,
      Within(request.Label(), Option<double>("output_damping", gptq.has_output_damping(),
                                             gptq.output_damping(), {0.3, 1e-9, 1e6})));

  const NeededStatistics needed = NeededStatistics::Of(request.rule);
  if (needed.empty() && request.rule.has_measure_output()) return fit;
  for (BlockLayer& layer : layers) {
    if (needed.importance.empty()) break;
    ASSIGN_OR_RETURN(auto moments, request.input.FindMoments(layer.pass.input.layer));
    if (moments && IsFor(*moments, layer)) layer.signal = std::move(moments);
  }
  RETURN_IF_ERROR(FindGrams(request, needed, layers));
  for (BlockLayer& layer : layers) {
    const Input& weight = layer.pass.input;
    if (layer.gram) layer.signal = layer.gram;
    const std::optional<UnitInput::Found>& signal = layer.signal;
    std::vector<std::string> lacking;
    if (!signal) lacking = needed.importance;
    if (!layer.gram) lacking.insert(lacking.end(), needed.gram.begin(), needed.gram.end());
    RETURN_IF_ERROR(GoWithout(lacking, request, weight));
    if (signal) NoteObserved(*signal, request.plan.Report(weight.layer));
    if (request.rule.skip_fitting()) layer.signal.reset();
    layer.damping = damping;
    if (fit.Compensates(layer) && request.rule.guard() && !gptq.has_damping()) {
      ASSIGN_OR_RETURN(const double least, LeastDamping(request, *layer.gram));
      layer.damping = std::max(damping, least);
    }
    if (fit.Searches(layer) && layer.Matrix().block_rows > 1) {
      return Invalid(
          "%s: scale_fit \"search\" is for blocks within one output channel, not of %s; remove it",
          weight.Label(), ShapeString(layer.pass.blocking.block()));
    }
  }
  return fit;
}

bool Fit::CanCrossRows(const BlockLayer& layer) const {
  return Compensates(layer) && kernels::CanFitAcrossRows(layer.Matrix());
}

int64_t Fit::Reserve(const BlockLayer& layer, const std::optional<OutputGram>& outputs,
                     Plan& plan) const {
  if (!Searches(layer) && !Compensates(layer)) return 0;
  if (layer.pass.grid.codec != nullptr && !Compensates(layer)) return 4 * layer.inputs();
  plan.Needs(kernels::RoundColumnsOp{});
  if (Compensates(layer)) plan.Needs(kernels::CholeskyOp{});
  const int64_t fitting =
      outputs && CanCrossRows(layer)
          ? outputs->DeviceBytes() + kernels::FitAcrossRowsBytes(layer.Matrix(), searches_)
          : kernels::FitBytes(layer.Matrix(), searches_);
  // The pass that follows keeps a copy of its codes.
  return fitting + layer.pass.grid.Bytes(layer.pass.input.elements);
}

absl::StatusOr<kernels::FactoredHessian> Fit::HessianOf(const BlockLayer& layer,
                                                        Exchange& io) const {
  if (!Compensates(layer)) {
    ASSIGN_OR_RETURN(const std::vector<double> signal, io.input->Signal(layer.signal.value()));
    return kernels::Uncompensated(signal);
  }
  ASSIGN_OR_RETURN(const kernels::Gram gram,
                   io.input->Gram(layer.gram.value(), UnitInput::Basis::kTransformed, io.stream));
  // A block's scale is searched for when its turn comes, so its channels must stay together.
  const int64_t block = layer.Matrix().block_cols;
  std::vector<int64_t> groups = {searches_ ? block : 1};
  if (const kernels::BlockCodec* codec = layer.pass.grid.codec) groups = {block, codec->group};
  if (!orders_) groups.clear();
  return Within(layer.pass.input.Label(),
                kernels::Factorise(gram, groups, layer.damping, io.stream));
}

absl::Status Fit::Choose(const BlockLayer& layer, const std::vector<float>& factors, Cache& cache,
                         Choice& choice, Exchange& io) const {
  if (!Searches(layer) && !Compensates(layer)) return absl::OkStatus();
  const Input& weight = layer.pass.input;
  PassData& data = choice.data;
  kernels::WeightMatrix matrix = layer.Matrix(data.held->get(), factors);
  matrix.rule = choice.pass.rule;
  const std::pair key(UnitInput::IdOf(layer.signal.value()), matrix.block_cols);
  if (cache.key != key) {
    cache = {key, {}};
    ASSIGN_OR_RETURN(cache.hessian, HessianOf(layer, io));
  }
  if (matrix.grid.codec != nullptr && !Compensates(layer)) {  // It makes its own search.
    ASSIGN_OR_RETURN(choice.importance, io.stream.UploadArray(cache.hessian.Importance()));
    data.importance = kernels::As<float>(choice.importance);
    return absl::OkStatus();
  }

  // Measured even if they are given, since that finds NaN.
  const kernels::BlockLayout layout = layer.pass.blocking.layout();
  ASSIGN_OR_RETURN(Ranges ranges,
                   Measure(io, weight, {matrix.data, weight.dtype, layout, data.factors}));
  if (data.ranges != nullptr) ranges = *data.ranges;
  kernels::Fitted& fitted = choice.fitted = {std::move(ranges.min), std::move(ranges.max)};
  const bool crosses_rows = choice.outputs && CanCrossRows(layer);
  if (crosses_rows) {
    ASSIGN_OR_RETURN(const kernels::FactoredHessian outputs,
                     choice.outputs->Factorise(output_damping_, io.stream));
    RETURN_IF_ERROR(
        kernels::FitAcrossRows(matrix, cache.hessian, outputs, searches_, fitted, io.stream));
  } else {
    RETURN_IF_ERROR(kernels::Fit(matrix, cache.hessian, searches_, fitted, io.stream));
  }
  choice.ranges = {std::move(fitted.min), std::move(fitted.max)};
  data.ranges = &choice.ranges;
  data.channel_scales = fitted.channel_scales;
  if (!Compensates(layer)) return absl::OkStatus();

  v1::LayerReport& report = plan_->Report(weight.layer);
  report.mutable_output()->set_damping(cache.hessian.damping);
  report.mutable_output()->set_across_rows(crosses_rows);
  if (cache.hessian.damping > layer.damping) {
    report.add_fallbacks(
        absl::StrFormat("damping rose from %g to %g before the Gram matrix could be factorised",
                        layer.damping, cache.hessian.damping));
  }
  if (matrix.grid.codec != nullptr) {
    data.blocks = fitted.blocks;
    return absl::OkStatus();
  }
  data.held = &fitted.values;
  data.factors = {};
  choice.pass.input.dtype = DType::kF32;
  absl::Status finite =
      Measure(io, choice.pass.input, {fitted.values.get(), DType::kF32, layout}).status();
  if (absl::IsInvalidArgument(finite))
    return Invalid("%s overflows F32 under gptq; raise the damping, or remove gptq",
                   weight.Label());
  return finite;
}

}  // namespace quantd::server
