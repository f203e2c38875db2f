// What the codes of a block codec stand for, and the small arithmetic on its scales, for a vector
// of blocks. Highway includes this once for each target, hence the toggling guard.
#if defined(QUANTD_KERNELS_CPU_BLOCK_LEVELS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QUANTD_KERNELS_CPU_BLOCK_LEVELS_INL_H
#undef QUANTD_KERNELS_CPU_BLOCK_LEVELS_INL_H
#else
#define QUANTD_KERNELS_CPU_BLOCK_LEVELS_INL_H
#endif

#include <array>
#include <numeric>

#include "kernels/codecs/block_codec.h"
#include "kernels/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quantd::kernels::cpu::HWY_NAMESPACE {

using BlockTag = hn::CappedTag<float, 16>;
using Lanes = hn::Vec<BlockTag>;  // One number of each of several blocks.
using BlockValues = std::array<Lanes, kMaxBlockValues>;

template <class Number>
HWY_INLINE Lanes All(Number number) {
  return hn::Set(BlockTag(), static_cast<float>(number));
}

// 0 where there is none.
HWY_INLINE Lanes InverseOf(Lanes x) {
  const Lanes inverse = All(1) / x;
  return hn::IfThenElseZero(hn::IsFinite(inverse), inverse);
}

HWY_INLINE Lanes AsHalf(Lanes x) {
  return WidenLanes<DType::kF16>(BlockTag(), NarrowLanes<DType::kF16>(BlockTag(), x));
}

// The nearest integer in that range.
HWY_INLINE Lanes Clamped(Lanes x, int min, int max) {
  return hn::Round(hn::Min(hn::Max(x, All(min)), All(max)));
}

// The first value of the largest magnitude.
HWY_INLINE Lanes ExtremeOf(const Lanes* x, int count) {
  Lanes extreme = x[0];
  for (int i = 1; i < count; ++i)
    extreme = hn::IfThenElse(hn::Abs(x[i]) > hn::Abs(extreme), x[i], extreme);
  return extreme;
}

inline constexpr float kLeastPowerOfTwo = 0x1p-128F;

// MXFP4's scale, which brings the extreme into the binade of the last level, 12.
HWY_INLINE Lanes PowerOfTwoFor(Lanes extreme) {
  return hn::Max(hn::And(extreme, All(INFINITY)) * All(0.125F), All(kLeastPowerOfTwo));
}

// Each code is its own level.
class EvenLevels {
 public:
  explicit EvenLevels(const BlockCodec& codec) : codes_(codec.codes) {}

  float lowest() const { return static_cast<float>(codes_.min); }
  float highest() const { return static_cast<float>(codes_.max); }
  static float last_step() { return 1; }

  HWY_INLINE Lanes Nearest(Lanes steps) const { return Clamped(steps, codes_.min, codes_.max); }
  HWY_INLINE Lanes NearestCode(Lanes steps) const { return Nearest(steps); }

 private:
  BlockIntegers codes_;
};

// Sixteen levels from a table. Ties go towards 0.
class TableLevels {
 public:
  explicit TableLevels(const BlockCodec& codec) {
    std::array<int, kCount> order{};
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](int code) { return std::pair(codec.levels[code], code); });
    for (int i = 0; i < kCount; ++i) {
      levels_[i] = codec.levels[order[i]];
      const bool repeats = i > 0 && levels_[i] == levels_[i - 1];
      codes_[i] = repeats ? codes_[i - 1] : static_cast<float>(order[i]);
      const float between = i > 0 ? (levels_[i - 1] + levels_[i]) / 2 : -INFINITY;
      bounds_[i] = between < 0 ? std::nextafter(between, -INFINITY) : between;
    }
  }

  float lowest() const { return levels_[0]; }
  float highest() const { return levels_[kCount - 1]; }
  float last_step() const { return levels_[1] - levels_[0]; }

  HWY_INLINE Lanes Nearest(Lanes steps) const { return Pick(steps, levels_); }
  HWY_INLINE Lanes NearestCode(Lanes steps) const { return Pick(steps, codes_); }

 private:
  static constexpr int kCount = 16;
  using Table = std::array<float, kCount>;

  HWY_INLINE Lanes Pick(Lanes steps, const Table& table) const {
    Lanes picked = All(table[0]);
    HWY_UNROLL(15)
    for (int i = 1; i < kCount; ++i)
      picked = hn::IfThenElse(steps > All(bounds_[i]), All(table[i]), picked);
    return picked;
  }

  // In rising order. A value takes the last whose bound it is above.
  Table bounds_ = {}, levels_ = {}, codes_ = {};
};

}  // namespace quantd::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
