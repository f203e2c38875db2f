// Narrow floats, worked out from their definitions without the code under test.
#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

namespace quantd::testing {

struct FloatTable {
  // `codes` is how many non-negative finite values there are.
  FloatTable(int mantissa_bits, int bias, uint32_t codes, uint32_t sign_bit, bool has_infinity)
      : sign(sign_bit), overflows(has_infinity) {
    for (uint32_t code = 0; code <= codes; ++code) {
      const int exponent = static_cast<int>(code >> mantissa_bits);
      const double fraction = std::ldexp(code % (1U << mantissa_bits), -mantissa_bits);
      values.push_back(exponent == 0 ? std::ldexp(fraction, 1 - bias)
                                     : std::ldexp(1 + fraction, exponent - bias));
    }
  }

  // The code of a magnitude that is at least values[below], and less than the next.
  uint32_t Nearest(double magnitude, uint32_t below) const {
    const auto last = static_cast<uint32_t>(values.size() - (overflows ? 1 : 2));
    if (below >= last) return last;
    const double middle = (values[below] + values[below + 1]) / 2;
    return magnitude < middle || (magnitude == middle && below % 2 == 0) ? below : below + 1;
  }

  struct Probe {
    float x;
    uint32_t code;
  };
  // Every value, every tie, and the f32 on each side of both, with both signs.
  std::vector<Probe> Probes() const {
    std::vector<Probe> probes;
    for (uint32_t below = 0; below + 1 < values.size(); ++below) {
      const auto value = static_cast<float>(values[below]);
      const auto tie = static_cast<float>((values[below] + values[below + 1]) / 2);
      const float top = values[below + 1] > 3.4e38
                            ? 3.4e38F
                            : std::nextafter(static_cast<float>(values[below + 1]), 0.0F);
      for (const float x : {value, std::nextafter(value, INFINITY), std::nextafter(tie, 0.0F), tie,
                            std::nextafter(tie, INFINITY), top}) {
        probes.push_back({x, Nearest(x, below)});
        probes.push_back({-x, Nearest(x, below) | sign});
      }
    }
    return probes;
  }

  std::vector<double> values;  // With one more, where the next value would be.
  uint32_t sign;
  bool overflows;
};

inline FloatTable F16Table() { return {10, 15, 0x7C00, 0x8000, true}; }
inline FloatTable BF16Table() { return {7, 127, 0x7F80, 0x8000, true}; }
inline FloatTable E4M3Table() { return {3, 7, 0x7F, 0x80, false}; }
inline FloatTable E2M1Table() { return {1, 1, 8, 8, false}; }

}  // namespace quantd::testing
