#include "kernels/statistics/levels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd_levels.cc"
#include "hwy/foreach_target.h"
// Must follow foreach_target.h.
#include "kernels/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quantd::kernels::cpu::HWY_NAMESPACE {

// Whether the levels of `count` codes are, which are whole vectors.
HWY_INLINE bool AreAllPositive(const uint8_t* codes, size_t count) {
  const hn::CappedTag<uint8_t, 64> d;
  auto least = hn::Set(d, Levels::kFirstPositive);
  for (size_t i = 0; i < count; i += hn::Lanes(d)) least = hn::Min(least, hn::LoadU(d, codes + i));
  return hn::AllTrue(d, hn::Eq(least, hn::Set(d, Levels::kFirstPositive)));
}

size_t FindAboveLevelsImpl(std::span<const float> values, float sign, const uint8_t* codes,
                           Levels levels, uint32_t* indices) {
  const hn::CappedTag<float, 16> d;
  const Ints<decltype(d)> di;
  const hn::Rebind<uint8_t, decltype(d)> d8;
  const size_t lanes = hn::Lanes(d);
  const auto origin = hn::Set(
      di, static_cast<int32_t>(levels.lowest - Levels::kFirstPositive * levels.coarse_step));
  const auto step = hn::Set(di, static_cast<int32_t>(levels.coarse_step));
  const auto finer = hn::Set(di, static_cast<int32_t>(levels.fine_step - levels.coarse_step));
  const auto first_fine = hn::Set(di, Levels::kFirstPositive + levels.coarse_steps_below);
  constexpr size_t kRun = 64;
  constexpr size_t kPrefetchValues = 512;
  const auto mark = [&](size_t first, auto are_positive) HWY_ATTR {
    uint64_t marks = 0;
#pragma GCC unroll 8
    for (size_t i = 0; i < kRun; i += lanes) {
      const auto code = hn::PromoteTo(di, hn::LoadU(d8, codes + first + i));
      const auto fine =
          hn::Clamp(hn::Sub(code, first_fine), hn::Zero(di), hn::Set(di, Levels::kFineSteps));
      auto level =
          hn::BitCast(d, hn::Add(hn::Add(origin, hn::Mul(code, step)), hn::Mul(fine, finer)));
      if constexpr (!are_positive) {
        level = hn::IfThenZeroElse(hn::RebindMask(d, hn::Eq(code, hn::Set(di, 1))), level);
        level = hn::IfThenElse(hn::RebindMask(d, hn::Eq(code, hn::Zero(di))), hn::Set(d, -INFINITY),
                               level);
      }
      const auto reach = hn::Mul(hn::LoadU(d, values.data() + first + i), hn::Set(d, sign));
      uint64_t above = 0;
      hn::StoreMaskBits(d, hn::Gt(reach, level), reinterpret_cast<uint8_t*>(&above));
      marks |= above << i;
    }
    return marks;
  };
  size_t count = 0;
  size_t first = 0;
  for (; first + kRun <= values.size(); first += kRun) {
    for (size_t i = 0; i < kRun; i += 16)
      __builtin_prefetch(values.data() + first + i + kPrefetchValues);
    uint64_t marks = AreAllPositive(codes + first, kRun) ? mark(first, std::true_type())
                                                         : mark(first, std::false_type());
    for (; marks != 0; marks &= marks - 1) indices[count++] = first + std::countr_zero(marks);
  }
  for (; first < values.size(); ++first) {
    if (sign * values[first] > levels[codes[first]]) indices[count++] = first;
  }
  return count;
}

}  // namespace quantd::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace quantd::kernels {
namespace cpu {

HWY_EXPORT(FindAboveLevelsImpl);

}  // namespace cpu

size_t FindAboveLevels(std::span<const float> values, float sign, const uint8_t* codes,
                       Levels levels, uint32_t* indices) {
  using namespace cpu;  // NOLINT(google-build-using-namespace): the macro names its table bare.
  return HWY_DYNAMIC_DISPATCH(FindAboveLevelsImpl)(values, sign, codes, levels, indices);
}

}  // namespace quantd::kernels
#endif
