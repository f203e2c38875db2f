// All that is decided about a compressed-tensors checkpoint before a byte of it is written.
#pragma once

#include "client/model/formats/compressed_tensors/architecture.h"
#include "client/model/formats/compressed_tensors/assets.h"
#include "client/model/formats/compressed_tensors/layout.h"
#include "client/model/formats/compressed_tensors/stacked_experts.h"

namespace quantd::formats {

// Its methods are those of ModelSink, and are called in the same order.
class CompressedTensorsPlan {
 public:
  // `assets` may be empty.
  absl::Status Arrange(const Assets& assets, const CompressedTensorsOptions& options, Model& model);
  absl::Status Adapt(const Model& model, v1::Recipe& recipe, std::vector<v1::Unit>& units);
  absl::Status Select(Model& model, Selection& selection) const;
  absl::StatusOr<std::vector<std::string>> Check(const Inventory& inventory);

  // Once Check has passed.
  const CompressedLayout& layout() const { return layout_; }
  CompressedLayout& layout() { return layout_; }

 private:
  void LeaveOutRearranged(const Model& model, std::vector<v1::Unit>& units) const;
  void AddFusedUnits(const Model& model, bool shares_scales, std::vector<v1::Unit>& units);
  void DeclareInterleavedExperts(const Model& model, std::vector<v1::Unit>& units) const;
  std::optional<std::string> OfUnknownLayers(const Inventory& inventory) const;

  Architecture architecture_;
  std::vector<std::string> tied_layers_;
  Stacks stacks_;
  std::vector<std::string> warnings_;
  CompressedLayout layout_;
};

}  // namespace quantd::formats
