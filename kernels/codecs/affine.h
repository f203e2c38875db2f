// Affine quantization: value = (code - zero point) * scale, with one scale and zero point for each
// block of a tensor. Each rule is written once, for host and device, and every backend must give
// the same codes and scales as these, bit for bit.
//
// Layout: codes, scales and zero points are three separate row-major tensors. Codes of 4 bits lie
// two to a byte, the first in the low nibble. The formats differ in the grid and in the scales:
//
//   INT8, INT4  Integers, with scales in F32, F16 or BF16.
//   FP8         E4M3 floats (Micikevicius et al., 2022, arXiv:2209.05433), with such scales.
//   MXFP4       E2M1 floats in blocks of 32. A scale is a power of two, stored as its exponent in
//               one byte: 4.25 bits a value (Rouhani et al., 2023, arXiv:2310.10537).
//   MXFP8       The same with E4M3 floats: 8.25 bits a value.
//   NVFP4       E2M1 floats in blocks of 16, with E4M3 scales: 4.5 bits a value. E4M3 spans too few
//               binades for real weights, so scales are stored times one F32 global scale.
//   LPBQ        Integers whose scales are small whole multiples of one F32 scale for each output
//               channel, so that an integer unit can widen them to per-channel INT8 exactly.
#pragma once

#include "kernels/codecs/block_codec.h"
#include "kernels/codecs/floats.h"

namespace quantd::kernels {

enum class Coding : uint8_t {
  kInteger,     // clamp(rne(x / scale) + zero point)
  kFloat,       // x / scale, rounded to a MiniFloat
  kFixedPoint,  // rne(clamp(x) * multiplier), with no scales
  kPlain,       // No rounding: the codes are F32, F16 or BF16 values
  kBlockCodec,  // Not affine: a BlockCodec does it all
};

// The values that codes can take, and how they are stored.
struct Grid {
  Coding coding = Coding::kInteger;
  DType storage = DType::kI8;
  int bits = 8 * ElementBytes(storage);  // That each code takes: those of `storage`, or 4.
  float min = 0;
  float max = 0;
  MiniFloat format = {};              // kFloat only.
  float multiplier = 1;               // kFixedPoint only.
  float bound = INFINITY;             // kFixedPoint only: x is first clamped to +-bound.
  const BlockCodec* codec = nullptr;  // kBlockCodec only.

  // What the codes of that many elements take.
  int64_t Bytes(int64_t elements) const {
    return codec != nullptr ? elements / codec->values * codec->bytes : elements * bits / 8;
  }
};

constexpr Grid WithBits(Grid grid, int bits) {
  grid.bits = bits;
  return grid;
}

constexpr Grid CodecGrid(const BlockCodec& codec) {
  return {.coding = Coding::kBlockCodec, .storage = DType::kU8, .codec = &codec};
}

// Integers in [min, max], in the narrowest type that holds them.
constexpr Grid IntegerGrid(int32_t min, int32_t max) {
  const DType is_unsigned = max <= 255 ? DType::kU8 : DType::kU16;
  const DType is_signed = min >= -128 && max <= 127 ? DType::kI8 : DType::kI16;
  return {.storage = min >= 0 ? is_unsigned : is_signed,
          .min = static_cast<float>(min),
          .max = static_cast<float>(max)};
}

constexpr Grid FloatGrid(MiniFloat format) {
  return {.coding = Coding::kFloat,
          .storage = format.sign_shift == 7 ? DType::kF8E4M3 : DType::kU8,
          .min = -format.max,
          .max = format.max,
          .format = format};
}

// `storage` is I8, I16 or I32.
constexpr Grid FixedPointGrid(DType storage, float multiplier, float bound = INFINITY) {
  const auto half = static_cast<float>(int64_t{1} << (8 * ElementBytes(storage) - 1));
  return {.coding = Coding::kFixedPoint,
          .storage = storage,
          .min = -half,
          .max = storage == DType::kI32 ? 2147483520.0F : half - 1,  // The last f32 below 2^31.
          .multiplier = multiplier,
          .bound = bound};
}

// How the range of a block becomes its scale.
struct ScaleRule {
  float divisor = 1;         // scale = magnitude / divisor,
  float min_magnitude = 0;   // with a floor before the division
  float min_scale = 0;       // and one after it.
  bool one_if_zero = false;  // A scale of 0 becomes 1.
  bool asymmetric = false;   // The magnitude is max - min, and zero points vary.
  float zero_point = 0;      // Unless asymmetric.
  DType type = DType::kF32;  // As stored. Codes come from the stored value.
  float global_scale = 1;    // F8_E4M3 scales are stored multiplied by this.
  // If above 0, it takes the divisor's place for the values below 0, and the larger scale wins.
  float low_divisor = 0;
  // LPBQ, when above 0: each scale is a multiple, up to 2^bits, of its channel's.
  int multiplier_bits = 0;
  bool truncate = false;
  int64_t blocks_per_channel = 1;
  // With `low_divisor`, and for F32, F16 and BF16 scales: a block that reaches further above 0 than
  // below is mirrored, and gets a negative scale.
  bool is_signed = false;

  bool operator==(const ScaleRule&) const = default;
  // Whether the scale depends on more than max |x|.
  constexpr bool reads_signs() const { return asymmetric || low_divisor > 0; }
};

struct BlockScale {
  float scale;
  float zero_point;
  uint32_t stored;  // The scale's bits in `ScaleRule::type`.
  bool degenerate;  // The scale is 0, or is 1 in place of 0.
};

QUANTD_HOST_DEVICE inline float ScaleValue(uint32_t stored, DType type, float global_scale) {
  const float value = Widen(stored, type);
  return type == DType::kF8E4M3 ? value / global_scale : value;
}

// The power of two that brings `magnitude` into the top binade of the grid,
// rounding up from a significand of 1.75.
QUANTD_HOST_DEVICE inline uint32_t PowerOfTwoScale(float magnitude, float grid_max) {
  const auto exponent = static_cast<int32_t>((BitsAs<uint32_t>(magnitude) + 0x200000) >> 23);
  const int32_t biased = exponent - static_cast<int32_t>(BitsAs<uint32_t>(grid_max) >> 23) + 127;
  return biased < 1 ? 1 : biased > 254 ? 254 : biased;
}

QUANTD_HOST_DEVICE inline uint32_t SignBit(DType type) {
  return 1U << (8 * ElementBytes(type) - 1);
}

// A scale too large for F32, F16 or BF16 becomes infinity, which the error sums
// reveal. One too small for its type becomes the type's least positive value.
QUANTD_HOST_DEVICE inline BlockScale ChooseScale(float min, float max, const ScaleRule& rule,
                                                 const Grid& grid) {
  const bool is_mirrored = rule.is_signed && max > -min;
  const float below = AtLeast(is_mirrored ? max : -min, 0);
  const float above = AtLeast(is_mirrored ? -min : max, 0);
  const float magnitude = rule.asymmetric ? above + below : AtLeast(above, below);
  const float exact = rule.low_divisor > 0 ? AtLeast(above / rule.divisor, below / rule.low_divisor)
                                           : AtLeast(magnitude, rule.min_magnitude) / rule.divisor;
  const bool degenerate = rule.one_if_zero && exact == 0;
  uint32_t stored = 0;
  if (rule.type == DType::kF8E8M0) {
    stored = PowerOfTwoScale(magnitude, grid.max);
  } else if (rule.type == DType::kF8E4M3) {
    stored = RoundToMiniFloat(rule.global_scale * exact, E4M3()).code;
  } else {
    stored = Narrow(degenerate ? 1.0F : AtLeast(exact, rule.min_scale), rule.type);
  }
  if (stored == 0) stored = 1;
  if (is_mirrored) stored |= SignBit(rule.type);
  const float scale = ScaleValue(stored, rule.type, rule.global_scale);
  const float zero_point =
      rule.asymmetric ? AtMost(AtLeast(rintf(grid.min + below / scale), grid.min), grid.max) + 0.0F
                      : rule.zero_point;
  return {scale, zero_point, stored, degenerate};
}

// LPBQ: the scale of a channel, from the largest scale of its blocks.
QUANTD_HOST_DEVICE inline float ChannelScale(float largest, const ScaleRule& rule) {
  return largest / static_cast<float>(1 << rule.multiplier_bits);
}

// LPBQ: the whole number of channel scales that stands for `scale`.
QUANTD_HOST_DEVICE inline float ScaleMultiplier(float scale, float channel, const ScaleRule& rule) {
  const float ratio = scale / channel;
  return AtMost(rule.truncate ? AtLeast(truncf(ratio), 0) : AtLeast(rintf(ratio), 1),
                static_cast<float>(1 << rule.multiplier_bits));
}

QUANTD_HOST_DEVICE inline BlockScale MultipliedScale(float multiplier, float channel,
                                                     const ScaleRule& rule) {
  const float scale = multiplier * channel;
  return {scale, rule.zero_point, BitsAs<uint32_t>(scale), multiplier == 0};
}

struct Coded {
  uint32_t bits;    // Storage keeps the low ones.
  float restored;   // What the code decodes to.
  bool clipped;     // Clamping moved it, beyond what rounding does.
  bool overflowed;  // kFixedPoint only: it does not fit the storage type.
};

// Ties go to even, overflow saturates, and a scale of 0 gives the zero point.
QUANTD_HOST_DEVICE inline Coded Encode(float x, float scale, float zero_point, const Grid& grid) {
  if (grid.coding == Coding::kFixedPoint) {
    const float rounded = rintf(AtMost(AtLeast(x, -grid.bound), grid.bound) * grid.multiplier);
    const float code = AtMost(AtLeast(rounded, grid.min), grid.max);
    return {static_cast<uint32_t>(static_cast<int32_t>(code)), (code + 0.0F) / grid.multiplier,
            fabsf(x) > grid.bound, code != rounded};
  }
  // Divide: multiplying by 1 / scale moves some values across a tie.
  const float steps = scale == 0 ? 0 : x / scale;
  if (grid.coding == Coding::kFloat) {
    const RoundedFloat rounded = RoundToMiniFloat(steps, grid.format);
    return {rounded.code, rounded.value * scale, fabsf(steps) > grid.format.overflow, false};
  }
  // Round before adding the zero point, which would change the side a tie falls on.
  const float shifted = rintf(steps) + zero_point;
  // Clamp first: converting an out-of-range float to an integer is undefined.
  const float code = AtMost(AtLeast(shifted, grid.min), grid.max);
  return {static_cast<uint32_t>(static_cast<int32_t>(code)), (code - zero_point) * scale,
          code != shifted, false};
}

// How many high bits of a 32-bit word an integer code's sign must fill.
QUANTD_HOST_DEVICE inline int SignExtension(DType storage, int width) {
  if (storage != DType::kI8 && storage != DType::kI16) return 0;
  return 32 - width;
}

QUANTD_HOST_DEVICE inline float IntegerValue(uint32_t bits, DType storage, int width) {
  const int shift = SignExtension(storage, width);
  return static_cast<float>(static_cast<int32_t>(bits << shift) >> shift);
}

// Zero points are never packed.
QUANTD_HOST_DEVICE inline float ZeroPointValue(uint32_t bits, DType storage) {
  return IntegerValue(bits, storage, 8 * ElementBytes(storage));
}

// `bits` are as stored, with zeros above.
QUANTD_HOST_DEVICE inline float Decode(uint32_t bits, float scale, float zero_point,
                                       const Grid& grid) {
  if (grid.coding == Coding::kPlain) return Widen(bits, grid.storage);
  if (grid.coding == Coding::kFloat) return MiniFloatValue(bits, grid.format) * scale;
  const float code = IntegerValue(bits, grid.storage, grid.bits);
  return grid.coding == Coding::kFixedPoint ? code / grid.multiplier : (code - zero_point) * scale;
}

// A histogram's bins are cut from the bits of |x|: 128 to each power of two. They
// never move, so histograms merge by adding. Infinity and NaN follow the finite bins.
inline constexpr int kHistogramBins = 1 << 15;
inline constexpr int kFiniteBins = 0x7F80;

QUANTD_HOST_DEVICE inline uint32_t HistogramBin(float x) {
  return (BitsAs<uint32_t>(x) >> 16) & (kHistogramBins - 1);
}

enum class Adjustment : uint8_t {
  kMultiply,       // x * operand
  kDivide,         // x / operand
  kDivideOnePlus,  // (1 + x) / operand - 1
  kClip,           // x clamped so that x + operand is within +-bound
};

QUANTD_HOST_DEVICE inline float Adjust(float x, float operand, float bound, Adjustment kind) {
  switch (kind) {
    case Adjustment::kMultiply:
      return x * operand;
    case Adjustment::kDivide:
      return x / operand;
    case Adjustment::kDivideOnePlus:
      return (1 + x) / operand - 1;
    default: {
      const float low = -bound - operand;
      const float high = bound - operand;
      return x < low ? low : x > high ? high : x;
    }
  }
}

// Storing a rescaled value may cost it this share of its effect, plus the step
// of F16's subnormals. Plain rounding to BF16 costs up to 1/256.
inline constexpr float kRescaleTolerance = 1.0F / 64;
inline constexpr float kRescaleSlack = 0x1p-24F;

// Whether `stored` has lost too much of the rescaled `x`.
QUANTD_HOST_DEVICE inline bool RescaleFails(float x, float operand, float stored, Adjustment kind) {
  const float offset = kind == Adjustment::kDivideOnePlus ? 1.0F : 0.0F;
  const float wanted = kind == Adjustment::kMultiply ? x * operand : (offset + x) / operand;
  const float miss = fabsf(offset + stored - wanted);
  return !(miss <= fabsf(wanted) * kRescaleTolerance + kRescaleSlack);
}

}  // namespace quantd::kernels
