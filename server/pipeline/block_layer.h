#pragma once

#include <optional>

#include "kernels/fitting/weights.h"
#include "server/pipeline/pass.h"
#include "server/pipeline/unit_input.h"

namespace quantd::server {

// A weight of `per_block`, as its stages know it.
struct BlockLayer {
  Pass pass;
  bool transposed = false;  // It is stored [in, out].
  // What says how much an error in the weight costs. Both are of a matrix that fits them.
  std::optional<UnitInput::Found> gram = {};
  std::optional<UnitInput::Found> signal = {};  // The Gram matrix again, or else moments.
  double damping = 0;                           // GPTQ's, to begin with.

  // The following are for a matrix.
  int64_t inputs() const { return pass.input.shape[transposed ? 0 : 1]; }
  int64_t outputs() const { return pass.input.shape[transposed ? 1 : 0]; }
  kernels::WeightMatrix Matrix(const void* data = nullptr, std::vector<float> factors = {}) const {
    const Shape& block = pass.blocking.block();
    return {.data = data,
            .dtype = pass.input.dtype,
            .rows = outputs(),
            .cols = inputs(),
            .transposed = transposed,
            .factors = std::move(factors),
            .grid = pass.grid,
            .rule = pass.rule,
            .block_rows = block[transposed ? 1 : 0],
            .block_cols = block[transposed ? 0 : 1]};
  }
};

}  // namespace quantd::server
