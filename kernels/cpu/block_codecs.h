// The single-threaded SIMD kernels of the block codecs.
#pragma once

#include "kernels/fitting/ops.h"
#include "kernels/ops.h"

namespace quantd::kernels::cpu {

// Blocks [first, end) of the source. Indices in the sums are within the whole source.
ErrorSums EncodeBlockRun(const QuantizeOp& op, int64_t first, int64_t end);
// Rows [first, end) of the columns.
void EncodeColumnStrip(const EncodeColumnsOp& op, int64_t first, int64_t end);

}  // namespace quantd::kernels::cpu
