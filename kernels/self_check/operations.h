// Seeded cases that any two backends must agree on.
#pragma once

#include <cstdint>

#include "kernels/backend.h"

namespace quantd::kernels {

// Case `number` is the same everywhere. Consecutive numbers cycle through the
// operations, types, grids and scale rules, with odd shapes, unaligned pointers,
// ties, zeros, extreme values and NaN. Returns Internal, with the case and the
// first difference, unless `subject` gives the same bytes as `reference`, and
// the same sums to rounding.
absl::Status CheckConformance(uint32_t number, Backend& reference, Backend& subject);

// Any run of this many cases has every kind of case in every type.
inline constexpr uint32_t kConformanceCycle = 180;
// The cases from 0 up to this reach every CUDA kernel.
inline constexpr uint32_t kStartUpCases = 2 * kConformanceCycle;

}  // namespace quantd::kernels
