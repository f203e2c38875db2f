// The encoder's short way, for codes of 8 or 4 bits. It rounds a strip of four vectors, whose codes
// fill one, and packs them while they are in registers. It keeps no restored values, so a tile
// whose sums are not sound must be done again the general way.
//
// It divides. The CUDA kernels' product with two corrections is slower on a CPU whose divider would
// otherwise be idle.
#if defined(QUANTD_KERNELS_CPU_STRIPS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QUANTD_KERNELS_CPU_STRIPS_INL_H
#undef QUANTD_KERNELS_CPU_STRIPS_INL_H
#else
#define QUANTD_KERNELS_CPU_STRIPS_INL_H
#endif

#include "kernels/cpu/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quantd::kernels::cpu::HWY_NAMESPACE {

using StripEncoder = void (*)(Segment tile, const TileScales& scales, Grid grid, void* codes,
                              ErrorSums& sums);

HWY_INLINE int64_t StripLength() { return 4 * Step(hn::ScalableTag<float>()); }

#if HWY_TARGET == HWY_SCALAR

HWY_INLINE StripEncoder StripEncoderFor(const Segment&, const SegmentScales&, const Grid&) {
  return nullptr;
}

#else

using FloatTag = hn::ScalableTag<float>;
using IntTag = hn::ScalableTag<int32_t>;
using ByteTag = hn::ScalableTag<int8_t>;
using FloatVec = hn::Vec<FloatTag>;
using IntVec = hn::Vec<IntTag>;
using ByteVec = hn::Vec<ByteTag>;

// In order, and saturated.
#if HWY_TARGET == HWY_AVX2
HWY_INLINE ByteVec ToBytes(IntVec a, IntVec b, IntVec c, IntVec d) {
  const __m256i mixed =
      _mm256_packs_epi16(_mm256_packs_epi32(a.raw, b.raw), _mm256_packs_epi32(c.raw, d.raw));
  return {_mm256_permutevar8x32_epi32(mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))};
}
#else
HWY_INLINE ByteVec ToBytes(IntVec a, IntVec b, IntVec c, IntVec d) {
  const hn::Half<ByteTag> half;
  const hn::Half<decltype(half)> quarter;
  return hn::Combine(ByteTag(),
                     hn::Combine(half, hn::DemoteTo(quarter, d), hn::DemoteTo(quarter, c)),
                     hn::Combine(half, hn::DemoteTo(quarter, b), hn::DemoteTo(quarter, a)));
}
#endif

// As elements `first` onwards of `codes`.
HWY_INLINE void StoreCodes(ByteVec bytes, int bits, void* codes, int64_t first) {
  if (bits == 8) return hn::StoreU(bytes, ByteTag(), static_cast<int8_t*>(codes) + first);
  const hn::ScalableTag<uint16_t> d;
  const hn::Rebind<uint8_t, decltype(d)> db;
  const auto pairs = hn::And(hn::BitCast(d, bytes), hn::Set(d, 0x0F0F));
  hn::StoreU(hn::TruncateTo(db, hn::Or(pairs, hn::ShiftRight<4>(pairs))), db,
             static_cast<uint8_t*>(codes) + first / 2);
}

// What a vector of values becomes.
struct Rounded {
  IntVec code;  // Fits a signed byte.
  FloatVec restored;
  IntVec is_clipped;  // -1 or 0.
};

template <bool kHasZeroPoints>
class IntegerRounder {
 public:
  static constexpr bool kTakesMagnitudes = false;

  HWY_INLINE explicit IntegerRounder(const Grid& grid)
      : offset_(grid.max > INT8_MAX ? 128 : 0),
        lowest_(hn::Set(IntTag(), BitsAs<int32_t>(kPivot + grid.min))),
        highest_(hn::Set(IntTag(), BitsAs<int32_t>(kPivot + grid.max))),
        origin_(hn::Set(IntTag(), BitsAs<int32_t>(kPivot) + offset_)) {}

  HWY_INLINE Rounded Round(FloatVec x, FloatVec scale, TileValues zero_points, int64_t i) const {
    const FloatTag d;
    const IntTag di;
    auto steps = hn::Div(x, scale);
    auto zero = hn::Set(d, kPivot);
    if constexpr (kHasZeroPoints) steps = hn::IfThenZeroElse(hn::Eq(scale, hn::Zero(d)), steps);
    auto shifted = hn::Add(steps, zero);
    if constexpr (kHasZeroPoints) {
      shifted = hn::Add(shifted, zero_points.At(d, i));
      zero = hn::Add(zero, zero_points.At(d, i));
    }
    // Beside a positive bound, floats order as their bits do, and integer units are idle.
    const auto held = hn::Min(hn::Max(hn::BitCast(di, shifted), lowest_), highest_);
    return {hn::Sub(held, origin_), hn::Mul(hn::Sub(hn::BitCast(d, held), zero), scale),
            hn::BitCast(di, hn::VecFromMask(d, hn::Ne(hn::BitCast(d, held), shifted)))};
  }

  HWY_INLINE ByteVec Complete(ByteVec codes, ByteVec /*signs*/) const {
    return hn::Xor(codes, hn::Set(ByteTag(), static_cast<int8_t>(offset_)));
  }

 private:
  const int32_t offset_;  // Taken off unsigned codes, so that they fit.
  const IntVec lowest_, highest_, origin_;
};

// RoundToMiniFloat, with the signs put back once the codes are bytes. Scales must be positive.
template <MiniFloat (*kFormat)()>
class FloatRounder {
 public:
  static constexpr bool kTakesMagnitudes = true;

  HWY_INLINE explicit FloatRounder(const Grid& /*grid*/) {}

  HWY_INLINE Rounded Round(FloatVec x, FloatVec scale, TileValues /*zero_points*/,
                           int64_t /*i*/) const {
    constexpr int kDropped = 23 - kFormat().mantissa_bits;
    constexpr int32_t kLowest = (kFormat().min_exponent + 127) << 23;
    const FloatTag d;
    const IntTag di;
    const hn::ScalableTag<uint16_t> halves;
    const auto steps = hn::BitCast(di, hn::Div(x, scale));
    const auto held = hn::Min(steps, hn::Set(di, BitsAs<int32_t>(kFormat().max)));
    const auto binade = hn::BitCast(
        di, hn::SaturatedSub(hn::BitCast(halves, hn::And(held, hn::Set(di, kExponentBits))),
                             hn::BitCast(halves, hn::Set(di, kLowest))));
    const auto pivot = hn::Add(binade, hn::Set(di, kLowest + (kDropped << 23)));
    const auto sum = hn::Add(hn::BitCast(d, held), hn::BitCast(d, pivot));
    return {hn::Add(hn::Sub(hn::BitCast(di, sum), pivot), hn::ShiftRight<kDropped>(binade)),
            hn::Mul(hn::Sub(sum, hn::BitCast(d, pivot)), scale),
            hn::VecFromMask(di, hn::Gt(steps, hn::Set(di, BitsAs<int32_t>(kFormat().overflow))))};
  }

  HWY_INLINE ByteVec Complete(ByteVec codes, ByteVec signs) const {
    const auto sign_bit = hn::Set(ByteTag(), static_cast<int8_t>(1 << kFormat().sign_shift));
    return hn::Or(codes, hn::And(hn::BroadcastSignBit(signs), sign_bit));
  }
};

// `tile` and `grid` are copies, so that stores cannot alias them.
template <DType kType, class Rounder, Scaling kScaling>
HWY_NOINLINE void EncodeStrips(const Segment tile, const TileScales& tile_scales, const Grid grid,
                               void* codes, ErrorSums& sums) {
  const FloatTag d;
  const IntTag di;
  const TileValues scales = tile_scales.scales;
  const TileValues zero_points = tile_scales.zero_points;
  const Factors factors = tile.factors;
  const std::byte* upcoming = ElementAt(tile.data, kType, tile.lookahead);
  const Rounder rounder(grid);
  LaneSums<FloatTag> lanes;
  auto clipped = hn::Zero(di);
  // Returns the codes, and sets the bits that were read.
  const auto encode = [&](int64_t i, IntVec& bits) HWY_ATTR __attribute__((always_inline)) {
    auto x = LoadFloats<kType>(d, tile.data, i);
    bits = hn::BitCast(di, x);
    if constexpr (Rounder::kTakesMagnitudes) x = hn::Abs(x);
    const Rounded rounded =
        rounder.Round(Scaled<kScaling>(d, x, factors.forward, i), scales.At(d, i), zero_points, i);
    lanes.Add(x, Scaled<kScaling>(d, rounded.restored, factors.inverse, i));
    clipped = hn::Sub(clipped, rounded.is_clipped);
    return rounded.code;
  };
  for (int64_t i = 0; i < tile.size; i += StripLength()) {
    for (int64_t byte = 0; byte < StripLength() * ElementBytes(kType); byte += 64)
      __builtin_prefetch(upcoming + i * ElementBytes(kType) + byte, 0, 2);
    IntVec bits[4];
    const IntVec first = encode(i, bits[0]);
    const IntVec second = encode(i + Step(d), bits[1]);
    const IntVec third = encode(i + 2 * Step(d), bits[2]);
    const IntVec fourth = encode(i + 3 * Step(d), bits[3]);
    StoreCodes(rounder.Complete(ToBytes(first, second, third, fourth),
                                ToBytes(bits[0], bits[1], bits[2], bits[3])),
               grid.bits, codes, i);
  }
  lanes.clipped = hn::GetLane(hn::SumOfLanes(di, clipped));
  lanes.AddTo(sums);
}

// Null if the segment must go the general way.
HWY_INLINE StripEncoder StripEncoderFor(const Segment& segment, const SegmentScales& scales,
                                        const Grid& grid) {
  const bool has_zero_points = scales.zero_points != nullptr;
  const bool is_smoothed = segment.factors.forward != nullptr;
  if (ElementBytes(grid.storage) != 1 || (is_smoothed && segment.factors.per_row)) return nullptr;
  StripEncoder encoder = nullptr;
  WithFloatType(segment.dtype, [&](auto type) HWY_ATTR {
    constexpr DType kType = decltype(type)::value;
    if (grid.coding == Coding::kInteger && !has_zero_points) {
      encoder = is_smoothed ? &EncodeStrips<kType, IntegerRounder<false>, Scaling::kByColumn>
                            : &EncodeStrips<kType, IntegerRounder<false>, Scaling::kNone>;
    } else if (grid.coding == Coding::kInteger && !is_smoothed) {
      encoder = &EncodeStrips<kType, IntegerRounder<true>, Scaling::kNone>;
    } else if (grid.coding == Coding::kFloat && scales.are_positive && !is_smoothed) {
      if (grid.max == E4M3().max)
        encoder = &EncodeStrips<kType, FloatRounder<E4M3>, Scaling::kNone>;
      if (grid.max == E2M1().max)
        encoder = &EncodeStrips<kType, FloatRounder<E2M1>, Scaling::kNone>;
    }
  });
  return encoder;
}

#endif  // HWY_TARGET != HWY_SCALAR

}  // namespace quantd::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
