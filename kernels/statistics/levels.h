// Coarse lower bounds on values, a byte for each.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <span>

namespace quantd::kernels {

// What each code stands for. A float's bits are nearly its logarithm, so equal steps in them are
// equal ratios.
struct Levels {
  static constexpr uint32_t kFirstPositive = 2;  // After -infinity and zero.

  float operator[](uint8_t code) const {
    if (code < kFirstPositive) return code == 0 ? -INFINITY : 0;
    return std::bit_cast<float>(lowest + (code - kFirstPositive) * step);
  }

  uint32_t lowest = 0;
  uint32_t step = 0;
};

// Writes the indices of the values that, times `sign`, are above the level of their code. Returns
// their number. `indices` has room for all.
size_t FindAboveLevels(std::span<const float> values, float sign, const uint8_t* codes,
                       Levels levels, uint32_t* indices);

}  // namespace quantd::kernels
