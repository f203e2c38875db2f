// What an output will hold. A ModelSink::Manifest takes over a kilobyte for each layer, so a run
// keeps this in its place, and makes a manifest only for a sink that needs one.
#pragma once

#include "client/model/tensor_table.h"
#include "quantd/model.h"

namespace quantd {

struct Inventory {
  HeaderTable tensors;
  EncodingTable encodings;
  std::map<std::string, std::string> metadata;
  std::vector<std::string> sources;
  // Once a sink has been given one, which it may refer to until it is committed.
  mutable std::unique_ptr<const ModelSink::Manifest> manifest = nullptr;

  static Inventory Of(const ModelSink::Manifest& manifest);
};

// A sink for models of any number of layers.
class InventorySink : public ModelSink {
 public:
  // As ModelSink's Check and Begin.
  virtual absl::StatusOr<std::vector<std::string>> CheckInventory(const Inventory& /*inventory*/) {
    return std::vector<std::string>();
  }
  virtual absl::Status BeginInventory(const Inventory& inventory) = 0;

  absl::StatusOr<std::vector<std::string>> Check(const Manifest& manifest) final {
    return CheckInventory(Inventory::Of(manifest));
  }
  absl::Status Begin(const Manifest& manifest) final {
    return BeginInventory(Inventory::Of(manifest));
  }
};

// Call Check and Begin, in the form that the sink takes.
absl::StatusOr<std::vector<std::string>> CheckOutput(ModelSink& output, const Inventory& inventory);
absl::Status BeginOutput(ModelSink& output, const Inventory& inventory);

}  // namespace quantd
