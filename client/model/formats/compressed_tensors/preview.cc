#include "client/model/formats/compressed_tensors/preview.h"

#include "client/model/formats/compressed_tensors/assets.h"
#include "client/model/formats/compressed_tensors/plan.h"

namespace quantd::formats {
namespace {

class CompressedTensorsPreview final : public MemorySink {
 public:
  explicit CompressedTensorsPreview(CompressedTensorsOptions options)
      : options_(std::move(options)) {}

  absl::Status Arrange(Model& model) override {
    std::string folder = options_.assets;
    if (folder.empty() && !model.files.empty())
      folder = std::filesystem::absolute(model.files[0]).parent_path();
    return plan_.Arrange(Assets::Read(folder).value_or(Assets()), options_, model);
  }
  absl::Status Adapt(const Model& model, v1::Recipe& recipe,
                     std::vector<v1::Unit>& units) override {
    return plan_.Adapt(model, recipe, units);
  }
  absl::Status Select(Model& model, Selection& selection) override {
    return plan_.Select(model, selection);
  }
  absl::StatusOr<std::vector<std::string>> Check(const Manifest& manifest) override {
    return plan_.Check(Inventory::Of(manifest));
  }
  std::vector<v1::Runtime> Runtimes() const override { return plan_.layout().runtimes; }

 private:
  const CompressedTensorsOptions options_;
  CompressedTensorsPlan plan_;
};

}  // namespace

std::unique_ptr<MemorySink> NewCompressedTensorsPreview(const CompressedTensorsOptions& options) {
  return std::make_unique<CompressedTensorsPreview>(options);
}

}  // namespace quantd::formats
