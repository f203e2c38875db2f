// Coarse lower bounds on values, a byte for each.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <span>

namespace quantd::kernels {

// What each code stands for. A float's bits are nearly its logarithm, so equal steps in them are
// equal ratios. Most steps are fine ones, among the usual values; coarse ones reach the outliers.
struct Levels {
  static constexpr int32_t kFirstPositive = 2;  // After -infinity and zero.
  static constexpr int32_t kFineSteps = 192;
  static constexpr int32_t kCoarseSteps = 255 - kFirstPositive - kFineSteps;

  float operator[](uint8_t code) const {
    if (code < kFirstPositive) return code == 0 ? -INFINITY : 0;
    const int32_t steps = code - kFirstPositive;
    const int32_t fine = std::clamp(steps - coarse_steps_below, 0, kFineSteps);
    return std::bit_cast<float>(lowest + fine * fine_step + (steps - fine) * coarse_step);
  }

  uint32_t lowest = 0;
  uint32_t fine_step = 0;
  uint32_t coarse_step = 0;
  int32_t coarse_steps_below = 0;
};

// Writes the indices of the values that, times `sign`, are above the level of their code. Returns
// their number. `indices` has room for all.
size_t FindAboveLevels(std::span<const float> values, float sign, const uint8_t* codes,
                       Levels levels, uint32_t* indices);

}  // namespace quantd::kernels
