#include "client/model/formats/nnue/stack_rounding.h"

#include <algorithm>
#include <cmath>

#include "kernels/base/status.h"
#include "kernels/fitting/gptq.h"

namespace quantd::formats::nnue {
namespace {

using kernels::FactoredHessian;

constexpr double kMostCode = 127;
constexpr double kLeastDamping = 0.05;
constexpr double kGradientDamping = 0.01;
constexpr int64_t kChunkRows = 512;

double NearestWeight(double weight, const Dense& dense) {
  return std::clamp(std::rint(weight * dense.weight_scale), -kMostCode, kMostCode) /
         dense.weight_scale;
}

double NearestBias(double bias, const Dense& dense) {
  return std::rint(bias * dense.bias_scale) / dense.bias_scale;
}

// The mean and the Gram matrix of vectors that come one at a time.
class Moments {
 public:
  Moments(size_t width, kernels::Stream& stream)
      : sums_(width), products_(width * (width + 1) / 2), stream_(stream) {}

  absl::Status Add(const std::vector<double>& row) {
    for (size_t i = 0; i < row.size(); ++i) {
      sums_[i] += row[i];
      chunk_.push_back(static_cast<float>(row[i]));
    }
    return ++count_ % kChunkRows == 0 ? Flush() : absl::OkStatus();
  }

  double mean(size_t i) const { return sums_[i] / static_cast<double>(count_); }

  absl::StatusOr<FactoredHessian> Factorise(bool about_mean, double damping) {
    RETURN_IF_ERROR(Flush());
    std::vector<float> packed;
    kernels::Gram gram;
    for (size_t i = 0; i < sums_.size(); ++i) {
      for (size_t j = 0; j <= i; ++j) {
        const double product = products_[packed.size()] - (about_mean ? sums_[i] * mean(j) : 0);
        packed.push_back(static_cast<float>(i == j ? std::max(product, 0.0) : product));
      }
      gram.signal.push_back(packed.back());
    }
    gram.packed = packed.data();
    return kernels::Factorise(gram, {gram.width()}, damping, stream_);
  }

 private:
  absl::Status Flush() {
    const int64_t width = std::ssize(sums_);
    if (chunk_.empty()) return absl::OkStatus();
    RETURN_IF_ERROR(kernels::AddToGram(chunk_.data(), DType::kF32, std::ssize(chunk_) / width,
                                       width, products_.data(), stream_));
    RETURN_IF_ERROR(stream_.Finish());
    chunk_.clear();
    return absl::OkStatus();
  }

  int64_t count_ = 0;
  std::vector<double> sums_;
  std::vector<double> products_;  // The lower triangle, row by row.
  std::vector<float> chunk_;
  kernels::Stream& stream_;
};

// Rows and columns are taken in their Hessians' orders, from the last to the first.
void RoundWeights(const Dense& dense, const FactoredHessian& inputs, const FactoredHessian& outputs,
                  std::vector<double>& weights) {
  const int64_t rows = std::ssize(outputs.order);
  const int64_t cols = std::ssize(inputs.order);
  const float* across_rows = kernels::As<float>(outputs.unit_upper);
  const float* along_row = kernels::As<float>(inputs.unit_upper);
  std::vector<double> errors(rows * cols);  // The weights, less their rounded values.
  std::vector<double> misses(cols);         // The row's targets, likewise.
  for (int64_t row = rows - 1; row >= 0; --row) {
    for (int64_t col = cols - 1; col >= 0; --col) {
      double& weight = weights[inputs.order[col] * rows + outputs.order[row]];
      double target = weight;
      for (int64_t later = row + 1; later < rows; ++later)
        target += across_rows[row * rows + later] * errors[later * cols + col];
      double compensated = target;
      for (int64_t later = col + 1; later < cols; ++later)
        compensated += along_row[col * cols + later] * misses[later];
      const double rounded = NearestWeight(compensated, dense);
      misses[col] = target - rounded;
      errors[row * cols + col] = weight - rounded;
      weight = rounded;
    }
  }
}

// What a layer is fitted to: the inputs that the engine will give it, and the float stack's
// outputs.
absl::Status RoundLayer(const DenseStack& floats, const Sample::Positions& positions, size_t index,
                        DenseStack& rounded, kernels::Stream& stream) {
  const Dense& dense = floats.architecture->dense[index];
  DenseStack::Layer& layer = rounded.layers[index];
  const size_t rows = layer.biases.size();
  const size_t cols = layer.weights.size() / rows;
  Moments inputs(cols, stream);
  Moments gradients(rows, stream);
  std::vector<double> biases(rows);
  for (const std::span<const float> position : positions) {
    const DenseStack::Trace wanted = floats.Run(position, Arithmetic::kFloat);
    const DenseStack::Trace got = rounded.Run(position, Arithmetic::kEngine);
    RETURN_IF_ERROR(inputs.Add(got.inputs[index]));
    RETURN_IF_ERROR(gradients.Add(floats.Gradients(wanted)[index]));
    for (size_t row = 0; row < rows; ++row) biases[row] += wanted.outputs[index][row];
    // The last layer also answers for what goes past it.
    if (dense.activated == 0) {
      biases[0] +=
          (wanted.evaluation - wanted.outputs[index][0]) - (got.evaluation - got.outputs[index][0]);
    }
  }
  const auto count = static_cast<double>(positions.size());
  const double damping = kLeastDamping + static_cast<double>(cols) / count;
  ASSIGN_OR_RETURN(const FactoredHessian of_inputs, inputs.Factorise(true, damping));
  ASSIGN_OR_RETURN(const FactoredHessian of_outputs, gradients.Factorise(false, kGradientDamping));
  RoundWeights(dense, of_inputs, of_outputs, layer.weights);

  const double half_step = 0.5 / floats.architecture->activation_scale;
  for (size_t row = 0; row < rows; ++row) {
    double bias = biases[row] / count + (std::cmp_less(row, dense.activated) ? half_step : 0);
    for (size_t col = 0; col < cols; ++col)
      bias -= layer.weights[col * rows + row] * inputs.mean(col);
    layer.biases[row] = NearestBias(bias, dense);
  }
  return absl::OkStatus();
}

}  // namespace

DenseStack RoundToNearest(const DenseStack& floats) {
  DenseStack rounded = floats;
  for (size_t i = 0; i < rounded.layers.size(); ++i) {
    const Dense& dense = floats.architecture->dense[i];
    for (double& weight : rounded.layers[i].weights) weight = NearestWeight(weight, dense);
    for (double& bias : rounded.layers[i].biases) bias = NearestBias(bias, dense);
  }
  return rounded;
}

absl::StatusOr<DenseStack> RoundCompensated(const DenseStack& floats,
                                            const Sample::Positions& positions,
                                            kernels::Stream& stream) {
  DenseStack rounded = floats;
  for (size_t index = 0; index < rounded.layers.size(); ++index)
    RETURN_IF_ERROR(RoundLayer(floats, positions, index, rounded, stream));
  return rounded;
}

}  // namespace quantd::formats::nnue
