#include "kernels/fitting/across_rows.h"

#include <algorithm>
#include <cmath>

#include "kernels/base/status.h"
#include "kernels/blocking.h"

namespace quantd::kernels {
namespace {

// More bands gain little, and each is another sweep over the columns.
constexpr int64_t kMostBands = 16;

int64_t BandRows(int64_t rows) {
  const int64_t strips = (rows + kMostBands * kStripRows - 1) / (kMostBands * kStripRows);
  return std::min(rows, strips * kStripRows);
}

// Of a unit upper triangle [n, n], of which only what is above the diagonal is read.
std::vector<float> UnitUpperInverse(const std::vector<float>& upper, int64_t n) {
  std::vector<float> inverse(n * n);
  for (int64_t i = n - 1; i >= 0; --i) {
    float* row = &inverse[i * n];
    row[i] = 1;
    for (int64_t k = i + 1; k < n; ++k) {
      const float factor = upper[i * n + k];
      for (int64_t j = k; j < n; ++j) row[j] -= factor * inverse[k * n + j];
    }
  }
  return inverse;
}

// One weight's way through the bands. Its rows are held in the order of the outputs' Hessian.
class BandSweep {
 public:
  BandSweep(const WeightMatrix& weights, const FactoredHessian& inputs,
            const FactoredHessian& outputs, bool search, Stream& stream)
      : weights_(weights), inputs_(inputs), outputs_(outputs), search_(search), stream_(stream) {}

  absl::Status Run(Fitted& fitted) {
    const int64_t rows = weights_.rows;
    if (is_codec()) {
      fitted.blocks.resize(weights_.grid.Bytes(rows * weights_.cols));
    } else {
      ASSIGN_OR_RETURN(values_, Floats(rows));
    }
    ASSIGN_OR_RETURN(errors_, Floats(rows));
    for (int64_t end = rows; end > 0; end -= BandRows(rows))
      RETURN_IF_ERROR(FitBand(std::max<int64_t>(0, end - BandRows(rows)), end, fitted));
    errors_ = nullptr;
    if (is_codec()) return absl::OkStatus();

    std::vector<int64_t> outer(rows);
    for (int64_t i = 0; i < rows; ++i) outer[outputs_.order[i]] = i * weights_.cols;
    std::vector<int64_t> inner = Offsets(weights_.cols, 1);
    if (weights_.transposed) std::swap(outer, inner);
    ASSIGN_OR_RETURN(fitted.values, Floats(rows));
    Gather(values_.get(), outer, inner, As<float>(fitted.values));
    return stream_.Finish();
  }

 private:
  bool is_codec() const { return weights_.grid.codec != nullptr; }
  absl::StatusOr<Buffer> Floats(int64_t rows) { return stream_.Allocate(4 * rows * weights_.cols); }
  float* RowOf(const Buffer& matrix, int64_t row) const {
    return As<float>(matrix) + row * weights_.cols;
  }
  void Gather(const void* floats, const std::vector<int64_t>& outer,
              const std::vector<int64_t>& inner, float* values) {
    stream_.Run(GatherOp{floats, DType::kF32, std::ssize(outer), std::ssize(inner),
                         stream_.InArray<int64_t>(outer), stream_.InArray<int64_t>(inner), nullptr,
                         values});
  }

  absl::Status FitBand(int64_t first, int64_t end, Fitted& whole) {
    const int64_t count = end - first;
    const int64_t cols = weights_.cols;
    ASSIGN_OR_RETURN(const Buffer targets, Floats(count));
    ASSIGN_OR_RETURN(const Buffer later, Floats(count));
    RETURN_IF_ERROR(ReadBand(first, end, As<float>(targets)));

    // The shift is U_bb^-1 times `later`.
    const bool is_shifted = end < weights_.rows;
    std::vector<float> inverse;
    const auto add_shift = [&](float* to) {
      stream_.Run(GemmOp{count,
                         cols,
                         count,
                         {stream_.InArray<float>(inverse), count},
                         {As<float>(later), cols},
                         to,
                         cols,
                         /*accumulate=*/true});
      return stream_.Finish();
    };
    if (is_shifted) {
      const Operand<float> unit_upper{As<float>(outputs_.unit_upper), weights_.rows};
      stream_.Run(GemmOp{count,
                         cols,
                         weights_.rows - end,
                         unit_upper.From(first, end),
                         {RowOf(errors_, end), cols},
                         As<float>(later)});
      ASSIGN_OR_RETURN(inverse, InverseOfSquare(unit_upper.From(first, first), count));
      RETURN_IF_ERROR(add_shift(As<float>(targets)));
    }

    const WeightMatrix band{.data = targets.get(),
                            .rows = count,
                            .cols = cols,
                            .grid = weights_.grid,
                            .rule = weights_.rule,
                            .block_cols = weights_.block_cols};
    ASSIGN_OR_RETURN(Fitted fitted, RangesOf(band));
    RETURN_IF_ERROR(Fit(band, inputs_, search_, fitted, stream_, RowOf(errors_, first)));
    if (is_shifted) {  // GPTQ's errors are from the targets, and later bands need the weights'.
      for (float& value : inverse) value = -value;
      RETURN_IF_ERROR(add_shift(RowOf(errors_, first)));
    }
    if (is_codec()) {
      const int64_t bytes = weights_.grid.Bytes(cols);
      for (int64_t i = 0; i < count; ++i)
        std::copy_n(&fitted.blocks[i * bytes], bytes,
                    &whole.blocks[outputs_.order[first + i] * bytes]);
      return absl::OkStatus();
    }
    KeepRanges(fitted, first, end, whole);
    const std::vector<int64_t> outer = Offsets(count, cols), inner = Offsets(cols, 1);
    Gather(fitted.values.get(), outer, inner, RowOf(values_, first));
    return stream_.Finish();
  }

  // With the factors applied. A GatherOp has those for its rows, so this goes by the transpose.
  absl::Status ReadBand(int64_t first, int64_t end, float* band) {
    const int64_t count = end - first;
    const std::vector<int64_t> columns = Offsets(weights_.cols, weights_.col_stride());
    std::vector<int64_t> rows(outputs_.order.begin() + first, outputs_.order.begin() + end);
    for (int64_t& row : rows) row *= weights_.row_stride();
    ASSIGN_OR_RETURN(const Buffer transposed, Floats(count));
    stream_.Run(GatherOp{weights_.data, weights_.dtype, weights_.cols, count,
                         stream_.InArray<int64_t>(columns), stream_.InArray<int64_t>(rows),
                         stream_.InArray<float>(weights_.factors), As<float>(transposed)});
    const std::vector<int64_t> outer = Offsets(count, 1), inner = Offsets(weights_.cols, count);
    Gather(transposed.get(), outer, inner, band);
    return stream_.Finish();
  }

  absl::StatusOr<std::vector<float>> InverseOfSquare(Operand<float> unit_upper, int64_t size) {
    std::vector<float> square(size * size);
    const std::vector<int64_t> outer = Offsets(size, unit_upper.stride), inner = Offsets(size, 1);
    Gather(unit_upper.data, outer, inner, stream_.OutArray<float>(square));
    RETURN_IF_ERROR(stream_.Finish());
    return UnitUpperInverse(square, size);
  }

  absl::StatusOr<Fitted> RangesOf(const WeightMatrix& band) {
    Fitted ranges{std::vector<float>(band.blocks(), INFINITY),
                  std::vector<float>(band.blocks(), -INFINITY)};
    ASSIGN_OR_RETURN(const Buffer min, stream_.UploadArray(ranges.min));
    ASSIGN_OR_RETURN(const Buffer max, stream_.UploadArray(ranges.max));
    const BlockLayout layout = Blocking::Rows(band.blocks(), band.block_cols).layout();
    stream_.Run(RangeOp{{band.data, band.dtype, layout}, As<float>(min), As<float>(max)});
    stream_.ReadArray(min.get(), ranges.min);
    stream_.ReadArray(max.get(), ranges.max);
    RETURN_IF_ERROR(stream_.Finish());
    return ranges;
  }

  void KeepRanges(const Fitted& band, int64_t first, int64_t end, Fitted& whole) const {
    const int64_t across = weights_.cols / weights_.block_cols;
    for (int64_t i = 0; i < (end - first) * across; ++i) {
      const int64_t row = outputs_.order[first + i / across], block = i % across;
      const int64_t place =
          weights_.transposed ? block * weights_.rows + row : row * across + block;
      whole.min[place] = band.min[i];
      whole.max[place] = band.max[i];
    }
  }

  const WeightMatrix& weights_;
  const FactoredHessian& inputs_;
  const FactoredHessian& outputs_;
  const bool search_;
  Stream& stream_;
  Buffer values_;  // The compensated weights,
  Buffer errors_;  // and the original weights less their rounded values.
};

}  // namespace

bool CanFitAcrossRows(const WeightMatrix& weights) {
  return weights.block_rows == 1 && weights.rule.multiplier_bits == 0;
}

absl::Status FitAcrossRows(const WeightMatrix& weights, const FactoredHessian& inputs,
                           const FactoredHessian& outputs, bool search, Fitted& fitted,
                           Stream& stream) {
  return BandSweep(weights, inputs, outputs, search, stream).Run(fitted);
}

int64_t FitAcrossRowsBytes(const WeightMatrix& weights, bool search) {
  WeightMatrix band = weights;
  band.rows = BandRows(weights.rows);
  return 8 * (weights.rows + band.rows) * weights.cols + 8 * band.rows * band.rows +
         FitBytes(band, search) + 40 * (weights.blocks() + weights.rows);
}

}  // namespace quantd::kernels
