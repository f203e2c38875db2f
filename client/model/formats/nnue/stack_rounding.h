// Rounds a stack's weights to the engine's grid, for the least error in the evaluation.
//
// To first order an error E in a layer's weights costs trace(G E H E^T), where H is the covariance
// of its inputs and G the Gram matrix of the evaluation's gradients at its outputs. So each row is
// rounded by GPTQ (kernels/fitting/gptq.h), after it has made up for the rows before it
// (across_rows.h, with bands of one row). Biases are far finer than weights. They take up the mean
// of what is left, and the half step that the engine loses by rounding activations down.
#pragma once

#include "client/model/formats/nnue/dense_stack.h"
#include "client/model/formats/nnue/sample.h"
#include "kernels/backend.h"

namespace quantd::formats::nnue {

DenseStack RoundToNearest(const DenseStack& floats);

// `stream` must be the CPU's.
absl::StatusOr<DenseStack> RoundCompensated(const DenseStack& floats,
                                            const Sample::Positions& positions,
                                            kernels::Stream& stream);

}  // namespace quantd::formats::nnue
