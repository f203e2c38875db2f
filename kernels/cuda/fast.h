// Kernels for what the presets do to real models, whose types are settled when they are compiled.
// They give the general kernels' bytes in far fewer instructions.
#pragma once

#include "kernels/cuda/grid.cuh"

namespace quantd::kernels::cuda {

// Each returns false, and starts nothing, if it has no kernel for the operation. The operation must
// fit wide packs.

// `scales` has each block's scale and zero point, whose sums are then added to. If it is null, the
// kernel measures and stores them.
bool LaunchFast(const QuantizeOp& op, const float2* scales, Launcher& launcher);
bool LaunchFast(const DequantizeOp& op, Launcher& launcher);

// Packs are counted in 32 bits, with room to step past the end.
inline constexpr int64_t kMostFastElements = int64_t{1} << 31;

}  // namespace quantd::kernels::cuda
