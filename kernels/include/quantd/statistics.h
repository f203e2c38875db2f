// Observer state: a value that can be merged in any order and any grouping.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "quantd/tensor.h"

namespace quantd {

// What to keep of a batch, beyond the range of each channel.
struct ObserverOptions {
  int channel_axis = -1;  // Negative counts from the last.
  bool moments = false;   // Also keep the sums of x and x^2 of each channel.
  Shape block_shape;      // Also keep the range of each block; -1 is a whole axis.
  // Under tensor parallelism: the batch holds the channels from `column_offset`
  // of a layer with `full_width` in all. 0 means that it holds them all.
  int64_t column_offset = 0;
  int64_t full_width = 0;
  bool histogram = false;  // Also count the values by magnitude.
};

// The shape and kinds of statistics. Only equal specs merge.
struct StatisticsSpec {
  int64_t width = 0;
  int channel_axis = -1;  // -1 for the last axis, else counted from the first.
  bool moments = false;
  Shape tensor_shape;  // With `block_shape`; both empty without block ranges.
  Shape block_shape;
  bool histogram = false;
  bool gram = false;

  bool operator==(const StatisticsSpec&) const = default;

  // InvalidArgument if it is inconsistent, or too large.
  absl::Status Validate() const;
  // The following need a valid spec.
  int64_t blocks() const;
  int64_t gram_size() const { return gram ? width * (width + 1) / 2 : 0; }
  int64_t bytes() const;

  // InvalidArgument, with the difference, unless `batch` can merge into this.
  // If `ragged`, widths may differ.
  absl::Status Accepts(const StatisticsSpec& batch, bool ragged) const;
};

// Ranges and counts are exact whatever the order of merging; sums agree to
// rounding. A channel with no rows has the range [+infinity, -infinity].
struct Statistics {
  StatisticsSpec spec;
  // For each channel:
  std::vector<int64_t> rows;
  std::vector<float> min;
  std::vector<float> max;
  std::vector<double> sum;  // Empty without moments.
  std::vector<double> sum_squares;
  // For each block, in row-major order:
  std::vector<float> block_min;
  std::vector<float> block_max;
  // Of all channels together, or empty. Bin i counts the values whose magnitude,
  // cut to BF16, has the bits i.
  std::vector<int64_t> histogram;
  // X^T X, or empty: each row in turn, up to the diagonal.
  std::vector<double> gram;

  // The statistics of no rows.
  static Statistics Empty(const StatisticsSpec& spec);

  // InvalidArgument, naming the channel or block, for NaN, infinity, a minimum
  // above its maximum, or an array of the wrong size.
  absl::Status Validate() const;

  // Both must be valid, and `spec` must accept `other.spec`. The width grows if
  // `other` is wider.
  void Merge(const Statistics& other);
  // As Merge, for a caller that counts the rows itself, and may leave `rows` empty. `other` must
  // have some rows, and be no wider.
  void MergeValues(const Statistics& other);

  // The most rows that any channel has seen.
  int64_t MaxRows() const;
  // max |x| of each channel; 0 where there were no rows.
  std::vector<float> Magnitudes() const;
  // Each channel's sum of squares, as the Gram matrix has it. Empty without one.
  std::vector<double> GramDiagonal() const;
};

}  // namespace quantd
