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

#include "quantd/dtype.h"

namespace quantd::kernels {

inline constexpr int kMaxBlockValues = 256;
inline constexpr int kMaxBlockGroups = 16;

// Where some bits of a block's integers lie. They are packed in runs of `run` bytes: the first
// `run` integers take the lowest bits of a run's bytes, the next `run` the bits above those, and so
// on until the bytes are full and the next run begins.
struct BlockField {
  enum Part : uint8_t { kCodes, kScales, kOffsets };  // q, s and t.

  Part part;
  int byte;  // Of the first run.
  int run;
  int bits;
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

  constexpr bool is_twos_complement() const { return min + bias < 0; }
};

struct BlockCodec {
  const char* name;  // As recipes give it.
  int values;        // In a block: consecutive input channels of one row.
  int bytes;         // Of an encoded block, which may be unaligned.
  int group;         // The values that share a sub-scale.

  BlockIntegers codes;
  std::span<const float> levels = {};  // By code. If there are none, a code is its own level.
  BlockIntegers scales = {};           // s
  int max_offset = 1;                  // t

  int scale_byte = 0;  // Of d. As F8_E8M0 it is stored doubled, since the levels are.
  DType scale_type = DType::kF16;
  int offset_byte = -1;  // Of m, in F16. Negative if there is none.
  std::span<const BlockField> fields;

  constexpr int groups() const { return values / group; }
  constexpr bool has_offsets() const { return offset_byte >= 0; }

  // Calls `visit(index, byte, shift)` for each integer that the field has.
  template <class Visit>
  constexpr void ForEachPlace(const BlockField& field, const Visit& visit) const {
    const int all = field.part == BlockField::kCodes ? values : groups();
    const int end = field.count > 0 ? field.first + field.count : all;
    for (int index = field.first, start = field.byte; index < end; start += field.run) {
      for (int shift = field.shift; shift + field.bits <= 8 && index < end; shift += field.bits) {
        for (int byte = start; byte < start + field.run; ++byte) visit(index++, byte, shift);
      }
    }
  }

  // Takes any bytes.
  void Decode(const std::byte* block, float* x) const;
};

std::span<const BlockCodec> BlockCodecs();

}  // namespace quantd::kernels
