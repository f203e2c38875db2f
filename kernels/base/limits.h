// The largest tensors and statistics. docs/limits.md lists every limit.
#pragma once

#include <cstdint>

namespace quantd {

// Axes of a tensor that is observed or quantized, and of one that is only copied.
inline constexpr int kMaxRank = 8;
inline constexpr int kMaxCopiedRank = 64;
inline constexpr int64_t kMaxElements = int64_t{1} << 56;
// Of one layer and role, besides the Gram matrix.
inline constexpr int64_t kMaxStatisticsBytes = int64_t{1} << 29;
inline constexpr int64_t kMaxGramWidth = int64_t{1} << 16;

// Of a channel. Far beyond any real count, and small enough that adding two cannot overflow.
inline constexpr int64_t kMaxRows = int64_t{1} << 61;

}  // namespace quantd
