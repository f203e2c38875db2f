#include "proto/bounds.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <span>
#include <tuple>

#include "kernels/base/status.h"
#include "kernels/statistics/levels.h"

namespace quantd::wire {
namespace {

// A channel's reach is its maximum, or minus its minimum. Its code picks the highest level that is
// within that.
using kernels::Levels;

struct [[gnu::packed]] Point {
  uint16_t channel;
  float value;
};
static_assert(sizeof(Point) == kPointBytes && kMaxBoundedWidth - 1 <= UINT16_MAX);

constexpr int64_t kMinBoundedWidth = 1024;  // Below that the bookkeeping outweighs the ranges.
constexpr uint32_t kPositiveLevels = 256 - Levels::kFirstPositive;
constexpr uint32_t kOctave = 1 << 23;

// The bits of the lowest and highest positive levels. They keep near the usual reach, so that a
// few dead or huge channels do not make the steps coarse for all.
std::pair<uint32_t, uint32_t> LevelRange(const std::vector<float>& ends, float sign) {
  uint32_t lowest = UINT32_MAX;
  uint32_t highest = 1;
  uint64_t total = 0;
  uint64_t count = 0;
  for (const float end : ends) {
    const bool is_positive = sign * end > 0;
    const uint32_t bits = is_positive ? std::bit_cast<uint32_t>(sign * end) : 0;
    lowest = std::min(lowest, is_positive ? bits : UINT32_MAX);
    highest = std::max(highest, bits);
    total += bits;
    count += is_positive ? 1 : 0;
  }
  if (count == 0) return {1, 1};
  const auto usual = static_cast<uint32_t>(total / count);
  return {std::max(lowest, usual - std::min(usual, 6 * kOctave)),
          std::min(highest, usual + 8 * kOctave)};
}

void AppendSide(const std::vector<float>& ends, float sign, std::string& out) {
  uint32_t lowest = 0;
  uint32_t highest = 0;
  std::tie(lowest, highest) = LevelRange(ends, sign);
  const uint32_t step = (highest - lowest) / kPositiveLevels + 1;
  const Levels levels{lowest, step};
  out.append(reinterpret_cast<const char*>(&levels), sizeof levels);
  out.resize(out.size() + ends.size());
  std::ranges::transform(ends, out.end() - std::ssize(ends), [&](float end) {
    const auto bits = std::bit_cast<uint32_t>(sign * end);
    if (sign * end <= 0 || bits < lowest) return static_cast<char>(sign * end < 0 ? 0 : 1);
    return static_cast<char>(Levels::kFirstPositive + (std::min(bits, highest) - lowest) / step);
  });
}

void AppendBeyond(const std::vector<float>& ends, float sign, absl::string_view side,
                  std::string& out) {
  Levels levels{};
  std::memcpy(&levels, side.data(), sizeof levels);
  const auto* codes = reinterpret_cast<const uint8_t*>(side.data()) + sizeof levels;
  constexpr size_t kRun = 8192;
  uint32_t indices[kRun];
  Point points[kRun];
  for (size_t first = 0; first < ends.size(); first += kRun) {
    const auto run = std::span(ends).subspan(first, std::min(kRun, ends.size() - first));
    const size_t count = kernels::FindAboveLevels(run, sign, codes + first, levels, indices);
    for (size_t i = 0; i < count; ++i)
      points[i] = {static_cast<uint16_t>(first + indices[i]), run[indices[i]]};
    out.append(reinterpret_cast<const char*>(points), count * sizeof(Point));
  }
}

// A field at a time: reading one back from a copy of the whole would stall.
std::pair<int, float> PointAt(absl::string_view points, size_t offset) {
  uint16_t channel = 0;
  float value = 0;
  std::memcpy(&channel, points.data() + offset, sizeof channel);
  std::memcpy(&value, points.data() + offset + sizeof channel, sizeof value);
  return {channel, value};
}

}  // namespace

bool CanHaveBounds(const StatisticsSpec& spec) {
  return spec == StatisticsSpec{.width = spec.width} && spec.width >= kMinBoundedWidth &&
         spec.width <= kMaxBoundedWidth;
}

std::string BoundsOf(const Statistics& statistics) {
  std::string bounds;
  if (!CanHaveBounds(statistics.spec) || std::ranges::count(statistics.rows, 0) > 0) return bounds;
  AppendSide(statistics.min, -1, bounds);
  AppendSide(statistics.max, 1, bounds);
  return bounds;
}

std::optional<std::string> PointsBeyond(const Statistics& statistics, absl::string_view bounds) {
  const size_t side = sizeof(Levels) + statistics.spec.width;
  if (!CanHaveBounds(statistics.spec) || bounds.size() != 2 * side) return std::nullopt;
  std::string points;
  AppendBeyond(statistics.min, -1, bounds.substr(0, side), points);
  AppendBeyond(statistics.max, 1, bounds.substr(side), points);
  if (std::ssize(points) >= statistics.spec.width * kRangeBytes) return std::nullopt;
  return points;
}

absl::Status CheckPoints(absl::string_view points, int64_t width) {
  for (size_t offset = 0; offset < points.size(); offset += sizeof(Point)) {
    const auto [channel, value] = PointAt(points, offset);
    if (channel < width && std::isfinite(value)) continue;
    return Invalid("a point has the value %g for channel %d of %d; correct the reduction", value,
                   channel, width);
  }
  return absl::OkStatus();
}

void Widen(absl::string_view points, Statistics& statistics) {
  for (size_t offset = 0; offset < points.size(); offset += sizeof(Point)) {
    const auto [channel, value] = PointAt(points, offset);
    // Adding zero turns -0 into +0, as merging does.
    statistics.min[channel] = std::min(statistics.min[channel], value) + 0.0F;
    statistics.max[channel] = std::max(statistics.max[channel], value) + 0.0F;
  }
}

}  // namespace quantd::wire
