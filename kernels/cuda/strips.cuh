// A strip is the 32 elements of F16 or BF16 that a thread of a fast kernel keeps in its registers,
// from the range to the rounding.
#pragma once

#include "kernels/cuda/coders.cuh"
#include "kernels/cuda/divisor.cuh"
#include "kernels/cuda/encode.cuh"

namespace quantd::kernels::cuda {

inline constexpr int kStripPacks = 4;
inline constexpr int kStripElements = kStripPacks * kWide;

// Where a strip's packs are: side by side,
struct Adjacent {
  uint32_t first;

  __device__ int64_t at(int i) const { return int64_t{first} + i; }
  __device__ static bool has(int /*i*/) { return true; }
  __device__ static uint32_t in_row(int /*i*/) { return 0; }  // It takes no factors.
};

// or apart. Those from `end` on are read as zeros, which change no range or sum.
struct Interleaved {
  uint32_t first;
  uint32_t step;
  uint32_t end;
  uint32_t first_in_row;

  __device__ uint32_t at(int i) const { return first + i * step; }
  __device__ bool has(int i) const { return at(i) < end; }
  __device__ uint32_t in_row(int i) const { return has(i) ? first_in_row + i * step : 0; }
};

// What some packs lost, in F32.
struct Tally {
  float signal = 0;
  float noise = 0;
  float max_error = 0;
  float clipped = 0;  // A float counts in fewer instructions.

  __device__ void Add(float x, float restored) {
    const float error = x - restored;
    signal = fmaf(x, x, signal);
    noise = fmaf(error, error, noise);
    max_error = fmaxf(max_error, fabsf(error));
  }
  __device__ void Spoil() { noise = NAN; }
  // Or the compiler would put the sums off until they are read, with all their terms in registers.
  __device__ void FinishSums() {
#ifdef __CUDA_ARCH__
    asm volatile("" : "+f"(signal), "+f"(noise), "+f"(max_error), "+f"(clipped));
#endif
  }
  // Not if there was a NaN, or a square that F32 cannot hold.
  __device__ bool is_sound(DType dtype) const {
    return ErrorSums::RulesOutBad(signal + noise, dtype) &&
           (max_error == 0 || fminf(signal, noise) > kTinySquare);
  }
};

// A thread's ErrorSums, in few registers: what is rare is kept for the whole thread block. Every
// thread of the block must make one, and store it.
class StripSums {
 public:
  __device__ StripSums() {
    if (threadIdx.x == 0) rare() = {ErrorSums::kNone, ErrorSums::kNone, 0};
    __syncthreads();
  }

  __device__ void Add(const Tally& tally) {
    signal_ += tally.signal;
    noise_ += tally.noise;
    max_error_ = fmaxf(max_error_, tally.max_error);
    clipped_ += static_cast<int>(tally.clipped);
  }
  __device__ void Add(const ErrorSums& sums) {
    signal_ += sums.signal;
    noise_ += sums.noise;
    max_error_ = fmaxf(max_error_, sums.max_error);
    clipped_ += static_cast<int>(sums.clipped);
    if (sums.first_bad_input != ErrorSums::kNone)
      atomicMin(&rare().first_bad_input, sums.first_bad_input);
    if (sums.first_bad_output != ErrorSums::kNone)
      atomicMin(&rare().first_bad_output, sums.first_bad_output);
  }
  __device__ static void Count(const BlockScale& scale, bool owns) {
    if (owns && scale.degenerate) atomicAdd(&rare().degenerate_blocks, 1);
  }

  __device__ void Store(ErrorSums* partials) const {
    __syncthreads();
    StoreBlockSums({.signal = signal_,
                    .noise = noise_,
                    .max_error = max_error_,
                    .clipped = clipped_,
                    .degenerate_blocks = threadIdx.x == 0 ? rare().degenerate_blocks : 0,
                    .first_bad_input = rare().first_bad_input,
                    .first_bad_output = rare().first_bad_output},
                   partials);
  }

 private:
  struct Rare {
    long long first_bad_input;
    long long first_bad_output;
    int degenerate_blocks;
  };
  __device__ static Rare& rare() {
    __shared__ Rare shared;
    return shared;
  }

  double signal_ = 0;
  double noise_ = 0;
  float max_error_ = 0;
  int clipped_ = 0;
};

template <int kBits>
__device__ inline void StoreCodes(const PackedCodes<kBits>& codes, void* all, uint32_t pack) {
  if constexpr (kBits == 4) {
    static_cast<uint32_t*>(all)[pack] = codes.at[0];
  } else {
    static_cast<uint2*>(all)[pack] = {codes.at[0], codes.at[1]};
  }
}

// What an operation has besides its source and codes.
enum class Extra : uint8_t { kNone, kColumnFactors, kEmulatedValues };

template <DType kType, class Coder, class Places, Extra kExtra = Extra::kNone>
class Strip {
 public:
  using Codes = PackedCodes<Coder::kBits>;

  __device__ Strip(const QuantizeOp& op, const Places& place) : op_(op), place_(place) {
    const auto* data = static_cast<const uint4*>(op_.source.data);
#pragma unroll
    for (int i = 0; i < kStripPacks; ++i)
      packs_[i] = place_.has(i) ? __ldg(data + place_.at(i)) : uint4{};
  }

  // Of `count` packs from `first`, after the factors.
  __device__ Extent ExtentOf(int first, int count) const {
    Extent extent;
    if constexpr (kSmoothed) {
#pragma unroll
      for (int i = first; i < first + count; ++i)
        extent.Cover(Times(Values::Widen(packs_[i]), op_.source.factors.forward, i));
    } else {
      uint32_t lows = packs_[first].x, highs = lows;
#pragma unroll
      for (int i = first; i < first + count; ++i) {
        const uint4 pack = packs_[i];
        lows = Values::Min(Values::Min(lows, pack.w), Values::Min(pack.y, pack.z));
        highs = Values::Max(Values::Max(highs, pack.w), Values::Max(pack.y, pack.z));
        if (i == first) continue;
        lows = Values::Min(lows, pack.x);
        highs = Values::Max(highs, pack.x);
      }
      const float2 low = Values::Widen(lows), high = Values::Widen(highs);
      extent = {fminf(low.x, low.y), fmaxf(high.x, high.y)};
    }
    return extent;
  }

  // The codes of pack `i`. They are right if the divisor is ordinary and the tally stays sound.
  // It stores any emulated values.
  __device__ Codes Encode(int i, const Divisor& divisor, const Coder& coder, Tally& tally) const {
    const Factors& factors = op_.source.factors;
    const Pack<float, kWide> x = Values::Widen(packs_[i]);
    auto steps =
        Map<float>(Times(x, factors.forward, i), [&](float each, int) { return divisor.Of(each); });
    if constexpr (kSmoothed) {  // A factor can make a quotient overflow. The noise is then NaN.
#pragma unroll
      for (const float each : steps.at) tally.noise = fmaf(each, 0, tally.noise);
    }
    const Codes codes = coder.Round(steps, tally.clipped);
    auto restored = Times(Map<float>(steps, [&](float each, int) { return each * divisor.scale; }),
                          factors.inverse, i);
    if constexpr (kExtra == Extra::kEmulatedValues) {
      const uint4 stored = Values::Narrow(restored);
      if (place_.has(i)) static_cast<uint4*>(op_.emulated)[place_.at(i)] = stored;
      restored = Values::Widen(stored);
    }
#pragma unroll
    for (int j = 0; j < kWide; ++j) tally.Add(x.at[j], restored.at[j]);
    tally.FinishSums();
    return codes;
  }

  // Does the strip again by the general steps, an element at a time so as to need few registers.
  // `scale_of(i)` gives pack i's {scale, zero point}.
  template <class ScaleOf>
  __device__ void EncodeSlowly(const ScaleOf& scale_of, StripSums& all) const {
    constexpr int kBits = Coder::kBits;
    uint32_t byte = 0;
#pragma unroll 1
    for (int i = 0; i < kStripElements && place_.has(i / kWide); ++i) {
      const int64_t index = int64_t{place_.at(i / kWide)} * kWide + i % kWide;
      const Place place{0, int64_t{place_.in_row(i / kWide)} * kWide + i % kWide};
      const auto x = LoadFloats<1>(op_.source.data, kType, index);
      const Loaded<1> in{index, place, x, Scaled(x, op_.source.factors.forward, false, place)};
      ErrorSums sums;
      const auto code =
          EncodePack<Coder::kCoding>(op_, in, [&](int) { return scale_of(i / kWide); }, sums);
      all.Add(sums);
      byte = byte >> kBits | (code.at[0] << (8 - kBits) & 0xFF);
      if (op_.codes != nullptr) static_cast<uint8_t*>(op_.codes)[index * kBits / 8] = byte;
    }
  }

 private:
  using Values = Pairs<kType>;
  static constexpr bool kSmoothed = kExtra == Extra::kColumnFactors;

  // Not by __ldg, which would let the compiler keep the factors in registers.
  __device__ Pack<float, kWide> Times(const Pack<float, kWide>& x, const float* factors,
                                      int i) const {
    if constexpr (!kSmoothed) return x;
    const auto* at = reinterpret_cast<const uint4*>(factors) + 2 * place_.in_row(i);
    const auto by = ToFloats<kWide>({at[0], at[1]}, DType::kF32);
    return Map<float>(x, [&](float each, int j) { return each * by.at[j]; });
  }

  const QuantizeOp& op_;
  const Places place_;
  uint4 packs_[kStripPacks];
};

}  // namespace quantd::kernels::cuda
