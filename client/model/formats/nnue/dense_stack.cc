#include "client/model/formats/nnue/dense_stack.h"

#include <algorithm>
#include <cmath>

namespace quantd::formats::nnue {
namespace {

// In steps of the grid: what lies this little below a code is taken to be on it. Sums are in
// double, and the transformer's outputs come in F32.
constexpr double kSumTolerance = 1e-9;
constexpr double kInputTolerance = 1e-4;

// The engine divides a square by 128, whatever the scale.
double SquareFactor(const Architecture& architecture) {
  return architecture.activation_scale / 128;
}

double MostActivation(const Architecture& architecture) {
  return kMostActivation / architecture.activation_scale;
}

std::vector<double> Affine(const DenseStack::Layer& layer, const std::vector<double>& input) {
  std::vector<double> output = layer.biases;
  for (size_t i = 0; i < input.size(); ++i) {
    if (input[i] == 0) continue;
    const double* weights = &layer.weights[i * output.size()];
    for (size_t o = 0; o < output.size(); ++o) output[o] += input[i] * weights[o];
  }
  return output;
}

// Turns the gradient at a layer's activations into that at its outputs.
std::vector<double> ThroughActivation(const Architecture& architecture, const Dense& dense,
                                      const std::vector<double>& outputs,
                                      std::span<const double> gradient) {
  const double most = MostActivation(architecture);
  const double factor = SquareFactor(architecture);
  const std::span<const double> of_linear = gradient.last(dense.activated);
  std::vector<double> result(outputs.size());
  for (int64_t i = 0; i < dense.activated; ++i) {
    const double y = outputs[i];
    if (y > 0 && y < most) result[i] += of_linear[i];
    if (dense.is_squared && factor * y * y < most) result[i] += 2 * factor * y * gradient[i];
  }
  return result;
}

}  // namespace

DenseStack::Trace DenseStack::Run(std::span<const float> input, Arithmetic arithmetic) const {
  const double scale = architecture->activation_scale;
  const auto settle = [&](double value, double tolerance) {
    if (arithmetic == Arithmetic::kEngine) value = std::floor(value * scale + tolerance) / scale;
    return std::clamp(value, 0.0, MostActivation(*architecture));
  };
  Trace trace;
  for (const float x : input) trace.inputs[0].push_back(x == 0 ? 0 : settle(x, kInputTolerance));
  for (size_t i = 0; i < layers.size(); ++i) {
    trace.outputs[i] = Affine(layers[i], trace.inputs[i]);
    const Dense& dense = architecture->dense[i];
    if (dense.activated == 0) continue;
    std::vector<double>& next = trace.inputs[i + 1];
    if (i == 1 && architecture->output_reads_l1) next = trace.inputs[1];
    const auto activated = std::span(trace.outputs[i]).first(dense.activated);
    for (const double y : activated.first(dense.is_squared ? dense.activated : 0))
      next.push_back(settle(SquareFactor(*architecture) * y * y, kSumTolerance));
    for (const double y : activated) next.push_back(settle(y, kSumTolerance));
  }
  const auto skipped = std::span(trace.outputs[0]).last(architecture->skip_outputs);
  trace.evaluation = trace.outputs[2][0] + skipped[0] - (skipped.size() > 1 ? skipped[1] : 0);
  return trace;
}

DenseStack::ForLayers<double> DenseStack::Gradients(const Trace& trace) const {
  ForLayers<double> gradients;
  gradients[2] = {1};
  const std::span<const double> of_last = layers[2].weights;
  std::vector<double> of_l1(trace.inputs[1].size());
  const size_t from_l1 = architecture->output_reads_l1 ? of_l1.size() : 0;
  gradients[1] = ThroughActivation(*architecture, architecture->dense[1], trace.outputs[1],
                                   of_last.subspan(from_l1));

  std::ranges::copy(of_last.first(from_l1), of_l1.begin());
  const size_t width = gradients[1].size();
  for (size_t i = 0; i < of_l1.size(); ++i) {
    for (size_t o = 0; o < width; ++o)
      of_l1[i] += layers[1].weights[i * width + o] * gradients[1][o];
  }
  gradients[0] = ThroughActivation(*architecture, architecture->dense[0], trace.outputs[0], of_l1);
  const auto skipped = std::span(gradients[0]).last(architecture->skip_outputs);
  skipped[0] += 1;
  if (skipped.size() > 1) skipped[1] -= 1;
  return gradients;
}

}  // namespace quantd::formats::nnue
