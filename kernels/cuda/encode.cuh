// The steps of quantizing, for any type, grid and scale rule.
#pragma once

#include "kernels/cuda/sums.cuh"

namespace quantd::kernels::cuda {

struct Extent {
  float min = INFINITY;
  float max = -INFINITY;

  // These drop NaN, which the error sums find instead.
  __device__ void Cover(float low, float high) {
    min = fminf(min, low);
    max = fmaxf(max, high);
  }
  __device__ void Cover(const Pack<float, kWide>& values) {
#pragma unroll
    for (const float value : values.at) Cover(value, value);
  }
  __device__ Extent OverLanes(int lanes) const {
    Extent all = *this;
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
      all.Cover(__shfl_xor_sync(kAllLanes, all.min, distance),
                __shfl_xor_sync(kAllLanes, all.max, distance));
    }
    return all;
  }
};

// A pack of the source, before and after its factors.
template <int kWidth>
struct Loaded {
  int64_t index;
  Place place;  // Only if there are factors.
  Pack<float, kWidth> x;
  Pack<float, kWidth> smoothed;
};

template <int kWidth>
__device__ Loaded<kWidth> Smooth(const Source& source, const Raw& raw, int64_t index) {
  const Factors& factors = source.factors;
  const Place place = factors.forward != nullptr ? PlaceOf(index, source.layout.cols) : Place{};
  const Pack<float, kWidth> x = ToFloats<kWidth>(raw, source.dtype);
  return {index, place, x, Scaled(x, factors.forward, factors.per_row, place)};
}

// The scale of a block. `channel` is LPBQ's. The one thread that `owns` the block stores its
// outputs. `rule` is the operation's, of which the compiler may know a part.
__device__ inline BlockScale ScaleBlock(const QuantizeOp& op, const ScaleRule& rule, int64_t block,
                                        Extent extent, float channel, bool owns) {
  BlockScale scale = ChooseScale(extent.min, extent.max, rule, op.grid);
  if (rule.multiplier_bits > 0) {
    const float multiplier = ScaleMultiplier(scale.scale, channel, rule);
    scale = MultipliedScale(multiplier, channel, rule);
    if (owns && op.multipliers != nullptr) op.multipliers[block] = static_cast<uint8_t>(multiplier);
  }
  if (!owns) return scale;
  if (op.scales != nullptr) Store<1>({{scale.stored}}, op.scales, BitsOf(rule.type), block);
  if (op.zero_points != nullptr) {
    const auto zero_point = static_cast<uint32_t>(static_cast<int32_t>(scale.zero_point));
    Store<1>({{zero_point}}, op.zero_points, BitsOf(op.grid.storage), block);
  }
  return scale;
}

// Scales grow with ranges, so a channel's largest is that of its whole range.
__device__ inline float ScaleChannel(const QuantizeOp& op, int64_t channel, Extent extent,
                                     bool owns) {
  const float scale =
      op.given_channel_scales != nullptr
          ? op.given_channel_scales[channel]
          : ChannelScale(ChooseScale(extent.min, extent.max, op.rule, op.grid).scale, op.rule);
  if (owns && op.channel_scales != nullptr) op.channel_scales[channel] = scale;
  return scale;
}

// Returns the codes, for the caller to store. `scale_of(i)` gives {scale, zero point}.
template <Coding kCoding, int kWidth, class ScaleOf>
__device__ Pack<uint32_t, kWidth> EncodePack(const QuantizeOp& op, const Loaded<kWidth>& in,
                                             const ScaleOf& scale_of, ErrorSums& sums) {
  Grid grid = op.grid;
  grid.coding = kCoding;  // So that Encode's branches are settled here.
  Pack<uint32_t, kWidth> codes;
  Pack<float, kWidth> restored;
  int clipped = 0, overflowed = 0;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    const float2 scale = scale_of(i);
    const Coded coded = Encode(in.smoothed.at[i], scale.x, scale.y, grid);
    codes.at[i] = coded.bits;
    restored.at[i] = coded.restored;
    clipped += coded.clipped ? 1 : 0;
    overflowed += coded.overflowed ? 1 : 0;
    if (kCoding == Coding::kFixedPoint)
      sums.max_magnitude = fmaxf(sums.max_magnitude, fabsf(in.x.at[i]));
  }
  sums.clipped += clipped;
  sums.overflowed += overflowed;
  const Factors& factors = op.source.factors;
  if (factors.forward != nullptr)
    restored = Scaled(restored, factors.inverse, factors.per_row, in.place);
  if (op.emulated != nullptr)
    restored = StoreFloats(restored, op.emulated, op.source.dtype, in.index);
  AddPack(in.x, restored, op.source.dtype, in.index, sums);
  return codes;
}

}  // namespace quantd::kernels::cuda
