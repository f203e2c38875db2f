// Starts the kernels of each operation. Nothing here waits for the device.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <functional>

#include "kernels/fitting/ops.h"
#include "kernels/ops.h"

namespace quantd::kernels::cuda {

// Where kernels are launched, and what they may count on there.
struct Queue {
  cudaStream_t stream = nullptr;
  int multiprocessors = 1;
  int max_shared_bytes = 0;  // For one thread block.
  // Device memory that lasts until the operation has run; null if there is none.
  std::function<void*(int64_t bytes)> scratch;
};

// The most scratch memory that an operation takes, besides 20 bytes for each block.
inline constexpr int64_t kScratchBytes = int64_t{32} << 20;

cudaError_t Launch(const RangeOp& op, const Queue& queue);
cudaError_t Launch(const MomentsOp& op, const Queue& queue);
cudaError_t Launch(const HistogramOp& op, const Queue& queue);
cudaError_t Launch(const QuantizeOp& op, const Queue& queue);
cudaError_t Launch(const DequantizeOp& op, const Queue& queue);
cudaError_t Launch(const AdjustOp& op, const Queue& queue);

cudaError_t Launch(const GatherOp& op, const Queue& queue);
cudaError_t Launch(const DifferenceOp& op, const Queue& queue);
cudaError_t Launch(const DotOp& op, const Queue& queue);
cudaError_t Launch(const AddRowsOp& op, const Queue& queue);
cudaError_t Launch(const GramRowsOp& op, const Queue& queue);
cudaError_t Launch(const HessianOp& op, const Queue& queue);
cudaError_t Launch(const UnitFactorOp& op, const Queue& queue);
cudaError_t Launch(const ScalesOp& op, const Queue& queue);
cudaError_t Launch(const RoundColumnsOp& op, const Queue& queue);
cudaError_t Launch(const SearchScalesOp& op, const Queue& queue);
cudaError_t Launch(const EncodeColumnsOp& op, const Queue& queue);

}  // namespace quantd::kernels::cuda
