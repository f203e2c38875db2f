// The launches for a grid that has a block codec.
#pragma once

#include "kernels/cuda/grid.cuh"

namespace quantd::kernels::cuda {

void EncodeBlocks(const QuantizeOp& op, Launcher& launcher);
void DecodeBlocks(const DequantizeOp& op, Launcher& launcher);

}  // namespace quantd::kernels::cuda
