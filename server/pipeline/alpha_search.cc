#include "server/pipeline/alpha_search.h"

#include <algorithm>

#include "kernels/base/status.h"
#include "proto/scheme.h"

namespace quantd::server {
namespace {

constexpr int kAlphaSteps = 10;

// Inputs in FP8 lose about the same share of each value, whatever the factors. FP4 has too little
// range for that: a group's largest value takes the bits of the others.
bool HasFp4Inputs(const v1::Rule& rule) {
  return rule.activations().format() == v1::NUMBER_FORMAT_FP4_E2M1;
}

}  // namespace

void AlphaSearch::Reserve(std::span<const BlockLayer> layers, const v1::Rule& rule, Plan& plan) {
  for (const BlockLayer& layer : layers) {
    if (!layer.signal) continue;
    plan.Needs(kernels::GatherOp{});
    plan.Hold(kernels::WeightSample::Bytes(layer.Matrix()));
    plan.Borrow(kernels::WeightSample::Bytes(layer.Matrix()));
    if (!HasFp4Inputs(rule)) continue;
    plan.Hold(kernels::WeightSample::BytesOfInputs(layer.inputs()));
    plan.Borrow(kernels::WeightSample::BytesOfInputs(layer.inputs()));
  }
}

absl::StatusOr<AlphaSearch> AlphaSearch::Prepare(const TransformedUnit& unit, Exchange& io) {
  AlphaSearch search(unit);
  for (size_t i = 0; i < unit.layers.size(); ++i) {
    const BlockLayer& layer = unit.layers[i];
    if (!layer.signal) continue;
    const UnitInput::Id entry = UnitInput::IdOf(*layer.signal);
    ASSIGN_OR_RETURN(
        auto sample,
        kernels::WeightSample::Take(layer.Matrix(unit.weights[i].get(), unit.factors), io.stream));
    search.samples_.emplace_back(entry, std::move(sample));
    if (search.channels_.contains(entry)) continue;
    ASSIGN_OR_RETURN(search.channels_[entry], search.ChannelsOf(layer, io));
    std::ranges::transform(search.signal_, search.channels_[entry].signal, search.signal_.begin(),
                           std::plus());
  }
  return search;
}

absl::StatusOr<AlphaSearch::Channels> AlphaSearch::ChannelsOf(const BlockLayer& layer,
                                                              Exchange& io) const {
  const UnitInput::Found& entry = layer.signal.value();
  Channels channels;
  ASSIGN_OR_RETURN(channels.signal, io.input->Signal(entry));
  // Under GPTQ this is less than the signal, for a channel that others can stand in for.
  ASSIGN_OR_RETURN(const kernels::FactoredHessian hessian, unit_->fit->HessianOf(layer, io));
  const double median = kernels::PositiveMedian(channels.signal);
  for (const float importance : hessian.Importance())
    channels.importance.push_back(median * importance);
  // A Gram matrix that came with the call has no rows or ranges.
  if (unit_->rule->activations().scales() == v1::Activations::SCALES_TENSOR && entry.rows > 0) {
    ASSIGN_OR_RETURN(const std::vector<float> magnitudes,
                     io.input->Magnitudes({&entry, 1}, layer.inputs()));
    for (const double magnitude : magnitudes)
      channels.ceilings.push_back(static_cast<double>(entry.rows) * magnitude * magnitude);
  }
  if (HasFp4Inputs(*unit_->rule)) {
    const v1::Activations& options = unit_->rule->activations();
    ASSIGN_OR_RETURN(const Scheme scheme, Scheme::Of(options));
    const kernels::ScaleRule rule = scheme.RuleFor(DType::kF32, kernels::Blocking::Whole(1));
    ASSIGN_OR_RETURN(channels.inputs,
                     kernels::WeightSample::OfInputs(channels.signal, scheme.grid(), rule,
                                                     options.group_size(), io.stream));
  }
  return channels;
}

absl::StatusOr<double> AlphaSearch::Noise(const std::vector<float>& factors) const {
  const v1::Activations& inputs = unit_->rule->activations();
  const bool has_int8_inputs =
      unit_->rule->has_activations() && inputs.format() <= v1::NUMBER_FORMAT_INT;
  const int64_t group = inputs.group_size() > 0 ? inputs.group_size() : std::ssize(factors);
  double noise = 0;
  for (const auto& [entry, sample] : samples_) {
    const Channels& channels = channels_.at(entry);
    ASSIGN_OR_RETURN(const double of_weights, sample.RoundingNoise(factors, channels.importance));
    noise += of_weights;
    if (has_int8_inputs)
      noise += sample.Int8InputNoise(factors, channels.signal, group, channels.ceilings);
    if (channels.inputs) {
      ASSIGN_OR_RETURN(const double of_inputs, sample.InputNoise(factors, *channels.inputs));
      noise += of_inputs;
    }
  }
  return noise;
}

absl::StatusOr<float> AlphaSearch::Best(FactorsAt factors_at, float otherwise) const {
  if (samples_.empty()) return otherwise;
  int best = 0;
  double least = INFINITY;
  for (int step = 0; step <= kAlphaSteps; ++step) {
    const absl::StatusOr<std::vector<float>> factors =
        factors_at(static_cast<float>(step) / kAlphaSteps);
    if (!factors.ok()) continue;
    ASSIGN_OR_RETURN(const double noise, Noise(*factors));
    if (!(noise < least)) continue;
    least = noise;
    best = step;
  }
  for (v1::LayerReport* report : unit_->reports)
    report->mutable_smoothing()->set_alpha(static_cast<double>(best) / kAlphaSteps);
  return static_cast<float>(best) / kAlphaSteps;
}

}  // namespace quantd::server
