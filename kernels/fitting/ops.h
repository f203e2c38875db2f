// The operations behind the Gram matrix, GPTQ and the search for scales. Pointers are aligned
// addresses on the device, and matrices are row-major. Sums of floats may differ by rounding
// between backends and instruction sets, but not with the number of threads.
#pragma once

#include <cstdint>
#include <functional>

#include "kernels/ops.h"

namespace quantd::kernels {

// A matrix that is read, whose stored rows are `stride` elements apart.
template <class T>
struct Operand {
  const T* data = nullptr;
  int64_t stride = 0;
  bool transposed = false;

  QUANTD_HOST_DEVICE const T& At(int64_t row, int64_t col) const {
    return transposed ? data[col * stride + row] : data[row * stride + col];
  }
  // The part from that element on.
  QUANTD_HOST_DEVICE Operand From(int64_t row, int64_t col) const {
    return {data + (transposed ? col * stride + row : row * stride + col), stride, transposed};
  }
};

// c [m, n] = a [m, k] times b [k, n], plus what c held if `accumulate`.
struct GemmOp {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  Operand<float> a = {};
  Operand<float> b = {};
  float* c = nullptr;
  int64_t c_stride = n;
  bool accumulate = false;
};

// Replaces the upper triangle of a [n, n] with the R for which R^T R = a, and spoils what is
// just below the diagonal.
struct CholeskyOp {
  int64_t n = 0;
  float* a = nullptr;
  int* failure = nullptr;  // Set to 0 if `a` is positive definite, and else to more.
  // On the host. A backend that takes long asks it now and then, and gives up if it says so.
  const std::function<bool()>* is_cancelled = nullptr;
};

// The most device memory that a CholeskyOp takes with its matrix.
inline int64_t CholeskyBytes(int64_t n) {
  constexpr int64_t kWorkspaceColumns = 256;
  return 4 * n * (n + kWorkspaceColumns);
}

// values[i][j] = data[row_offsets[i] + col_offsets[j]] * row_factors[i], which transposes, permutes
// or samples a tensor. `data` may be unaligned.
struct GatherOp {
  const void* data = nullptr;
  DType dtype = DType::kF32;
  int64_t rows = 0;
  int64_t cols = 0;
  const int64_t* row_offsets = nullptr;
  const int64_t* col_offsets = nullptr;
  const float* row_factors = nullptr;  // Null for ones.
  float* values = nullptr;
};

// Replaces each of the restored `values` with its error, x - value. `x` may be unaligned.
struct DifferenceOp {
  const void* x = nullptr;
  DType dtype = DType::kF32;
  int64_t elements = 0;
  float* values = nullptr;
  ErrorSums* sums = nullptr;  // Required.
};

// Sets sums[i] to that of a[i][j] * b[i][j] over the row.
struct DotOp {
  int64_t rows = 0;
  int64_t cols = 0;
  Operand<float> a = {};
  Operand<float> b = {};
  double* sums = nullptr;
};

// The elements of a lower triangle, which is packed row by row. Row i starts at TriangleSize(i).
QUANTD_HOST_DEVICE inline int64_t TriangleSize(int64_t rows) { return rows * (rows + 1) / 2; }

// Adds rows [first, end) of a symmetric matrix, given as [end - first, end], to its packed
// triangle.
struct AddRowsOp {
  int64_t first = 0;
  int64_t end = 0;
  const float* rows = nullptr;
  double* packed = nullptr;
};

// The Gram matrix of inputs that are multiplied by `scales`, in a unit that keeps it near 1.
struct ScaledGram {
  const float* packed = nullptr;
  int64_t width = 0;
  const float* scales = nullptr;  // Null for ones.
  double factor = 1;              // Takes a packed value to that unit.

  // Entry [i, j], from its packed value.
  QUANTD_HOST_DEVICE double Scaled(float value, int64_t i, int64_t j) const {
    return scales == nullptr ? value * factor : value * factor * (double{scales[i]} * scales[j]);
  }
  QUANTD_HOST_DEVICE double At(int64_t i, int64_t j) const {
    return Scaled(packed[i >= j ? TriangleSize(i) + j : TriangleSize(j) + i], i, j);
  }
};

// Rows [first, end) of the lower triangle, as [end - first, end], with zeros above the diagonal.
// Those below it are doubled, so that x^T H x can be summed over this triangle alone.
struct GramRowsOp {
  ScaledGram gram;
  int64_t first = 0;
  int64_t end = 0;
  float* rows = nullptr;
};

// Writes the upper triangle of the Gram matrix with its channels in `order`. Each h on the diagonal
// becomes h + damping + relative_damping * h.
struct HessianOp {
  ScaledGram gram;
  const int64_t* order = nullptr;
  double damping = 0;
  double relative_damping = 0;
  float* hessian = nullptr;  // [width, width].

  QUANTD_HOST_DEVICE float Damped(int64_t channel) const {
    return static_cast<float>(gram.At(channel, channel) * (1 + relative_damping) + damping);
  }
};

// Splits a Cholesky factor R [n, n] into D^(1/2) U, where U has ones on its diagonal. What U has
// above the diagonal replaces R's.
struct UnitFactorOp {
  int64_t n = 0;
  float* factor = nullptr;
  float* diagonal = nullptr;
};

// The blocks of a weight with a row for each output channel. The arrays have a value for each, in
// the order of the stored tensor.
struct BlockScales {
  Grid grid = {};
  ScaleRule rule = {};
  int64_t blocks = 0;
  // Row r's k-th block is number r / block_rows * row_stride + k * block_stride.
  int64_t block_rows = 1;
  int64_t row_stride = 0;
  int64_t block_stride = 0;

  float* min = nullptr;
  float* max = nullptr;
  float* scales = nullptr;
  float* zero_points = nullptr;
  float* channel_scales = nullptr;  // For LPBQ.

  QUANTD_HOST_DEVICE int64_t FirstOf(int64_t row) const { return row / block_rows * row_stride; }
  // What that block's scale would be with this range, once the channel scales are set.
  QUANTD_HOST_DEVICE BlockScale ScaleFor(float low, float high, int64_t block) const {
    const BlockScale scale = ChooseScale(low, high, rule, grid);
    if (rule.multiplier_bits == 0) return scale;
    const float channel = channel_scales[block / rule.blocks_per_channel];
    return MultipliedScale(ScaleMultiplier(scale.scale, channel, rule), channel, rule);
  }
};

// Sets the scales, zero points and channel scales that a QuantizeOp would take from the ranges.
struct ScalesOp {
  BlockScales blocks;
};

// Consecutive columns of a weight, in GPTQ's order; gptq.h has the notation. Matrices of columns
// are stored transposed, as [count, rows], so that independent rows lie side by side.
struct ColumnRun {
  int64_t count = 0;
  int64_t rows = 0;
  float* weights = nullptr;
  // What the errors of the columns after the run add to its weights. Null for nothing.
  const float* compensation = nullptr;
  Operand<float> unit_upper = {};   // The run's square of U. With no data, errors stay put.
  const float* diagonal = nullptr;  // The run's part of D.
  const int64_t* blocks = nullptr;  // Which of a row's blocks each column is in.
};

// The most columns in a run whose errors are compensated.
inline constexpr int64_t kMaxRunColumns = 256;

// Output channels are independent, so this many go side by side.
inline constexpr int64_t kStripRows = 64;

// The most scratch memory that the next two take: copies of the run's matrices, in whole strips.
inline int64_t ColumnRunBytes(int64_t count, int64_t rows, bool is_compensated) {
  const int64_t copies = is_compensated ? 6 : 3;
  return (rows + kStripRows - 1) / kStripRows * count * (4 * copies * kStripRows + 8);
}

// Rounds the columns from the last to the first, and replaces each weight with its compensated one.
struct RoundColumnsOp {
  ColumnRun columns;
  BlockScales blocks;
  float* errors = nullptr;  // [count, rows]: the original weight, less the rounded value.
};

// For columns that make up one block of each row: rounds them with each candidate range, and sets
// the range, scale and zero point of the one that costs the output least. Changes no weight.
struct SearchScalesOp {
  ColumnRun columns;
  BlockScales blocks;
  // The candidates are the block's own range times each of these.
  const float* stretches = nullptr;
  int candidates = 0;
};

// For columns that make up one block of a codec in each row, with each of its groups together:
// searches for its scales and rounds it, as those two do, and encodes it. Changes no weight.
struct EncodeColumnsOp {
  ColumnRun columns;  // It compensates. `blocks` is not read.
  Grid grid;
  const int64_t* channels = nullptr;  // Which of a row's channels each column is.
  std::byte* blocks = nullptr;        // All those of the weight,
  int64_t row_bytes = 0;              // with so many bytes for each row.
  float* errors = nullptr;            // As RoundColumnsOp's.
};

}  // namespace quantd::kernels
