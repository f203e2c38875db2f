// Brings blocks into the lanes of the encoder, and packs what it chose.
#include "kernels/cpu/block_codecs.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd_block_codecs.cc"
#include "hwy/foreach_target.h"
// Must follow foreach_target.h.
#include "kernels/cpu/block_encoder-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quantd::kernels::cpu::HWY_NAMESPACE {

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
HWY_INLINE void Transpose(const LaneArray<const float*>& starts, int count, BlockValues& lanes) {
  HWY_ALIGN std::array<LaneArray<float>, 16> tile;
  for (int first = 0; first < count; first += std::ssize(tile)) {
    for (int64_t k = 0; k < kLanes; ++k) {
      HWY_UNROLL(16)
      for (int i = 0; i < std::ssize(tile); ++i) tile[i][k] = starts[k][first + i];
    }
    for (int i = 0; i < std::ssize(tile); ++i)
      lanes[first + i] = hn::Load(BlockTag(), tile[i].data());
  }
}

// The first `count` lanes' blocks, `stride` bytes apart.
HWY_INLINE void Pack(const BlockCodec& codec, const BlockChoice& choice, int64_t count,
                     std::byte* blocks, int64_t stride) {
  const BlockTag d;
  const Words<BlockTag> du;
  std::array<BlockWords, kMaxBlockValues> bytes;
  std::fill_n(bytes.begin(), codec.bytes, hn::Zero(du));
  const auto word = [&](Lanes x) HWY_ATTR {
    return hn::BitCast(du, hn::ConvertTo(Ints<BlockTag>(), x));
  };
  const auto put_half = [&](Lanes x, int byte) HWY_ATTR {
    bytes[byte] = NarrowLanes<DType::kF16>(d, x);
    bytes[byte + 1] = hn::ShiftRight<8>(bytes[byte]);
  };
  if (codec.scale_type == DType::kF16) {
    put_half(choice.d, codec.scale_byte);
  } else {  // Made larger first, since the least are subnormal.
    bytes[codec.scale_byte] =
        hn::ShiftRight<23>(hn::BitCast(du, choice.d * All(4))) - hn::Set(du, 1);
  }
  if (codec.has_offsets()) put_half(choice.m, codec.offset_byte);
  // By BlockField::Part.
  const Lanes* const parts[] = {choice.codes.data(), choice.s.data(), choice.t.data()};
  const int biases[] = {codec.codes.bias, codec.scales.bias, 0};
  for (const BlockField& field : codec.fields) {
    const Lanes bias = All(biases[field.part]);
    const BlockWords mask = hn::Set(du, (1U << field.bits) - 1);
    codec.ForEachPlace(field, [&](int index, int byte, int shift) HWY_ATTR {
      const BlockWords bits =
          hn::And(hn::ShiftRightSame(word(parts[field.part][index] + bias), field.low_bit), mask);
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
    if (op_.importance == nullptr && HasPlainRounding(codec_)) {
      RoundPlainly(codec_, in_.x, choice_);
    } else {
      Weigh();
      SearchBlocks(codec_, in_, choice_);
    }
    if (op_.codes != nullptr) {
      Pack(codec_, choice_, count, ElementAt(op_.codes, DType::kU8, first_block * codec_.bytes),
           codec_.bytes);
    }
    const bool is_as_stored = source_.factors.forward == nullptr && op_.emulated == nullptr;
    if (!is_as_stored || !AddByBlock(sums)) AddByElement(sums);
  }

 private:
  // Lanes beyond the last block repeat it.
  int64_t StartOf(int64_t lane) const { return std::min(lane, count_ - 1) * codec_.values; }

  void LoadByColumn(const float* by_column, BlockValues& lanes) const {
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
    Transpose(starts, codec_.values, in_.x);
    if (source_.factors.forward == nullptr) return;
    LoadByColumn(source_.factors.forward, in_.weights);
    for (int i = 0; i < codec_.values; ++i) in_.x[i] *= in_.weights[i];
  }

  // Large weights count for more. The least squared error would clip them, and always towards 0,
  // which costs a model more than errors of either sign do.
  void Weigh() {
    if (op_.importance != nullptr) LoadByColumn(op_.importance, in_.weights);
    Lanes variance = All(0);
    for (int i = 0; i < codec_.values; ++i) variance += in_.x[i] * in_.x[i];
    const Lanes inverse = InverseOf(variance / All(codec_.values));
    for (int i = 0; i < codec_.values; ++i) {
      const Lanes size = hn::Sqrt(All(2) + in_.x[i] * in_.x[i] * inverse);
      in_.weights[i] = op_.importance != nullptr ? in_.weights[i] * size : size;
    }
  }

  // False, with nothing added, if some value may be NaN or out of range.
  bool AddByBlock(ErrorSums& sums) const {
    Lanes signal = All(0), noise = signal, largest = signal;
    for (int i = 0; i < codec_.values; ++i) {
      const Lanes error = in_.x[i] - choice_.restored[i];
      signal += in_.x[i] * in_.x[i];
      noise += error * error;
      largest = hn::Max(largest, hn::Abs(error));
    }
    const LaneArray<float> signals = ArrayOf(signal), noises = ArrayOf(noise);
    const LaneArray<float> errors = ArrayOf(largest);
    ErrorSums part;
    for (int64_t k = 0; k < count_; ++k) {
      if (!ErrorSums::RulesOutBad(signals[k] + noises[k], source_.dtype)) return false;
      part.Add({.signal = signals[k], .noise = noises[k], .max_error = errors[k]});
    }
    sums.Add(part);
    return true;
  }

  void AddByElement(ErrorSums& sums) const {
    const DType dtype = source_.dtype;
    for (int i = 0; i < codec_.values; ++i) {
      const LaneArray<float> restored = ArrayOf(choice_.restored[i]);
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
  BlockInputs in_;
  BlockChoice choice_;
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
  BlockInputs in;
  BlockChoice choice, in_place;
  in.unit_upper = run.unit_upper;
  for (int i = 0; i < codec.values; ++i) in.weights[i] = All(run.diagonal[i]);
  for (; first < end; first += kLanes) {
    const int64_t count = std::min(kLanes, end - first);
    const auto load = [&](const float* columns, int i) HWY_ATTR {
      LaneArray<float> lanes{};
      if (columns != nullptr) std::copy_n(columns + i * run.rows + first, count, lanes.begin());
      return hn::LoadU(BlockTag(), lanes.data());
    };
    for (int i = 0; i < codec.values; ++i) {
      in.x[i] = load(run.weights, i);
      in.compensation[i] = load(run.compensation, i);
    }
    SearchBlocks(codec, in, choice);
    in_place.d = choice.d;
    in_place.m = choice.m;
    for (int i = 0; i < codec.values; ++i) {
      const LaneArray<float> errors = ArrayOf(in.x[i] - choice.restored[i]);
      std::copy_n(errors.begin(), count, op.errors + i * run.rows + first);
      const int64_t place = op.channels[i] % codec.values;
      in_place.codes[place] = choice.codes[i];
      if (codec.groups() == 1) continue;
      in_place.s[place / codec.group] = choice.s[i / codec.group];
      in_place.t[place / codec.group] = choice.t[i / codec.group];
    }
    std::byte* blocks = op.blocks + op.channels[0] / codec.values * codec.bytes;
    Pack(codec, in_place, count, blocks + first * op.row_bytes, op.row_bytes);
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
