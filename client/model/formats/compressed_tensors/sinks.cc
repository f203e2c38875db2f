// A Hugging Face checkpoint folder in the compressed-tensors format, or in float.
#include <re2/re2.h>

#include <algorithm>
#include <deque>
#include <numeric>
#include <set>

#include "client/io/json.h"
#include "client/io/output_folder.h"
#include "client/io/text_writer.h"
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

struct Shard {
  std::string name;
  std::vector<size_t> rows;
};

// Fills shards in the order of the tensors' names.
absl::StatusOr<std::vector<Shard>> ShardsOf(const HeaderTable& tensors, int64_t max_bytes) {
  std::vector<size_t> rows(tensors.size());
  std::iota(rows.begin(), rows.end(), 0);
  const auto name_of = [&](size_t row) { return tensors.name(row); };
  std::ranges::sort(rows, {}, name_of);
  if (const auto twice = std::ranges::adjacent_find(rows, {}, name_of); twice != rows.end()) {
    return Invalid("%s exists already, and would be overwritten; rename it",
                   wire::TensorLabel(tensors[*twice]));
  }
  std::vector<Shard> shards = {{"model.safetensors", {}}};
  int64_t filled = 0;
  for (const size_t row : rows) {
    ASSIGN_OR_RETURN(const int64_t bytes, wire::ByteSize(tensors[row]));
    const std::vector<size_t>& open = shards.back().rows;
    const bool is_full = filled + bytes > max_bytes || open.size() >= kMaxShardTensors;
    // A layer's tensors stay in one shard, since loaders decompress them together.
    if (filled > 0 && is_full && tensors.layer(open.back()) != tensors.layer(row)) {
      shards.emplace_back();
      filled = 0;
    }
    shards.back().rows.push_back(row);
    filled += bytes;
  }
  for (size_t i = 0; shards.size() > 1 && i < shards.size(); ++i)
    shards[i].name = absl::StrFormat("model-%05d-of-%05d.safetensors", i + 1, shards.size());
  return shards;
}

absl::Status WriteIndex(const std::string& path, const HeaderTable& tensors,
                        const std::vector<Shard>& shards) {
  ASSIGN_OR_RETURN(const auto file, OutputFile::Create(path));
  TextWriter text(*file);
  text.Add(
      absl::StrFormat("{\n  \"metadata\": {\n    \"total_size\": %d\n  },\n  \"weight_map\": {",
                      TotalBytes(tensors)));
  const char* separator = "\n";
  for (const Shard& shard : shards) {
    for (const size_t row : shard.rows) {
      text.Add(absl::StrFormat("%s    %s: \"%s\"", std::exchange(separator, ",\n"),
                               JsonText(std::string(tensors.name(row))), shard.name));
    }
  }
  text.Add("\n  }\n}\n");
  RETURN_IF_ERROR(text.Flush());
  return file->Commit();
}

// Writes shards and assets. What is in the shards is up to a subclass.
class FolderSink : public InventorySink {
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

  absl::Status BeginFolder(const Inventory& inventory, StoredTensors stored,
                           nlohmann::ordered_json quantization) {
    config_ = assets_.ConfigText(std::exchange(quantization, nullptr));
    ASSIGN_OR_RETURN(const auto shards, ShardsOf(stored.headers, options_.max_shard_bytes));
    RETURN_IF_ERROR(CheckRoom(path_, TotalBytes(stored.headers) - BytesOnDisk(staging_)));
    ASSIGN_OR_RETURN(folder_, OutputFolder::Create(path_, staging_));
    places_.assign(inventory.tensors.size(), {});
    for (const Shard& shard : shards) RETURN_IF_ERROR(BeginShard(shard, stored));
    fillings_ = std::move(stored.fillings);
    return shards.size() > 1 ? WriteIndex(*folder_ / kIndexName, stored.headers, shards)
                             : absl::OkStatus();
  }

 public:
  absl::Status Write(size_t tensor, int64_t offset, Bytes data) override {
    const auto& [shard, index, filling] = places_[tensor];
    if (shard == nullptr || data.empty()) return absl::OkStatus();
    RETURN_IF_ERROR(MakeRoomToOpen(shard->file()));
    if (!filling->packer) return shard->Write(index, offset, data);
    Packer& packer = packers_.try_emplace(tensor, *filling->packer).first->second;
    const Packer::Piece piece = packer.Add(offset, data, packed_);
    if (packer.is_idle()) packers_.erase(tensor);
    return shard->Write(index, piece.offset, piece.data);
  }

  absl::Status Commit() override {
    for (const auto& shard : shards_) RETURN_IF_ERROR(shard->file().Commit());
    RETURN_IF_ERROR(assets_.Write(*folder_, config_));
    ASSIGN_OR_RETURN(const std::set<std::string> earlier, EarlierOutput(/*is_late=*/true));
    return folder_->Commit(earlier, "config.json");
  }

 private:
  struct Place {
    SafetensorsWriter* shard = nullptr;  // Null for a tensor that is not stored.
    size_t index = 0;
    const Filling* filling = nullptr;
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

  absl::Status BeginShard(const Shard& shard, const StoredTensors& stored) {
    ASSIGN_OR_RETURN(auto file, OutputFile::Staged(*folder_ / shard.name, *folder_ / shard.name));
    SafetensorsWriter& writer =
        *shards_.emplace_back(std::make_unique<SafetensorsWriter>(std::move(file)));
    RETURN_IF_ERROR(writer.Begin(stored.headers, shard.rows, {{kWriterKey, "compressed-tensors"}}));
    for (size_t i = 0; i < shard.rows.size(); ++i) {
      const auto& [source, filling] = stored.origins[shard.rows[i]];
      if (source) places_[*source] = {&writer, i, filling};
      RETURN_IF_ERROR(writer.Write(i, 0, filling->constant));
    }
    return writer.file().Close();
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
  std::string config_;
  std::string staging_;
  std::unique_ptr<OutputFolder> folder_;
  std::deque<OutputFile*> open_;
  std::vector<std::unique_ptr<SafetensorsWriter>> shards_;
  std::vector<Place> places_;
  std::set<Filling> fillings_;
  std::map<size_t, Packer> packers_;  // Of the tensors that are partly packed.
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

  absl::StatusOr<std::vector<std::string>> CheckInventory(const Inventory& inventory) override {
    ASSIGN_OR_RETURN(std::vector<std::string> warnings, plan_.Check(inventory));
    if (const auto left = assets().LeftBehind(inventory.sources, path())) warnings.push_back(*left);
    return warnings;
  }
  std::vector<v1::Runtime> Runtimes() const override { return plan_.layout().runtimes; }

  absl::Status BeginInventory(const Inventory& inventory) override {
    CompressedLayout& layout = plan_.layout();
    if (layout.tensors.headers.empty()) RETURN_IF_ERROR(CheckInventory(inventory).status());
    return BeginFolder(inventory, std::move(layout.tensors), std::move(layout.config));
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

  absl::StatusOr<std::vector<std::string>> CheckInventory(const Inventory& inventory) override {
    const auto left = assets().LeftBehind(inventory.sources, path());
    return left ? std::vector{*left} : std::vector<std::string>();
  }

  absl::Status BeginInventory(const Inventory& inventory) override {
    StoredTensors stored;
    for (size_t i = 0; i < inventory.tensors.size(); ++i) stored.Add(inventory.tensors[i], i);
    return BeginFolder(inventory, std::move(stored), nullptr);
  }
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
