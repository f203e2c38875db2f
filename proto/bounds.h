// Once many ranks have committed, few of the next one's ranges widen anything. So it fetches coarse
// bounds that the stored ranges are known to reach, and sends only the points beyond them.
// `Bounds` and `Batch.Points` in observe.proto give the layouts.
#pragma once

#include <optional>
#include <string>

#include "absl/strings/string_view.h"
#include "quantd/statistics.h"

namespace quantd::wire {

inline constexpr int64_t kPointBytes = 6;
inline constexpr int64_t kRangeBytes = 8;  // Of a channel that is sent whole.
inline constexpr int64_t kMaxBoundedWidth = 65'536;
// Of so many keys, the bounds fit in one message.
inline constexpr int kBoundsPerMessage = 24;

// Only for plain ranges, and wide ones: any other statistic changes with every batch.
bool CanHaveBounds(const StatisticsSpec& spec);

// Empty if it can have none, or while some channel has no rows.
std::string BoundsOf(const Statistics& statistics);

// Nothing if `bounds` are not for statistics like these, or the points would be no smaller.
std::optional<std::string> PointsBeyond(const Statistics& statistics, absl::string_view bounds);

// InvalidArgument unless every point is finite, and of a channel.
absl::Status CheckPoints(absl::string_view points, int64_t width);
// Widens the ranges to hold points that have been checked.
void Widen(absl::string_view points, Statistics& statistics);

}  // namespace quantd::wire
