// Quantizes F16 and BF16 to codes of 4 and 8 bits, with one read of memory.
#include <bit>
#include <optional>

#include "kernels/cuda/fast.h"
#include "kernels/cuda/strips.cuh"

namespace quantd::kernels::cuda {
namespace {

// A kernel that is `roomy` has 72 registers for a thread. Its thread block still holds 28,672
// elements.
constexpr int MostThreads(bool roomy) { return roomy ? 896 : kMostThreads; }

// The extent of the whole warp and of 0, which every scale covers anyway.
__device__ Extent OverWarp(Extent extent) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  // The bits of floats order as integers, unless both are negative.
  const auto largest = [](float x) {
    return BitsAs<float>(max(__reduce_max_sync(kAllLanes, BitsAs<int>(x)), 0));
  };
  return {-largest(-extent.min), largest(extent.max)};
#else
  extent.Cover(0, 0);
  return extent.OverLanes(kWarp);
#endif
}

// Every thread of the block must call it. Calls take turns with two arrays, to need one barrier.
__device__ Extent OverThreadBlock(Extent extent, int& turn) {
  __shared__ float2 extents[2][kMostThreads / kWarp];
  turn ^= 1;
  extent = OverWarp(extent);
  if (Lane() == 0) extents[turn][Warp()] = {extent.min, extent.max};
  __syncthreads();
  const float2 other = extents[turn][Lane() * kWarp < static_cast<int>(blockDim.x) ? Lane() : 0];
  return OverWarp({other.x, other.y});
}

// Sets what is the same in every rule that the coder is used with, so that no time goes to asking.
template <DType kType, class Coder>
__host__ __device__ ScaleRule Settled(ScaleRule rule) {
  if (Coder::kCoding == Coding::kInteger) {
    if (rule.type != DType::kF32) rule.type = kType;
    return rule;
  }
  rule.asymmetric = rule.is_signed = false;
  rule.zero_point = rule.low_divisor = 0;
  rule.multiplier_bits = 0;
  if (Coder::kBits == 4) {
    rule.one_if_zero = false;
    if (rule.type != DType::kF8E8M0) rule.type = DType::kF8E4M3;
  } else if (rule.type != DType::kF32 && rule.type != DType::kF8E8M0) {
    rule.type = kType;
  }
  return rule;
}

struct Groups {
  uint32_t packs;
  uint32_t turn_packs;  // That a thread block takes at once. For LPBQ they are a channel.
  int lane_bits;        // 2^lane_bits lanes hold a group.
};

// For short blocks. A thread's strip is in one piece, and holds `kParts` blocks or a part of one.
template <DType kType, class Coder, int kParts>
__global__ void __launch_bounds__(MostThreads(kParts > 1 && Coder::kCoding == Coding::kInteger), 1)
    FastGroupsKernel(const __grid_constant__ QuantizeOp op, Groups groups, ErrorSums* partials) {
  constexpr int kPartPacks = kStripPacks / kParts;
  const int lane_bits = kParts == 1 ? groups.lane_bits : 0;
  const ScaleRule rule = Settled<kType, Coder>(op.rule);
  StripSums sums;
  int turn = 0;
  for (uint32_t unit = blockIdx.x; unit * groups.turn_packs < groups.packs; unit += gridDim.x) {
    const uint32_t start = unit * groups.turn_packs;
    const uint32_t first = start + threadIdx.x * kStripPacks;
    const bool active = first < start + groups.turn_packs && first < groups.packs;
    // A spare thread reads the first strip again, which a channel's range does not mind.
    const Strip<kType, Coder, Adjacent> strip(op, {active ? first : start});
    Extent extents[kParts], whole;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      extents[part] = strip.ExtentOf(part * kPartPacks, kPartPacks).OverLanes(1 << lane_bits);
      whole.Cover(extents[part].min, extents[part].max);
    }
    const float channel =
        rule.multiplier_bits > 0
            ? ScaleChannel(op, unit, OverThreadBlock(whole, turn), threadIdx.x == 0)
            : 0;
    if (!active) continue;

    const bool owns = (threadIdx.x & ((1 << lane_bits) - 1)) == 0;
    Pack<PackedCodes<Coder::kBits>, kStripPacks> codes;
    float2 scales[kParts];
    Tally tally;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const Extent extent = extents[part];
      const uint32_t block = (first / kPartPacks + part) >> lane_bits;
      const BlockScale scale = ScaleBlock(op, rule, block, extent, channel, owns);
      StripSums::Count(scale, owns);
      scales[part] = {scale.scale, scale.zero_point};
      const Divisor divisor(scale.scale);
      const float most_steps = fmaxf(-extent.min, extent.max) * divisor.reciprocal;
      if (!divisor.is_ordinary() ||
          (Coder::kMostSteps < INFINITY && most_steps > Coder::kMostSteps))
        tally.Spoil();
      const Coder coder(op.grid, scale.zero_point);
#pragma unroll
      for (int i = part * kPartPacks; i < (part + 1) * kPartPacks; ++i)
        codes.at[i] = strip.Encode(i, divisor, coder, tally);
    }
    using Words = Pack<uint4, Coder::kBits / 4>;
    static_cast<Words*>(op.codes)[first / kStripPacks] = BitsAs<Words>(codes);
    if (tally.is_sound(kType)) {
      sums.Add(tally);
    } else {
      strip.EncodeSlowly([&](int i) { return i < kPartPacks ? scales[0] : scales[kParts - 1]; },
                         sums);
    }
  }
  sums.Store(partials);
}

// Tiles of `height` rows, all in packs. The last may be cut short by the end.
struct Tiles {
  uint32_t packs;
  uint32_t count;
  uint32_t across;
  uint32_t height;
  uint32_t width;
  uint32_t scale_step;  // Among given scales: 1, or 0 if all tiles share one.
};

// For long blocks, and those of several rows. A thread block holds one, with its strips
// interleaved.
template <DType kType, class Coder, Extra kExtra>
__global__ void __launch_bounds__(MostThreads(kExtra == Extra::kColumnFactors), 1)
    FastTilesKernel(const __grid_constant__ QuantizeOp op, Tiles tiles, const float2* given,
                    ErrorSums* partials) {
  const uint32_t pitch = tiles.across * tiles.width;
  const bool is_run = tiles.height == 1;
  const uint32_t offset =
      is_run ? threadIdx.x : threadIdx.x / tiles.width * pitch + threadIdx.x % tiles.width;
  const uint32_t step = is_run ? blockDim.x : blockDim.x / tiles.width * pitch;
  const uint32_t reach = (tiles.height - 1) * pitch + tiles.width;
  const ScaleRule rule = Settled<kType, Coder>(op.rule);
  StripSums sums;
  int turn = 0;
  for (uint32_t tile = blockIdx.x; tile < tiles.count; tile += gridDim.x) {
    const uint32_t down = tiles.across == 1 ? tile : tile / tiles.across;
    const uint32_t col = (tile - down * tiles.across) * tiles.width;
    const uint32_t start = down * tiles.height * pitch + col;
    const Interleaved place{start + offset, step,
                            start + reach < tiles.packs ? start + reach : tiles.packs,
                            col + offset};
    const Strip<kType, Coder, Interleaved, kExtra> strip(op, place);
    float2 scale;
    if (given != nullptr) {
      scale = __ldg(given + tile * tiles.scale_step);
    } else {
      const Extent extent = OverThreadBlock(strip.ExtentOf(0, kStripPacks), turn);
      const BlockScale own = ScaleBlock(op, rule, tile, extent, 0, threadIdx.x == 0);
      StripSums::Count(own, threadIdx.x == 0);
      scale = {own.scale, own.zero_point};
    }
    const Divisor divisor(scale.x);
    const Coder coder(op.grid, scale.y);
    Tally tally;
    if (!divisor.is_ordinary()) tally.Spoil();
#pragma unroll
    for (int i = 0; i < kStripPacks; ++i) {
      const auto codes = strip.Encode(i, divisor, coder, tally);
      if (op.codes != nullptr && place.has(i))
        StoreCodes<Coder::kBits>(codes, op.codes, place.at(i));
    }
    if (tally.is_sound(kType)) {
      sums.Add(tally);
    } else {
      strip.EncodeSlowly([&](int) { return scale; }, sums);
    }
  }
  sums.Store(partials);
}

uint32_t PacksOf(int64_t elements) { return static_cast<uint32_t>(elements / kWide); }

// Whole warps, with a strip for each thread.
int64_t ThreadsFor(int64_t packs) { return CeilDiv(packs, kStripPacks * kWarp) * kWarp; }

template <DType kType, class Coder>
bool LaunchGroups(const QuantizeOp& op, Launcher& launcher) {
  const BlockLayout& layout = op.source.layout;
  const bool lpbq = op.rule.multiplier_bits > 0;
  const int64_t group = layout.block_cols;
  const int64_t turn = lpbq ? group * op.rule.blocks_per_channel : kThreads * kStripElements;
  if (layout.rows_share_blocks() || !std::has_single_bit(static_cast<uint64_t>(group)) ||
      group > kWarp * kStripElements || layout.rows * layout.cols % kStripElements != 0 ||
      turn % kStripElements != 0 || turn > MostThreads(group < kStripElements) * kStripElements ||
      op.source.factors.forward != nullptr || op.codes == nullptr || op.emulated != nullptr) {
    return false;
  }
  auto kernel = group >= kStripElements ? FastGroupsKernel<kType, Coder, 1> : nullptr;
  if constexpr (Coder::kBits == 4) {
    if (group == kStripElements / 2) kernel = FastGroupsKernel<kType, Coder, 2>;
  }
  if (kernel == nullptr) return false;
  const Groups groups{PacksOf(layout.rows * layout.cols), PacksOf(turn),
                      std::countr_zero(static_cast<uint64_t>(CeilDiv(group, kStripElements)))};
  const auto config = launcher.Fit(kernel, CeilDiv(groups.packs, groups.turn_packs),
                                   static_cast<int>(ThreadsFor(groups.turn_packs)));
  StartWithSums(launcher, config, false, op.sums, kernel, op, groups);
  return true;
}

std::optional<Tiles> TilesOf(const Source& source, bool has_scales) {
  const BlockLayout& layout = source.layout;
  const uint32_t packs = PacksOf(layout.rows * layout.cols);
  if (has_scales && layout.blocks() == 1) {  // Any tiles will do, but factors go by rows.
    const uint32_t width =
        source.factors.forward != nullptr ? PacksOf(layout.cols) : kThreads * kStripPacks;
    return Tiles{packs, static_cast<uint32_t>(CeilDiv(packs, width)), 1, 1, width, 0};
  }
  if (layout.block_cols == 1 || (layout.rows_share_blocks() && layout.row_axes != 1)) return {};
  return Tiles{packs,
               static_cast<uint32_t>(layout.blocks()),
               static_cast<uint32_t>(layout.blocks_per_row()),
               static_cast<uint32_t>(layout.rows / layout.block_rows),
               PacksOf(layout.block_cols),
               1};
}

template <DType kType, class Coder>
bool LaunchTiles(const QuantizeOp& op, const float2* scales, Launcher& launcher) {
  const Factors& factors = op.source.factors;
  const std::optional<Tiles> tiles = TilesOf(op.source, scales != nullptr);
  if (!tiles || op.rule.multiplier_bits > 0) return false;
  const int64_t packs = int64_t{tiles->height} * tiles->width;
  const int64_t threads = ThreadsFor(packs);
  const bool smooths = factors.forward != nullptr, emulates = op.emulated != nullptr;
  if (packs < kWarp || threads > MostThreads(smooths) ||
      (tiles->height > 1 && threads % tiles->width != 0))
    return false;
  auto kernel = !smooths && !emulates ? FastTilesKernel<kType, Coder, Extra::kNone> : nullptr;
  if constexpr (Coder::kBits == 8) {
    if (smooths && !emulates && !factors.per_row && tiles->height == 1)
      kernel = FastTilesKernel<kType, Coder, Extra::kColumnFactors>;
    if (emulates && !smooths) kernel = FastTilesKernel<kType, Coder, Extra::kEmulatedValues>;
  }
  if (kernel == nullptr) return false;
  StartWithSums(launcher, launcher.Fit(kernel, tiles->count, static_cast<int>(threads)),
                scales != nullptr, op.sums, kernel, op, *tiles, scales);
  return true;
}

template <DType kType, class Coder>
bool LaunchWith(const QuantizeOp& op, const float2* scales, Launcher& launcher) {
  if (Settled<kType, Coder>(op.rule) != op.rule) return false;
  if (scales == nullptr && LaunchGroups<kType, Coder>(op, launcher)) return true;
  if constexpr (Coder::kMostSteps == INFINITY)
    return LaunchTiles<kType, Coder>(op, scales, launcher);
  return false;
}

template <DType kType>
bool LaunchFrom(const QuantizeOp& op, const float2* scales, Launcher& launcher) {
  const Grid& grid = op.grid;
  if (grid.coding == Coding::kInteger) {
    if (grid.bits == 4) return LaunchWith<kType, IntegerCoder<4>>(op, scales, launcher);
    return grid.bits == 8 && LaunchWith<kType, IntegerCoder<8>>(op, scales, launcher);
  }
  if (grid.bits == 4) return LaunchWith<kType, E2M1Coder>(op, scales, launcher);
  return grid.max == E4M3().max && LaunchWith<kType, E4M3Coder>(op, scales, launcher);
}

}  // namespace

bool LaunchFast(const QuantizeOp& op, const float2* scales, Launcher& launcher) {
  const Source& source = op.source;
  if (source.layout.rows * source.layout.cols > kMostFastElements) return false;
  if (source.dtype == DType::kF16) return LaunchFrom<DType::kF16>(op, scales, launcher);
  return source.dtype == DType::kBF16 && LaunchFrom<DType::kBF16>(op, scales, launcher);
}

}  // namespace quantd::kernels::cuda
