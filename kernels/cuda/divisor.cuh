#pragma once

#include <cuda_runtime.h>

#include <cmath>

namespace quantd::kernels::cuda {

// Divides by a scale as `/` does, with one product and two fused ones (Brisebarre, Muller and
// Raina, 2004, "Accelerating Correctly Rounded Floating-Point Division when the Divisor Is Known in
// Advance").
struct Divisor {
  float scale;
  float reciprocal;

  __device__ explicit Divisor(float by) : scale(by), reciprocal(1 / by) {}

  // If so, the remainder cannot underflow for any quotient that rounds to a code but 0, and the
  // quotient cannot overflow for any value whose square does not.
  __device__ bool is_ordinary() const { return fabsf(scale) > 0x1p-40F && fabsf(scale) < 0x1p40F; }

  __device__ float Of(float x) const {
    const float quotient = x * reciprocal;
    return fmaf(-fmaf(scale, quotient, -x), reciprocal, quotient);  // So that -0 stays -0.
  }
};

}  // namespace quantd::kernels::cuda
