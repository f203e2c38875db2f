#pragma once

#include <cmath>
#include <cstdint>

// NOLINTBEGIN: the names are CUDA's.
struct __half {
  uint16_t bits;
};

inline __half __ushort_as_half(uint16_t bits) { return {bits}; }

// From the definition, so that it shares nothing with the project's conversions.
inline float __half2float(__half half) {
  const int exponent = (half.bits >> 10) & 31;
  const int fraction = half.bits & 1023;
  const float magnitude = exponent == 31 ? (fraction == 0 ? INFINITY : NAN)
                          : exponent == 0
                              ? std::ldexp(static_cast<float>(fraction), -24)
                              : std::ldexp(static_cast<float>(1024 + fraction), exponent - 25);
  return half.bits >> 15 ? -magnitude : magnitude;
}
// NOLINTEND
