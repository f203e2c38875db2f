// GPTQ for the whole model's loss, in which a row also makes up for the errors of other rows (YAQA:
// Tseng et al., 2025, arXiv:2505.22988).
//
// GPTQ minimises trace(E H E^T), as if an error in any output cost the model the same. To second
// order the model loses about trace(G E H E^T), where G is the Gram matrix of the loss's gradients
// at the layer's outputs. Write G = U^T D U, as gptq.h does H, and cut the rows into bands. Band b
// then has the term
//
//   trace(W_b Z H Z^T),   Z = E_b + U_bb^-1 (sum over later bands a of U_ba E_a),
//
// where W_b = U_bb^T D_b U_bb. So take the bands from the last to the first, shift each by the
// second part of Z, and give it to GPTQ. That treats W_b as diagonal: the rows of one band do not
// help each other, and so can be rounded side by side.
#pragma once

#include "kernels/fitting/gptq.h"

namespace quantd::kernels {

// Whether each of its scales is within one row, and independent of the row's others.
bool CanFitAcrossRows(const WeightMatrix& weights);

// As `Fit`, but it measures the ranges itself, since they move. Both Hessians must compensate.
absl::Status FitAcrossRows(const WeightMatrix& weights, const FactoredHessian& inputs,
                           const FactoredHessian& outputs, bool search, Fitted& fitted,
                           Stream& stream);
// The most memory that it takes, with its result.
int64_t FitAcrossRowsBytes(const WeightMatrix& weights, bool search);

}  // namespace quantd::kernels
