// Scaling, rounding, packing and their inverses. Segments go through in tiles
// that stay in L1, and one loop serves every block shape.
#include <cmath>

#include "kernels/cpu/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd_code.cc"
#include "hwy/foreach_target.h"
// Must follow foreach_target.h.
#include "kernels/cpu/strips-inl.h"
#include "kernels/cpu/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quantd::kernels::cpu::HWY_NAMESPACE {

// Stores a tile of codes as elements `first` onwards of `codes`.
HWY_INLINE void Pack(const uint32_t* words, int64_t size, const Grid& grid, void* codes,
                     int64_t first) {
  HWY_ALIGN uint16_t pairs[kTile / 2];
  void* out = grid.bits == 4 ? static_cast<void*>(pairs) : ElementAt(codes, grid.storage, first);
  WithStorage(grid.storage, [&](auto stored) HWY_ATTR {
    ForVectors(size, [&](auto d, int64_t begin, int64_t end) HWY_ATTR {
      for (int64_t i = begin; i < end; i += Step(d)) {
        StoreWords<decltype(stored)>(d, LoadWords<uint32_t>(d, words, i), out, i);
      }
    });
  });
  if (grid.bits != 4) return;
  ForVectors<uint16_t>(size / 2, [&](auto d, int64_t begin, int64_t end) HWY_ATTR {
    const hn::Rebind<uint8_t, decltype(d)> db;
    uint8_t* bytes = static_cast<uint8_t*>(codes) + first / 2;
    for (int64_t i = begin; i < end; i += Step(d)) {
      const auto pair = hn::And(hn::LoadU(d, pairs + i), hn::Set(d, 0x0F0F));
      hn::StoreU(hn::TruncateTo(db, hn::Or(pair, hn::ShiftRight<4>(pair))), db, bytes + i);
    }
  });
}

HWY_INLINE void Unpack(const void* codes, int64_t first, int64_t size, const Grid& grid,
                       uint32_t* words) {
  HWY_ALIGN uint16_t pairs[kTile / 2];
  if (grid.bits == 4) {
    ForVectors<uint16_t>(size / 2, [&](auto d, int64_t begin, int64_t end) HWY_ATTR {
      const hn::Rebind<uint8_t, decltype(d)> db;
      const uint8_t* bytes = static_cast<const uint8_t*>(codes) + first / 2;
      for (int64_t i = begin; i < end; i += Step(d)) {
        const auto byte = hn::PromoteTo(d, hn::LoadU(db, bytes + i));
        hn::StoreU(hn::And(hn::Or(byte, hn::ShiftLeft<4>(byte)), hn::Set(d, 0x0F0F)), d, pairs + i);
      }
    });
  }
  const void* in =
      grid.bits == 4 ? static_cast<void*>(pairs) : ElementAt(codes, grid.storage, first);
  WithStorage(grid.storage, [&](auto stored) HWY_ATTR {
    ForVectors(size, [&](auto d, int64_t begin, int64_t end) HWY_ATTR {
      for (int64_t i = begin; i < end; i += Step(d)) {
        StoreWords<uint32_t>(d, LoadWords<decltype(stored)>(d, in, i), words, i);
      }
    });
  });
}

// Sums a tile again in double if need be, which also finds the element at fault.
HWY_INLINE void RepairSums(const Segment& tile, const float* restored, ErrorSums& sums) {
  if (AreSound(sums, tile.dtype)) return;
  if (sums.signal == 0 && sums.noise == 0 && sums.max_error == 0) {
    bool zeros = true;
    ForVectors(tile.size, [&](auto d, int64_t begin, int64_t end) HWY_ATTR {
      for (int64_t i = begin; i < end; i += Step(d)) {
        zeros &= hn::AllTrue(d, hn::Eq(hn::LoadU(d, restored + i), hn::Zero(d)));
      }
    });
    if (zeros) return;
  }
  sums.signal = sums.noise = 0;
  for (int64_t i = 0; i < tile.size; ++i) {
    sums.AddElement(LoadFloat(tile.data, tile.dtype, i), restored[i], tile.dtype, i);
  }
}

// The vector form of Encode. Returns the restored values.
template <Loop kLoop, class D>
HWY_INLINE hn::Vec<D> EncodeLanes(D d, hn::Vec<D> x, TileValues scales, TileValues zero_points,
                                  int64_t i, const Grid& grid, hn::Vec<Words<D>>& code,
                                  LaneSums<D>& sums) {
  const auto clamp = [&](auto v, float min, float max)
                         HWY_ATTR { return hn::Min(hn::Max(v, hn::Set(d, min)), hn::Set(d, max)); };
  if constexpr (kLoop == Loop::kFixedPoint) {
    const auto multiplier = hn::Set(d, grid.multiplier);
    const auto rounded = hn::Round(hn::Mul(clamp(x, -grid.bound, grid.bound), multiplier));
    const auto held = clamp(rounded, grid.min, grid.max);
    sums.max_magnitude = hn::Max(sums.max_magnitude, hn::Abs(x));
    sums.Count(hn::Gt(hn::Abs(x), hn::Set(d, grid.bound)), sums.clipped);
    sums.Count(hn::Ne(held, rounded), sums.overflowed);
    code = hn::BitCast(Words<D>(), hn::ConvertTo(Ints<D>(), held));
    return hn::Div(hn::Add(held, hn::Zero(d)), multiplier);
  }
  const auto scale = scales.At(d, i);
  auto steps = hn::Div(x, scale);
  if constexpr (kLoop != Loop::kSymmetric)
    steps = hn::IfThenZeroElse(hn::Eq(scale, hn::Zero(d)), steps);
  if constexpr (kLoop == Loop::kFloat) {
    sums.Count(hn::Gt(hn::Abs(steps), hn::Set(d, grid.format.overflow)), sums.clipped);
    return hn::Mul(RoundToMini(d, steps, grid.format, code), scale);
  }
  auto zero = hn::Set(d, kPivot);
  auto shifted = hn::Add(steps, zero);
  if constexpr (kLoop == Loop::kInteger) {
    shifted = hn::Add(shifted, zero_points.At(d, i));
    zero = hn::Add(zero, zero_points.At(d, i));
  }
  const auto held = clamp(shifted, kPivot + grid.min, kPivot + grid.max);
  sums.Count(hn::Ne(held, shifted), sums.clipped);
  code = hn::BitCast(Words<D>(), held);
  return hn::Mul(hn::Sub(held, zero), scale);
}

// `grid` and `tile` are copies, so that stores cannot alias them.
template <DType kType, Loop kLoop, Scaling kScaling>
HWY_NOINLINE ErrorSums EncodeTile(const Segment tile, const TileScales& tile_scales,
                                  const Grid grid, uint32_t* HWY_RESTRICT words,
                                  float* HWY_RESTRICT restored, void* emulated) {
  ErrorSums sums;
  const TileValues scales = tile_scales.scales;
  const TileValues zero_points = tile_scales.zero_points;
  const Factors factors = tile.factors;
  const std::byte* upcoming = ElementAt(tile.data, kType, tile.lookahead);
  ForVectors(tile.size, [&](auto d, int64_t begin, int64_t end) HWY_ATTR {
    const Words<decltype(d)> du;
    LaneSums<decltype(d)> lanes;
    for (int64_t i = begin; i < end; i += Step(d)) {
      const auto x = LoadFloats<kType>(d, tile.data, i);
      __builtin_prefetch(upcoming + i * ElementBytes(kType), 0, 2);
      auto code = hn::Zero(du);
      auto value = EncodeLanes<kLoop>(d, Scaled<kScaling>(d, x, factors.forward, i), scales,
                                      zero_points, i, grid, code, lanes);
      value = Scaled<kScaling>(d, value, factors.inverse, i);
      if (HWY_UNLIKELY(emulated != nullptr)) value = StoreFloats<kType>(d, value, emulated, i);
      hn::StoreU(code, du, words + i);
      hn::StoreU(value, d, restored + i);
      lanes.Add(x, value);
    }
    lanes.AddTo(sums);
  });
  RepairSums(tile, restored, sums);
  return sums;
}

ErrorSums EncodeSegmentImpl(const Segment& segment, const SegmentScales& scales, const Grid& grid,
                            void* codes, void* emulated) {
  decltype(&EncodeTile<DType::kF32, Loop::kInteger, Scaling::kNone>) encode = nullptr;
  WithFloatType(segment.dtype, [&](auto type) HWY_ATTR {
    WithScaling(segment.factors, [&](auto scaling) HWY_ATTR {
      constexpr DType kType = decltype(type)::value;
      constexpr Scaling kScaling = decltype(scaling)::value;
      encode = grid.coding == Coding::kFixedPoint
                   ? &EncodeTile<kType, Loop::kFixedPoint, Scaling::kNone>
               : grid.coding == Coding::kFloat ? &EncodeTile<kType, Loop::kFloat, kScaling>
               : scales.zero_points == nullptr ? &EncodeTile<kType, Loop::kSymmetric, kScaling>
                                               : &EncodeTile<kType, Loop::kInteger, kScaling>;
    });
  });
  const StripEncoder encode_strips =
      codes != nullptr && emulated == nullptr ? StripEncoderFor(segment, scales, grid) : nullptr;
  ErrorSums sums;
  TileScales tile_scales(scales);
  HWY_ALIGN uint32_t words[kTile];
  HWY_ALIGN float restored[kTile];
  for (int64_t begin = 0; begin < segment.size; begin += kTile) {
    const Segment tile = TileOf(segment, begin);
    tile_scales.MoveTo(begin, tile.size);
    // So that the codes' lines arrive while the tile is being rounded.
    const std::byte* end = ElementAt(codes, DType::kU8, grid.Bytes(begin + tile.size));
    for (const std::byte* line = ElementAt(codes, DType::kU8, grid.Bytes(begin)); line < end;
         line += 64)
      __builtin_prefetch(line, 1);
    if (ErrorSums part; encode_strips != nullptr && tile.size % StripLength() == 0) {
      encode_strips(tile, tile_scales, grid, ElementAt(codes, DType::kU8, grid.Bytes(begin)), part);
      if (AreSound(part, tile.dtype)) {
        sums.Add(part, begin);
        continue;
      }
    }
    sums.Add(
        encode(tile, tile_scales, grid, words, restored, ElementAt(emulated, tile.dtype, begin)),
        begin);
    if (codes != nullptr) Pack(words, tile.size, grid, codes, begin);
  }
  return sums;
}

// The vector form of Decode.
template <class D>
HWY_INLINE hn::Vec<D> DecodeLanes(D d, hn::Vec<Words<D>> bits, TileValues scales,
                                  TileValues zero_points, int64_t i, const Grid& grid) {
  if (grid.coding == Coding::kPlain) {
    if (grid.storage == DType::kF16) return WidenLanes<DType::kF16>(d, bits);
    if (grid.storage == DType::kBF16) return WidenLanes<DType::kBF16>(d, bits);
    return WidenLanes<DType::kF32>(d, bits);
  }
  if (grid.coding == Coding::kFloat) {
    return hn::Mul(MiniValue(d, bits, grid.format), scales.At(d, i));
  }
  const int shift = SignExtension(grid.storage, grid.bits);
  const auto code = hn::ConvertTo(
      d, hn::ShiftRightSame(hn::BitCast(Ints<D>(), hn::ShiftLeftSame(bits, shift)), shift));
  if (grid.coding == Coding::kFixedPoint) return hn::Div(code, hn::Set(d, grid.multiplier));
  return hn::Mul(hn::Sub(code, zero_points.At(d, i)), scales.At(d, i));
}

ErrorSums DecodeSegmentImpl(const Segment& codes, const SegmentScales& scales, const Grid& grid,
                            void* values) {
  ErrorSums sums;
  TileScales tile_scales(scales);
  HWY_ALIGN uint32_t words[kTile];
  const Factors factors = codes.factors;
  for (int64_t first = 0; first < codes.size; first += kTile) {
    const int64_t size = std::min(kTile, codes.size - first);
    tile_scales.MoveTo(first, size);
    Unpack(codes.data, first, size, grid, words);
    WithFloatType(codes.dtype, [&](auto type) HWY_ATTR {
      ForVectors(size, [&, grid](auto d, int64_t begin, int64_t end) HWY_ATTR {
        for (int64_t i = begin; i < end; i += Step(d)) {
          auto value = DecodeLanes(d, LoadWords<uint32_t>(d, words, i), tile_scales.scales,
                                   tile_scales.zero_points, i, grid);
          if (factors.inverse != nullptr) {
            value = hn::Mul(value, LoadFactors(d, factors.inverse, factors.per_row, first + i));
          }
          const auto finite =
              hn::IsFinite(StoreFloats<decltype(type)::value>(d, value, values, first + i));
          if (HWY_UNLIKELY(!hn::AllTrue(d, finite))) {
            const int64_t bad = first + i + hn::FindFirstTrue(d, hn::Not(finite));
            sums.first_bad_output = std::min(sums.first_bad_output, bad);
          }
        }
      });
    });
  }
  return sums;
}

// The vector forms of Adjust and RescaleFails. Returns the values as stored.
template <DType kType, class D>
HWY_INLINE hn::Vec<D> AdjustLanes(D d, hn::Vec<D> x, hn::Vec<D> operand, float bound,
                                  Adjustment kind, void* values, int64_t i, LaneSums<D>& sums) {
  if (kind == Adjustment::kClip) {
    const auto low = hn::Sub(hn::Set(d, -bound), operand);
    const auto high = hn::Sub(hn::Set(d, bound), operand);
    return StoreFloats<kType>(
        d, hn::IfThenElse(hn::Lt(x, low), low, hn::IfThenElse(hn::Gt(x, high), high, x)), values,
        i);
  }
  const bool one_plus = kind == Adjustment::kDivideOnePlus;
  const auto offset = hn::Set(d, one_plus ? 1.0F : 0.0F);
  const auto wanted = kind == Adjustment::kMultiply
                          ? hn::Mul(x, operand)
                          : hn::Div(one_plus ? hn::Add(offset, x) : x, operand);
  const auto stored = StoreFloats<kType>(d, hn::Sub(wanted, offset), values, i);
  const auto allowed =
      hn::Add(hn::Mul(hn::Abs(wanted), hn::Set(d, kRescaleTolerance)), hn::Set(d, kRescaleSlack));
  sums.Count(hn::Not(hn::Le(hn::Abs(hn::Sub(hn::Add(offset, stored), wanted)), allowed)),
             sums.overflowed);
  return stored;
}

ErrorSums AdjustSegmentImpl(const Segment& segment, Adjustment kind, float bound, void* values) {
  ErrorSums sums;
  HWY_ALIGN float stored[kTile];
  for (int64_t first = 0; first < segment.size; first += kTile) {
    const Segment tile = TileOf(segment, first);
    ErrorSums part;
    WithFloatType(tile.dtype, [&](auto type) HWY_ATTR {
      constexpr DType kType = decltype(type)::value;
      ForVectors(tile.size, [&](auto d, int64_t begin, int64_t end) HWY_ATTR {
        LaneSums<decltype(d)> lanes;
        for (int64_t i = begin; i < end; i += Step(d)) {
          const auto x = LoadFloats<kType>(d, tile.data, i);
          const auto operand = tile.factors.forward == nullptr
                                   ? hn::Zero(d)
                                   : LoadFactors(d, tile.factors.forward, tile.factors.per_row, i);
          const auto value =
              AdjustLanes<kType>(d, x, operand, bound, kind, values, first + i, lanes);
          hn::StoreU(value, d, stored + i);
          lanes.Count(hn::Ne(value, x), lanes.clipped);
          lanes.Add(x, value);
        }
        lanes.AddTo(part);
      });
    });
    RepairSums(tile, stored, part);
    sums.Add(part, first);
  }
  return sums;
}

}  // namespace quantd::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace quantd::kernels::cpu {

HWY_EXPORT(EncodeSegmentImpl);
HWY_EXPORT(DecodeSegmentImpl);
HWY_EXPORT(AdjustSegmentImpl);

ErrorSums EncodeSegment(const Segment& segment, const SegmentScales& scales, const Grid& grid,
                        void* codes, void* emulated) {
  return HWY_DYNAMIC_DISPATCH(EncodeSegmentImpl)(segment, scales, grid, codes, emulated);
}

ErrorSums DecodeSegment(const Segment& codes, const SegmentScales& scales, const Grid& grid,
                        void* values) {
  return HWY_DYNAMIC_DISPATCH(DecodeSegmentImpl)(codes, scales, grid, values);
}

ErrorSums AdjustSegment(const Segment& segment, Adjustment kind, float bound, void* values) {
  return HWY_DYNAMIC_DISPATCH(AdjustSegmentImpl)(segment, kind, bound, values);
}

}  // namespace quantd::kernels::cpu
#endif
