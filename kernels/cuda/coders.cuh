// Encode's rounding for a pack of 8, in few instructions. A coder is made for a block's zero point.
// Its Round takes finite values in steps of the scale, replaces each by the one that it rounds to,
// and returns the codes as they are stored.
#pragma once

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
#include <cuda_fp8.h>
#endif

#include "kernels/cuda/pairs.cuh"

namespace quantd::kernels::cuda {

template <int kBits>
using PackedCodes = Pack<uint32_t, kBits / 4>;

template <int kCodeBits>
class IntegerCoder {
 public:
  static constexpr Coding kCoding = Coding::kInteger;
  static constexpr int kBits = kCodeBits;
  static constexpr float kMostSteps = INFINITY;  // That Round may be given.

  __device__ IntegerCoder(const Grid& grid, float zero_point)
      : lowest_(kRounder + grid.min - zero_point),
        highest_(kRounder + grid.max - zero_point),
        flips_(grid.min < 0 ? kOnes << (kBits - 1) : 0),
        start_(flips_ +
               kOnes * (BitsAs<uint32_t>(kRounder + zero_point) - 2 * BitsAs<uint32_t>(kRounder))) {
  }

  // A word is a sum of whole floats' bits, each shifted to its code's place. `start_` takes out
  // their exponents, and moves every code to where it is not negative, so none borrows from
  // another.
  __device__ PackedCodes<kBits> Round(Pack<float, kWide>& steps, float& clipped) const {
    PackedCodes<kBits> codes =
        Map<uint32_t>(PackedCodes<kBits>{}, [&](auto, int) { return start_; });
#pragma unroll
    for (int i = 0; i < kWide; ++i) {
      const float rounded = steps.at[i] + kRounder;
      const float code = fminf(fmaxf(rounded, lowest_), highest_);
      clipped += code != rounded ? 1.0F : 0.0F;
      codes.at[i * kBits / 32] += BitsAs<uint32_t>(code) << (i * kBits % 32);
      steps.at[i] = code - kRounder;
    }
    return Map<uint32_t>(codes, [&](uint32_t word, int) { return word ^ flips_; });
  }

 private:
  // Its last place is 1, so adding it rounds to even, and leaves the integer in the low bits.
  static constexpr float kRounder = 0x1.8p23F;
  static constexpr uint32_t kOnes = ~0U / ((1U << kBits) - 1);  // A 1 in each code of a word.

  float lowest_;
  float highest_;
  uint32_t flips_;
  uint32_t start_;
};

struct E4M3Coder {
  static constexpr Coding kCoding = Coding::kFloat;
  static constexpr int kBits = 8;
  static constexpr float kMostSteps = INFINITY;

  __device__ E4M3Coder(const Grid& /*grid*/, float /*zero_point*/) {}

  __device__ static uint32_t RoundPair(float& low, float& high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    const auto codes = __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
    const float2 values = __half22float2(__nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3));
    low = values.x;
    high = values.y;
    return codes;
#else
    const RoundedFloat first = RoundToMiniFloat(low, E4M3());
    const RoundedFloat second = RoundToMiniFloat(high, E4M3());
    low = first.value;
    high = second.value;
    return first.code | second.code << 8;
#endif
  }

  __device__ PackedCodes<kBits> Round(Pack<float, kWide>& steps, float& clipped) const {
    PackedCodes<kBits> codes = {};
#pragma unroll
    for (const float each : steps.at) clipped += fabsf(each) > E4M3().overflow ? 1.0F : 0.0F;
#pragma unroll
    for (int i = 0; i < kWide; i += 2)
      codes.at[i / 4] |= RoundPair(steps.at[i], steps.at[i + 1]) << (i % 4 * 8);
    return codes;
  }
};

// It neither clamps nor counts, since a scale from a block's own range hardly ever clips.
struct E2M1Coder {
  static constexpr Coding kCoding = Coding::kFloat;
  static constexpr int kBits = 4;
  static constexpr float kMostSteps = 6.99F;

  __device__ E2M1Coder(const Grid& /*grid*/, float /*zero_point*/) {}

  __device__ PackedCodes<kBits> Round(Pack<float, kWide>& steps, float& /*clipped*/) const {
    uint32_t tops = 0, digits = 0;
#pragma unroll
    for (int i = kWide - 1; i >= 0; --i) {
      const auto bits = BitsAs<uint32_t>(steps.at[i]);
      tops = tops << 4 | bits >> 28;
      // The last place of the sum is half of the binade, which is one step of the format.
      const float binade = fmaxf(BitsAs<float>(bits & kExponentBits), 1);
      steps.at[i] = fmaf(binade, -0x1.8p22F, fmaf(binade, 0x1.8p22F, steps.at[i]));
      // Scaled so that its subnormals are F32's, a value has its code in bits 22 to 24.
      const auto code = BitsAs<uint32_t>(fabsf(steps.at[i]) * 0x1p-126F);
      digits += 4 * i < 22 ? code >> (22 - 4 * i) : code << (4 * i - 22);
    }
    return {{digits | (tops & 0x88888888U)}};
  }
};

}  // namespace quantd::kernels::cuda
