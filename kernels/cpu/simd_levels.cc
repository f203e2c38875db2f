#include "kernels/statistics/levels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd_levels.cc"
#include "hwy/foreach_target.h"
// Must follow foreach_target.h.
#include "kernels/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quantd::kernels::cpu::HWY_NAMESPACE {

size_t FindAboveLevelsImpl(std::span<const float> values, float sign, const uint8_t* codes,
                           Levels levels, uint32_t* indices) {
  const hn::CappedTag<float, 16> d;
  const Words<decltype(d)> du;
  const hn::Rebind<uint8_t, decltype(d)> d8;
  const size_t lanes = hn::Lanes(d);
  const auto origin = hn::Set(du, levels.lowest - Levels::kFirstPositive * levels.step);
  constexpr size_t kRun = 64;
  size_t count = 0;
  size_t first = 0;
  for (; first + kRun <= values.size(); first += kRun) {
    uint64_t marks = 0;
    for (size_t i = 0; i < kRun; i += lanes) {
      const auto code = hn::PromoteTo(du, hn::LoadU(d8, codes + first + i));
      auto level = hn::BitCast(d, hn::Add(origin, hn::Mul(code, hn::Set(du, levels.step))));
      level = hn::IfThenZeroElse(hn::RebindMask(d, hn::Eq(code, hn::Set(du, 1))), level);
      level = hn::IfThenElse(hn::RebindMask(d, hn::Eq(code, hn::Zero(du))), hn::Set(d, -INFINITY),
                             level);
      const auto reach = hn::Mul(hn::LoadU(d, values.data() + first + i), hn::Set(d, sign));
      uint64_t above = 0;
      hn::StoreMaskBits(d, hn::Gt(reach, level), reinterpret_cast<uint8_t*>(&above));
      marks |= above << i;
    }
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
