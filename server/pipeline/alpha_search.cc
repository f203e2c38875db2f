#include "server/pipeline/alpha_search.h"

#include <algorithm>

#include "kernels/base/status.h"

namespace quantd::server {
namespace {

constexpr int kAlphaSteps = 10;

}  // namespace

void AlphaSearch::Reserve(std::span<const BlockLayer> layers, Plan& plan) {
  for (const BlockLayer& layer : layers) {
    if (!layer.signal) continue;
    plan.Needs(kernels::GatherOp{});
    plan.Hold(kernels::WeightSample::Bytes(layer.Matrix()));
    plan.Borrow(kernels::WeightSample::Bytes(layer.Matrix()));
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
  return channels;
}

absl::StatusOr<double> AlphaSearch::Noise(const std::vector<float>& factors) const {
  const v1::Activations& inputs = unit_->rule->activations();
  // Inputs in a float format lose about the same share of each value, whatever the factors.
  const bool rounds_inputs =
      unit_->rule->has_activations() && inputs.format() <= v1::NUMBER_FORMAT_INT;
  const int64_t group = inputs.group_size() > 0 ? inputs.group_size() : std::ssize(factors);
  double noise = 0;
  for (const auto& [entry, sample] : samples_) {
    const Channels& channels = channels_.at(entry);
    ASSIGN_OR_RETURN(const double of_weights, sample.RoundingNoise(factors, channels.importance));
    noise += of_weights;
    if (rounds_inputs)
      noise += sample.InputNoise(factors, channels.signal, group, channels.ceilings);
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
