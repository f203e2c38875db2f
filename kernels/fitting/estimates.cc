#include "kernels/fitting/estimates.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "kernels/base/status.h"
#include "kernels/blocking.h"

namespace quantd::kernels {
namespace {

constexpr int64_t kSampledRows = 128;
constexpr int kSimulatedTokens = 16;

}  // namespace

WeightSample::WeightSample(WeightMatrix weights, Stream& stream)
    : weights_(std::move(weights)), stream_(&stream), rows_(std::min(weights_.rows, kSampledRows)) {
  if (weights_.factors.empty()) weights_.factors.assign(weights_.cols, 1);
  // These scales depend on a global or a channel's one, which each candidate would change.
  if (weights_.rule.type == DType::kF8E4M3) weights_.rule.type = DType::kF32;
  weights_.rule.multiplier_bits = 0;
  weights_.rule.blocks_per_channel = 1;
}

absl::StatusOr<WeightSample> WeightSample::Take(const WeightMatrix& weights, Stream& stream) {
  WeightSample sample(weights, stream);
  std::vector<int64_t> starts(sample.rows_);
  for (int64_t i = 0; i < sample.rows_; ++i)
    starts[i] = i * weights.rows / sample.rows_ * weights.row_stride();
  const std::vector<int64_t> columns = Offsets(weights.cols, weights.col_stride());
  ASSIGN_OR_RETURN(sample.values_, stream.Allocate(4 * sample.rows_ * weights.cols));
  stream.Run(GatherOp{weights.data, weights.dtype, sample.rows_, weights.cols,
                      stream.InArray<int64_t>(starts), stream.InArray<int64_t>(columns), nullptr,
                      As<float>(sample.values_)});
  ASSIGN_OR_RETURN(sample.squares_, sample.ColumnSquares(sample.values_));
  return sample;
}

int64_t WeightSample::Bytes(const WeightMatrix& weights) {
  return (4 * std::min(weights.rows, kSampledRows) + 64) * weights.cols + 8 * kSampledRows;
}

// Scaled up to all the rows, and by the weight's own factors.
absl::StatusOr<std::vector<double>> WeightSample::ColumnSquares(const Buffer& matrix) const {
  std::vector<double> squares(weights_.cols);
  ASSIGN_OR_RETURN(const Buffer sum, stream_->UploadArray(squares));
  ASSIGN_OR_RETURN(const Buffer sum_squares, stream_->UploadArray(squares));
  stream_->Run(MomentsOp{matrix.get(), DType::kF32, rows_, weights_.cols, 1, As<double>(sum),
                         As<double>(sum_squares)});
  stream_->ReadArray(sum_squares.get(), squares);
  RETURN_IF_ERROR(stream_->Finish());
  const double share = static_cast<double>(weights_.rows) / static_cast<double>(rows_);
  for (int64_t j = 0; j < weights_.cols; ++j)
    squares[j] *= share * weights_.factors[j] * weights_.factors[j];
  return squares;
}

absl::StatusOr<double> WeightSample::RoundingNoise(const std::vector<float>& factors,
                                                   std::span<const double> importance) const {
  const int64_t cols = weights_.cols;
  std::vector<float> forward(cols), inverse(cols);
  for (int64_t j = 0; j < cols; ++j) {
    forward[j] = weights_.factors[j] * factors[j];
    inverse[j] = 1 / forward[j];
  }
  ASSIGN_OR_RETURN(const Blocking blocking,
                   Blocking::Create({rows_, cols}, {1, weights_.block_cols}));
  ASSIGN_OR_RETURN(const Buffer errors, stream_->Allocate(4 * rows_ * cols));
  ErrorSums sums;
  ErrorSums* unread = stream_->OutArray(std::span(&sums, 1));
  stream_->Run(
      QuantizeOp{.source = {values_.get(),
                            DType::kF32,
                            blocking.layout(),
                            {stream_->InArray<float>(forward), stream_->InArray<float>(inverse)}},
                 .grid = weights_.grid,
                 .rule = weights_.rule,
                 .emulated = errors.get(),
                 .sums = unread});
  stream_->Run(DifferenceOp{values_.get(), DType::kF32, rows_ * cols, As<float>(errors), unread});
  ASSIGN_OR_RETURN(const std::vector<double> squares, ColumnSquares(errors));
  double noise = 0;
  for (int64_t j = 0; j < cols; ++j) noise += importance[j] * squares[j];
  return noise;
}

double WeightSample::InputNoise(const std::vector<float>& factors, std::span<const double> signal,
                                int64_t group, std::span<const double> ceilings) const {
  std::vector<double> gains(weights_.cols / group);  // Of noise in each group of inputs.
  for (int64_t j = 0; j < weights_.cols; ++j)
    gains[j / group] += squares_[j] * factors[j] * factors[j];
  // A row's largest value is not in the statistics. Rows are drawn instead, with Laplace's
  // tails and each channel's own variance, and are the same for every candidate.
  std::mt19937 random(0);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  double noise = 0;
  for (int token = 0; token < kSimulatedTokens; ++token) {
    std::vector<double> largest(gains.size());
    for (int64_t j = 0; j < weights_.cols; ++j) {
      const double draw = std::log((static_cast<double>(random()) + 0.5) * 0x1p-32);
      const double square = ceilings.empty() ? signal[j] * draw * draw / 2 : ceilings[j];
      largest[j / group] = std::max(largest[j / group], square / factors[j] / factors[j]);
    }
    for (size_t i = 0; i < gains.size(); ++i) noise += gains[i] * largest[i];
  }
  // Rounding errors are uniform within a step, which is the largest value over 127.5.
  return noise / kSimulatedTokens / (127.5 * 127.5 * 12);
}

}  // namespace quantd::kernels
