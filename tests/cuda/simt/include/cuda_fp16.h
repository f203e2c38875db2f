// Conversions from the formats' definition, so that they share nothing with the project's.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace simt {

// A float of 16 bits, of which that many are its fraction.
template <int kFractionBits>
struct Float16 {
  static constexpr int kOne = 1 << kFractionBits;
  static constexpr int kInfinity = 0x8000 - kOne;
  static constexpr int kBias = kInfinity / kOne / 2;

  uint16_t bits;

  float value() const {
    const int digits = bits & 0x7FFF, exponent = std::max(digits / kOne, 1);
    const auto significand = static_cast<float>(digits - (exponent - 1) * kOne);
    const float magnitude = digits > kInfinity ? NAN
                            : digits == kInfinity
                                ? INFINITY
                                : std::ldexp(significand, exponent - kBias - kFractionBits);
    return bits >> 15 ? -magnitude : magnitude;
  }

  static Float16 Nearest(float x) {
    if (std::isnan(x)) return {0x7FFF};
    const int exponent = std::clamp(std::ilogb(x), 1 - kBias, kBias);
    const float steps = std::nearbyint(std::ldexp(std::abs(x), kFractionBits - exponent));
    const float digits = std::min<float>(steps + (exponent + kBias - 1) * kOne, kInfinity);
    return {static_cast<uint16_t>(static_cast<int>(digits) | (std::signbit(x) ? 0x8000 : 0))};
  }
};

template <class Half>
struct Pair {
  Half x, y;
};

// The lesser, or with a `sign` of -1 the greater; NaN only if both are.
template <class Half>
Half Least(Half a, Half b, float sign) {
  return std::isnan(a.value()) || sign * b.value() < sign * a.value() ? b : a;
}

}  // namespace simt

// NOLINTBEGIN: the names are CUDA's.
using __half = simt::Float16<10>;
using __half2 = simt::Pair<__half>;

inline __half __ushort_as_half(uint16_t bits) { return {bits}; }
inline float __half2float(__half half) { return half.value(); }
inline float2 __half22float2(__half2 pair) { return {pair.x.value(), pair.y.value()}; }
inline __half2 __floats2half2_rn(float x, float y) {
  return {__half::Nearest(x), __half::Nearest(y)};
}

template <class Half>
simt::Pair<Half> __hmin2(simt::Pair<Half> a, simt::Pair<Half> b) {
  return {Least(a.x, b.x, 1), Least(a.y, b.y, 1)};
}
template <class Half>
simt::Pair<Half> __hmax2(simt::Pair<Half> a, simt::Pair<Half> b) {
  return {Least(a.x, b.x, -1), Least(a.y, b.y, -1)};
}
// NOLINTEND
