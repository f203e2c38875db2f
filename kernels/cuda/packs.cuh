// A thread works on a pack of consecutive elements. Packs of 8 move in 16-byte
// loads, and need aligned rows; packs of 1 take anything.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "kernels/ops.h"

namespace quantd::kernels::cuda {

inline constexpr int kWide = 8;

template <class T, int kWidth>
struct Pack {
  T at[kWidth];
};

// A pack as it is stored. Only packs of 8 32-bit elements reach `high`.
struct Raw {
  uint4 low;
  uint4 high;
};

inline bool IsAligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % 16 == 0;
}

// Whether factors can be read for packs of 8.
inline bool IsAligned(const Factors& factors) {
  return factors.per_row || (IsAligned(factors.forward) && IsAligned(factors.inverse));
}

// Whether every pack of 8 lies in one row, and in one block or eight.
inline bool FitsWidePacks(const BlockLayout& layout) {
  return layout.cols % kWide == 0 && (layout.block_cols % kWide == 0 || layout.block_cols == 1);
}

__device__ inline int BitsOf(DType dtype) { return 8 * ElementBytes(dtype); }
__device__ inline int BitsOf(const Grid& grid) { return grid.bits; }

// The pack that starts at element `index`, whose elements have 4, 8, 16 or 32 bits.
template <int kWidth>
__device__ inline Raw LoadRaw(const void* data, int bits, int64_t index) {
  const auto* bytes = static_cast<const uint8_t*>(data) + ((index * bits) >> 3);
  Raw raw = {};
  if constexpr (kWidth == 1) {
    raw.low.x = bits == 4 ? (bytes[0] >> (index % 2 * 4)) & 15 : bytes[0];
    if (bits >= 16) raw.low.x |= uint32_t{bytes[1]} << 8;
    if (bits == 32) raw.low.x |= uint32_t{bytes[2]} << 16 | uint32_t{bytes[3]} << 24;
  } else if (bits >= 16) {
    raw.low = __ldg(reinterpret_cast<const uint4*>(bytes));
    if (bits == 32) raw.high = __ldg(reinterpret_cast<const uint4*>(bytes) + 1);
  } else if (bits == 8) {
    const uint2 pair = __ldg(reinterpret_cast<const uint2*>(bytes));
    raw.low = {pair.x, pair.y, 0, 0};
  } else {
    raw.low.x = __ldg(reinterpret_cast<const uint32_t*>(bytes));
  }
  return raw;
}

template <int kBits>
__device__ inline Pack<uint32_t, kWide> Split(const Raw& raw) {
  const uint32_t words[] = {raw.low.x,  raw.low.y,  raw.low.z,  raw.low.w,
                            raw.high.x, raw.high.y, raw.high.z, raw.high.w};
  Pack<uint32_t, kWide> pack;
#pragma unroll
  for (int i = 0; i < kWide; ++i) {
    pack.at[i] = (words[i * kBits / 32] >> (i * kBits % 32)) & (~0U >> (32 - kBits));
  }
  return pack;
}

template <int kBits>
__device__ inline Raw Join(const Pack<uint32_t, kWide>& pack) {
  uint32_t words[kWide] = {};
#pragma unroll
  for (int i = 0; i < kWide; ++i) {
    words[i * kBits / 32] |= (pack.at[i] & (~0U >> (32 - kBits))) << (i * kBits % 32);
  }
  return {{words[0], words[1], words[2], words[3]}, {words[4], words[5], words[6], words[7]}};
}

// Each element's bits, with zeros above.
template <int kWidth>
__device__ inline Pack<uint32_t, kWidth> Unpack(const Raw& raw, int bits) {
  if constexpr (kWidth == 1) {
    return {{raw.low.x}};
  } else {
    if (bits >= 16) return bits == 32 ? Split<32>(raw) : Split<16>(raw);
    return bits == 8 ? Split<8>(raw) : Split<4>(raw);
  }
}

// Stores the low `bits` of each. A pack of 1 needs whole bytes.
template <int kWidth>
__device__ inline void Store(const Pack<uint32_t, kWidth>& pack, void* data, int bits,
                             int64_t index) {
  auto* bytes = static_cast<uint8_t*>(data) + ((index * bits) >> 3);
  if constexpr (kWidth == 1) {
    bytes[0] = static_cast<uint8_t>(pack.at[0]);
    if (bits >= 16) bytes[1] = static_cast<uint8_t>(pack.at[0] >> 8);
    if (bits == 32) {
      bytes[2] = static_cast<uint8_t>(pack.at[0] >> 16);
      bytes[3] = static_cast<uint8_t>(pack.at[0] >> 24);
    }
  } else if (bits == 32) {
    const Raw raw = Join<32>(pack);
    reinterpret_cast<uint4*>(bytes)[0] = raw.low;
    reinterpret_cast<uint4*>(bytes)[1] = raw.high;
  } else if (bits == 16) {
    *reinterpret_cast<uint4*>(bytes) = Join<16>(pack).low;
  } else if (bits == 8) {
    const Raw raw = Join<8>(pack);
    *reinterpret_cast<uint2*>(bytes) = {raw.low.x, raw.low.y};
  } else {
    *reinterpret_cast<uint32_t*>(bytes) = Join<4>(pack).low.x;
  }
}

template <class To, class From, int kWidth, class Convert>
__device__ inline Pack<To, kWidth> Map(const Pack<From, kWidth>& from, const Convert& convert) {
  Pack<To, kWidth> to;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) to.at[i] = convert(from.at[i], i);
  return to;
}

// The type is asked once for a pack, not once for each element.
template <int kWidth>
__device__ inline Pack<float, kWidth> ToFloats(const Raw& raw, DType dtype) {
  if (dtype == DType::kF32) {
    return Map<float>(Unpack<kWidth>(raw, 32),
                      [](uint32_t bits, int) { return BitsAs<float>(bits); });
  }
  const Pack<uint32_t, kWidth> halves = Unpack<kWidth>(raw, 16);
  if (dtype == DType::kBF16) {
    return Map<float>(halves, [](uint32_t bits, int) { return Widen(bits, DType::kBF16); });
  }
  return Map<float>(halves, [](uint32_t bits, int) {
    return __half2float(__ushort_as_half(static_cast<uint16_t>(bits)));
  });
}

template <int kWidth>
__device__ inline Pack<float, kWidth> LoadFloats(const void* data, DType dtype, int64_t index) {
  return ToFloats<kWidth>(LoadRaw<kWidth>(data, BitsOf(dtype), index), dtype);
}

// Stores `values` as `dtype`, and returns them as stored.
template <int kWidth>
__device__ inline Pack<float, kWidth> StoreFloats(const Pack<float, kWidth>& values, void* data,
                                                  DType dtype, int64_t index) {
  const auto bits = Map<uint32_t>(values, [dtype](float x, int) { return Narrow(x, dtype); });
  Store(bits, data, BitsOf(dtype), index);
  return Map<float>(bits, [dtype](uint32_t stored, int) { return Widen(stored, dtype); });
}

// One value of `array` for all the pack, or else those from `index` on.
template <int kWidth>
__device__ inline Pack<float, kWidth> LoadOrRepeat(const float* array, int64_t index, bool repeat) {
  if (kWidth > 1 && !repeat) return LoadFloats<kWidth>(array, DType::kF32, index);
  const float value = __ldg(array + index);
  return Map<float>(Pack<float, kWidth>{}, [value](float, int) { return value; });
}

struct Place {
  int64_t row;
  int64_t col;
};

__device__ inline Place PlaceOf(int64_t index, int64_t cols) {
  const int64_t row = index / cols;
  return {row, index - row * cols};
}

__device__ inline int64_t BlockAt(const BlockLayout& layout, Place place) {
  return layout.BlockRow(place.row) * layout.blocks_per_row() + place.col / layout.block_cols;
}

// `values` times their `factors`, if there are any.
template <int kWidth>
__device__ inline Pack<float, kWidth> Scaled(const Pack<float, kWidth>& values,
                                             const float* factors, bool per_row, Place place) {
  if (factors == nullptr) return values;
  const auto by = LoadOrRepeat<kWidth>(factors, per_row ? place.row : place.col, per_row);
  return Map<float>(values, [&](float x, int i) { return x * by.at[i]; });
}

}  // namespace quantd::kernels::cuda
