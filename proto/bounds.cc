#include "proto/bounds.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <span>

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
constexpr uint32_t kOctave = 1 << 23;

// They keep near the usual reach, so that a few dead or huge channels do not make the steps coarse
// for all. The fine steps span three mean deviations each way, which is 98% of a normal.
Levels LevelsFor(const std::vector<float>& ends, float sign) {
  const auto bits_of = [sign](float end) {
    return sign * end > 0 ? std::bit_cast<uint32_t>(sign * end) : 0;
  };
  uint32_t lowest = UINT32_MAX;
  uint32_t highest = 1;
  uint64_t total = 0;
  uint64_t count = 0;
  for (const float end : ends) {
    const uint32_t bits = bits_of(end);
    lowest = std::min(lowest, bits != 0 ? bits : UINT32_MAX);
    highest = std::max(highest, bits);
    total += bits;
    count += bits != 0 ? 1 : 0;
  }
  if (count == 0) return {.lowest = 1, .fine_step = 1, .coarse_step = 1};
  const auto usual = static_cast<uint32_t>(total / count);
  lowest = std::max(lowest, usual - std::min(usual, 6 * kOctave));
  highest = std::min(highest, usual + 8 * kOctave);
  uint64_t deviations = 0;
  for (const float end : ends) {
    const uint32_t bits = bits_of(end);
    deviations += bits != 0 ? std::max(bits, usual) - std::min(bits, usual) : 0;
  }
  const auto reach = static_cast<uint32_t>(std::min<uint64_t>(3 * deviations / count, INT32_MAX));
  const uint32_t below = usual - lowest - std::min(reach, usual - lowest);
  const uint32_t above = highest - usual - std::min(reach, highest - usual);
  const uint32_t coarse_step = (below + above) / Levels::kCoarseSteps + 1;
  const uint32_t steps_below = below / coarse_step;
  const uint32_t fine_span = highest - above - lowest - steps_below * coarse_step;
  return {lowest, fine_span / Levels::kFineSteps + 1, coarse_step,
          static_cast<int32_t>(steps_below)};
}

// The code of the highest level that is within `reach`.
uint8_t CodeOf(float reach, const Levels& levels) {
  const auto bits = std::bit_cast<uint32_t>(reach);
  if (reach <= 0 || bits < levels.lowest) return reach < 0 ? 0 : 1;
  const uint32_t offset = bits - levels.lowest;
  const uint32_t fine_start = levels.coarse_steps_below * levels.coarse_step;
  const uint32_t fine_span = Levels::kFineSteps * levels.fine_step;
  uint32_t steps = 0;
  if (offset < fine_start) {
    steps = offset / levels.coarse_step;
  } else if (offset - fine_start < fine_span) {
    steps = levels.coarse_steps_below + (offset - fine_start) / levels.fine_step;
  } else {
    steps = Levels::kFineSteps + (offset - fine_span) / levels.coarse_step;
  }
  return std::min<uint32_t>(Levels::kFirstPositive + steps, UINT8_MAX);
}

void AppendSide(const std::vector<float>& ends, float sign, std::string& out) {
  const Levels levels = LevelsFor(ends, sign);
  out.append(reinterpret_cast<const char*>(&levels), sizeof levels);
  out.resize(out.size() + ends.size());
  std::ranges::transform(ends, out.end() - std::ssize(ends),
                         [&](float end) { return static_cast<char>(CodeOf(sign * end, levels)); });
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
