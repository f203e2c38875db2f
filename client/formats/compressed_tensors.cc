// A Hugging Face checkpoint folder in the compressed-tensors format.
#include <re2/re2.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "client/formats/assets.h"
#include "client/formats/ct_scheme.h"
#include "client/formats/json.h"
#include "client/formats/output_folder.h"
#include "client/formats/safetensors.h"
#include "kernels/status.h"
#include "kernels/text.h"
#include "proto/wire.h"

namespace quantd {
namespace formats {
namespace {

namespace fs = std::filesystem;

// In the metadata of our shards, so that no folder of another's is ever replaced.
constexpr const char* kWriterKey = "quantd.format";
constexpr const char* kIndexName = "model.safetensors.index.json";

class CompressedTensorsSink final : public ModelSink {
 public:
  CompressedTensorsSink(fs::path path, CompressedTensorsOptions options)
      : path_(std::move(path)), options_(std::move(options)) {}

  absl::Status Adapt(const Model& model, v1::Recipe& recipe,
                     std::vector<v1::Unit>& units) override {
    if (model.files.size() == 1 &&
        RE2::PartialMatch(model.files[0], R"(-\d+-of-0*([2-9]|[1-9]\d+)\.safetensors$)"))
      return Invalid("%s is one shard of a model; name its folder", Quote(model.files[0]));
    if (options_.assets.empty() && !model.files.empty()) {
      options_.assets = fs::absolute(model.files[0]).parent_path().string();
    }
    ASSIGN_OR_RETURN(assets_, Assets::Read(options_.assets));
    RETURN_IF_ERROR(CheckTarget());
    ASSIGN_OR_RETURN(warnings_, AdaptToCompressedTensors(model, recipe, units));
    std::ranges::copy(assets_.warnings(), std::back_inserter(warnings_));
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<std::string>> Check(const Manifest& manifest) override {
    ASSIGN_OR_RETURN(layout_, LayOutCompressedTensors(manifest, options_.tied_layers));
    layout_.warnings.insert(layout_.warnings.end(), warnings_.begin(), warnings_.end());
    return layout_.warnings;
  }

  absl::Status Begin(const Manifest& manifest) override {
    if (layout_.tensors.empty()) RETURN_IF_ERROR(Check(manifest).status());
    ASSIGN_OR_RETURN(folder_, OutputFolder::Create(path_));
    std::map<std::string, const StoredTensor*> by_name;
    for (const StoredTensor& stored : layout_.tensors) {
      if (!by_name.emplace(wire::TensorName(stored.header), &stored).second)
        return Invalid("%s exists already, and would be overwritten; rename it",
                       wire::TensorLabel(stored.header));
    }
    // A layer's tensors stay in one shard, since loaders decompress them together.
    std::vector<std::vector<const StoredTensor*>> shards(1);
    int64_t filled = 0;
    for (const auto& [name, stored] : by_name) {
      ASSIGN_OR_RETURN(const int64_t bytes, wire::ByteSize(stored->header));
      if (filled > 0 && filled + bytes > options_.max_shard_bytes &&
          shards.back().back()->header.layer() != stored->header.layer()) {
        shards.emplace_back();
        filled = 0;
      }
      shards.back().push_back(stored);
      filled += bytes;
      total_bytes_ += bytes;
    }
    places_.assign(manifest.tensors.size(), {});
    for (const auto& tensors : shards) {
      const std::string name =
          absl::StrFormat("model-%05d-of-%05d.safetensors", shards_.size() + 1, shards.size());
      RETURN_IF_ERROR(BeginShard(shards.size() == 1 ? "model.safetensors" : name, tensors));
      for (size_t i = 0; shards.size() > 1 && i < tensors.size(); ++i)
        weight_map_[wire::TensorName(tensors[i]->header)] = name;
    }
    return absl::OkStatus();
  }

  absl::Status Write(size_t tensor, int64_t offset, Bytes data) override {
    const Place& place = places_[tensor];
    if (place.shard == nullptr || data.empty()) return absl::OkStatus();
    if (place.flip == std::byte{0}) return place.shard->Write(place.index, offset, data);
    // In whole words, which is eight times as quick.
    flipped_.resize((data.size() + 7) / 8);
    std::memcpy(flipped_.data(), data.data(), data.size());
    const uint64_t flip = std::to_integer<uint64_t>(place.flip) * 0x0101010101010101;
    for (uint64_t& word : flipped_) word ^= flip;
    return place.shard->Write(place.index, offset,
                              std::as_bytes(std::span(flipped_)).first(data.size()));
  }

  absl::Status Commit() override {
    for (const auto& shard : shards_) RETURN_IF_ERROR(shard->Commit());
    RETURN_IF_ERROR(assets_.Write(*folder_, layout_.config));
    if (shards_.size() > 1) {
      const nlohmann::json index = {{"metadata", {{"total_size", total_bytes_}}},
                                    {"weight_map", weight_map_}};
      RETURN_IF_ERROR(WriteWhole(*folder_ / kIndexName, wire::AsBytes(index.dump(2) + "\n")));
    }
    RETURN_IF_ERROR(CheckTarget());
    return folder_->Commit();
  }

 private:
  struct Place {
    SafetensorsWriter* shard = nullptr;  // Null for a tensor that is not stored.
    size_t index = 0;
    std::byte flip = {};
  };

  // The target may be replaced only if it holds nothing but an earlier output.
  absl::Status CheckTarget() const {
    ASSIGN_OR_RETURN(const std::set<std::string> names, NamesIn(path_));
    if (names.empty()) return absl::OkStatus();
    const auto is_our_shard = [&](const std::string& name) {
      if (!name.ends_with(".safetensors")) return false;
      const absl::StatusOr<Model> shard = OpenSafetensors((path_ / name).string());
      return name.starts_with("model") && shard.ok() && shard->metadata.contains(kWriterKey);
    };
    const bool ours = std::ranges::any_of(names, is_our_shard);
    for (const std::string& name : names) {
      if (ours && (is_our_shard(name) || name == kIndexName || assets_.Contains(name))) continue;
      return Invalid(
          "the folder %s holds %s, which writing would remove; name a new or empty folder",
          Quote(path_.string()), Quote(name));
    }
    return absl::OkStatus();
  }

  absl::Status BeginShard(const std::string& name,
                          const std::vector<const StoredTensor*>& tensors) {
    ASSIGN_OR_RETURN(auto file, OutputFile::Create(*folder_ / name));
    SafetensorsWriter& shard =
        *shards_.emplace_back(std::make_unique<SafetensorsWriter>(std::move(file)));
    std::vector<v1::TensorHeader> headers;
    headers.reserve(tensors.size());
    for (const StoredTensor* stored : tensors) headers.push_back(stored->header);
    RETURN_IF_ERROR(shard.Begin(headers, {{kWriterKey, "compressed-tensors"}}));
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (tensors[i]->source) places_[*tensors[i]->source] = {&shard, i, tensors[i]->flip};
      RETURN_IF_ERROR(shard.Write(i, 0, tensors[i]->constant));
    }
    return absl::OkStatus();
  }

  const fs::path path_;
  CompressedTensorsOptions options_;
  Assets assets_;
  std::vector<std::string> warnings_;
  CompressedLayout layout_;
  std::unique_ptr<OutputFolder> folder_;
  std::vector<std::unique_ptr<SafetensorsWriter>> shards_;
  std::vector<Place> places_;
  std::map<std::string, std::string> weight_map_;
  int64_t total_bytes_ = 0;
  std::vector<uint64_t> flipped_;
};

}  // namespace
}  // namespace formats

absl::StatusOr<std::unique_ptr<ModelSink>> NewCompressedTensorsSink(
    const std::string& folder, const CompressedTensorsOptions& options) {
  namespace fs = std::filesystem;
  std::error_code error;
  fs::path path = fs::weakly_canonical(fs::absolute(folder, error), error);
  if (error)
    return Invalid("cannot write %s: %s; name another folder", Quote(folder), error.message());
  if (!path.has_filename()) path = path.parent_path();
  return std::make_unique<formats::CompressedTensorsSink>(std::move(path), options);
}

}  // namespace quantd
