// Formats whose blocks are self-contained: scales, sub-scales and codes lie together in a fixed
// number of bytes, as in GGUF. Each is a row of data in block_codec.cc, and one encoder serves all.
//
// A block is cut into equal groups. The value with code q in group j is
//
//   d * s[j] * level(q) - m * t[j].
//
// d and m are the block's own floats, and s and t small integers, its sub-scales. A block of one
// group has no sub-scales, and its value is d * level(q) + m. Formats without m are symmetric.
// Every product is exact in F32, so the order of the arithmetic cannot show.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/codecs/floats.h"

namespace quantd::kernels {

inline constexpr int kMaxBlockValues = 256;
inline constexpr int kMaxBlockGroups = 16;
inline constexpr int kMaxGroupValues = 32;

// Where some bits of a block's integers lie. They are packed in runs of `run` bytes: the first
// `run` integers take the lowest bits of a run's bytes, the next `run` the bits above those, and so
// on until the bytes are full and the next run begins.
struct BlockField {
  enum Part : uint8_t { kCodes, kScales, kOffsets };  // q, s and t.

  Part part = kCodes;
  int byte = 0;  // Of the first run.
  int run = 0;
  int bits = 0;
  int low_bit = 0;  // The lowest of the integer's bits that the field holds.
  // For a field that has only some of the integers, and shares its one run with other fields.
  int first = 0;
  int count = 0;
  int shift = 0;
};

// The integers that the encoder chooses from. Each is stored plus `bias`, or if that leaves some
// below 0, in two's complement.
struct BlockIntegers {
  int min = 1;
  int max = 1;
  int bias = 0;

  QUANTD_HOST_DEVICE constexpr bool is_twos_complement() const { return min + bias < 0; }
  QUANTD_HOST_DEVICE float ValueOf(uint8_t stored) const {
    return static_cast<float>(is_twos_complement() ? static_cast<int8_t>(stored) : stored - bias);
  }
};

// What the codes stand for, where they are not their own levels.
struct LevelTable {
  static constexpr int kCount = 16;

  bool is_used = false;
  float by_code[kCount] = {};
  // In rising order. A value takes the last level whose bound it is above, so ties go towards 0.
  float levels[kCount] = {};
  float codes[kCount] = {};
  float bounds[kCount] = {};
};

// It has no pointer that kernels follow, so a copy of it serves on a GPU.
struct BlockCodec {
  static constexpr int kMaxFields = 8;
  struct Fields {
    int count = 0;
    BlockField all[kMaxFields] = {};

    QUANTD_HOST_DEVICE constexpr const BlockField* begin() const { return all; }
    QUANTD_HOST_DEVICE constexpr const BlockField* end() const { return all + count; }
  };

  const char* name;  // As recipes give it.
  int values;        // In a block: consecutive input channels of one row.
  int bytes;         // Of an encoded block, which may be unaligned.
  int group;         // The values that share a sub-scale.

  BlockIntegers codes;
  LevelTable table = {};
  BlockIntegers scales = {};  // s
  int max_offset = 1;         // t

  int scale_byte = 0;  // Of d. As F8_E8M0 it is stored doubled, since the levels are.
  DType scale_type = DType::kF16;
  int offset_byte = -1;  // Of m, in F16. Negative if there is none.
  Fields fields;

  QUANTD_HOST_DEVICE constexpr int groups() const { return values / group; }
  QUANTD_HOST_DEVICE constexpr bool has_offsets() const { return offset_byte >= 0; }

  // Whether the format's definition says how to round a block, with no search.
  QUANTD_HOST_DEVICE bool has_plain_rounding() const {
    return groups() == 1 && (!table.is_used || scale_type == DType::kF8E8M0);
  }

  // The index after that of the field's last integer.
  QUANTD_HOST_DEVICE constexpr int EndOf(const BlockField& field) const {
    if (field.count > 0) return field.first + field.count;
    return field.part == BlockField::kCodes ? values : groups();
  }

  // Calls `visit(index, byte, shift)` for each integer that the field has.
  template <class Visit>
  constexpr void ForEachPlace(const BlockField& field, const Visit& visit) const {
    const int end = EndOf(field);
    for (int index = field.first, start = field.byte; index < end; start += field.run) {
      for (int shift = field.shift; shift + field.bits <= 8 && index < end; shift += field.bits) {
        for (int byte = start; byte < start + field.run; ++byte) visit(index++, byte, shift);
      }
    }
  }

  // The scale and offset of a group of that block, from its s and t as they are stored.
  struct Line {
    float scale, offset;
  };
  QUANTD_HOST_DEVICE Line LineOf(const uint8_t* block, uint8_t s, uint8_t t) const {
    const auto half = [&](int byte) {
      return Widen(block[byte] | block[byte + 1] << 8, DType::kF16);
    };
    const uint32_t first = block[scale_byte];
    const float d = scale_type == DType::kF16
                        ? half(scale_byte)
                        : BitsAs<float>(first < 2 ? 0x200000U << first : (first - 1) << 23);
    const float m = has_offsets() ? half(offset_byte) : 0;
    if (groups() == 1) return {d, m};
    return {d * scales.ValueOf(s), -m * static_cast<float>(t)};
  }

  QUANTD_HOST_DEVICE float ValueOf(uint8_t code, const Line& line) const {
    const float value = line.scale * (table.is_used ? table.by_code[code] : codes.ValueOf(code));
    return has_offsets() ? value + line.offset : value;
  }

  // Takes any bytes.
  void Decode(const std::byte* block, float* x) const;
};

inline constexpr size_t kBlockCodecCount = 13;
std::span<const BlockCodec, kBlockCodecCount> BlockCodecs();

}  // namespace quantd::kernels
