#include "client/model/formats/nnue/compensation.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/model/formats/nnue/stack_rounding.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "kernels/codecs/elements.h"

namespace quantd::formats::nnue {
namespace {

// Of a stack. Fewer say too little about whether compensating helps it.
constexpr size_t kFewestToFit = 64;
constexpr size_t kFewestHeldOut = 16;
// Far beyond any net's values, and within what an I32 bias holds.
constexpr float kMostMagnitude = 100;

absl::StatusOr<std::vector<double>> ReadValues(const Model& floats, const std::string& name) {
  const TensorSource& source = floats.tensors.at(name);
  std::vector<std::byte> stored(ByteSize(source.dtype, source.shape).value());
  RETURN_IF_ERROR(source.read(0, stored));
  std::vector<double> values(ElementCount(source.shape));
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    values[i] = kernels::LoadFloat(stored.data(), source.dtype, i);
    if (std::abs(values[i]) <= kMostMagnitude) continue;
    return Invalid("%s holds %g, but compensating takes up to +-%g; check the checkpoint",
                   Quote(name), values[i], kMostMagnitude);
  }
  return values;
}

absl::StatusOr<std::array<DenseStack, kStacks>> ReadStacks(const Architecture& architecture,
                                                           const Model& floats) {
  std::array<DenseStack, kStacks> stacks;
  for (size_t index = 0; index < architecture.dense.size(); ++index) {
    const std::string name = architecture.dense[index].layer;
    ASSIGN_OR_RETURN(const std::vector<double> weights, ReadValues(floats, name + ".weight"));
    ASSIGN_OR_RETURN(const std::vector<double> biases, ReadValues(floats, name + ".bias"));
    const size_t rows = biases.size() / kStacks;
    const size_t cols = weights.size() / biases.size();
    for (size_t row = 0; row < biases.size(); ++row) {
      stacks[row / rows].architecture = &architecture;
      DenseStack::Layer& layer = stacks[row / rows].layers[index];
      layer.biases.push_back(biases[row]);
      layer.weights.resize(rows * cols);
      for (size_t col = 0; col < cols; ++col)
        layer.weights[col * rows + row % rows] = weights[row * cols + col];
    }
  }
  return stacks;
}

// The sum of the errors' magnitudes, in the trainer's units.
double TotalError(const DenseStack& floats, const DenseStack& rounded,
                  const Sample::Positions& positions) {
  double total = 0;
  for (const std::span<const float> position : positions) {
    total += std::abs(rounded.Run(position, Arithmetic::kEngine).evaluation -
                      floats.Run(position, Arithmetic::kFloat).evaluation);
  }
  return total;
}

// The newest trainer by default computes with rounded weights and activations.
bool IsFromQuantizedTraining(const Architecture& architecture, const Sample& sample, int64_t l1) {
  const auto is_on_grid = [&](double x) {
    const double steps = x * architecture.activation_scale;
    return std::abs(steps - std::rint(steps)) < 1e-3;
  };
  return architecture.trains_sets_apart &&
         std::all_of(sample.inputs.get(), sample.inputs.get() + sample.positions * l1, is_on_grid);
}

void StoreCode(double code, int64_t index, Tensor& tensor) {
  kernels::StoreBits(static_cast<uint32_t>(std::lround(code)), tensor.data.data(), tensor.dtype,
                     index);
}

}  // namespace

absl::StatusOr<Compensation> Compensation::Fit(const Engine& engine, int64_t l1,
                                               const Model& floats,
                                               const std::string& sample_path) {
  ASSIGN_OR_RETURN(const Sample sample, Sample::Read(sample_path, l1));
  ASSIGN_OR_RETURN(auto stacks, ReadStacks(engine.architecture, floats));
  const auto backend = kernels::NewCpuBackend(0);
  Compensation result;
  std::vector<int> too_few, not_helped;
  double nearest_error = 0;
  double error = 0;
  int64_t held_out = 0;
  for (int index = 0; index < kStacks; ++index) {
    Stack& stack = result.stacks_[index];
    stack.floats = std::move(stacks[index]);
    const Sample::Positions& unseen = sample.held_out[index];
    const double before = TotalError(stack.floats, RoundToNearest(stack.floats), unseen);
    double after = before;
    if (sample.to_fit[index].size() < kFewestToFit || unseen.size() < kFewestHeldOut) {
      too_few.push_back(index);
    } else {
      ASSIGN_OR_RETURN(const auto stream, backend->NewStream(0));
      ASSIGN_OR_RETURN(stack.compensated,
                       RoundCompensated(stack.floats, sample.to_fit[index], *stream));
      after = std::min(before, TotalError(stack.floats, *stack.compensated, unseen));
      if (after == before) {
        stack.compensated.reset();
        not_helped.push_back(index);
      }
    }
    nearest_error += before;
    error += after;
    held_out += std::ssize(unseen);
  }
  const double mean_centipawns =
      100 * kScoreScale / engine.pawn_value / static_cast<double>(held_out);
  result.figures_.set_positions(sample.positions);
  result.figures_.set_held_out(held_out);
  result.figures_.set_nearest_error(nearest_error * mean_centipawns);
  result.figures_.set_error(error * mean_centipawns);

  const auto note = [&](const std::vector<int>& indices, const std::string& why) {
    if (indices.empty()) return;
    result.warnings_.push_back(absl::StrCat(indices.size() == 1 ? "stack " : "stacks ",
                                            absl::StrJoin(indices, ", "),
                                            " stayed rounded to nearest: ", why));
  };
  note(too_few, absl::StrFormat("each needs %d positions, and %d more in the sample's last eighth",
                                kFewestToFit, kFewestHeldOut));
  note(not_helped, "compensating did not help on held-out positions");
  if (IsFromQuantizedTraining(engine.architecture, sample, l1)) {
    result.warnings_.emplace_back(
        "the sample lies on the engine's grid, as in quantization-aware training; a net that was "
        "trained so is best rounded to nearest, with no sample");
  }
  return result;
}

void Compensation::Apply(Net& net, v1::Report& report) const {
  *report.mutable_nnue()->mutable_evaluation() = figures_;
  report.mutable_warnings()->Add(warnings_.begin(), warnings_.end());
  for (size_t index = 0; index < net.architecture->dense.size(); ++index) {
    const Dense& dense = net.architecture->dense[index];
    Tensor& weights = net.tensors.at(absl::StrCat(dense.layer, ".weight"));
    Tensor& biases = net.tensors.at(absl::StrCat(dense.layer, ".bias"));
    const int64_t cols = weights.shape[1];
    double noise = 0;
    double max_error = 0;
    const auto measure = [&](double error) {
      noise += error * error;
      max_error = std::max(max_error, std::abs(error));
    };
    for (int64_t row = 0; row < weights.shape[0]; ++row) {
      const auto& [floats, compensated] = stacks_[row / dense.outputs];
      const int64_t own = row % dense.outputs;
      if (compensated)
        StoreCode(compensated->layers[index].biases[own] * dense.bias_scale, row, biases);
      measure(ValueAt(biases, row) / dense.bias_scale - floats.layers[index].biases[own]);
      for (int64_t col = 0; col < cols; ++col) {
        const int64_t from = col * dense.outputs + own;
        const int64_t to = row * cols + col;
        if (compensated)
          StoreCode(compensated->layers[index].weights[from] * dense.weight_scale, to, weights);
        measure(ValueAt(weights, to) / dense.weight_scale - floats.layers[index].weights[from]);
      }
    }
    for (v1::LayerReport& layer : *report.mutable_layers()) {
      if (layer.name() != dense.layer || noise == 0) continue;
      layer.set_noise(noise);
      layer.set_max_error(max_error);
      if (layer.signal() > 0) layer.set_sqnr_db(10 * std::log10(layer.signal() / noise));
    }
  }
}

}  // namespace quantd::formats::nnue
