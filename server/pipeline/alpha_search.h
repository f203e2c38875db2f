// Chooses a transform's exponent, in tenths, for the least estimated error in the unit's outputs.
#pragma once

#include <map>
#include <vector>

#include "kernels/fitting/estimates.h"
#include "server/pipeline/transform.h"

namespace quantd::server {

class AlphaSearch {
 public:
  // Tells the plan what a search over those layers takes.
  static void Reserve(std::span<const BlockLayer> layers, Plan& plan);
  // Samples the weights that have a `signal`. `unit` must outlive the search.
  static absl::StatusOr<AlphaSearch> Prepare(const TransformedUnit& unit, Exchange& io);

  // Each input channel's sum of squares, over all the unit's entries.
  const std::vector<double>& signal() const { return signal_; }

  // An error rules that alpha out.
  using FactorsAt = absl::FunctionRef<absl::StatusOr<std::vector<float>>(float alpha)>;
  // Notes the best in the reports. With no weight to go by, it is `otherwise`.
  absl::StatusOr<float> Best(FactorsAt factors_at, float otherwise) const;

 private:
  // Of one entry's channels.
  struct Channels {
    std::vector<double> signal;
    std::vector<double> importance = {};
    std::vector<double> ceilings = {};  // Only for a static scale.
  };

  explicit AlphaSearch(const TransformedUnit& unit) : unit_(&unit), signal_(unit.factors.size()) {}

  absl::StatusOr<Channels> ChannelsOf(const BlockLayer& layer, Exchange& io) const;
  absl::StatusOr<double> Noise(const std::vector<float>& factors) const;

  const TransformedUnit* unit_;
  std::vector<double> signal_;
  std::map<UnitInput::Id, Channels> channels_;
  std::vector<std::pair<UnitInput::Id, kernels::WeightSample>> samples_;
};

}  // namespace quantd::server
