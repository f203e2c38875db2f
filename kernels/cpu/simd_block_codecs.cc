// The block codecs' encoder on vectors: brings a block into each lane, and packs what was chosen.
#include <array>

#include "kernels/cpu/block_codecs.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd_block_codecs.cc"
#include "hwy/foreach_target.h"
// Must follow foreach_target.h.
#include "kernels/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quantd::kernels::cpu::HWY_NAMESPACE {

// What scalar_blocks.h defines for one block.
#define QUANTD_LANES HWY_INLINE
#define QUANTD_LAMBDA HWY_ATTR
#define QUANTD_UNROLL HWY_UNROLL(15)

using BlockTag = hn::CappedTag<float, 16>;
using Lanes = hn::Vec<BlockTag>;
using Values = Lanes*;
using hn::Abs;
using hn::Sqrt;
using hn::Trunc;

template <class Number>
HWY_INLINE Lanes All(Number number) {
  return hn::Set(BlockTag(), static_cast<float>(number));
}
HWY_INLINE Lanes Select(hn::Mask<BlockTag> condition, Lanes yes, Lanes no) {
  return hn::IfThenElse(condition, yes, no);
}
HWY_INLINE Lanes AsHalf(Lanes x) {
  return WidenLanes<DType::kF16>(BlockTag(), NarrowLanes<DType::kF16>(BlockTag(), x));
}
HWY_INLINE Lanes BinadeOf(Lanes x) { return hn::And(x, All(INFINITY)); }
HWY_INLINE Lanes Clamped(Lanes x, float min, float max) {
  return hn::Round(hn::Min(hn::Max(x, All(min)), All(max)));
}

#include "kernels/codecs/block_encoder-inl.h"

#undef QUANTD_LANES
#undef QUANTD_LAMBDA
#undef QUANTD_UNROLL

// Not a std::array, whose constructor is compiled for no target and so cannot make NEON's vectors.
using BlockLanes = Lanes[kMaxBlockValues];

// Room for the encoder's arrays.
struct BlockArrays {
  HWY_INLINE BlockArrays() {}  // NOLINT(modernize-use-equals-default): the same holds for that.

  BlockLanes x, weights, codes, restored;
  Lanes s[kMaxBlockGroups], t[kMaxBlockGroups];

  Work work() { return {x, weights, codes, restored}; }
};

constexpr int64_t kLanes = hn::MaxLanes(BlockTag());
using BlockWords = hn::Vec<Words<BlockTag>>;
template <class T>
using LaneArray = std::array<T, kLanes>;

HWY_INLINE LaneArray<float> ArrayOf(Lanes lanes) {
  LaneArray<float> array;
  hn::StoreU(lanes, BlockTag(), array.data());
  return array;
}

// Lane k of `lanes[i]` becomes `starts[k][i]`.
HWY_INLINE void Transpose(const LaneArray<const float*>& starts, int count, Values lanes) {
  const BlockTag d;
  for (int first = 0; first < count; first += kLanes) {
    Lanes tile[kLanes];
    HWY_UNROLL(16)
    for (int64_t k = 0; k < kLanes; ++k) tile[k] = hn::LoadU(d, starts[k] + first);
#if HWY_TARGET != HWY_SCALAR
    // Each round moves a bit of an element's column to its row.
    HWY_UNROLL(4)
    for (int64_t done = 1; done < kLanes; done *= 2) {
      Lanes before[kLanes];
      HWY_UNROLL(16)
      for (int64_t k = 0; k < kLanes; ++k) before[k] = tile[k];
      HWY_UNROLL(8)
      for (int64_t k = 0; k < kLanes / 2; ++k) {
        tile[k] = hn::ConcatEven(d, before[2 * k + 1], before[2 * k]);
        tile[k + kLanes / 2] = hn::ConcatOdd(d, before[2 * k + 1], before[2 * k]);
      }
    }
#endif
    HWY_UNROLL(16)
    for (int64_t k = 0; k < kLanes; ++k) lanes[first + k] = tile[k];
  }
}

// The first `count` lanes' blocks, `stride` bytes apart.
HWY_INLINE void Pack(const BlockCodec& codec, const Choice& choice, int64_t count,
                     std::byte* blocks, int64_t stride) {
  const BlockTag d;
  const Words<BlockTag> du;
  BlockWords bytes[kMaxBlockValues];
  std::fill_n(bytes, codec.bytes, hn::Zero(du));
  const auto word = [&](Lanes x)
                        HWY_ATTR { return hn::BitCast(du, hn::ConvertTo(Ints<BlockTag>(), x)); };
  const auto put_half = [&](Lanes x, int byte) HWY_ATTR {
    bytes[byte] = NarrowLanes<DType::kF16>(d, x);
    bytes[byte + 1] = hn::ShiftRight<8>(bytes[byte]);
  };
  if (codec.scale_type == DType::kF16) {
    put_half(choice.floats.scale, codec.scale_byte);
  } else {  // Made larger first, since the least are subnormal.
    bytes[codec.scale_byte] =
        hn::ShiftRight<23>(hn::BitCast(du, choice.floats.scale * All(4))) - hn::Set(du, 1);
  }
  if (codec.has_offsets()) put_half(choice.floats.offset, codec.offset_byte);
  for (const BlockField& field : codec.fields) {
    const BlockWords mask = hn::Set(du, (1U << field.bits) - 1);
    codec.ForEachPlace(field, [&](int index, int byte, int shift) HWY_ATTR {
      const BlockWords bits = hn::And(
          hn::ShiftRightSame(word(choice.Biased(codec, field.part, index)), field.low_bit), mask);
      bytes[byte] = hn::Or(bytes[byte], hn::ShiftLeftSame(bits, shift));
    });
  }
  HWY_ALIGN std::array<LaneArray<uint32_t>, kMaxBlockValues> stored;
  for (int i = 0; i < codec.bytes; ++i) hn::Store(bytes[i], du, stored[i].data());
  for (int64_t k = 0, size = codec.bytes; k < count; ++k) {
    for (int64_t i = 0; i < size; ++i)
      blocks[k * stride + i] = static_cast<std::byte>(stored[i][k]);
  }
}

// A QuantizeOp's work on one vector of consecutive blocks after another.
class BlockRun {
 public:
  explicit BlockRun(const QuantizeOp& op) : op_(op), source_(op.source), codec_(*op.grid.codec) {}

  void Encode(int64_t first_block, int64_t count, ErrorSums& sums) {
    first_ = first_block * codec_.values;
    count_ = count;
    Load();
    const Choice choice = Quantize(codec_, op_.importance != nullptr, block_, arrays_.s, arrays_.t);
    if (op_.codes != nullptr) {
      Pack(codec_, choice, count, ElementAt(op_.codes, DType::kU8, first_block * codec_.bytes),
           codec_.bytes);
    }
    const bool is_as_stored = source_.factors.forward == nullptr && op_.emulated == nullptr;
    if (!is_as_stored || !AddByBlock(sums)) AddByElement(sums);
  }

 private:
  // Lanes beyond the last block repeat it.
  int64_t StartOf(int64_t lane) const { return std::min(lane, count_ - 1) * codec_.values; }

  void LoadByColumn(const float* by_column, Values lanes) const {
    LaneArray<const float*> starts;
    for (int64_t k = 0; k < kLanes; ++k)
      starts[k] = by_column + (first_ + StartOf(k)) % source_.layout.cols;
    Transpose(starts, codec_.values, lanes);
  }

  void Load() {
    WithFloatType(source_.dtype, [&](auto type) HWY_ATTR {
      for (int64_t i = 0; i < count_ * codec_.values; i += kLanes)
        hn::StoreU(LoadFloats<type()>(BlockTag(), source_.data, first_ + i), BlockTag(), &wide_[i]);
    });
    LaneArray<const float*> starts;
    for (int64_t k = 0; k < kLanes; ++k) starts[k] = &wide_[StartOf(k)];
    Transpose(starts, codec_.values, block_.x);
    if (source_.factors.forward != nullptr) {
      LoadByColumn(source_.factors.forward, block_.weights);
      for (int i = 0; i < codec_.values; ++i) block_.x[i] *= block_.weights[i];
    }
    if (op_.importance != nullptr) return LoadByColumn(op_.importance, block_.weights);
    if (!codec_.has_plain_rounding()) std::fill_n(block_.weights, codec_.values, All(1));
  }

  // False, with nothing added, if some value may be NaN or out of range, or its square underflow.
  bool AddByBlock(ErrorSums& sums) const {
    Lanes signal = All(0), noise = signal, largest = signal;
    for (int i = 0; i < codec_.values; ++i) {
      const Lanes error = block_.x[i] - block_.restored[i];
      signal += block_.x[i] * block_.x[i];
      noise += error * error;
      largest = hn::Max(largest, hn::Abs(error));
    }
    const LaneArray<float> signals = ArrayOf(signal), noises = ArrayOf(noise);
    const LaneArray<float> errors = ArrayOf(largest);
    ErrorSums part;
    for (int64_t k = 0; k < count_; ++k) {
      if (!ErrorSums::RulesOutBad(signals[k] + noises[k], source_.dtype)) return false;
      if (errors[k] > 0 && std::min(signals[k], noises[k]) < 1e-30F) return false;
      part.Add({.signal = signals[k], .noise = noises[k], .max_error = errors[k]});
    }
    sums.Add(part);
    return true;
  }

  void AddByElement(ErrorSums& sums) const {
    const DType dtype = source_.dtype;
    for (int i = 0; i < codec_.values; ++i) {
      const LaneArray<float> restored = ArrayOf(block_.restored[i]);
      for (int64_t k = 0; k < count_; ++k) {
        const int64_t index = first_ + StartOf(k) + i;
        float value = restored[k];
        if (source_.factors.inverse != nullptr)
          value *= source_.factors.inverse[index % source_.layout.cols];
        if (op_.emulated != nullptr) {
          StoreBits(Narrow(value, dtype), op_.emulated, dtype, index);
          value = LoadFloat(op_.emulated, dtype, index);
        }
        sums.AddElement(wide_[index - first_], value, dtype, index);
      }
    }
  }

  const QuantizeOp& op_;
  const Source& source_;
  const BlockCodec& codec_;
  int64_t first_ = 0;  // An element.
  int64_t count_ = 0;  // Of blocks.
  std::array<float, kLanes * kMaxBlockValues> wide_;
  BlockArrays arrays_;
  const Work block_ = arrays_.work();
};

ErrorSums EncodeBlockRunImpl(const QuantizeOp& op, int64_t first, int64_t end) {
  ErrorSums sums;
  BlockRun run(op);
  for (; first < end; first += kLanes) run.Encode(first, std::min(kLanes, end - first), sums);
  return sums;
}

void EncodeColumnStripImpl(const EncodeColumnsOp& op, int64_t first, int64_t end) {
  const BlockCodec& codec = *op.grid.codec;
  const ColumnRun& run = op.columns;
  BlockArrays arrays;
  BlockLanes compensation, spare;
  Work block = arrays.work();
  block.unit_upper = run.unit_upper.data;
  block.stride = run.unit_upper.stride;
  block.compensation = compensation;
  block.spare = spare;
  for (int i = 0; i < codec.values; ++i) block.weights[i] = All(run.diagonal[i]);
  for (; first < end; first += kLanes) {
    const int64_t count = std::min(kLanes, end - first);
    const auto load = [&](const float* columns, int i) HWY_ATTR {
      LaneArray<float> lanes{};
      if (columns != nullptr) std::copy_n(columns + i * run.rows + first, count, lanes.begin());
      return hn::LoadU(BlockTag(), lanes.data());
    };
    for (int i = 0; i < codec.values; ++i) {
      block.x[i] = load(run.weights, i);
      block.compensation[i] = load(run.compensation, i);
    }
    const Choice choice = QuantizeCompensated(codec, op.channels, block, arrays.s, arrays.t);
    for (int i = 0; i < codec.values; ++i) {
      const LaneArray<float> errors = ArrayOf(block.x[i] - block.restored[i]);
      std::copy_n(errors.begin(), count, op.errors + i * run.rows + first);
    }
    std::byte* blocks = op.blocks + op.channels[0] / codec.values * codec.bytes;
    Pack(codec, choice, count, blocks + first * op.row_bytes, op.row_bytes);
  }
}

}  // namespace quantd::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace quantd::kernels::cpu {

HWY_EXPORT(EncodeBlockRunImpl);
HWY_EXPORT(EncodeColumnStripImpl);

ErrorSums EncodeBlockRun(const QuantizeOp& op, int64_t first, int64_t end) {
  return HWY_DYNAMIC_DISPATCH(EncodeBlockRunImpl)(op, first, end);
}

void EncodeColumnStrip(const EncodeColumnsOp& op, int64_t first, int64_t end) {
  HWY_DYNAMIC_DISPATCH(EncodeColumnStripImpl)(op, first, end);
}

}  // namespace quantd::kernels::cpu
#endif
