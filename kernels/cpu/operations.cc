#include "kernels/cpu/operations.h"

#include <algorithm>
#include <mutex>
#include <vector>

#include "kernels/codecs/elements.h"
#include "kernels/cpu/simd.h"

namespace quantd::kernels::cpu {
namespace {

// A task's share of the work: tens of microseconds.
constexpr int64_t kPatchElements = int64_t{1} << 17;
// The widest segment that a second pass still finds in cache.
constexpr int64_t kSegmentCols = int64_t{1} << 15;

int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The multiple of `unit` nearest below `wish`, but at least one.
int64_t WholeUnits(int64_t wish, int64_t unit) { return std::max<int64_t>(1, wish / unit) * unit; }

struct Patch {
  int64_t row, end_row, col, cols;
};

// A matrix cut into rectangles. The cut depends on the shape alone, so sums
// added in its order are the same for any number of threads.
class Patches {
 public:
  Patches(int64_t rows, int64_t cols, int64_t max_cols, int64_t elements = kPatchElements)
      : rows_(rows),
        cols_(cols),
        width_(std::min(cols, max_cols)),
        height_(CeilDiv(elements, width_)),
        across_(CeilDiv(cols, width_)) {}

  int64_t size() const { return CeilDiv(rows_, height_) * across_; }

  Patch operator[](int64_t index) const {
    const int64_t row = index / across_ * height_;
    const int64_t col = index % across_ * width_;
    return {row, std::min(rows_, row + height_), col, std::min(width_, cols_ - col)};
  }

  // Runs `body(patch, sums)` on every patch, and adds up the sums.
  template <class Body>
  ErrorSums Sum(ThreadPool& pool, const Body& body) const {
    std::vector<ErrorSums> parts(size());
    pool.For(size(), [&](int64_t index) {
      ErrorSums sums;
      body((*this)[index], sums);
      parts[index] = sums;
    });
    ErrorSums total;
    for (const ErrorSums& part : parts) total.Add(part);
    return total;
  }

 private:
  int64_t rows_, cols_, width_, height_, across_;
};

Factors FactorsAt(Factors factors, int64_t row, int64_t col) {
  const int64_t index = factors.per_row ? row : col;
  if (factors.forward != nullptr) factors.forward += index;
  if (factors.inverse != nullptr) factors.inverse += index;
  return factors;
}

Segment SegmentAt(const Source& source, int64_t row, int64_t col, int64_t size) {
  return {ElementAt(source.data, source.dtype, row * source.layout.cols + col), source.dtype, size,
          FactorsAt(source.factors, row, col)};
}

int64_t BlockAt(const BlockLayout& layout, int64_t row, int64_t col) {
  return layout.BlockRow(row) * layout.blocks_per_row() + col / layout.block_cols;
}

template <class Void>
Void* CodesAt(Void* codes, const Grid& grid, int64_t element) {
  return ElementAt(codes, DType::kU8, grid.Bytes(element));
}

// How many whole rows to take as one segment, since each has a fixed cost.
int64_t RowsAtOnce(const Source& source) {
  constexpr int64_t kLeastSegment = 8192;
  const bool has_row_factors = source.factors.forward != nullptr && source.factors.per_row;
  return has_row_factors ? 1 : CeilDiv(kLeastSegment, source.layout.cols);
}

// The columns' factors, again for each of the rows that are taken at once.
std::vector<float> Repeated(const float* factors, const Source& source) {
  std::vector<float> repeated;
  const int64_t rows = std::min(RowsAtOnce(source), source.layout.rows);
  for (int64_t row = 0; factors != nullptr && row < rows; ++row)
    repeated.insert(repeated.end(), factors, factors + source.layout.cols);
  return repeated;
}

ErrorSums EncodeRows(const QuantizeOp& op, int64_t row, int64_t rows, const Patch& patch,
                     SegmentScales scales) {
  const ScaleRule& rule = op.rule;
  const BlockLayout& layout = op.source.layout;
  if (!rule.asymmetric && rule.zero_point == 0 && !rule.truncate) scales.zero_points = nullptr;
  scales.are_positive = !rule.is_signed && !rule.truncate;
  const int64_t element = row * layout.cols + patch.col;
  Segment segment = SegmentAt(op.source, row, patch.col, rows * patch.cols);
  if (row + 2 * rows <= layout.rows) segment.lookahead = rows * layout.cols;
  ErrorSums sums;
  sums.Add(EncodeSegment(segment, scales, op.grid, CodesAt(op.codes, op.grid, element),
                         ElementAt(op.emulated, op.source.dtype, element)),
           element);
  return sums;
}

// For a tensor with one scale, or none.
ErrorSums EncodeAlike(const QuantizeOp& op, const float* scale, const float* zero_point,
                      ThreadPool& pool) {
  const BlockLayout& layout = op.source.layout;
  return Patches(layout.rows, layout.cols, kSegmentCols)
      .Sum(pool, [&](const Patch& patch, ErrorSums& sums) {
        const int64_t step = RowsAtOnce(op.source);
        for (int64_t row = patch.row; row < patch.end_row; row += step) {
          const int64_t rows = std::min(step, patch.end_row - row);
          sums.Add(
              EncodeRows(op, row, rows, patch, {scale, zero_point, layout.rows * layout.cols}));
        }
      });
}

// Range, scale and round a segment at a time, so that memory is read once.
// `unit` is the columns that one scale depends on.
ErrorSums QuantizeFused(const QuantizeOp& op, int64_t unit, ThreadPool& pool) {
  const BlockLayout& layout = op.source.layout;
  const Patches patches(layout.rows, layout.cols, WholeUnits(kSegmentCols, 2 * unit));
  return patches.Sum(pool, [&](const Patch& patch, ErrorSums& sums) {
    const int64_t step = RowsAtOnce(op.source);
    const int64_t most = step * patch.cols / layout.block_cols;
    std::vector<float> low(most), high(most), scales(most), zero_points(most);
    for (int64_t row = patch.row; row < patch.end_row; row += step) {
      const int64_t rows = std::min(step, patch.end_row - row);
      const int64_t first = BlockAt(layout, row, patch.col);
      const Segment segment = SegmentAt(op.source, row, patch.col, rows * patch.cols);
      const int64_t blocks = segment.size / layout.block_cols;
      const bool given = op.min != nullptr;
      if (!given && op.rule.reads_signs()) {
        RangeOfRuns(segment, layout.block_cols, low.data(), high.data());
      } else if (!given) {
        MagnitudeOfRuns(segment, layout.block_cols, high.data());
      }
      sums.degenerate_blocks +=
          ChooseScales(op, first, blocks, given ? op.min + first : low.data(),
                       given ? op.max + first : high.data(), scales.data(), zero_points.data());
      sums.Add(
          EncodeRows(op, row, rows, patch, {scales.data(), zero_points.data(), layout.block_cols}));
    }
  });
}

ErrorSums QuantizeInPasses(QuantizeOp op, ThreadPool& pool) {
  const BlockLayout& layout = op.source.layout;
  const int64_t blocks = layout.blocks();
  std::vector<float> low, high, scales(blocks), zero_points(blocks);
  if (op.min == nullptr) {
    low.assign(blocks, INFINITY);
    high.assign(blocks, -INFINITY);
    Execute(RangeOp{op.source, low.data(), high.data()}, pool);
    op.min = low.data();
    op.max = high.data();
  }
  const Patches channels(1, blocks, WholeUnits(kSegmentCols, op.rule.blocks_per_channel));
  ErrorSums total = channels.Sum(pool, [&](const Patch& patch, ErrorSums& sums) {
    const int64_t first = patch.col;
    sums.degenerate_blocks = ChooseScales(op, first, patch.cols, op.min + first, op.max + first,
                                          &scales[first], &zero_points[first]);
  });
  if (blocks == 1) {
    total.Add(EncodeAlike(op, scales.data(), zero_points.data(), pool));
    return total;
  }
  const Patches patches(layout.rows, layout.cols, kSegmentCols);
  total.Add(patches.Sum(pool, [&](const Patch& patch, ErrorSums& sums) {
    for (int64_t row = patch.row; row < patch.end_row; ++row) {
      const int64_t first = BlockAt(layout, row, patch.col);
      sums.Add(EncodeRows(
          op, row, 1, patch,
          {&scales[first], &zero_points[first], layout.block_cols, patch.col % layout.block_cols}));
    }
  }));
  return total;
}

}  // namespace

void Execute(const RangeOp& op, ThreadPool& pool) {
  const BlockLayout& layout = op.source.layout;
  const int64_t run = layout.block_cols;
  // A patch holds whole runs, or parts of at most two.
  const bool splits_runs = run > kPatchElements;
  const int64_t max_cols = run == 1      ? kStripCols
                           : splits_runs ? kPatchElements
                                         : WholeUnits(kSegmentCols, run);
  // Columns are merged once for each patch, so theirs are as tall as keeps all threads busy.
  const int64_t share = layout.rows * layout.cols / (4 * pool.threads());
  const Patches patches(layout.rows, layout.cols, max_cols,
                        run == 1 ? std::max(4 * kPatchElements, share) : kPatchElements);
  std::mutex merging;
  pool.For(patches.size(), [&](int64_t index) {
    const Patch patch = patches[index];
    std::vector<float> low(CeilDiv(patch.cols, run)), high(low.size());
    const auto merge = [&](int64_t row, int64_t col, int64_t count) {
      std::unique_lock lock(merging, std::defer_lock);
      if (splits_runs || layout.rows_share_blocks()) lock.lock();
      const int64_t first = BlockAt(layout, row, col);
      MergeRanges(low.data(), high.data(), count, op.min + first, op.max + first);
    };
    const int64_t end_col = patch.col + patch.cols;
    for (int64_t row = patch.row, rows = 1; row < patch.end_row; row += rows) {
      if (run == 1) {
        const int64_t block_row = layout.BlockRow(row);
        for (rows = 1; row + rows < patch.end_row && layout.BlockRow(row + rows) == block_row;) {
          ++rows;
        }
        RangeOfColumns(SegmentAt(op.source, row, patch.col, patch.cols), rows, layout.cols,
                       low.data(), high.data());
        merge(row, patch.col, patch.cols);
        continue;
      }
      for (int64_t col = patch.col, size = 0; col < end_col; col += size) {
        size = splits_runs ? std::min(end_col - col, run - col % run) : patch.cols;
        const int64_t length = std::min(run, size);
        RangeOfRuns(SegmentAt(op.source, row, col, size), length, low.data(), high.data());
        merge(row, col, size / length);
      }
    }
  });
}

// Each channel has one owner, which adds its rows in order.
void Execute(const MomentsOp& op, ThreadPool& pool) {
  const int64_t width =
      std::clamp<int64_t>(kPatchElements / (op.outer * op.inner), op.inner == 1 ? 512 : 1, 1024);
  const Patches patches(1, op.channels, width);
  pool.For(patches.size(), [&](int64_t index) {
    const Patch patch = patches[index];
    const auto segment = [&](int64_t outer, int64_t channel, int64_t size) -> Segment {
      const int64_t element = (outer * op.channels + channel) * op.inner;
      return {ElementAt(op.data, op.dtype, element), op.dtype, size, {}};
    };
    for (int64_t outer = 0; outer < op.outer; ++outer) {
      if (op.inner == 1) {
        SumColumns(segment(outer, patch.col, patch.cols), op.sum + patch.col,
                   op.sum_squares + patch.col);
        continue;
      }
      for (int64_t channel = patch.col; channel < patch.col + patch.cols; ++channel) {
        SumRun(segment(outer, channel, op.inner), op.sum[channel], op.sum_squares[channel]);
      }
    }
  });
}

// Counting is scalar: no instruction set here scatters faster than that.
void Execute(const HistogramOp& op, ThreadPool& pool) {
  // Each patch merges a table of its own, so patches are few, but fit 32-bit counts.
  const int64_t width =
      std::clamp(CeilDiv(op.elements, pool.threads()), kPatchElements, int64_t{1} << 30);
  const Patches patches(1, op.elements, width);
  std::mutex merging;
  pool.For(patches.size(), [&](int64_t index) {
    const Patch patch = patches[index];
    // Neighbours take separate tables, so that a run of zeros does not wait on one counter.
    std::vector<uint32_t> counts(size_t{2} * kHistogramBins);
    const auto count = [&](DType dtype) {
      for (int64_t i = patch.col; i < patch.col + patch.cols; ++i) {
        ++counts[2 * size_t{HistogramBin(LoadFloat(op.data, dtype, i))} + (i & 1)];
      }
    };
    // With a constant type, each loop is compiled without the choice.
    op.dtype == DType::kF32    ? count(DType::kF32)
    : op.dtype == DType::kBF16 ? count(DType::kBF16)
                               : count(DType::kF16);
    const std::lock_guard lock(merging);
    for (size_t bin = 0; bin < kHistogramBins; ++bin) {
      op.counts[bin] += counts[2 * bin] + counts[2 * bin + 1];
    }
  });
}

void Execute(const QuantizeOp& op, ThreadPool& pool) {
  if (op.grid.codec != nullptr) return EncodeBlocks(op, pool);
  const BlockLayout& layout = op.source.layout;
  if (op.grid.coding == Coding::kFixedPoint) {
    *op.sums = EncodeAlike(op, nullptr, nullptr, pool);
    return;
  }
  const int64_t unit = layout.block_cols * op.rule.blocks_per_channel;
  const bool fusable =
      !layout.rows_share_blocks() && layout.cols % unit == 0 && unit <= kPatchElements;
  QuantizeOp joined = op;
  std::vector<float> forward, inverse;
  if (op.source.factors.forward != nullptr && RowsAtOnce(op.source) > 1) {
    forward = Repeated(op.source.factors.forward, op.source);
    inverse = Repeated(op.source.factors.inverse, op.source);
    joined.source.factors = {forward.data(), inverse.data()};
  }
  *op.sums = fusable ? QuantizeFused(joined, unit, pool) : QuantizeInPasses(joined, pool);
}

void Execute(const DequantizeOp& op, ThreadPool& pool) {
  if (op.grid.codec != nullptr) return DecodeBlocks(op, pool);
  const BlockLayout& layout = op.layout;
  const Patches patches(layout.rows, layout.cols, kSegmentCols);
  *op.sums = patches.Sum(pool, [&](const Patch& patch, ErrorSums& sums) {
    const int64_t phase = patch.col % layout.block_cols;
    const int64_t blocks =
        op.scales == nullptr ? 0 : CeilDiv(phase + patch.cols, layout.block_cols);
    std::vector<float> scales(blocks), zero_points(blocks);
    for (int64_t row = patch.row; row < patch.end_row; ++row) {
      const int64_t first = BlockAt(layout, row, patch.col);
      for (int64_t i = 0; i < blocks; ++i) {
        scales[i] = ScaleValue(LoadBits(op.scales, op.scale_type, first + i), op.scale_type,
                               op.global_scale);
        if (op.zero_points == nullptr) continue;
        zero_points[i] =
            ZeroPointValue(LoadBits(op.zero_points, op.grid.storage, first + i), op.grid.storage);
      }
      const int64_t element = row * layout.cols + patch.col;
      const Segment codes{CodesAt(op.codes, op.grid, element), op.dtype, patch.cols,
                          FactorsAt(op.factors, row, patch.col)};
      const SegmentScales row_scales{blocks > 0 ? scales.data() : nullptr, zero_points.data(),
                                     layout.block_cols, phase};
      sums.Add(DecodeSegment(codes, row_scales, op.grid, ElementAt(op.values, op.dtype, element)),
               element);
    }
  });
}

void Execute(const AdjustOp& op, ThreadPool& pool) {
  const Source source{op.data,
                      op.dtype,
                      {.rows = op.rows, .cols = op.cols},
                      {.forward = op.operands, .per_row = op.per_row}};
  *op.sums = Patches(op.rows, op.cols, kSegmentCols).Sum(pool, [&](const Patch& patch, auto& sums) {
    for (int64_t row = patch.row; row < patch.end_row; ++row) {
      const int64_t element = row * op.cols + patch.col;
      sums.Add(AdjustSegment(SegmentAt(source, row, patch.col, patch.cols), op.kind, op.bound,
                             ElementAt(op.values, op.dtype, element)),
               element);
    }
  });
}

}  // namespace quantd::kernels::cpu
