// Ranges and moments. Ranges are taken over OrderKeys, which keep NaN and let
// 16-bit floats be compared without widening them.
#include <limits>

#include "kernels/cpu/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd_observe.cc"
#include "hwy/foreach_target.h"
// Must follow foreach_target.h.
#include "kernels/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quantd::kernels::cpu::HWY_NAMESPACE {

constexpr int64_t kPrefetchBytes = 2048;

template <class V>
HWY_INLINE V Keys(V bits) {
  const hn::DFromV<V> d;
  const auto magnitude = hn::Set(d, std::numeric_limits<hn::TFromV<V>>::max());
  return hn::Xor(bits, hn::And(hn::BroadcastSignBit(bits), magnitude));
}

// The bits of elements times their factors.
template <DType kType, Scaling kScaling, class DI>
HWY_INLINE hn::Vec<DI> ScaledBits(DI di, const void* data, const float* factors, int64_t index) {
  const hn::Rebind<float, DI> d;
  return hn::BitCast(di, Scaled<kScaling>(d, LoadFloats<kType>(d, data, index), factors, index));
}

// `load(d, row, col)` gives the bits of elements in lanes of type Key.
template <class Key, DType kKeyType, class Load>
HWY_INLINE void FoldColumns(int64_t rows, int64_t cols, float* min, float* max, const Load& load) {
  // Taken as integers, the two ends of a range are among the least, the greatest, and the
  // greatest without a sign. Finding those three is quicker than making keys.
  using Unsigned = hwy::MakeUnsigned<Key>;
  HWY_ALIGN Key low[kStripCols];
  HWY_ALIGN Key high[kStripCols];
  HWY_ALIGN Unsigned far[kStripCols];
  std::fill_n(low, cols, std::numeric_limits<Key>::max());
  std::fill_n(high, cols, std::numeric_limits<Key>::min());
  std::fill_n(far, cols, 0);
  // A few long runs of memory are what hardware prefetches best. The last rows may be
  // read twice, which a range does not mind.
  const int64_t quarter = (rows + 3) / 4;
  for (int64_t row = 0; row < quarter; ++row) {
    const auto in = [&](int64_t part) { return std::min(row + part * quarter, rows - 1); };
    ForVectors<Key>(cols, [&, second = in(1), third = in(2), fourth = in(3)](auto d, int64_t begin,
                                                                             int64_t end) HWY_ATTR {
      const hn::RebindToUnsigned<decltype(d)> du;
      for (int64_t col = begin; col < end; col += Step(d)) {
        auto least = hn::LoadU(d, low + col);
        auto most = hn::LoadU(d, high + col);
        auto farthest = hn::LoadU(du, far + col);
        const auto take = [&](auto bits) HWY_ATTR {
          least = hn::Min(least, bits);
          most = hn::Max(most, bits);
          farthest = hn::Max(farthest, hn::BitCast(du, bits));
        };
        take(load(d, row, col));
        take(load(d, second, col));
        take(load(d, third, col));
        take(load(d, fourth, col));
        hn::StoreU(least, d, low + col);
        hn::StoreU(most, d, high + col);
        hn::StoreU(farthest, du, far + col);
      }
    });
  }

  ForVectors(cols, [&](auto d, int64_t begin, int64_t end) HWY_ATTR {
    const hn::Rebind<Key, decltype(d)> dk;
    for (int64_t col = begin; col < end; col += Step(d)) {
      const auto least = Keys(hn::LoadU(dk, low + col));
      const auto farthest =
          Keys(hn::BitCast(dk, hn::LoadU(hn::RebindToUnsigned<decltype(dk)>(), far + col)));
      hn::StoreU(Keys(hn::Min(least, farthest)), dk, low + col);
      hn::StoreU(Keys(hn::Max(least, Keys(hn::LoadU(dk, high + col)))), dk, high + col);
      hn::StoreU(LoadFloats<kKeyType>(d, low, col), d, min + col);
      hn::StoreU(LoadFloats<kKeyType>(d, high, col), d, max + col);
    }
  });
}

void RangeOfColumnsImpl(const Segment& first, int64_t rows, int64_t stride, float* min,
                        float* max) {
  WithFloatType(first.dtype, [&](auto type) HWY_ATTR {
    constexpr DType kType = decltype(type)::value;
    using Key = hwy::SignedFromSize<ElementBytes(kType)>;
    const auto* data = static_cast<const Key*>(first.data);
    if (first.factors.forward == nullptr) {
      return FoldColumns<Key, kType>(rows, first.size, min, max,
                                     [data, stride](auto d, int64_t row, int64_t col) HWY_ATTR {
                                       const Key* at = data + row * stride + col;
                                       __builtin_prefetch(at + kPrefetchBytes / sizeof(Key));
                                       return hn::LoadU(d, at);
                                     });
    }
    const Factors factors = first.factors;
    const auto load = [=](auto d, int64_t row, int64_t col) HWY_ATTR {
      const Key* line = data + row * stride;
      return factors.per_row
                 ? ScaledBits<kType, Scaling::kByRow>(d, line, factors.forward + row, col)
                 : ScaledBits<kType, Scaling::kByColumn>(d, line, factors.forward, col);
    };
    FoldColumns<int32_t, DType::kF32>(rows, first.size, min, max, load);
  });
}

// Runs that are folded together, so that each costs two shuffles rather than a whole reduction.
constexpr int64_t kRunsAtOnce = 64;

// `keys` has a vector for each of `runs`. Stores the extreme of each as a float.
template <class DI, class Extreme>
HWY_INLINE void FoldVectors([[maybe_unused]] DI d, int32_t* keys, int64_t runs, float* out,
                            [[maybe_unused]] const Extreme& extreme) {
#if HWY_TARGET != HWY_SCALAR
  if constexpr (hn::MaxLanes(DI()) > 1) {
    for (int64_t size = runs * Step(d); size > runs; size /= 2) {
      for (int64_t i = 0; i < size; i += 2 * Step(d)) {
        const auto lower = hn::Load(d, keys + i);
        const auto upper = hn::Load(d, keys + i + Step(d));
        hn::Store(extreme(hn::ConcatEven(d, upper, lower), hn::ConcatOdd(d, upper, lower)), d,
                  keys + i / 2);
      }
    }
  }
#endif
  ForVectors(runs, [&](auto df, int64_t begin, int64_t end) HWY_ATTR {
    for (int64_t i = begin; i < end; i += Step(df))
      hn::StoreU(hn::BitCast(df, Keys(hn::LoadU(Ints<decltype(df)>(), keys + i))), df, out + i);
  });
}

// The least and the greatest key that each lane meets in a run.
template <class DK, class KeysAt>
HWY_INLINE void FoldKeys(DK d, int64_t begin, int64_t run, const KeysAt& keys_at,
                         hn::Vec<DK>& least, hn::Vec<DK>& most) {
  // The last vector may overlap the one before, which a range does not mind.
  const int64_t last = begin + run - Step(d);
  least = most = keys_at(last);
#pragma GCC unroll 2
  for (int64_t i = begin; i < last; i += Step(d)) {
    const auto keys = keys_at(i);
    least = hn::Min(least, keys);
    most = hn::Max(most, keys);
  }
}

// Likewise for BF16 as it is stored, which is the high half of an f32, and so is folded two to a
// lane. False for anything else.
template <DType kType, Scaling kScaling, bool kMagnitude, class DI>
HWY_INLINE bool FoldPairs(DI d, const void* data, int64_t begin, int64_t run, hn::Vec<DI>& least,
                          hn::Vec<DI>& most) {
  if constexpr (kType == DType::kBF16 && kScaling == Scaling::kNone && hn::MaxLanes(DI()) > 1) {
    const hn::Repartition<int16_t, DI> dh;
    if (run < Step(dh)) return false;
    const auto keys_at = [&](int64_t index) HWY_ATTR {
      const auto bits = hn::LoadU(dh, static_cast<const int16_t*>(data) + index);
      return kMagnitude ? hn::And(bits, hn::Set(dh, 0x7FFF)) : Keys(bits);
    };
    auto low = hn::Zero(dh);
    auto high = low;
    FoldKeys(dh, begin, run, keys_at, low, high);
    // The low half of a widened key is all ones if it is negative, and otherwise zeros.
    const auto widened = [&](auto pairs) HWY_ATTR {
      const auto key = hn::And(pairs, hn::Set(d, ~0xFFFF));
      return kMagnitude ? key : hn::Or(key, hn::And(hn::BroadcastSignBit(key), hn::Set(d, 0xFFFF)));
    };
    least = widened(hn::Min(hn::BitCast(d, low), hn::ShiftLeft<16>(hn::BitCast(d, low))));
    most = widened(hn::Max(hn::BitCast(d, high), hn::ShiftLeft<16>(hn::BitCast(d, high))));
    return true;
  }
  return false;
}

template <DType kType, Scaling kScaling, bool kMagnitude, class DI>
HWY_INLINE void FoldRuns(DI d, const Segment& segment, int64_t run, float* min, float* max) {
  const float* factors = segment.factors.forward;
  const void* data = segment.data;
  const auto keys_at = [&](int64_t index) HWY_ATTR {
    const auto bits = ScaledBits<kType, kScaling>(d, data, factors, index);
    return kMagnitude ? hn::And(bits, hn::Set(d, 0x7FFFFFFF)) : Keys(bits);
  };
  HWY_ALIGN int32_t low[(kRunsAtOnce + 1) * hn::MaxLanes(DI())];
  HWY_ALIGN int32_t high[(kRunsAtOnce + 1) * hn::MaxLanes(DI())];
  const int64_t total = segment.size / run;
  for (int64_t first = 0; first < total; first += kRunsAtOnce) {
    const int64_t runs = std::min(kRunsAtOnce, total - first);
    for (int64_t out = 0, begin = first * run; out < runs; ++out, begin += run) {
      auto least = hn::Zero(d);
      auto most = least;
      if (!FoldPairs<kType, kScaling, kMagnitude>(d, data, begin, run, least, most))
        FoldKeys(d, begin, run, keys_at, least, most);
      hn::Store(most, d, high + out * Step(d));
      if constexpr (!kMagnitude) hn::Store(least, d, low + out * Step(d));
    }
    // An odd count is folded with the vector after it, whose results are not used.
    hn::Store(hn::Zero(d), d, high + runs * Step(d));
    hn::Store(hn::Zero(d), d, low + runs * Step(d));
    FoldVectors(d, high, runs, max + first, [](auto a, auto b) HWY_ATTR { return hn::Max(a, b); });
    if constexpr (!kMagnitude)
      FoldVectors(d, low, runs, min + first, [](auto a, auto b) HWY_ATTR { return hn::Min(a, b); });
  }
}

template <bool kMagnitude>
HWY_INLINE void FoldRuns(const Segment& segment, int64_t run, float* min, float* max) {
  WithFloatType(segment.dtype, [&](auto type) HWY_ATTR {
    WithScaling(segment.factors, [&](auto scaling) HWY_ATTR {
      const auto fold = [&](auto d) HWY_ATTR {
        FoldRuns<decltype(type)::value, decltype(scaling)::value, kMagnitude>(d, segment, run, min,
                                                                              max);
      };
      const hn::ScalableTag<int32_t> full;
      run >= Step(full) ? fold(full) : fold(hn::CappedTag<int32_t, 1>());
    });
  });
}

void RangeOfRunsImpl(const Segment& segment, int64_t run, float* min, float* max) {
  FoldRuns<false>(segment, run, min, max);
}

void MagnitudeOfRunsImpl(const Segment& segment, int64_t run, float* magnitudes) {
  FoldRuns<true>(segment, run, nullptr, magnitudes);
}

void MergeRangesImpl(const float* min, const float* max, int64_t count, float* into_min,
                     float* into_max) {
  ForVectors(count, [&](auto d, int64_t begin, int64_t end) HWY_ATTR {
    const Ints<decltype(d)> di;
    const auto keys_at = [&](const float* values) HWY_ATTR {
      const auto bits = hn::BitCast(di, hn::LoadU(d, values));
      return Keys(hn::IfThenZeroElse(hn::Eq(bits, hn::Set(di, INT32_MIN)), bits));
    };
    for (int64_t i = begin; i < end; i += Step(d)) {
      const auto least = hn::Min(keys_at(min + i), keys_at(into_min + i));
      const auto most = hn::Max(keys_at(max + i), keys_at(into_max + i));
      hn::StoreU(hn::BitCast(d, Keys(least)), d, into_min + i);
      hn::StoreU(hn::BitCast(d, Keys(most)), d, into_max + i);
    }
  });
}

template <DType kType, class D>
HWY_INLINE hn::Vec<D> LoadDoubles(D d, const void* data, int64_t index) {
  return hn::PromoteTo(d, LoadFloats<kType>(hn::Rebind<float, D>(), data, index));
}

void SumColumnsImpl(const Segment& segment, double* sum, double* sum_squares) {
  WithFloatType(segment.dtype, [&](auto type) HWY_ATTR {
    ForVectors<double>(segment.size, [&](auto d, int64_t begin, int64_t end) HWY_ATTR {
      for (int64_t i = begin; i < end; i += Step(d)) {
        const auto x = LoadDoubles<decltype(type)::value>(d, segment.data, i);
        hn::StoreU(hn::Add(x, hn::LoadU(d, sum + i)), d, sum + i);
        hn::StoreU(hn::MulAdd(x, x, hn::LoadU(d, sum_squares + i)), d, sum_squares + i);
      }
    });
  });
}

void SumRunImpl(const Segment& segment, double& sum, double& sum_squares) {
  WithFloatType(segment.dtype, [&](auto type) HWY_ATTR {
    ForVectors<double>(segment.size, [&](auto d, int64_t begin, int64_t end) HWY_ATTR {
      auto values = hn::Zero(d);
      auto squares = hn::Zero(d);
      for (int64_t i = begin; i < end; i += Step(d)) {
        const auto x = LoadDoubles<decltype(type)::value>(d, segment.data, i);
        values = hn::Add(values, x);
        squares = hn::MulAdd(x, x, squares);
      }
      sum += hn::GetLane(hn::SumOfLanes(d, values));
      sum_squares += hn::GetLane(hn::SumOfLanes(d, squares));
    });
  });
}

const char* SimdTargetImpl() { return hwy::TargetName(HWY_TARGET); }

}  // namespace quantd::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace quantd::kernels::cpu {

HWY_EXPORT(SimdTargetImpl);
HWY_EXPORT(RangeOfColumnsImpl);
HWY_EXPORT(RangeOfRunsImpl);
HWY_EXPORT(MagnitudeOfRunsImpl);
HWY_EXPORT(MergeRangesImpl);
HWY_EXPORT(SumColumnsImpl);
HWY_EXPORT(SumRunImpl);

const char* SimdTarget() { return HWY_DYNAMIC_DISPATCH(SimdTargetImpl)(); }

void RangeOfColumns(const Segment& first, int64_t rows, int64_t stride, float* min, float* max) {
  HWY_DYNAMIC_DISPATCH(RangeOfColumnsImpl)(first, rows, stride, min, max);
}

void RangeOfRuns(const Segment& segment, int64_t run, float* min, float* max) {
  HWY_DYNAMIC_DISPATCH(RangeOfRunsImpl)(segment, run, min, max);
}

void MagnitudeOfRuns(const Segment& segment, int64_t run, float* magnitudes) {
  HWY_DYNAMIC_DISPATCH(MagnitudeOfRunsImpl)(segment, run, magnitudes);
}

void MergeRanges(const float* min, const float* max, int64_t count, float* into_min,
                 float* into_max) {
  HWY_DYNAMIC_DISPATCH(MergeRangesImpl)(min, max, count, into_min, into_max);
}

void SumColumns(const Segment& segment, double* sum, double* sum_squares) {
  HWY_DYNAMIC_DISPATCH(SumColumnsImpl)(segment, sum, sum_squares);
}

void SumRun(const Segment& segment, double& sum, double& sum_squares) {
  HWY_DYNAMIC_DISPATCH(SumRunImpl)(segment, sum, sum_squares);
}

}  // namespace quantd::kernels::cpu
#endif
