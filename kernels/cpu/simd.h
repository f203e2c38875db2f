// Single-threaded SIMD kernels over parts of rows. Each is written once with
// Highway, and runs on the best instruction set that the CPU has.
#pragma once

#include <cstdint>

#include "kernels/ops.h"

namespace quantd::kernels::cpu {

// The most columns that RangeOfColumns takes.
inline constexpr int64_t kStripCols = 16384;

// Consecutive elements of one row. `factors` start at the first of them, or at
// the row's own if `per_row`.
struct Segment {
  const void* data;
  DType dtype;
  int64_t size;
  Factors factors;
  // While it is encoded, the elements this far on are fetched into cache, so
  // that the next range pass does not wait for memory with nothing to do.
  int64_t lookahead = 0;
};

// Element i of a segment has scale and zero point number (i + phase) / block.
struct SegmentScales {
  const float* scales = nullptr;
  const float* zero_points = nullptr;  // When encoding, null promises zeros, and no scale of 0.
  int64_t block = 1;
  int64_t phase = 0;
  bool are_positive = false;  // A promise, when encoding.
};

// The name of the instruction set in use.
const char* SimdTarget();

// The range of each column over `rows` segments, `stride` elements apart.
void RangeOfColumns(const Segment& first, int64_t rows, int64_t stride, float* min, float* max);
// The range of each run of `run` elements, which divides the segment's size.
void RangeOfRuns(const Segment& segment, int64_t run, float* min, float* max);
// As RangeOfRuns, but only max |x|.
void MagnitudeOfRuns(const Segment& segment, int64_t run, float* magnitudes);
// Widens `count` ranges as RangeOp describes.
void MergeRanges(const float* min, const float* max, int64_t count, float* into_min,
                 float* into_max);

// Adds each element and its square to its own sums, or to one pair of sums.
void SumColumns(const Segment& segment, double* sum, double* sum_squares);
void SumRun(const Segment& segment, double& sum, double& sum_squares);

// Applies `op.rule` to `count` blocks, which are whole channels from block
// `first`. Stores `op`'s outputs for them, and returns how many are degenerate.
int64_t ChooseScales(const QuantizeOp& op, int64_t first, int64_t count, const float* min,
                     const float* max, float* scales, float* zero_points);

// `codes` and `emulated` may be null. Indices in the sums are within the segment.
ErrorSums EncodeSegment(const Segment& segment, const SegmentScales& scales, const Grid& grid,
                        void* codes, void* emulated);
// `codes.dtype` is the type of the values to write.
ErrorSums DecodeSegment(const Segment& codes, const SegmentScales& scales, const Grid& grid,
                        void* values);
// The operands are `segment.factors.forward`.
ErrorSums AdjustSegment(const Segment& segment, Adjustment kind, float bound, void* values);

}  // namespace quantd::kernels::cpu
