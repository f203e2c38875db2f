// A Hugging Face checkpoint folder in the compressed-tensors format, or in float.
#include <re2/re2.h>

#include <algorithm>
#include <deque>
#include <set>

#include "client/io/json.h"
#include "client/io/output_folder.h"
#include "client/io/work_folder.h"
#include "client/model/formats/compressed_tensors/assets.h"
#include "client/model/formats/compressed_tensors/plan.h"
#include "client/model/formats/safetensors/safetensors.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/wire.h"

namespace quantd {
namespace formats {
namespace {

// So that its header stays within the format's 100 MB.
constexpr size_t kMaxShardTensors = 200'000;

namespace fs = std::filesystem;

// In the metadata of our shards, so that no folder of another's is ever replaced.
constexpr const char* kWriterKey = "quantd.format";
constexpr size_t kMaxOpenShards = 32;
constexpr const char* kIndexName = "model.safetensors.index.json";

// Writes shards and assets. What is in the shards is up to a subclass.
class FolderSink : public ModelSink {
 public:
  FolderSink(fs::path path, CompressedTensorsOptions options)
      : path_(std::move(path)), options_(std::move(options)) {}

  std::optional<Destination> destination() const override {
    return Destination{path_,
                       {{"the shard size", std::to_string(options_.max_shard_bytes)},
                        {"the model's config.json", assets_.config().dump()}}};
  }
  void StageIn(const std::string& folder) override { staging_ = folder; }

 protected:
  const fs::path& path() const { return path_; }
  const CompressedTensorsOptions& options() const { return options_; }
  const Assets& assets() const { return assets_; }

  absl::Status ReadAssets(const Model& model) {
    if (model.files.size() == 1 &&
        RE2::PartialMatch(model.files[0], R"(-\d+-of-0*([2-9]|[1-9]\d+)\.safetensors$)"))
      return Invalid("%s is one shard of a model; name its folder", Quote(model.files[0]));
    std::string folder = options_.assets;
    if (folder.empty() && !model.files.empty())
      folder = fs::absolute(model.files[0]).parent_path().string();
    ASSIGN_OR_RETURN(assets_, Assets::Read(folder));
    if (!model.files.empty() && IsInside(model.files[0], path_.string()))
      return Invalid("writing %s would replace the model; name another folder",
                     Quote(path_.string()));
    return EarlierOutput(/*is_late=*/false).status();
  }

  // `layout` must outlive the writing.
  absl::Status BeginFolder(const Manifest& manifest, const CompressedLayout& layout) {
    quantization_ = layout.config;
    std::map<std::string, const StoredTensor*> by_name;
    for (const StoredTensor& stored : layout.tensors) {
      if (!by_name.emplace(wire::TensorName(stored.header), &stored).second)
        return Invalid("%s exists already, and would be overwritten; rename it",
                       wire::TensorLabel(stored.header));
    }
    // A layer's tensors stay in one shard, since loaders decompress them together.
    std::vector<std::vector<const StoredTensor*>> shards(1);
    int64_t filled = 0;
    for (const auto& [name, stored] : by_name) {
      ASSIGN_OR_RETURN(const int64_t bytes, wire::ByteSize(stored->header));
      const bool is_full =
          filled + bytes > options_.max_shard_bytes || shards.back().size() >= kMaxShardTensors;
      if (filled > 0 && is_full && shards.back().back()->header.layer() != stored->header.layer()) {
        shards.emplace_back();
        filled = 0;
      }
      shards.back().push_back(stored);
      filled += bytes;
      total_bytes_ += bytes;
    }
    RETURN_IF_ERROR(CheckRoom(path_, total_bytes_ - BytesOnDisk(staging_)));
    ASSIGN_OR_RETURN(folder_, OutputFolder::Create(path_, staging_));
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

 public:
  absl::Status Write(size_t tensor, int64_t offset, Bytes data) override {
    Place& place = places_[tensor];
    if (place.shard == nullptr || data.empty()) return absl::OkStatus();
    RETURN_IF_ERROR(MakeRoomToOpen(place.shard->file()));
    const Packer::Piece piece =
        place.packer ? place.packer->Add(offset, data, packed_) : Packer::Piece{offset, data};
    return place.shard->Write(place.index, piece.offset, piece.data);
  }

  absl::Status Commit() override {
    for (const auto& shard : shards_) RETURN_IF_ERROR(shard->file().Commit());
    RETURN_IF_ERROR(assets_.Write(*folder_, quantization_));
    if (shards_.size() > 1) {
      const nlohmann::json index = {{"metadata", {{"total_size", total_bytes_}}},
                                    {"weight_map", weight_map_}};
      RETURN_IF_ERROR(WriteWhole(*folder_ / kIndexName, wire::AsBytes(index.dump(2) + "\n")));
    }
    ASSIGN_OR_RETURN(const std::set<std::string> earlier, EarlierOutput(/*is_late=*/true));
    return folder_->Commit(earlier, "config.json");
  }

 private:
  struct Place {
    SafetensorsWriter* shard = nullptr;  // Null for a tensor that is not stored.
    size_t index = 0;
    std::optional<Packer> packer = {};
  };

  // The names in the target that are an earlier output's. It may hold nothing else but what systems
  // leave in folders. Once the work is done, `is_late`, only what would clash with it is refused.
  absl::StatusOr<std::set<std::string>> EarlierOutput(bool is_late) const {
    ASSIGN_OR_RETURN(const std::set<std::string> names, NamesIn(path_));
    const auto is_our_shard = [&](const std::string& name) {
      if (!name.ends_with(".safetensors")) return false;
      const absl::StatusOr<Model> shard = OpenSafetensors((path_ / name).string());
      return name.starts_with("model") && shard.ok() && shard->metadata.contains(kWriterKey);
    };
    const bool ours = std::ranges::any_of(names, is_our_shard);
    std::set<std::string> earlier;
    for (const std::string& name : names) {
      if (name.starts_with('.') || name == "lost+found" || WorkFolder::IsNamed(name)) continue;
      const bool is_written = name == kIndexName || assets_.Contains(name);
      if (ours && (is_written || is_our_shard(name))) {
        earlier.insert(name);
      } else if (!is_late || is_written || name.ends_with(".safetensors")) {
        return Error(
            is_late ? absl::StatusCode::kFailedPrecondition : absl::StatusCode::kInvalidArgument,
            "the folder %s holds %s, which is no part of an earlier output; move it, or name a new "
            "or empty folder",
            Quote(path_.string()), Quote(name));
      }
    }
    return earlier;
  }

  absl::Status BeginShard(const std::string& name,
                          const std::vector<const StoredTensor*>& tensors) {
    ASSIGN_OR_RETURN(auto file, OutputFile::Staged(*folder_ / name, *folder_ / name));
    SafetensorsWriter& shard =
        *shards_.emplace_back(std::make_unique<SafetensorsWriter>(std::move(file)));
    std::vector<v1::TensorHeader> headers;
    headers.reserve(tensors.size());
    for (const StoredTensor* stored : tensors) headers.push_back(stored->header);
    RETURN_IF_ERROR(shard.Begin(headers, {{kWriterKey, "compressed-tensors"}}));
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (tensors[i]->source) places_[*tensors[i]->source] = {&shard, i, tensors[i]->packer};
      RETURN_IF_ERROR(shard.Write(i, 0, tensors[i]->constant));
    }
    return shard.file().Close();
  }

  absl::Status MakeRoomToOpen(OutputFile& file) {
    if (std::ranges::count(open_, &file) > 0) return absl::OkStatus();
    open_.push_back(&file);
    if (open_.size() <= kMaxOpenShards) return absl::OkStatus();
    OutputFile& oldest = *open_.front();
    open_.pop_front();
    return oldest.Close();
  }

  const fs::path path_;
  CompressedTensorsOptions options_;
  Assets assets_;
  nlohmann::ordered_json quantization_;
  std::string staging_;
  std::unique_ptr<OutputFolder> folder_;
  std::deque<OutputFile*> open_;
  std::vector<std::unique_ptr<SafetensorsWriter>> shards_;
  std::vector<Place> places_;
  std::map<std::string, std::string> weight_map_;
  int64_t total_bytes_ = 0;
  std::vector<uint64_t> packed_;
};

class CompressedTensorsSink final : public FolderSink {
 public:
  using FolderSink::FolderSink;

  absl::Status Arrange(Model& model) override {
    RETURN_IF_ERROR(ReadAssets(model));
    return plan_.Arrange(assets(), options(), model);
  }
  absl::Status Adapt(const Model& model, v1::Recipe& recipe,
                     std::vector<v1::Unit>& units) override {
    // A sink of the caller's that wraps this one may not pass Arrange on.
    if (assets().config().is_null()) {
      Model copy = model;
      RETURN_IF_ERROR(Arrange(copy));
    }
    return plan_.Adapt(model, recipe, units);
  }
  absl::Status Select(Model& model, Selection& selection) override {
    return plan_.Select(model, selection);
  }

  absl::StatusOr<std::vector<std::string>> Check(const Manifest& manifest) override {
    ASSIGN_OR_RETURN(std::vector<std::string> warnings, plan_.Check(manifest));
    if (const auto left = assets().LeftBehind(manifest.sources, path())) warnings.push_back(*left);
    return warnings;
  }
  std::vector<v1::Runtime> Runtimes() const override { return plan_.layout().runtimes; }

  absl::Status Begin(const Manifest& manifest) override {
    if (plan_.layout().tensors.empty()) RETURN_IF_ERROR(Check(manifest).status());
    return BeginFolder(manifest, plan_.layout());
  }

 private:
  CompressedTensorsPlan plan_;
};

class FloatFolderSink final : public FolderSink {
 public:
  using FolderSink::FolderSink;

  absl::Status Arrange(Model& model) override {
    RETURN_IF_ERROR(ReadAssets(model));
    ASSIGN_OR_RETURN(const Architecture architecture,
                     Architecture::Of(assets().config(), options().architecture));
    const auto needs_stack = [&](const std::string& layer) {
      return architecture.HeldAs(layer) != Held::kExpert;
    };
    Restack(architecture, {}, needs_stack, model);
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<std::string>> Check(const Manifest& manifest) override {
    const auto left = assets().LeftBehind(manifest.sources, path());
    return left ? std::vector{*left} : std::vector<std::string>();
  }

  absl::Status Begin(const Manifest& manifest) override {
    for (size_t i = 0; i < manifest.tensors.size(); ++i)
      layout_.tensors.push_back({manifest.tensors[i], i});
    return BeginFolder(manifest, layout_);
  }

 private:
  CompressedLayout layout_;
};

template <class Sink>
absl::StatusOr<std::unique_ptr<ModelSink>> NewFolderSink(const std::string& folder,
                                                         const CompressedTensorsOptions& options) {
  std::error_code error;
  fs::path path = fs::weakly_canonical(fs::absolute(folder, error), error);
  if (error)
    return Invalid("cannot write %s: %s; name another folder", Quote(folder), error.message());
  if (!path.has_filename()) path = path.parent_path();
  return std::make_unique<Sink>(std::move(path), options);
}

}  // namespace
}  // namespace formats

absl::StatusOr<std::unique_ptr<ModelSink>> NewCompressedTensorsSink(
    const std::string& folder, const CompressedTensorsOptions& options) {
  return formats::NewFolderSink<formats::CompressedTensorsSink>(folder, options);
}

absl::StatusOr<std::unique_ptr<ModelSink>> NewFloatFolderSink(
    const std::string& folder, const CompressedTensorsOptions& options) {
  return formats::NewFolderSink<formats::FloatFolderSink>(folder, options);
}

}  // namespace quantd
