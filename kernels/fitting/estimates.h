// Quick estimates of a layer's output error, for comparing smoothing factors.
#pragma once

#include <span>
#include <vector>

#include "kernels/fitting/weights.h"

namespace quantd::kernels {

// Evenly spaced rows of a weight. Estimates are of the sum of squared errors in the whole output.
class WeightSample {
 public:
  // `stream` must outlive it.
  static absl::StatusOr<WeightSample> Take(const WeightMatrix& weights, Stream& stream);
  // The memory that it holds. An estimate takes as much again.
  static int64_t Bytes(const WeightMatrix& weights);

  // For rounding the weight, times further `factors`, to nearest. The channels' errors are taken to
  // be independent, and each counts by its `importance`.
  absl::StatusOr<double> RoundingNoise(const std::vector<float>& factors,
                                       std::span<const double> importance) const;

  // For rounding the inputs, once divided by `factors`, to INT8. `signal` is each channel's sum of
  // squares. Each `group` of channels in a row has a scale of its own, unless `ceilings` are given:
  // max x^2 of each channel, times the number of rows.
  double InputNoise(const std::vector<float>& factors, std::span<const double> signal,
                    int64_t group, std::span<const double> ceilings) const;

 private:
  WeightSample(WeightMatrix weights, Stream& stream);

  absl::StatusOr<std::vector<double>> ColumnSquares(const Buffer& matrix) const;

  WeightMatrix weights_;
  Stream* stream_;
  int64_t rows_;
  Buffer values_;
  std::vector<double> squares_;  // Of each column of the whole weight, with its own factors.
};

}  // namespace quantd::kernels
