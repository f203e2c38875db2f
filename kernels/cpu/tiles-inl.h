// A segment goes through the encoder in tiles that stay in L1: their scales, and their sums.
#if defined(QUANTD_KERNELS_CPU_TILES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QUANTD_KERNELS_CPU_TILES_INL_H
#undef QUANTD_KERNELS_CPU_TILES_INL_H
#else
#define QUANTD_KERNELS_CPU_TILES_INL_H
#endif

#include <bit>

#include "kernels/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quantd::kernels::cpu::HWY_NAMESPACE {

constexpr int64_t kTile = 1024;
constexpr int64_t kTilePadding = HWY_MAX_BYTES / sizeof(float);

// The scales or the zero points of a tile's elements.
struct TileValues {
  template <class D>
  HWY_INLINE hn::Vec<D> At(D d, int64_t i) const {
    return shift > 0 ? hn::Set(d, values[i >> shift]) : hn::LoadU(d, values + i);
  }

  const float* values = nullptr;
  int shift = 0;  // Each value is for 2^shift elements, which are whole vectors unless it is 0.
};

class TileScales {
 public:
  explicit TileScales(const SegmentScales& source) : source_(source) {}

  HWY_INLINE void MoveTo(int64_t begin, int64_t size) {
    if (source_.scales == nullptr) return;
    const hn::ScalableTag<float> d;
    const auto length = static_cast<uint64_t>(source_.block);
    const int64_t block = (begin + source_.phase) / source_.block;
    const int64_t end = (block + 1) * source_.block - source_.phase - begin;
    const bool regular =
        std::has_single_bit(length) && end == source_.block && (end == 1 || end >= Step(d));
    const auto view = [&](const float* from, float* own) HWY_ATTR -> TileValues {
      from += block;
      if (end >= size) return {from, std::countr_zero(uint64_t{kTile})};
      if (regular) return {from, std::countr_zero(length)};
      // Stores run past each block's end, where the next block overwrites them.
      for (int64_t start = 0, stop = end; start < size; start = stop, stop += source_.block) {
        const auto value = hn::Set(d, *from++);
        for (int64_t i = start; i < std::min(stop, size); i += Step(d))
          hn::StoreU(value, d, own + i);
      }
      return {own};
    };
    scales = view(source_.scales, own_scales_);
    if (source_.zero_points != nullptr) zero_points = view(source_.zero_points, own_zero_points_);
  }

  TileValues scales, zero_points;

 private:
  const SegmentScales source_;
  HWY_ALIGN float own_scales_[kTile + kTilePadding];
  HWY_ALIGN float own_zero_points_[kTile + kTilePadding];
};

HWY_INLINE Segment TileOf(const Segment& segment, int64_t begin) {
  Segment tile = segment;
  tile.data = ElementAt(segment.data, segment.dtype, begin);
  tile.size = std::min(kTile, segment.size - begin);
  if (!tile.factors.per_row && tile.factors.forward != nullptr) tile.factors.forward += begin;
  if (!tile.factors.per_row && tile.factors.inverse != nullptr) tile.factors.inverse += begin;
  return tile;
}

// ErrorSums for one tile, in lanes of f32.
template <class D>
struct LaneSums {
  HWY_INLINE LaneSums() { signal = noise = max_error = max_magnitude = hn::Zero(D()); }

  HWY_INLINE void Add(hn::Vec<D> x, hn::Vec<D> restored) {
    const auto error = hn::Sub(x, restored);
    signal = hn::MulAdd(x, x, signal);
    noise = hn::MulAdd(error, error, noise);
    max_error = hn::Max(max_error, hn::Abs(error));
  }

  // In the integer unit, which has time to spare.
  static HWY_INLINE void Count(hn::Mask<D> mask, size_t& count) {
    count += hn::CountTrue(D(), mask);
  }

  HWY_INLINE void AddTo(ErrorSums& sums) const {
    const D d;
    sums.signal += hn::GetLane(hn::SumOfLanes(d, signal));
    sums.noise += hn::GetLane(hn::SumOfLanes(d, noise));
    sums.max_error = AtLeast(hn::GetLane(hn::MaxOfLanes(d, max_error)), sums.max_error);
    sums.max_magnitude = AtLeast(hn::GetLane(hn::MaxOfLanes(d, max_magnitude)), sums.max_magnitude);
    sums.clipped += static_cast<int64_t>(clipped);
    sums.overflowed += static_cast<int64_t>(overflowed);
  }

  hn::Vec<D> signal, noise, max_error, max_magnitude;
  size_t clipped = 0;
  size_t overflowed = 0;
};

// Squares in f32 overflow or vanish for extreme values, and are not finite for NaN and infinity.
// False for such a tile's sums, and for those of one near its type's limit.
HWY_INLINE bool AreSound(const ErrorSums& sums, DType dtype) {
  constexpr float kTiny = 1e-15F;
  const bool vanishes = sums.max_error > 0 && sums.max_error < kTiny;
  const float squares = static_cast<float>(sums.signal) + static_cast<float>(sums.noise);
  return ErrorSums::RulesOutBad(squares, dtype) && !vanishes && sums.signal > kTiny * kTiny;
}

// Kinds of grid with an inner loop of their own.
enum class Loop : uint8_t { kSymmetric, kInteger, kFloat, kFixedPoint };

// Adding 1.5 * 2^23 rounds half to even, and leaves the integer in the low bits.
constexpr float kPivot = 12582912.0F;

}  // namespace quantd::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
