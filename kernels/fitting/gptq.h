// GPTQ (Frantar et al., 2022, arXiv:2210.17323), without inverting the Hessian.
//
// Let w be a row of the weight, q its quantized values and e = w - q. The row costs the layer's
// output e H e^T. Write H = U^T D U, with U unit upper triangular and D diagonal: that is the
// Cholesky factor with its diagonal taken out. Then
//
//   e H e^T = sum over j of D_j (e_j + sum over i > j of U_ji e_i)^2.
//
// Term j involves only the columns from j on. So round the columns from the last to the first. When
// j's turn comes, every later error is known, and its term is least if q_j is the value nearest to
//
//   w_j + sum over i > j of U_ji e_i,
//
// the compensated weight. What is left of the term is D_j times that rounding's squared error.
//
// The paper goes from the first column to the last, and for that needs the Cholesky factor of the
// inverse of H: a factorisation, an inversion and another factorisation. That factor is the inverse
// of the one of H with its columns reversed, so both ways choose the same values; ours is the form
// that Chee et al. call LDLQ (2023, arXiv:2307.13304). It takes one factorisation, and does not
// lose the digits that inverting an ill-conditioned H does.
#pragma once

#include <span>
#include <vector>

#include "kernels/fitting/gram.h"
#include "kernels/fitting/weights.h"

namespace quantd::kernels {

// H = U^T D U, with its channels in `order`, and in units of the median channel's signal.
struct FactoredHessian {
  std::vector<int64_t> order;   // The channel in each column. The last is rounded first.
  std::vector<float> diagonal;  // D: what a column's squared rounding error costs.
  // U [width, width], above its diagonal. Null for the identity: no error is compensated.
  Buffer unit_upper = nullptr;
  double damping = 0;  // What was added to the diagonal of H.

  // D, by channel.
  std::vector<float> Importance() const;
};

// For rounding to nearest, where each channel counts by its `signal`, the diagonal of H.
FactoredHessian Uncompensated(const std::vector<double>& signal);

// If there are `groups`, channels with more signal are rounded sooner (the paper's code calls that
// act-order), as far as that keeps the runs of each of those sizes together. Each size divides the
// one before it. The damping rises until H can be factorised. InvalidArgument if it never can.
absl::StatusOr<FactoredHessian> Factorise(const Gram& gram, const std::vector<int64_t>& groups,
                                          double damping, Stream& stream);
// The most memory that it takes, with its result.
int64_t FactoriseBytes(int64_t width);

// What to give the encoder. Arrays are in the order of the stored tensor.
struct Fitted {
  std::vector<float> min;  // The range of each block.
  std::vector<float> max;
  std::vector<float> channel_scales = {};  // For LPBQ.
  // The compensated weights, in F32 and with the factors applied. Null if they are the weight's
  // own.
  Buffer values = nullptr;
  // For a block codec, in place of all the above: the encoded weight, since no range gives it.
  std::vector<std::byte> blocks = {};
};

// Compensates the weights for rounding with the scales of the ranges in `fitted`. With `search` it
// chooses each block's range too, when its turn comes. That needs blocks of one row, whose channels
// are together in the Hessian's order. A block codec always searches, and must compensate. If
// errors are compensated, `errors` may be device memory for the weights less their rounded values,
// laid out as `fitted.values` is.
absl::Status Fit(const WeightMatrix& weights, const FactoredHessian& hessian, bool search,
                 Fitted& fitted, Stream& stream, float* errors = nullptr);
// The most memory that it takes, with its result.
int64_t FitBytes(const WeightMatrix& weights, bool search);

}  // namespace quantd::kernels
