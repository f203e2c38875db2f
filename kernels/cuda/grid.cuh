// Grids that fit the device, and reductions over their threads.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>

#include "kernels/cuda/launch.h"

namespace quantd::kernels::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kThreads = 256;       // In a thread block, as a rule,
inline constexpr int kMostThreads = 1024;  // and at most. That many have 64 registers each.
// Left to aim for more on a multiprocessor, the compiler spills registers.
inline constexpr int kMinResidentBlocks = 2;
inline constexpr int kWarps = kThreads / kWarp;
inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;

__host__ __device__ inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

__device__ inline int Lane() { return static_cast<int>(threadIdx.x % kWarp); }
__device__ inline int Warp() { return static_cast<int>(threadIdx.x / kWarp); }
__device__ inline int64_t GridThread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ inline int64_t GridThreads() { return int64_t{gridDim.x} * blockDim.x; }

// Combines `value` over each aligned group of `lanes`, a power of two. Every lane
// of the warp must call it. `combine` must commute, so that all get the same result.
template <class T, class Combine>
__device__ inline T ReduceLanes(T value, int lanes, const Combine& combine) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Launches kernels, and keeps the first error.
class Launcher {
 public:
  explicit Launcher(const Queue& queue) : queue_(queue) {}

  const Queue& queue() const { return queue_; }
  cudaError_t error() const { return error_; }
  void Note(cudaError_t error) {
    if (error_ == cudaSuccess) error_ = error;
  }

  template <class T>
  T* Scratch(int64_t count) {
    void* memory = error_ == cudaSuccess ? queue_.scratch(count * int64_t{sizeof(T)}) : nullptr;
    if (memory == nullptr) Note(cudaErrorMemoryAllocation);
    return static_cast<T*>(memory);
  }

  // A grid of up to `blocks` thread blocks, but no more than the device runs at
  // once: kernels stride over the rest.
  template <class... Parameters>
  cudaLaunchConfig_t Fit(void (*kernel)(Parameters...), int64_t blocks, int threads = kThreads,
                         size_t shared_bytes = 0) {
    int resident = 1;
    Note(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, threads, shared_bytes));
    const int64_t most = int64_t{std::max(resident, 1)} * queue_.multiprocessors;
    return {dim3(static_cast<unsigned>(std::min(blocks, most))),
            dim3(threads),
            shared_bytes,
            queue_.stream,
            nullptr,
            0};
  }

  template <class... Parameters, class... Arguments>
  void Start(const cudaLaunchConfig_t& config, void (*kernel)(Parameters...),
             Arguments... arguments) {
    if (error_ == cudaSuccess) Note(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

  // Starts `kernel` with a thread for each of `items`, as far as they fit.
  template <class... Parameters, class... Arguments>
  void Run(void (*kernel)(Parameters...), int64_t items, Arguments... arguments) {
    Start(Fit(kernel, CeilDiv(items, kThreads)), kernel, arguments...);
  }

 private:
  const Queue& queue_;
  cudaError_t error_ = cudaSuccess;
};

}  // namespace quantd::kernels::cuda
