// Dequantizes codes of 4 and 8 bits, with several loads in flight for each thread.
#include "kernels/cuda/fast.h"
#include "kernels/cuda/pairs.cuh"
#include "kernels/cuda/sums.cuh"

namespace quantd::kernels::cuda {
namespace {

constexpr int kLoadsInFlight = 4;

// Blocks of `height` rows, in packs.
struct BlockGrid {
  uint32_t packs;
  uint32_t across;
  uint32_t height;
  uint32_t width;

  __device__ uint32_t BlockOf(uint32_t pack) const {
    const uint32_t run = pack / width;
    return height == 1 ? run : run / across / height * across + run % across;
  }
};

// Of an aligned array.
__device__ uint32_t LoadBits(const void* data, DType dtype, uint32_t index) {
  if (ElementBytes(dtype) == 2) return __ldg(static_cast<const uint16_t*>(data) + index);
  if (ElementBytes(dtype) == 4) return __ldg(static_cast<const uint32_t*>(data) + index);
  return __ldg(static_cast<const uint8_t*>(data) + index);
}

__device__ void StorePack(const Pack<float, kWide>& x, void* values, DType dtype, uint32_t pack) {
  auto* vectors = static_cast<uint4*>(values);
  if (dtype == DType::kBF16) {
    vectors[pack] = Pairs<DType::kBF16>::Narrow(x);
  } else if (dtype == DType::kF16) {
    vectors[pack] = Pairs<DType::kF16>::Narrow(x);
  } else {
    static_cast<Raw*>(values)[pack] = BitsAs<Raw>(x);
  }
}

template <Coding kCoding, int kBits>
__global__ void __launch_bounds__(kThreads, kMostThreads / kThreads)
    FastDequantizeKernel(const __grid_constant__ DequantizeOp op, BlockGrid blocks,
                         ErrorSums* partials) {
  const Grid grid{.coding = kCoding,
                  .storage = op.grid.storage == DType::kI8 ? DType::kI8 : DType::kU8,
                  .bits = kBits,
                  .format = kBits == 4 ? E2M1() : E4M3()};
  const float overflow = OverflowOf(op.dtype);
  constexpr uint32_t kTurnPacks = kThreads * kLoadsInFlight;
  ErrorSums sums;
  for (uint32_t first = blockIdx.x * kTurnPacks + threadIdx.x; first < blocks.packs;
       first += gridDim.x * kTurnPacks) {
    // Past the end, the first pack is done again.
    const auto pack_at = [&](int i) {
      return first + i * kThreads < blocks.packs ? first + i * kThreads : first;
    };
    Raw codes[kLoadsInFlight];
    uint32_t scales[kLoadsInFlight], zero_points[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      codes[i] = LoadRaw<kWide>(op.codes, kBits, int64_t{pack_at(i)} * kWide);
      const uint32_t block = blocks.BlockOf(pack_at(i));
      scales[i] = LoadBits(op.scales, op.scale_type, block);
      if (kCoding == Coding::kInteger && op.zero_points != nullptr)
        zero_points[i] = LoadBits(op.zero_points, grid.storage, block);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const float scale = ScaleValue(scales[i], op.scale_type, op.global_scale);
      const float zero_point = ZeroPointValue(zero_points[i], grid.storage);
      const auto values = Map<float>(Split<kBits>(codes[i]), [&](uint32_t code, int) {
        return Decode(code, scale, zero_point, grid);
      });
      StorePack(values, op.values, op.dtype, pack_at(i));
      bool all_fit = true;
#pragma unroll
      for (const float value : values.at) all_fit &= fabsf(value) < overflow;
      if (all_fit) continue;
      const int64_t index = int64_t{pack_at(i)} * kWide;
#pragma unroll 1
      for (int j = 0; j < kWide && index + j < sums.first_bad_output; ++j) {
        const uint32_t code = LoadRaw<1>(op.codes, kBits, index + j).low.x;
        if (!(fabsf(Decode(code, scale, zero_point, grid)) < overflow))
          sums.first_bad_output = index + j;
      }
    }
  }
  StoreBlockSums(sums, partials);
}

template <Coding kCoding>
auto KernelFor(int bits) {
  return bits == 4 ? FastDequantizeKernel<kCoding, 4> : FastDequantizeKernel<kCoding, 8>;
}

}  // namespace

bool LaunchFast(const DequantizeOp& op, Launcher& launcher) {
  const BlockLayout& layout = op.layout;
  const Grid& grid = op.grid;
  const bool is_integer = grid.coding == Coding::kInteger && grid.bits <= 8;
  const bool is_float = grid.coding == Coding::kFloat && grid.bits == grid.format.sign_shift + 1;
  if (!(is_integer || is_float) || op.factors.inverse != nullptr || !IsAligned(op.scales) ||
      layout.rows * layout.cols > kMostFastElements ||
      (layout.rows_share_blocks() && layout.row_axes != 1)) {
    return false;
  }
  const BlockGrid blocks{static_cast<uint32_t>(layout.rows * layout.cols / kWide),
                         static_cast<uint32_t>(layout.blocks_per_row()),
                         static_cast<uint32_t>(layout.rows / layout.block_rows),
                         static_cast<uint32_t>(layout.block_cols / kWide)};
  RunWithSums(
      launcher, CeilDiv(blocks.packs, kLoadsInFlight), false, op.sums,
      is_integer ? KernelFor<Coding::kInteger>(grid.bits) : KernelFor<Coding::kFloat>(grid.bits),
      op, blocks);
  return true;
}

}  // namespace quantd::kernels::cuda
