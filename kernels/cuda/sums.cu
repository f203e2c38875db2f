#include "kernels/cuda/sums.cuh"

namespace quantd::kernels::cuda {
namespace {

__global__ void __launch_bounds__(kThreads, kMinResidentBlocks)
    TotalKernel(const ErrorSums* partials, int count, bool add, ErrorSums* total) {
  ErrorSums sums;
  if (add && threadIdx.x == 0) sums = *total;
  for (auto i = static_cast<int>(threadIdx.x); i < count; i += kThreads) sums.Add(partials[i]);
  StoreBlockSums(sums, total);
}

}  // namespace

void AddPartials(Launcher& launcher, const ErrorSums* partials, int count, bool add,
                 ErrorSums* total) {
  launcher.Run(TotalKernel, kThreads, partials, count, add, total);
}

}  // namespace quantd::kernels::cuda
