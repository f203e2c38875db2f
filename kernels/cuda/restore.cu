// The operations that write floats: dequantizing, rescaling and clipping.
#include "kernels/cuda/block_codecs.h"
#include "kernels/cuda/fast.h"
#include "kernels/cuda/sums.cuh"

namespace quantd::kernels::cuda {
namespace {

// The scale and zero point of a block.
__device__ float2 StoredScale(const DequantizeOp& op, int64_t block) {
  float2 scale = {};
  if (op.scales != nullptr) {
    scale.x = ScaleValue(LoadRaw<1>(op.scales, BitsOf(op.scale_type), block).low.x, op.scale_type,
                         op.global_scale);
  }
  if (op.zero_points != nullptr) {
    scale.y = ZeroPointValue(LoadRaw<1>(op.zero_points, BitsOf(op.grid.storage), block).low.x,
                             op.grid.storage);
  }
  return scale;
}

// A pack lies in one block.
template <int kWidth>
__global__ void __launch_bounds__(kThreads, kMinResidentBlocks)
    DequantizeKernel(const __grid_constant__ DequantizeOp op, ErrorSums* partials) {
  const BlockLayout& layout = op.layout;
  const int bits = BitsOf(op.grid);
  ErrorSums sums;
  for (int64_t index = GridThread() * kWidth; index < layout.rows * layout.cols;
       index += GridThreads() * kWidth) {
    const auto codes = Unpack<kWidth>(LoadRaw<kWidth>(op.codes, bits, index), bits);
    const Place place = PlaceOf(index, layout.cols);
    const float2 scale = StoredScale(op, BlockAt(layout, place));
    const auto values = Map<float>(
        codes, [&](uint32_t code, int) { return Decode(code, scale.x, scale.y, op.grid); });
    const auto stored = StoreFloats(Scaled(values, op.factors.inverse, op.factors.per_row, place),
                                    op.values, op.dtype, index);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (!IsFinite(stored.at[i]) && index + i < sums.first_bad_output)
        sums.first_bad_output = index + i;
    }
  }
  StoreBlockSums(sums, partials);
}

template <int kWidth>
__global__ void __launch_bounds__(kThreads, kMinResidentBlocks)
    AdjustKernel(const __grid_constant__ AdjustOp op, ErrorSums* partials) {
  ErrorSums sums;
  for (int64_t index = GridThread() * kWidth; index < op.rows * op.cols;
       index += GridThreads() * kWidth) {
    const auto x = LoadFloats<kWidth>(op.data, op.dtype, index);
    Pack<float, kWidth> operands = {};
    if (op.operands != nullptr) {
      const Place place = PlaceOf(index, op.cols);
      operands = LoadOrRepeat<kWidth>(op.operands, op.per_row ? place.row : place.col, op.per_row);
    }
    const auto values = Map<float>(
        x, [&](float value, int i) { return Adjust(value, operands.at[i], op.bound, op.kind); });
    const auto stored = StoreFloats(values, op.values, op.dtype, index);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const bool fails = op.kind != Adjustment::kClip &&
                         RescaleFails(x.at[i], operands.at[i], stored.at[i], op.kind);
      sums.clipped += stored.at[i] != x.at[i] ? 1 : 0;
      sums.overflowed += fails ? 1 : 0;
    }
    AddPack(x, stored, op.dtype, index, sums);
  }
  StoreBlockSums(sums, partials);
}

}  // namespace

cudaError_t Launch(const DequantizeOp& op, const Queue& queue) {
  Launcher launcher(queue);
  const bool wide = op.layout.block_cols % kWide == 0 && IsAligned(op.codes) &&
                    IsAligned(op.values) && IsAligned(op.factors);
  if (op.grid.codec != nullptr) {
    DecodeBlocks(op, launcher);
  } else if (!wide || !LaunchFast(op, launcher)) {
    RunWithSums(launcher, op.layout.rows * op.layout.cols / (wide ? kWide : 1), false, op.sums,
                wide ? DequantizeKernel<kWide> : DequantizeKernel<1>, op);
  }
  return launcher.error();
}

cudaError_t Launch(const AdjustOp& op, const Queue& queue) {
  Launcher launcher(queue);
  const bool wide = op.cols % kWide == 0 && IsAligned(op.data) && IsAligned(op.values) &&
                    (op.per_row || IsAligned(op.operands));
  RunWithSums(launcher, op.rows * op.cols / (wide ? kWide : 1), false, op.sums,
              wide ? AdjustKernel<kWide> : AdjustKernel<1>, op);
  return launcher.error();
}

}  // namespace quantd::kernels::cuda
