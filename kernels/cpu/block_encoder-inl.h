// Chooses the scales and codes of block codecs; block_codec.h has the notation. Each lane of a
// vector is another block, and nothing crosses lanes, so every SIMD target gives the same bytes.
//
// The search has three steps:
//
// 1. Each group gets the real scale and offset that suit it best. Its values are rounded under
//    several trial scales, and each set of codes is given its line of least squares.
// 2. d and m are set so that the largest of those take the largest sub-scales.
// 3. Each group tries the storable scales and offsets around its own, and keeps the one that really
//    loses least.
//
// Under GPTQ (fitting/gptq.h) the values are taken from the last to the first. A group repeats step
// 1 when its turn comes, and in step 3 each trial passes its errors on.
#if defined(QUANTD_KERNELS_CPU_BLOCK_ENCODER_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef QUANTD_KERNELS_CPU_BLOCK_ENCODER_INL_H
#undef QUANTD_KERNELS_CPU_BLOCK_ENCODER_INL_H
#else
#define QUANTD_KERNELS_CPU_BLOCK_ENCODER_INL_H
#endif

#include <array>
#include <utility>

#include "kernels/cpu/block_levels-inl.h"
#include "kernels/fitting/ops.h"

HWY_BEFORE_NAMESPACE();
namespace quantd::kernels::cpu::HWY_NAMESPACE {

// What is to be encoded.
struct BlockInputs {
  BlockValues x;
  BlockValues weights;  // Of each value's squared error.
  // For GPTQ. `compensation` is what the errors of later values add to each, and is used up.
  Operand<float> unit_upper = {};
  BlockValues compensation;
};

// What was chosen, as floats.
struct BlockChoice {
  Lanes d, m;
  std::array<Lanes, kMaxBlockGroups> s, t;
  BlockValues codes;
  BlockValues restored;
};

template <class Levels, bool kHasOffsets>
class BlockEncoder {
 public:
  BlockEncoder(const BlockCodec& codec, BlockInputs& in, BlockChoice& out)
      : codec_(codec), levels_(codec), in_(in), out_(out), has_groups_(codec.groups() > 1) {}

  void Search() {
    std::array<Line, kMaxBlockGroups> lines;
    if (has_groups_) {
      const Lanes* targets = Targets(0, codec_.values);
      for (int j = 0; j < codec_.groups(); ++j) lines[j] = FitLine(targets, j * codec_.group);
      ChooseFloats(lines);
    }
    for (int j = codec_.groups() - 1; j >= 0; --j) {
      const int first = j * codec_.group, end = first + codec_.group;
      if (compensates() || !has_groups_) lines[j] = FitLine(Targets(first, end), first);
      const Stored best = BestAround(lines[j], first);
      Round(LineOf(best), first, /*is_final=*/true);
      (has_groups_ ? out_.s[j] : out_.d) = best.scale;
      (has_groups_ ? out_.t[j] : out_.m) = best.offset;
      if (compensates()) PassErrorsOn(first, end);
    }
  }

 private:
  static constexpr int kMaxGroup = 32;

  // A value is scale * level + offset.
  struct Line {
    Lanes scale, offset;
  };
  // A group's s and t, or the d and m of a block that has no others.
  struct Stored {
    Lanes scale, offset;
  };

  bool compensates() const { return in_.unit_upper.data != nullptr; }
  Lanes Coupling(int earlier, int later) const {
    return All(in_.unit_upper.data[earlier * in_.unit_upper.stride + later]);
  }

  // What values [first, end) would become if they needed no rounding, by their place in the block.
  const Lanes* Targets(int first, int end) {
    if (!compensates()) return in_.x.data();
    std::copy(&in_.compensation[first], in_.compensation.data() + end, &targets_[first]);
    for (int i = end - 1; i >= first; --i) {
      for (int k = first; k < i; ++k) targets_[k] -= Coupling(k, i) * targets_[i];
      targets_[i] += in_.x[i];
    }
    return targets_.data();
  }

  void PassErrorsOn(int first, int end) {
    for (int i = first; i < end; ++i) {
      const Lanes error = in_.x[i] - out_.restored[i];
      for (int k = 0; k < first; ++k) in_.compensation[k] += Coupling(k, i) * error;
    }
  }

  // Step 1.
  Line FitLine(const Lanes* block, int first) const {
    const Lanes* x = block + first;
    const Lanes* weights = &in_.weights[first];
    const Lanes extreme = ExtremeOf(x, codec_.group);
    if (codec_.scale_type == DType::kF8E8M0) return {PowerOfTwoFor(extreme), All(0)};
    Lanes low = x[0], high = x[0];
    for (int i = 1; kHasOffsets && i < codec_.group; ++i) {
      low = hn::Min(low, x[i]);
      high = hn::Max(high, x[i]);
    }
    if (has_groups_) low = hn::Min(low, All(0));  // t is never negative.

    Line best{All(0), All(0)};
    Lanes least = All(INFINITY);
    bool is_first = true;
    const auto attempt = [&](const Line& trial, float reach) HWY_ATTR {
      const auto [line, loss_in_steps] = LeastSquares(trial, x, weights);
      const Lanes loss = loss_in_steps * All(1 / (reach * reach));
      if (std::exchange(is_first, false)) best = trial;
      const auto is_better = loss < least;
      least = hn::IfThenElse(is_better, loss, least);
      best = {hn::IfThenElse(is_better, line.scale, best.scale),
              hn::IfThenElse(is_better, line.offset, best.offset)};
    };
    // The trials put the group's ends up to about a level short of the last levels, or beyond them.
    if constexpr (kHasOffsets) {
      for (const float below : {0.0F, -0.35F, 0.35F, 0.7F}) {
        for (const float above : {0.0F, -0.35F, 0.35F, 0.7F}) {
          const float reach = levels_.highest() + below + above;
          const Lanes scale = (high - low) / All(reach);
          attempt({scale, low + All(below) * scale}, reach);
        }
      }
    } else {
      for (int fifths = -5; fifths <= 5; ++fifths) {
        const float beyond = static_cast<float>(fifths) / 5 * levels_.last_step();
        const float down = levels_.lowest() - beyond, up = levels_.highest() + beyond;
        attempt({extreme / All(down), All(0)}, down);
        if (fifths % 2 == 0) attempt({extreme / All(up), All(0)}, up);
      }
    }
    return best;
  }

  // The line that best fits the levels which `trial` gives, and its loss in units of the trial's
  // scale. It is found as a correction to the trial, since sums of the values would lose the digits.
  std::pair<Line, Lanes> LeastSquares(const Line& trial, const Lanes* x,
                                      const Lanes* weights) const {
    const Lanes inverse = InverseOf(trial.scale);
    Lanes w = All(0), wq = w, wr = w, wqq = w, wqr = w, wrr = w;
    for (int i = 0; i < codec_.group; ++i) {
      const Lanes steps = (kHasOffsets ? x[i] - trial.offset : x[i]) * inverse;
      const Lanes q = levels_.Nearest(steps), r = steps - q;
      const Lanes weighted_q = weights[i] * q, weighted_r = weights[i] * r;
      wqq += weighted_q * q;
      wqr += weighted_q * r;
      wrr += weighted_r * r;
      if constexpr (kHasOffsets) {
        w += weights[i];
        wq += weighted_q;
        wr += weighted_r;
      }
    }
    Lanes shift = All(0);
    if constexpr (kHasOffsets) {
      const Lanes determinant = w * wqq - wq * wq;
      // If the levels are all alike, any slope fits.
      shift = hn::IfThenElse(determinant > All(1e-5F) * w * wqq,
                             (wqq * wr - wq * wqr) / determinant, wr / w);
      if (has_groups_) shift = hn::Min(shift, hn::Neg(trial.offset * inverse));
    }
    const Lanes slope = (wqr - shift * wq) * InverseOf(wqq);
    const Lanes loss = wrr - slope * (wqr - shift * wq) - shift * (wr + wr - shift * w);
    return {{trial.scale + trial.scale * slope, trial.offset + trial.scale * shift}, loss};
  }

  // Step 2.
  void ChooseFloats(const std::array<Line, kMaxBlockGroups>& lines) {
    std::array<Lanes, kMaxBlockGroups> scales;
    Lanes lowest = All(0);
    for (int j = 0; j < codec_.groups(); ++j) {
      scales[j] = lines[j].scale;
      lowest = hn::Min(lowest, lines[j].offset);
    }
    const int largest = codec_.scales.min < 0 ? codec_.scales.min : codec_.scales.max;
    out_.d = AsHalf(ExtremeOf(scales.data(), codec_.groups()) / All(largest));
    out_.m = AsHalf(hn::Abs(lowest) / All(codec_.max_offset));
  }

  // Step 3. Passing errors on scatters the losses, so that more trials find a lower one.
  Stored BestAround(const Line& line, int first) {
    const bool is_coarse = has_groups_ || codec_.scale_type == DType::kF8E8M0;
    const int shifts = kHasOffsets && (is_coarse || compensates()) ? 1 : 0;
    const int stretches = compensates() ? (kHasOffsets ? 3 : 7) : is_coarse ? 1 : 0;
    Stored best = Near(line, 0, 0);
    if (stretches == 0) return best;
    Lanes least = Round(LineOf(best), first, /*is_final=*/false);
    for (int stretch = -stretches; stretch <= stretches; ++stretch) {
      for (int shift = -shifts; shift <= shifts; ++shift) {
        if (stretch == 0 && shift == 0) continue;
        const Stored trial = Near(line, stretch, shift);
        const Lanes loss = Round(LineOf(trial), first, /*is_final=*/false);
        const auto is_better = loss < least;
        least = hn::IfThenElse(is_better, loss, least);
        best = {hn::IfThenElse(is_better, trial.scale, best.scale),
                hn::IfThenElse(is_better, trial.offset, best.offset)};
      }
    }
    return best;
  }

  // The storable line that is so many steps from this one.
  Stored Near(const Line& line, int stretch, int shift) const {
    if (codec_.scale_type == DType::kF8E8M0) {
      const Lanes scale = line.scale * All(std::ldexp(1.0F, std::clamp(stretch, -1, 1)));
      return {hn::Max(scale, All(kLeastPowerOfTwo)), All(0)};
    }
    // A step moves the last level by a sixth of the gap to its neighbour.
    const float share = levels_.last_step() / 6 / levels_.highest();
    const Lanes middle = All(kHasOffsets ? levels_.highest() / 2 : 0);
    if (!has_groups_) {
      const Lanes scale = AsHalf(line.scale * All(1 + static_cast<float>(stretch) * share));
      if constexpr (!kHasOffsets) return {scale, All(0)};
      return {scale, AsHalf(line.offset + (line.scale - scale) * middle +
                            line.scale * All(static_cast<float>(shift) / 6))};
    }
    const Lanes exact = line.scale * InverseOf(out_.d);
    const Lanes step = hn::Max(hn::Abs(exact) * All(compensates() ? share : 0), All(1));
    const Lanes s = Clamped(exact + All(stretch) * step, codec_.scales.min, codec_.scales.max);
    const Lanes offset = line.offset + (line.scale - out_.d * s) * middle;
    return {s, Clamped(All(shift) - offset * InverseOf(out_.m), 0, codec_.max_offset)};
  }

  Line LineOf(const Stored& stored) const {
    if (!has_groups_) return {stored.scale, stored.offset};
    return {out_.d * stored.scale, hn::Neg(out_.m * stored.offset)};
  }

  // Rounds a group, and returns its loss.
  HWY_INLINE Lanes Round(const Line& line, int first, bool is_final) {
    const Lanes inverse = InverseOf(line.scale);
    const bool passes_errors = compensates();
    std::array<Lanes, kMaxGroup> added;
    if (passes_errors) std::copy_n(&in_.compensation[first], codec_.group, added.begin());
    Lanes loss = All(0);
    for (int place = codec_.group - 1; place >= 0; --place) {
      const int i = first + place;
      const Lanes target = passes_errors ? in_.x[i] + added[place] : in_.x[i];
      const Lanes steps = (kHasOffsets ? target - line.offset : target) * inverse;
      Lanes value = line.scale * levels_.Nearest(steps);
      if constexpr (kHasOffsets) value += line.offset;
      loss += in_.weights[i] * (target - value) * (target - value);
      if (is_final) {
        out_.codes[i] = levels_.NearestCode(steps);
        out_.restored[i] = value;
      }
      const Lanes error = in_.x[i] - value;
      for (int k = 0; passes_errors && k < place; ++k) added[k] += Coupling(first + k, i) * error;
    }
    return loss;
  }

  const BlockCodec& codec_;
  const Levels levels_;
  BlockInputs& in_;
  BlockChoice& out_;
  const bool has_groups_;
  BlockValues targets_;
};

// Searches for the least weighted squared error.
HWY_INLINE void SearchBlocks(const BlockCodec& codec, BlockInputs& in, BlockChoice& out) {
  if (!codec.levels.empty()) return BlockEncoder<TableLevels, false>(codec, in, out).Search();
  if (codec.has_offsets()) return BlockEncoder<EvenLevels, true>(codec, in, out).Search();
  BlockEncoder<EvenLevels, false>(codec, in, out).Search();
}

// Whether the format's definition says how to round a block, with no search.
HWY_INLINE bool HasPlainRounding(const BlockCodec& codec) {
  return codec.groups() == 1 && (codec.levels.empty() || codec.scale_type == DType::kF8E8M0);
}

// That rounding. It multiplies by the reciprocal of a scale that is not yet in F16, and its ties
// are not to even.
HWY_INLINE void RoundPlainly(const BlockCodec& codec, const BlockValues& x, BlockChoice& out) {
  const Lanes extreme = ExtremeOf(x.data(), codec.values);
  if (!codec.levels.empty()) {
    const TableLevels levels(codec);
    out.d = PowerOfTwoFor(extreme);
    for (int i = 0; i < codec.values; ++i) {
      out.codes[i] = levels.NearestCode(x[i] / out.d);
      out.restored[i] = out.d * levels.Nearest(x[i] / out.d);
    }
    return;
  }
  const BlockIntegers& codes = codec.codes;
  Lanes low = All(0), scale = extreme / All(codes.min);  // The extreme takes the spare code.
  if (codes.is_twos_complement()) scale = hn::Abs(extreme) / All(codes.max);
  if (codec.has_offsets()) {
    Lanes high = low = x[0];
    for (int i = 1; i < codec.values; ++i) {
      low = hn::IfThenElse(x[i] < low, x[i], low);
      high = hn::IfThenElse(x[i] > high, x[i], high);
    }
    scale = (high - low) / All(codes.max);
  }
  out.d = AsHalf(scale);
  out.m = AsHalf(low);
  const Lanes inverse = InverseOf(scale), bias = All(codes.bias);
  for (int i = 0; i < codec.values; ++i) {
    const Lanes steps = (x[i] - low) * inverse;
    // Twice the fraction, truncated, is 1 from a half on.
    const Lanes code = codes.is_twos_complement()
                           ? hn::Trunc(steps) + hn::Trunc((steps - hn::Trunc(steps)) * All(2))
                           : hn::Trunc(steps + (bias + All(0.5F))) - bias;
    out.codes[i] = hn::Min(code, All(codes.max));
    out.restored[i] = out.d * out.codes[i] + out.m;
  }
}

}  // namespace quantd::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
