// The tensors of Stockfish's trainer, nnue-pytorch, to and from those of a net.
#pragma once

#include <memory>

#include "quantd/model.h"

namespace quantd::formats {

// For a trainer's checkpoint: the floats of nnue::Parts, with the factorizer and
// the virtual features added in. Any other model is returned as it is.
absl::StatusOr<Model> FromTrainer(const Model& model);

// If `model` is a quantized net: a sink that takes its floats, and passes them to
// `output` as the trainer has them. Otherwise null.
std::unique_ptr<ModelSink> ToTrainer(const Model& model, ModelSink& output);

// What keeps one of the trainer's tensors within what its net can hold.
struct TrainerBound {
  std::string tensor;
  // Of a dense layer: the method that clips it, and the factorizer that is added to it, if any.
  v1::Nnue method = {};
  std::string factorizer = {};
  // Of I8 features: their number, which are the tensor's first rows, and their range.
  int64_t rows = 0;
  double min = 0;
  double max = 0;
};
// Reads no tensor. The model need not have its feature transformer.
absl::StatusOr<std::vector<TrainerBound>> TrainerBounds(const Model& model);

}  // namespace quantd::formats
