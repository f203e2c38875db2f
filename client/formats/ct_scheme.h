// How quantd's encodings map to the schemes of the compressed-tensors format.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <vector>

#include "quantd/model.h"

namespace quantd::formats {

// A tensor of the format's checkpoint.
struct StoredTensor {
  v1::TensorHeader header;
  std::optional<size_t> source = {};     // The manifest's tensor whose bytes it has,
  std::byte flip = {};                   // with these bits of each byte inverted.
  std::vector<std::byte> constant = {};  // Or else these bytes.
};

struct CompressedLayout {
  std::vector<StoredTensor> tensors;
  nlohmann::ordered_json config;  // The value of `quantization_config`.
  std::vector<std::string> warnings;
};

// Gives rules the format's defaults, and makes units of the layers that vLLM fuses.
// Returns warnings.
absl::StatusOr<std::vector<std::string>> AdaptToCompressedTensors(const Model& model,
                                                                  v1::Recipe& recipe,
                                                                  std::vector<v1::Unit>& units);

// InvalidArgument, listing them all, if the format cannot hold some layers.
absl::StatusOr<CompressedLayout> LayOutCompressedTensors(
    const ModelSink::Manifest& manifest, const std::vector<std::string>& tied_layers);

}  // namespace quantd::formats
