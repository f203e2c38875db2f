#pragma once

#include <cuda_fp16.h>

// NOLINTBEGIN: the names are CUDA's.
using __nv_bfloat16 = simt::Float16<7>;
using __nv_bfloat162 = simt::Pair<__nv_bfloat16>;

inline __nv_bfloat162 __floats2bfloat162_rn(float x, float y) {
  return {__nv_bfloat16::Nearest(x), __nv_bfloat16::Nearest(y)};
}
// NOLINTEND
