// The tensors of a compressed-tensors checkpoint, and its `quantization_config`.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <vector>

#include "client/model/formats/compressed_tensors/architecture.h"
#include "client/model/formats/compressed_tensors/packing.h"
#include "client/model/inventory.h"

namespace quantd::formats {

// How a tensor of the format's checkpoint comes by its bytes.
struct Filling {
  std::optional<Packer> packer = {};     // They are its source's, as they are or packed by this,
  std::vector<std::byte> constant = {};  // or else these.

  auto operator<=>(const Filling&) const = default;
};

// The tensors of the format's checkpoint.
struct StoredTensors {
  struct Origin {
    std::optional<uint32_t> source;  // A tensor of the inventory.
    const Filling* filling;          // One of `fillings`, which alike tensors share.
  };

  void Add(v1::TensorHeader header, std::optional<size_t> source, Filling filling = {}) {
    headers.Add(std::move(header));
    origins.push_back({source, &*fillings.insert(std::move(filling)).first});
  }

  HeaderTable headers;
  std::deque<Origin> origins;
  std::set<Filling> fillings;
};

struct CompressedLayout {
  StoredTensors tensors;
  nlohmann::ordered_json config;  // The value of `quantization_config`.
  std::vector<v1::Runtime> runtimes;
  std::vector<std::string> warnings;
};

// Whether the layer is an expert that vLLM wants stored [in, out].
bool IsInterleavedExpert(const Architecture& architecture, const std::string& layer);

// InvalidArgument, listing them all, if the format cannot hold some layers.
absl::StatusOr<CompressedLayout> LayOutCompressedTensors(
    const Inventory& inventory, const Architecture& architecture,
    const std::vector<std::string>& tied_layers);

}  // namespace quantd::formats
