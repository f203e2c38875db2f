// The block codecs' encoder for one block at a time, as a GPU's thread takes it.
#pragma once

#include "kernels/codecs/block_codec.h"

namespace quantd::kernels::scalar {

#ifdef __CUDACC__
#define QUANTD_LANES __device__ inline
#else
#define QUANTD_LANES inline
#endif
#define QUANTD_LAMBDA
#define QUANTD_UNROLL

using Lanes = float;

// An array whose elements lie apart, so that those of neighbouring threads can lie side by side.
struct Values {
  float* first = nullptr;
  int stride = 1;

  QUANTD_LANES float& operator[](int index) const { return first[index * stride]; }
  QUANTD_LANES Values operator+(int count) const { return {first + count * stride, stride}; }
};

template <class Number>
QUANTD_LANES float All(Number number) {
  return static_cast<float>(number);
}
QUANTD_LANES float Select(bool condition, float yes, float no) { return condition ? yes : no; }
QUANTD_LANES float Abs(float x) { return fabsf(x); }
QUANTD_LANES float Sqrt(float x) { return sqrtf(x); }
QUANTD_LANES float Trunc(float x) { return truncf(x); }
QUANTD_LANES float AsHalf(float x) { return Widen(Narrow(x, DType::kF16), DType::kF16); }
// The power of two at or below the magnitude.
QUANTD_LANES float BinadeOf(float x) { return BitsAs<float>(BitsAs<uint32_t>(x) & kExponentBits); }
// The nearest integer in that range.
QUANTD_LANES float Clamped(float x, float min, float max) {
  return rintf(AtMost(AtLeast(x, min), max));
}

#include "kernels/codecs/block_encoder-inl.h"

// Byte `byte` of the encoded block.
QUANTD_LANES uint8_t ByteOf(const BlockCodec& codec, const Choice& choice, int byte) {
  const int in_d = byte - codec.scale_byte, in_m = byte - codec.offset_byte;
  if (codec.scale_type == DType::kF8E8M0 && in_d == 0)  // Enlarged, as the least are subnormal.
    return (BitsAs<uint32_t>(choice.floats.scale * 4) >> 23) - 1;
  if (codec.scale_type == DType::kF16 && (in_d == 0 || in_d == 1))
    return Narrow(choice.floats.scale, DType::kF16) >> 8 * in_d;
  if (codec.has_offsets() && (in_m == 0 || in_m == 1))
    return Narrow(choice.floats.offset, DType::kF16) >> 8 * in_m;
  uint32_t bits = 0;
  for (const BlockField& field : codec.fields) {
    const int in_field = byte - field.byte, in_a_byte = (8 - field.shift) / field.bits;
    for (int k = 0; in_field >= 0 && k < in_a_byte; ++k) {
      const int index =
          field.first + (in_field / field.run * in_a_byte + k) * field.run + in_field % field.run;
      if (index >= codec.EndOf(field)) break;
      // It is NaN only in a block that is refused.
      const auto integer =
          static_cast<int>(Clamped(choice.Biased(codec, field.part, index), -128, 255));
      bits |= (integer >> field.low_bit & ((1 << field.bits) - 1))
              << (field.shift + k * field.bits);
    }
  }
  return static_cast<uint8_t>(bits);
}

#undef QUANTD_LANES
#undef QUANTD_LAMBDA
#undef QUANTD_UNROLL

}  // namespace quantd::kernels::scalar
