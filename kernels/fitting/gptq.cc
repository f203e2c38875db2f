#include "kernels/fitting/gptq.h"

#include <algorithm>
#include <ranges>

#include "absl/functional/function_ref.h"
#include "kernels/base/status.h"
#include "kernels/fitting/scale_search.h"

namespace quantd::kernels {
namespace {

// Also added to the diagonal, in proportion: about what summing and factorising in F32 may lose.
constexpr double kRelativeDamping = 1e-6;
constexpr double kMaxRelativeDamping = 1e-3;
constexpr double kMaxDamping = 1e6;
// What a channel that was always 0 counts for, so that it is not clipped at will.
constexpr double kLeastImportance = 0.01;
// The paper's lazy batches, at two levels, so that nearly all the work is in large products. A run
// of columns is rounded one by one. A panel of runs gets the errors of all later panels at once.
constexpr int64_t kRunColumns = 64;
constexpr int64_t kPanelColumns = 384;

// Rising in signal, by groups and within each.
std::vector<int64_t> OrderBySignal(const std::vector<double>& signal,
                                   const std::vector<int64_t>& groups) {
  std::vector<int64_t> order = Offsets(std::ssize(signal), 1);
  if (groups.empty()) {
    std::ranges::reverse(order);
    return order;
  }
  std::ranges::stable_sort(order, {}, [&](int64_t channel) { return signal[channel]; });
  for (const int64_t group : groups | std::views::reverse) {
    std::vector<double> totals(signal.size() / group);
    for (size_t channel = 0; channel < signal.size(); ++channel)
      totals[channel / group] += signal[channel];
    std::ranges::stable_sort(order, {}, [&](int64_t channel) {
      return std::pair(totals[channel / group], channel / group);
    });
  }
  return order;
}

// One weight's way through GPTQ. Its columns are held transposed, and in the Hessian's order.
class ColumnSweep {
 public:
  ColumnSweep(const WeightMatrix& weights, const FactoredHessian& hessian, bool search,
              Stream& stream)
      : weights_(weights),
        hessian_(hessian),
        search_(search),
        stream_(stream),
        searches_runs_((search || weights.grid.codec != nullptr) &&
                       weights.block_cols <= kMaxRunColumns),
        run_(searches_runs_ ? weights.block_cols : kRunColumns),
        panel_(kPanelColumns / run_ * run_) {}

  absl::Status Run(Fitted& fitted, float* errors) {
    ASSIGN_OR_RETURN(diagonal_, Keep<float>(stream_.UploadArray(hessian_.diagonal)));
    RETURN_IF_ERROR(GatherColumns());
    return weights_.grid.codec != nullptr ? Encode(fitted, errors) : ChooseRanges(fitted, errors);
  }

 private:
  // Rounds a run of columns that starts at `first`, and leaves its errors.
  using RoundRun = absl::FunctionRef<void(const ColumnRun& run, int64_t first, float* errors)>;

  absl::Status Encode(Fitted& fitted, float* errors) {
    const int64_t row_bytes = weights_.grid.Bytes(weights_.cols);
    ASSIGN_OR_RETURN(const Buffer blocks, stream_.Allocate(weights_.rows * row_bytes));
    ASSIGN_OR_RETURN(const Buffer channels, stream_.UploadArray(hessian_.order));
    const auto encode = [&](const ColumnRun& run, int64_t first, float* own_errors) {
      stream_.Run(EncodeColumnsOp{run, weights_.grid, As<int64_t>(channels) + first, blocks.get(),
                                  row_bytes, own_errors});
    };
    RETURN_IF_ERROR(RoundAll(encode, errors));
    fitted.blocks.resize(weights_.rows * row_bytes);
    stream_.ReadArray(blocks.get(), fitted.blocks);
    return stream_.Finish();
  }

  absl::Status ChooseRanges(Fitted& fitted, float* errors) {
    RETURN_IF_ERROR(Upload(fitted));
    const bool compensates = hessian_.unit_upper != nullptr;
    if (search_ && !(searches_runs_ && compensates)) {
      for (int64_t first = 0; first < weights_.cols; first += weights_.block_cols)
        Search(Columns(first, first + weights_.block_cols));
    }
    if (compensates) {
      const auto round = [&](const ColumnRun& run, int64_t /*first*/, float* own_errors) {
        if (searches_runs_) Search(run);
        stream_.Run(RoundColumnsOp{run, blocks_, own_errors});
      };
      RETURN_IF_ERROR(RoundAll(round, errors));
      ASSIGN_OR_RETURN(fitted.values, stream_.Allocate(4 * weights_.rows * weights_.cols));
      RETURN_IF_ERROR(ToStoredOrder(columns_, As<float>(fitted.values)));
    }
    stream_.ReadArray(blocks_.min, fitted.min);
    stream_.ReadArray(blocks_.max, fitted.max);
    stream_.ReadArray(blocks_.channel_scales, fitted.channel_scales);
    return stream_.Finish();
  }

  template <class T>
  absl::StatusOr<T*> Keep(absl::StatusOr<Buffer> buffer) {
    RETURN_IF_ERROR(buffer.status());
    return As<T>(kept_.emplace_back(*std::move(buffer)));
  }

  absl::Status Upload(Fitted& fitted) {
    const int64_t down = weights_.rows / weights_.block_rows;
    const int64_t across = weights_.cols / weights_.block_cols;
    blocks_ = {.grid = weights_.grid,
               .rule = weights_.rule,
               .blocks = down * across,
               .block_rows = weights_.block_rows,
               .row_stride = weights_.transposed ? 1 : across,
               .block_stride = weights_.transposed ? down : 1};
    if (weights_.rule.multiplier_bits > 0)
      fitted.channel_scales.resize(blocks_.blocks / weights_.rule.blocks_per_channel);
    ASSIGN_OR_RETURN(blocks_.min, Keep<float>(stream_.UploadArray(fitted.min)));
    ASSIGN_OR_RETURN(blocks_.max, Keep<float>(stream_.UploadArray(fitted.max)));
    ASSIGN_OR_RETURN(blocks_.scales, Keep<float>(stream_.Allocate(4 * blocks_.blocks)));
    ASSIGN_OR_RETURN(blocks_.zero_points, Keep<float>(stream_.Allocate(4 * blocks_.blocks)));
    ASSIGN_OR_RETURN(blocks_.channel_scales,
                     Keep<float>(stream_.UploadArray(fitted.channel_scales)));
    stream_.Run(ScalesOp{blocks_});

    std::vector<int64_t> column_blocks = hessian_.order;
    for (int64_t& channel : column_blocks) channel /= weights_.block_cols;
    ASSIGN_OR_RETURN(column_blocks_, Keep<int64_t>(stream_.UploadArray(column_blocks)));
    const std::vector<float> stretches = Stretches(weights_.grid);
    candidates_ = static_cast<int>(stretches.size());
    ASSIGN_OR_RETURN(stretches_, Keep<float>(stream_.UploadArray(stretches)));
    return absl::OkStatus();
  }

  absl::Status GatherColumns() {
    std::vector<int64_t> starts;
    std::vector<float> factors;
    for (const int64_t channel : hessian_.order) {
      starts.push_back(channel * weights_.col_stride());
      if (!weights_.factors.empty()) factors.push_back(weights_.factors[channel]);
    }
    const std::vector<int64_t> rows = Offsets(weights_.rows, weights_.row_stride());
    ASSIGN_OR_RETURN(columns_, Keep<float>(stream_.Allocate(4 * weights_.rows * weights_.cols)));
    stream_.Run(GatherOp{weights_.data, weights_.dtype, weights_.cols, weights_.rows,
                         stream_.InArray<int64_t>(starts), stream_.InArray<int64_t>(rows),
                         stream_.InArray<float>(factors), columns_});
    return stream_.Finish();
  }

  absl::Status ToStoredOrder(const float* columns, float* stored) {
    std::vector<int64_t> outer = Offsets(weights_.rows, 1);
    std::vector<int64_t> inner(weights_.cols);
    for (int64_t j = 0; j < weights_.cols; ++j) inner[hessian_.order[j]] = j * weights_.rows;
    if (weights_.transposed) std::swap(outer, inner);
    stream_.Run(GatherOp{columns, DType::kF32, std::ssize(outer), std::ssize(inner),
                         stream_.InArray<int64_t>(outer), stream_.InArray<int64_t>(inner), nullptr,
                         stored});
    return stream_.Finish();
  }

  ColumnRun Columns(int64_t first, int64_t end) const {
    return {.count = end - first,
            .rows = weights_.rows,
            .weights = columns_ + first * weights_.rows,
            .diagonal = diagonal_ + first,
            .blocks = column_blocks_ != nullptr ? column_blocks_ + first : nullptr};
  }

  void Search(const ColumnRun& run) {
    stream_.Run(SearchScalesOp{run, blocks_, stretches_, candidates_});
  }

  absl::Status RoundAll(RoundRun round, float* stored_errors) {
    const int64_t rows = weights_.rows;
    const int64_t cols = weights_.cols;
    const Operand<float> unit_upper{As<float>(hessian_.unit_upper), cols};
    ASSIGN_OR_RETURN(const Buffer error_memory, stream_.Allocate(4 * rows * cols));
    ASSIGN_OR_RETURN(const Buffer panel_memory,
                     stream_.Allocate(4 * rows * std::min(panel_, cols)));
    auto* errors = As<float>(error_memory);
    for (int64_t panel_end = cols; panel_end > 0; panel_end -= panel_) {
      const int64_t panel_first = std::max<int64_t>(0, panel_end - panel_);
      const auto compensation = [&](int64_t column) {
        return As<float>(panel_memory) + (column - panel_first) * rows;
      };
      // The errors of columns [end, later_end), times their part of U, for columns [first, end).
      const auto compensate = [&](int64_t first, int64_t end, int64_t later_end, bool accumulate) {
        if (later_end == end) return;
        stream_.Run(GemmOp{end - first,
                           rows,
                           later_end - end,
                           unit_upper.From(first, end),
                           {errors + end * rows, rows},
                           compensation(first),
                           rows,
                           accumulate});
      };
      compensate(panel_first, panel_end, cols, /*accumulate=*/false);
      for (int64_t end = panel_end; end > panel_first; end -= run_) {
        const int64_t first = std::max(panel_first, end - run_);
        compensate(first, end, panel_end, /*accumulate=*/panel_end < cols);
        ColumnRun run = Columns(first, end);
        run.compensation = end < cols ? compensation(first) : nullptr;
        run.unit_upper = unit_upper.From(first, first);
        round(run, first, errors + first * rows);
      }
    }
    return stored_errors == nullptr ? stream_.Finish() : ToStoredOrder(errors, stored_errors);
  }

  const WeightMatrix& weights_;
  const FactoredHessian& hessian_;
  const bool search_;
  Stream& stream_;
  // Each run is a block, whose candidate scales are scored in its turn, with compensation. That
  // costs the square of its size, so larger blocks, such as whole rows, are scored without.
  const bool searches_runs_;
  const int64_t run_;
  const int64_t panel_;

  std::vector<Buffer> kept_;  // What the following point to.
  BlockScales blocks_;
  float* columns_ = nullptr;
  float* diagonal_ = nullptr;
  int64_t* column_blocks_ = nullptr;
  float* stretches_ = nullptr;
  int candidates_ = 0;
};

}  // namespace

std::vector<float> FactoredHessian::Importance() const {
  std::vector<float> importance(order.size());
  for (size_t j = 0; j < order.size(); ++j) importance[order[j]] = diagonal[j];
  return importance;
}

FactoredHessian Uncompensated(const std::vector<double>& signal) {
  const double median = PositiveMedian(signal);
  FactoredHessian hessian{OrderBySignal(signal, {}), {}};
  for (const int64_t channel : hessian.order)
    hessian.diagonal.push_back(static_cast<float>(signal[channel] / median + kLeastImportance));
  return hessian;
}

// The damping is a share of the median signal. The paper takes the mean, but then one outlying
// channel can make the damping drown all the others.
absl::StatusOr<FactoredHessian> Factorise(const Gram& gram, const std::vector<int64_t>& groups,
                                          double damping, Stream& stream) {
  const int64_t width = gram.width();
  FactoredHessian hessian{OrderBySignal(gram.signal, groups), std::vector<float>(width), nullptr,
                          damping};
  ASSIGN_OR_RETURN(hessian.unit_upper, stream.AllocateSparse(4 * width * width));
  auto* factor = As<float>(hessian.unit_upper);
  // Either may be what is too small: the factor of an outlying channel is lost to rounding first.
  double relative_damping = kRelativeDamping;
  for (;; hessian.damping *= 10,
          relative_damping = std::min(10 * relative_damping, kMaxRelativeDamping)) {
    if (hessian.damping > kMaxDamping) {
      return Invalid(
          "its Gram matrix is not that of any inputs, even with a damping of %g; observe it again",
          kMaxDamping);
    }
    int failure = 0;
    stream.Run(HessianOp{gram.On(stream), stream.InArray<int64_t>(hessian.order), hessian.damping,
                         relative_damping, factor});
    stream.Run(CholeskyOp{width, factor, stream.OutArray(std::span(&failure, 1))});
    RETURN_IF_ERROR(stream.Finish());
    if (failure == 0) break;
  }
  stream.Run(UnitFactorOp{width, factor, stream.OutArray<float>(hessian.diagonal)});
  RETURN_IF_ERROR(stream.Finish());
  return hessian;
}

int64_t FactoriseBytes(int64_t width) { return CholeskyBytes(width) + 32 * width; }

absl::Status Fit(const WeightMatrix& weights, const FactoredHessian& hessian, bool search,
                 Fitted& fitted, Stream& stream, float* errors) {
  return ColumnSweep(weights, hessian, search, stream).Run(fitted, errors);
}

int64_t FitBytes(const WeightMatrix& weights, bool search) {
  const int64_t matrix = 4 * weights.rows * weights.cols;
  const int64_t panel = 4 * weights.rows * std::min(kPanelColumns, weights.cols);
  // Besides the columns: the search's copies, or else their errors and then the result.
  const int64_t rounding =
      matrix + panel +
      ColumnRunBytes(std::min(kMaxRunColumns, weights.cols), weights.rows, /*is_compensated=*/true);
  const int64_t searching =
      !search ? 0 : ColumnRunBytes(weights.block_cols, weights.rows, /*is_compensated=*/false);
  const int64_t encoded =
      weights.grid.codec != nullptr ? 2 * weights.grid.Bytes(weights.rows * weights.cols) : 0;
  return matrix + std::max(rounding, searching) + encoded +
         40 * (weights.blocks() + weights.rows + weights.cols);
}

}  // namespace quantd::kernels
