// A unit goes through the stages in this order: transforms, static activation scales, and then for
// each layer fit, pass and measurement.
#include <algorithm>

#include "kernels/base/status.h"
#include "proto/scheme.h"
#include "proto/units.h"
#include "server/methods/methods.h"
#include "server/pipeline/activations.h"
#include "server/pipeline/alpha_search.h"
#include "server/pipeline/measure.h"
#include "server/pipeline/transforms.h"

namespace quantd::server {
namespace {

class PerBlockJob {
 public:
  PerBlockJob(const MethodRequest& request, Scheme scheme)
      : plan_(&request.plan), session_(&request.session), scheme_(std::move(scheme)) {}

  absl::Status Prepare(const MethodRequest& request) {
    const bool across_rows = request.rule.rounding().gptq().across_rows();
    output_grams_.resize(request.targets.size());
    for (size_t i = 0; across_rows && i < request.targets.size(); ++i) {
      ASSIGN_OR_RETURN(output_grams_[i], OutputGram::Take(request.targets[i], *plan_));
    }
    ASSIGN_OR_RETURN(transforms_, Transforms::OfRule(request));
    if (request.rule.has_activations()) {
      ASSIGN_OR_RETURN(activations_, ActivationScales::Create(request));
    }
    for (const v1::Consumer& target : request.targets) RETURN_IF_ERROR(AddLayer(request, target));
    if (activations_) RETURN_IF_ERROR(activations_->CheckObserved(request));
    ASSIGN_OR_RETURN(fit_, Fit::Create(request, scheme_, layers_));
    for (size_t i = 0; i < layers_.size(); ++i)
      extras_[i].measurement =
          Measurement::Create(request, layers_[i], fit_.Compensates(layers_[i]));
    Reserve();
    return absl::OkStatus();
  }

  absl::Status operator()(Exchange& io) const {
    const size_t count = layers_.size();
    Transforms::Result transformed;
    std::vector<kernels::Buffer> held(count);
    std::vector<Ranges> observed(count);
    std::vector<PassData> data(count);
    std::vector<std::optional<OutputGram>> output_grams = output_grams_;
    for (std::optional<OutputGram>& gram : output_grams) {
      if (gram) RETURN_IF_ERROR(gram->Receive(io));
    }
    if (transforms_) {
      ASSIGN_OR_RETURN(transformed, transforms_->Run(io, layers_, &fit_));
    }
    if (activations_) RETURN_IF_ERROR(activations_->Run(io));
    for (size_t i = 0; i < count; ++i) {
      if (transforms_) data[i] = transformed.weights[i].pass_data();
      if (const auto& entry = extras_[i].observed) {
        ASSIGN_OR_RETURN(Statistics statistics, session_->Load(*entry));
        observed[i] = {std::move(statistics.block_min), std::move(statistics.block_max)};
        data[i].ranges = &observed[i];
      }
      if (HoldsUnit()) {
        ASSIGN_OR_RETURN(held[i], Receive(io, layers_[i].pass.input));
        data[i].held = &held[i];
      }
    }
    Ranges unit;
    if (MeasuresUnit()) {
      ASSIGN_OR_RETURN(unit, UnitRange(data, io));
    }
    Fit::Cache hessians;
    for (size_t i = 0; i < count; ++i) {
      if (SharesScale()) data[i].ranges = &unit;
      Pass pass = layers_[i].pass;
      if (scheme_.has_global_scale()) {
        pass.rule.global_scale = scheme_.GlobalScale(unit.Magnitude());
        RETURN_IF_ERROR(SendFloats(io, extras_[i].global_scale, {&pass.rule.global_scale, 1}));
      }
      RETURN_IF_ERROR(QuantizeLayer(i, pass, data[i], std::move(output_grams[i]),
                                    transformed.forward, hessians, io));
    }
    return absl::OkStatus();
  }

 private:
  // What the job alone knows of a layer.
  struct Extras {
    std::optional<Snapshot::Found> observed = {};  // If its ranges come from the session.
    Output global_scale = kNoOutput;
    Measurement measurement = {};
  };

  bool SharesScale() const { return layers_.size() > 1 && scheme_.is_per_tensor(); }
  // Whether some scale depends on the range of the whole unit.
  bool MeasuresUnit() const { return SharesScale() || scheme_.has_global_scale(); }
  // Inputs arrive in order, so if one layer must be held to be measured, all are.
  bool HoldsUnit() const {
    return !transforms_ && MeasuresUnit() &&
           std::ranges::any_of(extras_, [](const Extras& each) { return !each.observed; });
  }
  // Whether a stage besides the pass reads the weight.
  bool IsReadAgain(size_t index) const {
    return fit_.Searches(layers_[index]) || extras_[index].measurement.is_needed();
  }

  absl::Status AddLayer(const MethodRequest& request, const v1::Consumer& target) {
    const size_t index = layers_.size();
    const int input_axis = wire::InputAxis(target);
    ASSIGN_OR_RETURN(const Input weight, transforms_ ? transforms_->targets()[index].weight
                                                     : plan_->TakeFloats(target.layer(), "weight"));
    ASSIGN_OR_RETURN(const kernels::Blocking blocking,
                     Within(weight.Label(), scheme_.BlockingOf(weight.shape, input_axis)));
    if (transforms_ && blocking.layout().rows != weight.shape[0]) {
      return Invalid(
          "%s: blocks of %s in shape %s cannot be smoothed; let them cover the last axes whole",
          weight.Label(), ShapeString(blocking.block()), ShapeString(weight.shape));
    }
    Pass pass{weight, blocking, scheme_.grid(), scheme_.RuleFor(weight.dtype, blocking)};
    Extras extras;
    plan_->Report(weight.layer).mutable_per_block()->set_blocks(blocking.blocks());
    if (!scheme_.is_codec()) {
      ASSIGN_OR_RETURN(extras.observed, FindObserved(pass, transforms_ || target.rescaled()));
    }
    // In the order of Scheme::Part.
    Output* const outputs[] = {&pass.codes,       &pass.scales,         &pass.zero_points,
                               &pass.multipliers, &pass.channel_scales, &extras.global_scale};
    for (const auto& [part, role, dtype, shape] : scheme_.OutputsOf(weight.dtype, blocking))
      *outputs[static_cast<int>(part)] = plan_->AddOutput(weight.layer, role, dtype, shape);

    v1::Encoding& encoding = plan_->AddEncoding(weight);
    scheme_.Describe(blocking, encoding);
    if (target.has_input_axis()) encoding.set_input_axis(input_axis);
    if (transforms_) transforms_->Describe(index, encoding);
    if (activations_) RETURN_IF_ERROR(activations_->Add(request, weight, input_axis, encoding));
    layers_.push_back({std::move(pass), input_axis == 0});
    extras_.push_back(std::move(extras));
    return absl::OkStatus();
  }

  // The session's ranges of the weight's own blocks, if it has some that still apply.
  absl::StatusOr<std::optional<Snapshot::Found>> FindObserved(const Pass& pass, bool smoothed) {
    const Input& weight = pass.input;
    v1::LayerReport& report = plan_->Report(weight.layer);
    ASSIGN_OR_RETURN(auto found, session_->Find(weight.layer, v1::EntryKey::ROLE_WEIGHT));
    if (!found || found->spec.block_shape.empty()) return std::nullopt;
    if (found->spec.tensor_shape != weight.shape) {
      return Unready(
          "%s has shape %s, but the session observed %s; delete those statistics, or use "
          "another session",
          weight.Label(), ShapeString(weight.shape), ShapeString(found->spec.tensor_shape));
    }
    if (smoothed || found->spec.block_shape != pass.blocking.block()) {
      report.add_fallbacks(
          absl::StrFormat("ranges come from the weight: the session's are for %sblocks of %s",
                          smoothed ? "unsmoothed " : "", ShapeString(found->spec.block_shape)));
      return std::nullopt;
    }
    NoteObserved(*found, report);
    report.mutable_per_block()->set_observed_ranges(true);
    return found;
  }

  void Reserve() const {
    const bool searches_alpha = transforms_ && transforms_->searches_alpha();
    if (searches_alpha) AlphaSearch::Reserve(layers_, *plan_);
    const bool holds_all = HoldsUnit() || transforms_;
    // Layers take their turns, but one's statistics and Hessian stay until the next needs others.
    int64_t statistics = 0, loading = 0, stages = 0, hessian = 0;
    for (size_t i = 0; i < layers_.size(); ++i) {
      const BlockLayer& layer = layers_[i];
      const auto& [observed, global_scale, measurement] = extras_[i];
      if (HoldsUnit()) plan_->Hold(layer.pass.input.bytes);
      if (observed) plan_->Hold(3 * observed->spec.bytes());
      layer.pass.Reserve(*plan_, observed.has_value(), holds_all || IsReadAgain(i));
      const std::optional<UnitInput::Found>& entry = layer.gram ? layer.gram : layer.signal;
      if (entry && (IsReadAgain(i) || searches_alpha)) {
        statistics = std::max(statistics, UnitInput::DeviceBytes(*entry));
        loading = std::max(loading, UnitInput::LoadingBytes(*entry));
      }
      if (fit_.Compensates(layer))
        hessian = std::max(hessian, kernels::FactoriseBytes(layer.inputs()));
      const int64_t weight = !holds_all && IsReadAgain(i) ? layer.pass.input.bytes : 0;
      stages = std::max(stages, weight + std::max(fit_.Reserve(layer, output_grams_[i], *plan_),
                                                  measurement.Reserve(layer, *plan_)));
    }
    plan_->Hold(statistics + hessian + stages);
    // Statistics are read before they are factorised.
    plan_->Hold(std::max<int64_t>(0, loading - statistics - hessian), Memory::kHost);
  }

  // One range over all the layers.
  absl::StatusOr<Ranges> UnitRange(const std::vector<PassData>& data, Exchange& io) const {
    Ranges unit{{INFINITY}, {-INFINITY}};
    for (size_t i = 0; i < layers_.size(); ++i) {
      const Input& weight = layers_[i].pass.input;
      Ranges measured;
      if (data[i].ranges == nullptr) {
        kernels::BlockLayout whole = layers_[i].pass.blocking.layout();
        whole.block_cols = whole.cols;
        whole.block_rows = 1;
        ASSIGN_OR_RETURN(
            measured,
            Measure(io, weight, {data[i].held->get(), weight.dtype, whole, data[i].factors}));
      }
      const Ranges& ranges = data[i].ranges != nullptr ? *data[i].ranges : measured;
      unit.min[0] = std::min(unit.min[0], std::ranges::min(ranges.min));
      unit.max[0] = std::max(unit.max[0], std::ranges::max(ranges.max));
    }
    return unit;
  }

  absl::Status QuantizeLayer(size_t index, const Pass& pass, PassData data,
                             std::optional<OutputGram> outputs, const std::vector<float>& factors,
                             Fit::Cache& hessians, Exchange& io) const {
    const BlockLayer& layer = layers_[index];
    const Measurement& measurement = extras_[index].measurement;
    kernels::Buffer received;
    if (data.held == nullptr && IsReadAgain(index)) {
      ASSIGN_OR_RETURN(received, Receive(io, pass.input));
      data.held = &received;
    }
    Measurement::Sent sent;
    kernels::ErrorSums sums;
    {
      Fit::Choice choice{pass, data, std::move(outputs)};
      RETURN_IF_ERROR(fit_.Choose(layer, factors, hessians, choice, io));
      Exchange recording = measurement.Recording(pass, io, sent);
      ASSIGN_OR_RETURN(sums, RunPass(choice.pass, choice.data, recording));
    }
    v1::LayerReport& report = plan_->Report(pass.input.layer);
    RETURN_IF_ERROR(measurement.Run(layer, pass, data, std::move(sent), sums, report, io));
    AddFigures(pass.input, sums, report);
    report.mutable_per_block()->set_zeroed_blocks(sums.degenerate_blocks);
    if (sums.degenerate_blocks > 0) {
      report.add_fallbacks(
          absl::StrFormat("%d of %d blocks were zeroed by truncating their scales; scale_rounding "
                          "\"nearest\" keeps them",
                          sums.degenerate_blocks, pass.blocking.blocks()));
    }
    return absl::OkStatus();
  }

  Plan* plan_;
  Snapshot* session_;
  Scheme scheme_;
  std::optional<Transforms> transforms_;
  std::optional<ActivationScales> activations_;
  Fit fit_;
  std::vector<BlockLayer> layers_;
  // For each of those.
  std::vector<Extras> extras_;
  std::vector<std::optional<OutputGram>> output_grams_;
};

}  // namespace

absl::StatusOr<Job> PlanPerBlock(const MethodRequest& request) {
  ASSIGN_OR_RETURN(Scheme scheme,
                   Within(request.Label(), Scheme::Of(request.rule.method().per_block())));
  PerBlockJob job(request, std::move(scheme));
  RETURN_IF_ERROR(job.Prepare(request));
  return job;
}

}  // namespace quantd::server
