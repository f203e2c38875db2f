// Chooses the scales and codes of block codecs; block_codec.h has the notation.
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
//
// `Lanes` is one number of each of several blocks, and nothing crosses lanes, so every backend
// gives the same bytes. Highway compiles only the text between its own marks, so this is no
// template: it is included in a namespace that has defined what scalar_blocks.h does.

QUANTD_LANES Lanes Least(Lanes a, Lanes b) { return Select(b < a, b, a); }
QUANTD_LANES Lanes Greatest(Lanes a, Lanes b) { return Select(b > a, b, a); }

// 0 where there is none.
QUANTD_LANES Lanes InverseOf(Lanes x) {
  const Lanes inverse = All(1) / x;
  return Select(Abs(inverse) < All(INFINITY), inverse, All(0));
}

// The first value of the largest magnitude.
QUANTD_LANES Lanes ExtremeOf(Values x, int count) {
  Lanes extreme = x[0];
  for (int i = 1; i < count; ++i) extreme = Select(Abs(x[i]) > Abs(extreme), x[i], extreme);
  return extreme;
}

struct Range {
  Lanes low, high;
};

QUANTD_LANES Range RangeOf(Values x, int count) {
  Range range{x[0], x[0]};
  for (int i = 1; i < count; ++i) range = {Least(range.low, x[i]), Greatest(range.high, x[i])};
  return range;
}

QUANTD_LANES Lanes SumOfSquares(Values x, int count) {
  Lanes sum = All(0);
  for (int i = 0; i < count; ++i) sum += x[i] * x[i];
  return sum;
}

// MXFP4's scale, which brings the extreme into the binade of the last level, 12.
QUANTD_LANES Lanes PowerOfTwoFor(Lanes extreme) {
  return Greatest(BinadeOf(extreme) * All(0.125F), All(0x1p-128F));
}

// Each code is its own level.
struct EvenLevels {
  const BlockCodec& codec;

  QUANTD_LANES float lowest() const { return static_cast<float>(codec.codes.min); }
  QUANTD_LANES float highest() const { return static_cast<float>(codec.codes.max); }
  QUANTD_LANES static float last_step() { return 1; }

  QUANTD_LANES Lanes Nearest(Lanes steps) const { return Clamped(steps, lowest(), highest()); }
  QUANTD_LANES Lanes NearestCode(Lanes steps) const { return Nearest(steps); }
};

struct TableLevels {
  const BlockCodec& codec;

  QUANTD_LANES float lowest() const { return codec.table.levels[0]; }
  QUANTD_LANES float highest() const { return codec.table.levels[LevelTable::kCount - 1]; }
  QUANTD_LANES float last_step() const { return codec.table.levels[1] - lowest(); }

  QUANTD_LANES Lanes Nearest(Lanes steps) const { return Pick(steps, codec.table.levels); }
  QUANTD_LANES Lanes NearestCode(Lanes steps) const { return Pick(steps, codec.table.codes); }

  QUANTD_LANES Lanes Pick(Lanes steps, const float* choices) const {
    Lanes picked = All(choices[0]);
    QUANTD_UNROLL
    for (int i = 1; i < LevelTable::kCount; ++i)
      picked = Select(steps > All(codec.table.bounds[i]), All(choices[i]), picked);
    return picked;
  }
};

// A value is scale * level + offset.
struct Line {
  Lanes scale, offset;
};
// A block's d and m, or a group's s and t.
struct Stored {
  Lanes scale, offset;
};

// The arrays of a block or a group, with an element for each value.
struct Work {
  Values x;
  Values weights;  // Of each value's squared error.
  Values codes, restored;

  // The rest is for GPTQ, which has its square of U, row by row.
  const float* unit_upper = nullptr;
  int64_t stride = 0;
  Values compensation = {};  // What the errors of later values add to each. It is used up.
  Values spare = {};

  QUANTD_LANES bool compensates() const { return unit_upper != nullptr; }
  QUANTD_LANES Lanes Coupling(int earlier, int later) const {
    return All(unit_upper[earlier * stride + later]);
  }

  QUANTD_LANES Work From(int first) const {
    Work rest{x + first, weights + first, codes + first, restored + first};
    if (!compensates()) return rest;
    rest.unit_upper = unit_upper + first * (stride + 1);
    rest.stride = stride;
    rest.compensation = compensation + first;
    rest.spare = spare + first;
    return rest;
  }

  // What the first `count` values would become if they needed no rounding.
  QUANTD_LANES Values Targets(int count) const {
    if (!compensates()) return x;
    for (int i = 0; i < count; ++i) spare[i] = compensation[i];
    for (int i = count - 1; i >= 0; --i) {
      const Lanes added = spare[i];
      for (int k = 0; k < i; ++k) spare[k] -= Coupling(k, i) * added;
      spare[i] = added + x[i];
    }
    return spare;
  }

  QUANTD_LANES void PassErrorsOn(int first, int end) const {
    for (int i = first; i < end; ++i) {
      const Lanes error = x[i] - restored[i];
      for (int k = 0; k < first; ++k) compensation[k] += Coupling(k, i) * error;
    }
  }
};

// What is packed into a block, as floats.
struct Choice {
  Stored floats;
  Values codes, s, t;

  // The integer that a field has some bits of.
  QUANTD_LANES Lanes Biased(const BlockCodec& codec, BlockField::Part part, int index) const {
    if (part == BlockField::kCodes) return codes[index] + All(codec.codes.bias);
    return part == BlockField::kScales ? s[index] + All(codec.scales.bias) : t[index];
  }
};

// Multiplies a group's weights by more for its larger values. The least squared error would clip
// those, and always towards 0, which costs a model more than errors of either sign do. `squares`
// has each group's SumOfSquares.
QUANTD_LANES void Weigh(const BlockCodec& codec, const Work& group, Values squares) {
  Lanes total = All(0);
  for (int j = 0; j < codec.groups(); ++j) total += squares[j];
  const Lanes inverse = InverseOf(total / All(codec.values));
  for (int i = 0; i < codec.group; ++i)
    group.weights[i] *= Sqrt(All(2) + group.x[i] * group.x[i] * inverse);
}

template <class Levels, bool kHasOffsets>
class BlockEncoder {
 public:
  QUANTD_LANES explicit BlockEncoder(const BlockCodec& codec)
      : codec_(codec), levels_{codec}, has_groups_(codec.groups() > 1) {}

  // All three steps. `s` and `t` have room for each group.
  QUANTD_LANES Choice Search(const Work& block, Values s, Values t) const {
    const int size = codec_.group;
    Stored floats{All(0), All(0)};
    if (has_groups_) {
      const Values targets = block.Targets(codec_.values);
      for (int j = 0; j < codec_.groups(); ++j) {
        const Line line = FitLine(targets + j * size, block.weights + j * size);
        s[j] = line.scale;
        t[j] = line.offset;
      }
      floats = FloatsFor(s, t);
    }
    for (int j = codec_.groups() - 1; j >= 0; --j) {
      const Work group = block.From(j * size);
      const bool is_fitted = has_groups_ && !block.compensates();
      const Line line = is_fitted ? Line{s[j], t[j]} : FitLine(group.Targets(size), group.weights);
      const Stored best = Encode(group, line, floats);
      s[j] = best.scale;
      t[j] = best.offset;
      if (block.compensates()) block.PassErrorsOn(j * size, (j + 1) * size);
    }
    return {has_groups_ ? floats : Stored{s[0], t[0]}, block.codes, s, t};
  }

  // Step 1.
  QUANTD_LANES Line FitLine(Values x, Values weights) const {
    const Lanes extreme = ExtremeOf(x, codec_.group);
    if (codec_.scale_type == DType::kF8E8M0) return {PowerOfTwoFor(extreme), All(0)};
    Range range = RangeOf(x, kHasOffsets ? codec_.group : 1);
    if (has_groups_) range.low = Least(range.low, All(0));  // t is never negative.

    Line best{All(0), All(0)};
    Lanes least = All(INFINITY);
    for (int number = 0; number < kTrials; ++number) {
      const Trial trial = TrialOf(number, extreme, range);
      if (number == 0) best = trial.line;
      const Fitted fitted = LeastSquares(trial.line, x, weights);
      const Lanes loss = fitted.loss_in_steps * All(1 / (trial.reach * trial.reach));
      const auto is_better = loss < least;
      least = Select(is_better, loss, least);
      best = {Select(is_better, fitted.line.scale, best.scale),
              Select(is_better, fitted.line.offset, best.offset)};
    }
    return best;
  }

  // Step 2, from each group's line.
  QUANTD_LANES Stored FloatsFor(Values scales, Values offsets) const {
    const Lanes lowest = Least(All(0), RangeOf(offsets, codec_.groups()).low);
    const int largest = codec_.scales.min < 0 ? codec_.scales.min : codec_.scales.max;
    return {AsHalf(ExtremeOf(scales, codec_.groups()) / All(largest)),
            AsHalf(Abs(lowest) / All(codec_.max_offset))};
  }

  // Step 3, which leaves the group rounded. Returns its s and t, or if it is a whole block, d and
  // m.
  QUANTD_LANES Stored Encode(const Work& group, const Line& line, const Stored& floats) const {
    const bool compensates = group.compensates();
    const bool is_coarse = has_groups_ || codec_.scale_type == DType::kF8E8M0;
    // Passing errors on scatters the losses, so that more trials find a lower one.
    const int shifts = kHasOffsets && (is_coarse || compensates) ? 1 : 0;
    const int stretches = compensates ? (kHasOffsets ? 3 : 7) : is_coarse ? 1 : 0;
    Stored best = Near(line, floats, 0, 0, compensates);
    Lanes least = stretches > 0 ? Round(group, LineOf(best, floats), /*is_final=*/false) : All(0);
    for (int stretch = -stretches; stretch <= stretches; ++stretch) {
      for (int shift = -shifts; shift <= shifts; ++shift) {
        if (stretch == 0 && shift == 0) continue;
        const Stored trial = Near(line, floats, stretch, shift, compensates);
        const Lanes loss = Round(group, LineOf(trial, floats), /*is_final=*/false);
        const auto is_better = loss < least;
        least = Select(is_better, loss, least);
        best = {Select(is_better, trial.scale, best.scale),
                Select(is_better, trial.offset, best.offset)};
      }
    }
    Round(group, LineOf(best, floats), /*is_final=*/true);
    return best;
  }

 private:
  static constexpr int kTrials = 16;

  struct Trial {
    Line line;
    float reach;  // The levels that the group's values span under it.
  };
  struct Fitted {
    Line line;
    Lanes loss_in_steps;  // In units of the trial's scale.
  };

  // The trials put the group's ends up to about a level short of the last levels, or beyond them.
  QUANTD_LANES Trial TrialOf(int number, Lanes extreme, const Range& range) const {
    if constexpr (kHasOffsets) {
      // Each end has the margins 0, 0.35, 0.7 and -0.35.
      const float below = 0.35F * static_cast<float>((number / 4 + 1) % 4 - 1);
      const float above = 0.35F * static_cast<float>((number + 1) % 4 - 1);
      const float reach = levels_.highest() + below + above;
      const Lanes scale = (range.high - range.low) / All(reach);
      return {{scale, range.low + All(below) * scale}, reach};
    } else {
      // The lowest level is the furthest from 0, so most trials give it the extreme.
      const bool is_down = number <= 10;
      const int fifths = is_down ? number - 5 : 2 * (number - 13);
      const float beyond = static_cast<float>(fifths) / 5 * levels_.last_step();
      const float reach = is_down ? levels_.lowest() - beyond : levels_.highest() + beyond;
      return {{extreme / All(reach), All(0)}, reach};
    }
  }

  // The line that best fits the levels which `trial` gives. It is found as a correction to the
  // trial, since sums of the values would lose the digits.
  QUANTD_LANES Fitted LeastSquares(const Line& trial, Values x, Values weights) const {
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
      shift =
          Select(determinant > All(1e-5F) * w * wqq, (wqq * wr - wq * wqr) / determinant, wr / w);
      if (has_groups_) shift = Least(shift, All(0) - trial.offset * inverse);
    }
    const Lanes slope = (wqr - shift * wq) * InverseOf(wqq);
    const Lanes loss = wrr - slope * (wqr - shift * wq) - shift * (wr + wr - shift * w);
    return {{trial.scale + trial.scale * slope, trial.offset + trial.scale * shift}, loss};
  }

  // The storable line that is so many steps from this one.
  QUANTD_LANES Stored Near(const Line& line, const Stored& floats, int stretch, int shift,
                           bool goes_far) const {
    if (codec_.scale_type == DType::kF8E8M0) {
      const Lanes factor = All(stretch < 0 ? 0.5F : stretch > 0 ? 2.0F : 1.0F);
      return {Greatest(line.scale * factor, PowerOfTwoFor(All(0))), All(0)};
    }
    // A step moves the last level by a sixth of the gap to its neighbour.
    const float share = levels_.last_step() / 6 / levels_.highest();
    const Lanes middle = All(kHasOffsets ? levels_.highest() / 2 : 0);
    if (!has_groups_) {
      const Lanes scale = AsHalf(line.scale * All(1 + static_cast<float>(stretch) * share));
      const Lanes offset = line.offset + (line.scale - scale) * middle +
                           line.scale * All(static_cast<float>(shift) / 6);
      return {scale, kHasOffsets ? AsHalf(offset) : All(0)};
    }
    const Lanes exact = line.scale * InverseOf(floats.scale);
    const Lanes step = Greatest(All(1), Abs(exact) * All(goes_far ? share : 0));
    const Lanes s = Clamped(exact + All(stretch) * step, static_cast<float>(codec_.scales.min),
                            static_cast<float>(codec_.scales.max));
    const Lanes offset = line.offset + (line.scale - floats.scale * s) * middle;
    return {s, Clamped(All(shift) - offset * InverseOf(floats.offset), 0,
                       static_cast<float>(codec_.max_offset))};
  }

  QUANTD_LANES Line LineOf(const Stored& stored, const Stored& floats) const {
    if (!has_groups_) return {stored.scale, stored.offset};
    return {floats.scale * stored.scale, All(0) - floats.offset * stored.offset};
  }

  // Returns the group's loss.
  QUANTD_LANES Lanes Round(const Work& group, const Line& line, bool is_final) const {
    const Lanes inverse = InverseOf(line.scale);
    const bool compensates = group.compensates();
    const Values added = group.spare;
    for (int i = 0; compensates && i < codec_.group; ++i) added[i] = group.compensation[i];
    Lanes loss = All(0);
    for (int i = codec_.group - 1; i >= 0; --i) {
      const Lanes target = compensates ? group.x[i] + added[i] : group.x[i];
      const Lanes steps = (kHasOffsets ? target - line.offset : target) * inverse;
      Lanes value = line.scale * levels_.Nearest(steps);
      if constexpr (kHasOffsets) value += line.offset;
      loss += group.weights[i] * (target - value) * (target - value);
      if (is_final) {
        group.codes[i] = levels_.NearestCode(steps);
        group.restored[i] = value + All(0);  // Not every Clamped keeps the sign of a zero.
      }
      const Lanes error = group.x[i] - value;
      for (int k = 0; compensates && k < i; ++k) added[k] += group.Coupling(k, i) * error;
    }
    return loss;
  }

  const BlockCodec& codec_;
  const Levels levels_;
  const bool has_groups_;
};

template <class Visit>
QUANTD_LANES auto WithEncoder(const BlockCodec& codec, const Visit& visit) {
  if (codec.table.is_used) return visit(BlockEncoder<TableLevels, false>(codec));
  if (codec.has_offsets()) return visit(BlockEncoder<EvenLevels, true>(codec));
  return visit(BlockEncoder<EvenLevels, false>(codec));
}

// For a codec that has_plain_rounding. That multiplies by the reciprocal of a scale that is not yet
// in F16, and its ties are not to even.
QUANTD_LANES Stored RoundPlainly(const BlockCodec& codec, const Work& block) {
  const Values x = block.x;
  const Lanes extreme = ExtremeOf(x, codec.values);
  if (codec.table.is_used) {
    const TableLevels levels{codec};
    const Lanes d = PowerOfTwoFor(extreme);
    for (int i = 0; i < codec.values; ++i) {
      block.codes[i] = levels.NearestCode(x[i] / d);
      block.restored[i] = d * levels.Nearest(x[i] / d);
    }
    return {d, All(0)};
  }
  const BlockIntegers codes = codec.codes;
  Lanes low = All(0), scale = extreme / All(codes.min);  // The extreme takes the spare code.
  if (codes.is_twos_complement()) scale = Abs(extreme) / All(codes.max);
  if (codec.has_offsets()) {
    const Range range = RangeOf(x, codec.values);
    low = range.low;
    scale = (range.high - low) / All(codes.max);
  }
  const Stored floats{AsHalf(scale), AsHalf(low)};
  const Lanes inverse = InverseOf(scale), bias = All(codes.bias);
  for (int i = 0; i < codec.values; ++i) {
    const Lanes steps = (x[i] - low) * inverse;
    // Twice the fraction, truncated, is 1 from a half on.
    const Lanes code = codes.is_twos_complement()
                           ? Trunc(steps) + Trunc((steps - Trunc(steps)) * All(2))
                           : Trunc(steps + (bias + All(0.5F))) - bias;
    block.codes[i] = Least(All(codes.max), code);
    block.restored[i] = floats.scale * block.codes[i] + floats.offset;
  }
  return floats;
}

// What a QuantizeOp does to a block, whose weights are its columns' importance, or else ones.
QUANTD_LANES Choice Quantize(const BlockCodec& codec, bool has_importance, const Work& block,
                             Values s, Values t) {
  if (!has_importance && codec.has_plain_rounding())
    return {RoundPlainly(codec, block), block.codes, s, t};
  for (int j = 0; j < codec.groups(); ++j)
    s[j] = SumOfSquares(block.x + j * codec.group, codec.group);
  for (int j = 0; j < codec.groups(); ++j) Weigh(codec, block.From(j * codec.group), s);
  return WithEncoder(
      codec, [&](const auto& encoder) QUANTD_LAMBDA { return encoder.Search(block, s, t); });
}

// What an EncodeColumnsOp does to one. The choice is in the order of the row's channels.
QUANTD_LANES Choice QuantizeCompensated(const BlockCodec& codec, const int64_t* channels,
                                        const Work& block, Values s, Values t) {
  const Choice found = WithEncoder(
      codec, [&](const auto& encoder) QUANTD_LAMBDA { return encoder.Search(block, s, t); });
  const Choice placed{found.floats, block.spare, block.compensation,
                      block.compensation + codec.groups()};
  for (int i = 0; i < codec.values; ++i) {
    const auto place = static_cast<int>(channels[i] % codec.values);
    placed.codes[place] = found.codes[i];
    placed.s[place / codec.group] = found.s[i / codec.group];
    placed.t[place / codec.group] = found.t[i / codec.group];
  }
  return placed;
}
