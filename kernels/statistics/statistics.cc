#include "quantd/statistics.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "kernels/base/limits.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "kernels/blocking.h"

namespace quantd {
namespace {

std::string DescribeBlocks(const StatisticsSpec& spec) {
  if (spec.block_shape.empty()) return "no blocks";
  return absl::StrCat("blocks of ", ShapeString(spec.block_shape), " in shape ",
                      ShapeString(spec.tensor_shape));
}

bool IsRange(float min, float max) { return -INFINITY < min && min <= max && max < INFINITY; }

absl::Status NotARange(const char* what, size_t index, float min, float max) {
  if (std::isfinite(min) && std::isfinite(max)) {
    return Invalid("%s %d has minimum %g above maximum %g; correct the reduction", what, index, min,
                   max);
  }
  return Invalid("%s %d holds %s; find where it arose, or leave this batch out", what, index,
                 std::isnan(min) || std::isnan(max) ? "NaN" : "infinity");
}

// Adding zero turns -0 into +0, so that the result does not depend on the order.
void WidenRange(float min, float max, float& low, float& high) {
  low = std::min(low, min) + 0.0F;
  high = std::max(high, max) + 0.0F;
}

bool HasRows(const Statistics& statistics) {
  return std::ranges::any_of(statistics.rows, [](int64_t rows) { return rows > 0; });
}

int64_t Bins(const StatisticsSpec& spec) { return spec.histogram ? kernels::kHistogramBins : 0; }

// Every value must be counted once, in a bin of finite values.
absl::Status CheckHistogram(const Statistics& statistics) {
  // In double, since the counts are the caller's, and their sum may overflow.
  double values = 0;
  double counted = 0;
  for (const int64_t rows : statistics.rows) values += static_cast<double>(rows);
  for (int bin = 0; bin < std::ssize(statistics.histogram); ++bin) {
    const int64_t count = statistics.histogram[bin];
    if (count < 0 || count > (bin < kernels::kFiniteBins ? kMaxRows : 0)) {
      return Invalid("bin %d of the histogram has the count %d; correct the reduction", bin, count);
    }
    counted += static_cast<double>(count);
  }
  if (std::abs(counted - values) <= values * 1e-12) return absl::OkStatus();
  return Invalid("the histogram counts %.0f values, but the rows hold %.0f; correct the reduction",
                 counted, values);
}

absl::Status CheckGram(const Statistics& statistics) {
  // Beyond the square of any F32 value times any count of rows, and safe to add up.
  constexpr double kMaxEntry = 1e100;
  const double* row = statistics.gram.data();
  for (int64_t i = 0; i < statistics.spec.width; row += ++i) {
    if (statistics.rows[i] != statistics.rows[0]) {
      return Invalid(
          "a Gram matrix needs every channel of each row, but channel %d has %d rows and "
          "channel 0 has %d; gather the column shards first",
          i, statistics.rows[i], statistics.rows[0]);
    }
    if (row[i] < 0 ||
        !std::all_of(row, row + i + 1, [](double x) { return std::abs(x) < kMaxEntry; })) {
      return Invalid(
          "row %d of the Gram matrix has overflowed, or is negative on the diagonal; "
          "correct the reduction, or leave this batch out",
          i);
    }
  }
  return absl::OkStatus();
}

void Grow(Statistics& statistics, int64_t width) {
  statistics.spec.width = width;
  statistics.rows.resize(width, 0);
  statistics.min.resize(width, INFINITY);
  statistics.max.resize(width, -INFINITY);
  statistics.sum.resize(statistics.spec.moments ? width : 0, 0);
  statistics.sum_squares.resize(statistics.sum.size(), 0);
}

}  // namespace

absl::Status StatisticsSpec::Validate() const {
  if (width < 1) return Invalid("the width is %d; statistics need at least one channel", width);
  if (channel_axis < -1 || channel_axis >= kMaxRank) {
    return Invalid("channel axis %d is out of range; use -1 for the last, or 0 to %d", channel_axis,
                   kMaxRank - 1);
  }
  if (!block_shape.empty() || !tensor_shape.empty()) {
    RETURN_IF_ERROR(ByteSize(DType::kU8, tensor_shape).status());
    ASSIGN_OR_RETURN(const auto blocking, kernels::Blocking::Create(tensor_shape, block_shape));
    if (blocking.block() != block_shape) {
      return Invalid("block shape %s must be given in full, as %s", ShapeString(block_shape),
                     ShapeString(blocking.block()));
    }
  }
  if (gram && (width > kMaxGramWidth || channel_axis != -1 || !block_shape.empty())) {
    return Invalid(
        "a Gram matrix is for up to %d channels on the last axis, without blocks, but there "
        "are %d on axis %d; reshape the batch",
        kMaxGramWidth, width, channel_axis);
  }
  if (width > kMaxStatisticsBytes || bytes() - 8 * gram_size() > kMaxStatisticsBytes) {
    return Invalid(
        "statistics of %d channels and %d blocks exceed the limit of %s; check the channel axis, "
        "or use larger blocks",
        width, blocks(), ByteString(kMaxStatisticsBytes));
  }
  return absl::OkStatus();
}

int64_t StatisticsSpec::blocks() const {
  return block_shape.empty() ? 0 : ElementCount(tensor_shape) / ElementCount(block_shape);
}

int64_t StatisticsSpec::bytes() const {
  return width * (moments ? 32 : 16) + blocks() * 8 + (Bins(*this) + gram_size()) * 8;
}

absl::Status StatisticsSpec::Accepts(const StatisticsSpec& batch, bool ragged) const {
  constexpr const char* kWayOut = "observe it the same way, or delete its statistics first";
  if (batch.block_shape != block_shape || batch.tensor_shape != tensor_shape) {
    return Invalid("this batch has %s, but earlier ones had %s; %s", DescribeBlocks(batch),
                   DescribeBlocks(*this), kWayOut);
  }
  if (batch.channel_axis != channel_axis) {
    return Invalid("this batch has channel axis %d, but earlier ones had %d; %s",
                   batch.channel_axis, channel_axis, kWayOut);
  }
  if (batch.moments != moments) {
    return Invalid("this batch %s moments, unlike earlier ones; %s",
                   batch.moments ? "has" : "has no", kWayOut);
  }
  if (batch.histogram != histogram) {
    return Invalid("this batch has %s histogram, unlike earlier ones; %s",
                   batch.histogram ? "a" : "no", kWayOut);
  }
  if (batch.gram != gram || (gram && batch.width != width)) {
    return Invalid("this batch has width %d, but the Gram matrix has %d; %s", batch.width, width,
                   kWayOut);
  }
  if (batch.width != width && !ragged) {
    return Invalid(
        "this batch has width %d, but earlier ones had %d; send one width for each layer, or use "
        "a ragged session",
        batch.width, width);
  }
  return absl::OkStatus();
}

Statistics Statistics::Empty(const StatisticsSpec& spec) {
  Statistics statistics;
  statistics.spec = spec;
  Grow(statistics, spec.width);
  statistics.block_min.assign(spec.blocks(), INFINITY);
  statistics.block_max.assign(spec.blocks(), -INFINITY);
  statistics.histogram.assign(Bins(spec), 0);
  statistics.gram.assign(spec.gram_size(), 0);
  return statistics;
}

absl::Status Statistics::Validate() const {
  RETURN_IF_ERROR(spec.Validate());
  const size_t width = spec.width;
  const size_t sums = spec.moments ? width : 0;
  const size_t blocks = spec.blocks();
  if (rows.size() != width || min.size() != width || max.size() != width || sum.size() != sums ||
      sum_squares.size() != sums || block_min.size() != blocks || block_max.size() != blocks ||
      std::ssize(histogram) != Bins(spec) || std::ssize(gram) != spec.gram_size()) {
    return Invalid("the arrays do not fit %d channels and %d blocks; start from Statistics::Empty",
                   width, blocks);
  }
  for (size_t i = 0; i < width; ++i) {
    if (rows[i] == 0) continue;
    if (rows[i] < 0 || rows[i] > kMaxRows) {
      return Invalid("channel %d has %d rows; counts run from 0 to 2^61", i, rows[i]);
    }
    if (!IsRange(min[i], max[i])) return NotARange("channel", i, min[i], max[i]);
    if (spec.moments && (!std::isfinite(sum[i] + sum_squares[i]) || sum_squares[i] < 0)) {
      return Invalid("channel %d has sum %g and sum of squares %g; correct the reduction", i,
                     sum[i], sum_squares[i]);
    }
  }
  if (!HasRows(*this)) return absl::OkStatus();
  for (size_t i = 0; i < blocks; ++i) {
    if (!IsRange(block_min[i], block_max[i]))
      return NotARange("block", i, block_min[i], block_max[i]);
  }
  if (spec.gram) RETURN_IF_ERROR(CheckGram(*this));
  return spec.histogram ? CheckHistogram(*this) : absl::OkStatus();
}

void Statistics::Merge(const Statistics& other) {
  if (!HasRows(other)) return;
  Grow(*this, std::max(spec.width, other.spec.width));
  for (size_t i = 0; i < other.rows.size(); ++i)
    rows[i] = std::min(rows[i] + other.rows[i], kMaxRows);
  MergeValues(other);
}

void Statistics::MergeValues(const Statistics& other) {
  for (size_t i = 0; i < other.rows.size(); ++i) {
    if (other.rows[i] == 0) continue;
    WidenRange(other.min[i], other.max[i], min[i], max[i]);
    if (!spec.moments) continue;
    sum[i] += other.sum[i];
    sum_squares[i] += other.sum_squares[i];
  }
  for (size_t i = 0; i < block_min.size(); ++i) {
    WidenRange(other.block_min[i], other.block_max[i], block_min[i], block_max[i]);
  }
  for (size_t i = 0; i < histogram.size(); ++i) {
    histogram[i] = std::min(histogram[i] + other.histogram[i], kMaxRows);
  }
  for (size_t i = 0; i < gram.size(); ++i) gram[i] += other.gram[i];
}

int64_t Statistics::MaxRows() const { return rows.empty() ? 0 : std::ranges::max(rows); }

std::vector<double> Statistics::GramDiagonal() const {
  std::vector<double> diagonal(gram.empty() ? 0 : spec.width);
  for (size_t i = 0; i < diagonal.size(); ++i) diagonal[i] = gram[i * (i + 1) / 2 + i];
  return diagonal;
}

std::vector<float> Statistics::Magnitudes() const {
  std::vector<float> magnitudes(rows.size());
  for (size_t i = 0; i < rows.size(); ++i) magnitudes[i] = std::max({0.0F, -min[i], max[i]});
  return magnitudes;
}

}  // namespace quantd
