// Two F16 or BF16 values in a word, which the hardware compares and converts together.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "kernels/cuda/packs.cuh"

namespace quantd::kernels::cuda {

template <DType kType>
struct Pairs {
  static constexpr bool kIsHalf = kType == DType::kF16;
  using Pair = std::conditional_t<kIsHalf, __half2, __nv_bfloat162>;

  // These two drop NaN.
  __device__ static uint32_t Min(uint32_t a, uint32_t b) {
    return BitsAs<uint32_t>(__hmin2(BitsAs<Pair>(a), BitsAs<Pair>(b)));
  }
  __device__ static uint32_t Max(uint32_t a, uint32_t b) {
    return BitsAs<uint32_t>(__hmax2(BitsAs<Pair>(a), BitsAs<Pair>(b)));
  }

  __device__ static float2 Widen(uint32_t pair) {
    if constexpr (kIsHalf) return __half22float2(BitsAs<__half2>(pair));
    return {BitsAs<float>(pair << 16), BitsAs<float>(pair & 0xFFFF0000U)};
  }
  __device__ static Pack<float, kWide> Widen(uint4 pack) {
    const float2 a = Widen(pack.x), b = Widen(pack.y), c = Widen(pack.z), d = Widen(pack.w);
    return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
  }

  __device__ static uint32_t Narrow(float low, float high) {
    if constexpr (kIsHalf) return BitsAs<uint32_t>(__floats2half2_rn(low, high));
    return BitsAs<uint32_t>(__floats2bfloat162_rn(low, high));
  }
  __device__ static uint4 Narrow(const Pack<float, kWide>& x) {
    return {Narrow(x.at[0], x.at[1]), Narrow(x.at[2], x.at[3]), Narrow(x.at[4], x.at[5]),
            Narrow(x.at[6], x.at[7])};
  }
};

}  // namespace quantd::kernels::cuda
