// Range, scale, round and pack. Where a warp or a thread block can hold all that
// a scale depends on, one kernel does all four and reads memory once. Other
// blocks get their ranges and scales in passes of their own. These kernels take
// any operation, and leave the usual ones to those of fast.h.
#include "kernels/cuda/block_codecs.h"
#include "kernels/cuda/encode.cuh"
#include "kernels/cuda/fast.h"

extern __shared__ uint4 dynamic_shared[];  // NOLINT(readability-redundant-declaration)

namespace quantd::kernels::cuda {
namespace {

// Strides over the source with the whole grid, always one load ahead of the
// arithmetic. Whole warps call `use(pack, loaded, active)`, so it may shuffle.
template <int kWidth, class Use>
__device__ void ForEachPack(const Source& source, const Use& use) {
  const int64_t packs = source.layout.rows * source.layout.cols / kWidth;
  const auto load = [&](int64_t pack) {
    return pack < packs ? LoadRaw<kWidth>(source.data, BitsOf(source.dtype), pack * kWidth) : Raw{};
  };
  Raw next = load(GridThread());
  for (int64_t pack = GridThread(); pack - Lane() < packs; pack += GridThreads()) {
    const Raw raw = next;
    next = load(pack + GridThreads());
    use(pack, Smooth<kWidth>(source, raw, pack < packs ? pack * kWidth : 0), pack < packs);
  }
}

__device__ BlockScale ScaleAndCount(const QuantizeOp& op, int64_t block, Extent extent,
                                    float channel, bool owns, ErrorSums& sums) {
  const BlockScale scale = ScaleBlock(op, op.rule, block, extent, channel, owns);
  sums.degenerate_blocks += owns && scale.degenerate ? 1 : 0;
  return scale;
}

template <Coding kCoding>
__device__ void EncodeAndStore(const QuantizeOp& op, const Loaded<kWide>& in,
                               const BlockScale& scale, ErrorSums& sums) {
  const auto codes =
      EncodePack<kCoding>(op, in, [&](int) { return float2{scale.scale, scale.zero_point}; }, sums);
  if (op.codes != nullptr) Store(codes, op.codes, BitsOf(op.grid), in.index);
}

// For blocks that 2^lane_bits lanes of a warp hold in their registers.
template <Coding kCoding>
__global__ void __launch_bounds__(kThreads, kMinResidentBlocks)
    WarpFusedKernel(const __grid_constant__ QuantizeOp op, int lane_bits, ErrorSums* partials) {
  const int lanes = 1 << lane_bits;
  ErrorSums sums;
  ForEachPack<kWide>(op.source, [&](int64_t pack, const Loaded<kWide>& in, bool active) {
    Extent extent;
    extent.Cover(in.smoothed);
    extent = extent.OverLanes(lanes);
    if (!active) return;
    const bool owns = (pack & (lanes - 1)) == 0;
    EncodeAndStore<kCoding>(op, in, ScaleAndCount(op, pack >> lane_bits, extent, 0, owns, sums),
                            sums);
  });
  StoreBlockSums(sums, partials);
}

// For a long block, or an LPBQ channel of blocks of 2^lane_bits packs. A thread
// block keeps its `packs` in shared memory between the range and the rounding.
template <Coding kCoding>
__global__ void __launch_bounds__(kThreads, kMinResidentBlocks)
    SharedFusedKernel(const __grid_constant__ QuantizeOp op, int packs, int lane_bits,
                      ErrorSums* partials) {
  __shared__ float2 warp_extents[kWarps];
  const Source& source = op.source;
  const int64_t units = source.layout.rows * source.layout.cols / kWide / packs;
  const auto threads = static_cast<int>(blockDim.x);
  const bool lpbq = op.rule.multiplier_bits > 0;
  const bool has_high = source.dtype == DType::kF32;
  ErrorSums sums;
  for (int64_t unit = blockIdx.x; unit < units; unit += gridDim.x) {
    const int64_t first = unit * packs;
    Extent whole;
#pragma unroll 2
    for (auto pack = static_cast<int>(threadIdx.x); pack < packs; pack += threads) {
      const Raw raw = LoadRaw<kWide>(source.data, BitsOf(source.dtype), (first + pack) * kWide);
      dynamic_shared[pack] = raw.low;
      if (has_high) dynamic_shared[packs + pack] = raw.high;
      whole.Cover(Smooth<kWide>(source, raw, (first + pack) * kWide).smoothed);
    }
    whole = whole.OverLanes(kWarp);
    if (Lane() == 0) warp_extents[Warp()] = {whole.min, whole.max};
    __syncthreads();
    for (int warp = 0; warp < threads / kWarp; ++warp)
      whole.Cover(warp_extents[warp].x, warp_extents[warp].y);
    __syncthreads();

    const float channel = lpbq ? ScaleChannel(op, unit, whole, threadIdx.x == 0) : 0;
    BlockScale scale =
        lpbq ? BlockScale{} : ScaleAndCount(op, unit, whole, 0, threadIdx.x == 0, sums);
    // Each thread reads back only what it stored.
    for (auto pack = static_cast<int>(threadIdx.x); pack - Lane() < packs; pack += threads) {
      const bool active = pack < packs;
      Raw raw = {};
      if (active) raw.low = dynamic_shared[pack];
      if (active && has_high) raw.high = dynamic_shared[packs + pack];
      const Loaded<kWide> in = Smooth<kWide>(source, raw, active ? (first + pack) * kWide : 0);
      if (lpbq) {
        Extent extent;
        extent.Cover(in.smoothed);
        const bool owns = active && (pack & ((1 << lane_bits) - 1)) == 0;
        scale = ScaleAndCount(op, (first + pack) >> lane_bits, extent.OverLanes(1 << lane_bits),
                              channel, owns, sums);
      }
      if (active) EncodeAndStore<kCoding>(op, in, scale, sums);
    }
  }
  StoreBlockSums(sums, partials);
}

__global__ void __launch_bounds__(kThreads, kMinResidentBlocks)
    EmptyRangesKernel(int64_t blocks, float* min, float* max) {
  for (int64_t block = GridThread(); block < blocks; block += GridThreads()) {
    min[block] = INFINITY;
    max[block] = -INFINITY;
  }
}

// A warp for each LPBQ channel.
__global__ void __launch_bounds__(kThreads, kMinResidentBlocks)
    ChannelScalesKernel(const __grid_constant__ QuantizeOp op, float* channels) {
  const int64_t width = op.rule.blocks_per_channel;
  for (int64_t channel = GridThread() / kWarp; channel < op.source.layout.blocks() / width;
       channel += GridThreads() / kWarp) {
    Extent extent;
    for (int64_t i = Lane(); i < width; i += kWarp) {
      extent.Cover(op.min[channel * width + i], op.max[channel * width + i]);
    }
    const float scale = ScaleChannel(op, channel, extent.OverLanes(kWarp), Lane() == 0);
    if (Lane() == 0) channels[channel] = scale;
  }
}

__global__ void __launch_bounds__(kThreads, kMinResidentBlocks)
    BlockScalesKernel(const __grid_constant__ QuantizeOp op, const float* channels, float2* scales,
                      ErrorSums* partials) {
  ErrorSums sums;
  for (int64_t block = GridThread(); block < op.source.layout.blocks(); block += GridThreads()) {
    const float channel = channels != nullptr ? channels[block / op.rule.blocks_per_channel] : 0;
    const BlockScale scale =
        ScaleAndCount(op, block, {op.min[block], op.max[block]}, channel, true, sums);
    scales[block] = {scale.scale, scale.zero_point};
  }
  StoreBlockSums(sums, partials);
}

// For scales that are known, and for fixed point, which has none.
template <Coding kCoding, int kWidth>
__global__ void __launch_bounds__(kThreads, kMinResidentBlocks)
    RoundKernel(const __grid_constant__ QuantizeOp op, const float2* scales, ErrorSums* partials) {
  const BlockLayout& layout = op.source.layout;
  const bool has_blocks = kCoding != Coding::kFixedPoint && layout.blocks() > 1;
  const int step = layout.block_cols == 1 ? 1 : 0;
  ErrorSums sums;
  ForEachPack<kWidth>(op.source, [&](int64_t pack, const Loaded<kWidth>& in, bool active) {
    Pack<uint32_t, kWidth> codes = {};
    if (active) {
      const int64_t block = has_blocks ? BlockAt(layout, PlaceOf(in.index, layout.cols)) : 0;
      const auto scale_of = [&](int i) {
        return kCoding == Coding::kFixedPoint ? float2{} : __ldg(scales + block + i * step);
      };
      codes = EncodePack<kCoding>(op, in, scale_of, sums);
    }
    if (op.codes == nullptr) return;
    if (kWidth == 1 && op.grid.bits == 4) {
      codes.at[0] = (codes.at[0] & 15) | __shfl_xor_sync(kAllLanes, codes.at[0], 1) << 4;
      if (active && pack % 2 == 0) Store(codes, op.codes, 8, pack / 2);
    } else if (active) {
      Store(codes, op.codes, BitsOf(op.grid), in.index);
    }
  });
  StoreBlockSums(sums, partials);
}

// Returns false if no fused kernel fits. The layout must fit wide packs, and have no given ranges.
template <Coding kCoding>
bool LaunchFused(const QuantizeOp& op, Launcher& launcher) {
  const BlockLayout& layout = op.source.layout;
  if (layout.rows_share_blocks() || layout.block_cols == 1) return false;
  const int64_t block_packs = layout.block_cols / kWide;
  int lane_bits = 0;
  while (int64_t{1} << lane_bits < block_packs) ++lane_bits;
  const bool fits_warp = block_packs == int64_t{1} << lane_bits && block_packs <= kWarp;
  const bool lpbq = op.rule.multiplier_bits > 0;
  const int64_t all_packs = layout.rows * layout.cols / kWide;
  if (fits_warp && !lpbq) {
    RunWithSums(launcher, all_packs, false, op.sums, WarpFusedKernel<kCoding>, op, lane_bits);
    return true;
  }
  constexpr int kStaticSharedBytes = 2048;
  const int room = launcher.queue().max_shared_bytes - kStaticSharedBytes;
  const int64_t packs = block_packs * op.rule.blocks_per_channel;
  const int64_t bytes = packs * kWide * ElementBytes(op.source.dtype);
  if (bytes > room || (lpbq && !fits_warp)) return false;
  const auto kernel = SharedFusedKernel<kCoding>;
  // Always the same value, since other threads launch this kernel too.
  launcher.Note(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, room));
  const auto threads = static_cast<int>(std::min<int64_t>(kThreads, CeilDiv(packs, kWarp) * kWarp));
  StartWithSums(launcher, launcher.Fit(kernel, all_packs / packs, threads, bytes), false, op.sums,
                kernel, op, static_cast<int>(packs), lane_bits);
  return true;
}

// Returns each block's scale and zero point, and starts the sums.
const float2* LaunchScales(QuantizeOp op, Launcher& launcher) {
  const int64_t blocks = op.source.layout.blocks();
  if (op.min == nullptr) {
    const RangeOp range{op.source, launcher.Scratch<float>(blocks),
                        launcher.Scratch<float>(blocks)};
    launcher.Run(EmptyRangesKernel, blocks, blocks, range.min, range.max);
    if (launcher.error() == cudaSuccess) launcher.Note(Launch(range, launcher.queue()));
    op.min = range.min;
    op.max = range.max;
  }
  float* channels = nullptr;
  if (op.rule.multiplier_bits > 0) {
    const int64_t count = blocks / op.rule.blocks_per_channel;
    channels = launcher.Scratch<float>(count);
    launcher.Run(ChannelScalesKernel, count * kWarp, op, channels);
  }
  auto* scales = launcher.Scratch<float2>(blocks);
  RunWithSums(launcher, blocks, false, op.sums, BlockScalesKernel, op, channels, scales);
  return scales;
}

template <Coding kCoding>
void LaunchQuantize(const QuantizeOp& op, Launcher& launcher) {
  const Source& source = op.source;
  const bool wide = FitsWidePacks(source.layout) && IsAligned(source.data) &&
                    IsAligned(source.factors) && IsAligned(op.codes) && IsAligned(op.emulated);
  const float2* scales = nullptr;
  if constexpr (kCoding != Coding::kFixedPoint) {
    if (wide && op.min == nullptr &&
        (LaunchFast(op, nullptr, launcher) || LaunchFused<kCoding>(op, launcher))) {
      return;
    }
    scales = LaunchScales(op, launcher);
    if (wide && LaunchFast(op, scales, launcher)) return;
  }
  RunWithSums(launcher, source.layout.rows * source.layout.cols / (wide ? kWide : 1),
              scales != nullptr, op.sums,
              wide ? RoundKernel<kCoding, kWide> : RoundKernel<kCoding, 1>, op, scales);
}

}  // namespace

cudaError_t Launch(const QuantizeOp& op, const Queue& queue) {
  Launcher launcher(queue);
  switch (op.grid.coding) {
    case Coding::kInteger:
      LaunchQuantize<Coding::kInteger>(op, launcher);
      break;
    case Coding::kFloat:
      LaunchQuantize<Coding::kFloat>(op, launcher);
      break;
    case Coding::kBlockCodec:
      EncodeBlocks(op, launcher);
      break;
    default:
      LaunchQuantize<Coding::kFixedPoint>(op, launcher);
  }
  return launcher.error();
}

}  // namespace quantd::kernels::cuda
