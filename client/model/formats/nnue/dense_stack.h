// One of a net's stacks of dense layers, run as the trainer does or as the engine does.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "client/model/formats/nnue/architecture.h"

namespace quantd::formats::nnue {

enum class Arithmetic : uint8_t {
  kFloat,
  kEngine,  // Every activation is rounded down to its grid, as a shift does.
};

// Values are in the trainer's units, in which an activation reaches about 1.
struct DenseStack {
  struct Layer {
    std::vector<double> weights;  // [inputs, outputs], since most inputs are 0.
    std::vector<double> biases;
  };
  template <class T>
  using ForLayers = std::array<std::vector<T>, 3>;

  // Of one position.
  struct Trace {
    ForLayers<double> inputs;
    ForLayers<double> outputs;  // Before the activation.
    double evaluation = 0;      // Without the PSQT values.
  };

  Trace Run(std::span<const float> input, Arithmetic arithmetic) const;
  // The gradient of the evaluation at each layer's outputs.
  ForLayers<double> Gradients(const Trace& trace) const;

  const Architecture* architecture = nullptr;
  std::array<Layer, 3> layers = {};
};

}  // namespace quantd::formats::nnue
