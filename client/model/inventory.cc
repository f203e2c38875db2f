#include "client/model/inventory.h"

namespace quantd {
namespace {

const ModelSink::Manifest& ManifestOf(const Inventory& inventory) {
  if (inventory.manifest) return *inventory.manifest;
  ModelSink::Manifest manifest{{}, {}, inventory.metadata, inventory.sources};
  for (size_t i = 0; i < inventory.tensors.size(); ++i)
    manifest.tensors.push_back(inventory.tensors[i]);
  for (size_t i = 0; i < inventory.encodings.size(); ++i)
    manifest.encodings.push_back(inventory.encodings[i]);
  inventory.manifest = std::make_unique<const ModelSink::Manifest>(std::move(manifest));
  return *inventory.manifest;
}

}  // namespace

Inventory Inventory::Of(const ModelSink::Manifest& manifest) {
  Inventory inventory{{}, {}, manifest.metadata, manifest.sources};
  for (const v1::TensorHeader& header : manifest.tensors) inventory.tensors.Add(header);
  for (const v1::Encoding& encoding : manifest.encodings) inventory.encodings.Add(encoding);
  return inventory;
}

absl::StatusOr<std::vector<std::string>> CheckOutput(ModelSink& output,
                                                     const Inventory& inventory) {
  auto* lean = dynamic_cast<InventorySink*>(&output);
  return lean != nullptr ? lean->CheckInventory(inventory) : output.Check(ManifestOf(inventory));
}

absl::Status BeginOutput(ModelSink& output, const Inventory& inventory) {
  auto* lean = dynamic_cast<InventorySink*>(&output);
  return lean != nullptr ? lean->BeginInventory(inventory) : output.Begin(ManifestOf(inventory));
}

}  // namespace quantd
