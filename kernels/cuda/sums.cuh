// Error sums without atomics: each thread block stores its own, and one more
// adds those up. The order is fixed, so the result repeats exactly.
#pragma once

#include "kernels/cuda/grid.cuh"
#include "kernels/cuda/packs.cuh"

namespace quantd::kernels::cuda {

// A sum of squares below this may have lost some to underflow.
inline constexpr float kTinySquare = 1e-30F;

// Adds the signal and noise of the pack at element `index`.
template <int kWidth>
__device__ inline void AddPack(const Pack<float, kWidth>& x, const Pack<float, kWidth>& restored,
                               DType dtype, int64_t index, ErrorSums& sums) {
  float signal = 0, noise = 0, max_error = 0;
  uint32_t any_bits = 0;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    const float error = x.at[i] - restored.at[i];
    signal += x.at[i] * x.at[i];
    noise += error * error;
    max_error = fmaxf(max_error, fabsf(error));
    any_bits |= BitsAs<uint32_t>(x.at[i]);
  }
  // Double is slow on most GPUs, so it is kept for squares that f32 cannot hold,
  // and for finding NaN and infinity.
  if (ErrorSums::RulesOutBad(signal + noise, dtype) &&
      (signal > kTinySquare || (any_bits & ~kSignBit) == 0) &&
      (noise > kTinySquare || max_error == 0)) {
    sums.signal += signal;
    sums.noise += noise;
    sums.max_error = fmaxf(sums.max_error, max_error);
    return;
  }
#pragma unroll
  for (int i = 0; i < kWidth; ++i) sums.AddElement(x.at[i], restored.at[i], dtype, index + i);
}

// Every thread of the block must call it, once.
__device__ inline void StoreBlockSums(ErrorSums sums, ErrorSums* partials) {
  using Words = Pack<unsigned long long, sizeof(ErrorSums) / 8>;
  __shared__ Words warps[kMostThreads / kWarp];
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    sums.Add(BitsAs<ErrorSums>(Map<unsigned long long>(BitsAs<Words>(sums), [=](auto word, int) {
      return __shfl_xor_sync(kAllLanes, word, distance);
    })));
  }
  if (Lane() == 0) warps[Warp()] = BitsAs<Words>(sums);
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (unsigned warp = 1; warp < blockDim.x / kWarp; ++warp)
    sums.Add(BitsAs<ErrorSums>(warps[warp]));
  partials[blockIdx.x] = sums;
}

// Sets `*total` to the sum of the partials, or with `add`, adds that to it.
void AddPartials(Launcher& launcher, const ErrorSums* partials, int count, bool add,
                 ErrorSums* total);

// Starts a kernel whose last parameter takes its partials, and adds them up.
template <class... Parameters, class... Arguments>
void StartWithSums(Launcher& launcher, const cudaLaunchConfig_t& config, bool add, ErrorSums* total,
                   void (*kernel)(Parameters...), Arguments... arguments) {
  auto* partials = launcher.Scratch<ErrorSums>(config.gridDim.x);
  launcher.Start(config, kernel, arguments..., partials);
  AddPartials(launcher, partials, static_cast<int>(config.gridDim.x), add, total);
}

// As StartWithSums, with a thread for each of `items`.
template <class... Parameters, class... Arguments>
void RunWithSums(Launcher& launcher, int64_t items, bool add, ErrorSums* total,
                 void (*kernel)(Parameters...), Arguments... arguments) {
  StartWithSums(launcher, launcher.Fit(kernel, CeilDiv(items, kThreads)), add, total, kernel,
                arguments...);
}

}  // namespace quantd::kernels::cuda
