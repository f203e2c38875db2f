// Checkpoints as Hugging Face lays them out: one file, or shards with an index.
#include <algorithm>
#include <filesystem>
#include <set>

#include "client/io/json.h"
#include "client/model/formats/formats.h"
#include "client/model/formats/safetensors/raw.h"
#include "client/model/formats/safetensors/safetensors.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<Model> OpenShard(const std::string& path) {
  ASSIGN_OR_RETURN(Model model, formats::OpenSafetensors(path));
  RETURN_IF_ERROR(Within(Quote(path), formats::TakeEncodings(model)));
  return model;
}

// Returns the tensors that each shard should hold.
absl::StatusOr<std::map<std::string, std::vector<std::string>>> ReadIndex(
    const nlohmann::json& index) {
  const auto weights = index.find("weight_map");
  if (weights == index.end() || !weights->is_object()) {
    return Invalid("it has no weight_map; give a shard index, a safetensors file or their folder");
  }
  std::map<std::string, std::vector<std::string>> shards;
  for (const auto& [tensor, file] : weights->items()) {
    if (!file.is_string()) return Invalid("tensor %s has no file name", Quote(tensor));
    const auto& name = file.get_ref<const std::string&>();
    const fs::path path(name);
    if (name.empty() || name.find('\0') != std::string::npos || path.is_absolute() ||
        std::count(path.begin(), path.end(), "..") > 0) {
      return Invalid(
          "the shard %s is outside the index's folder; move it in, and correct the index",
          Quote(name));
    }
    shards[path.lexically_normal().string()].push_back(tensor);
  }
  return shards;
}

absl::StatusOr<Model> OpenSharded(const std::string& path) {
  ASSIGN_OR_RETURN(const nlohmann::json index, formats::ReadJsonFile(path));
  const std::string label = "index " + Quote(path);
  ASSIGN_OR_RETURN(const auto shards, Within(label, ReadIndex(index)));
  Model model{.files = {path}};
  for (const auto& [file, names] : shards) {
    absl::StatusOr<Model> shard = OpenShard((fs::path(path).parent_path() / file).string());
    if (absl::IsNotFound(shard.status())) {
      return Error(absl::StatusCode::kNotFound, "%s: the shard %s is missing; download it", label,
                   Quote(file));
    }
    RETURN_IF_ERROR(shard.status());
    for (const std::string& name : names) {
      if (shard->tensors.contains(name)) continue;
      return Invalid("%s: the shard %s lacks the tensor %s; download both again", label,
                     Quote(file), Quote(name));
    }
    model.tensors.merge(shard->tensors);
    if (!shard->tensors.empty()) {
      return Invalid("%s: the tensor %s is in %s and another shard; keep one", label,
                     Quote(shard->tensors.begin()->first), Quote(file));
    }
    model.metadata.merge(shard->metadata);
    model.encodings.insert(model.encodings.end(), shard->encodings.begin(), shard->encodings.end());
    model.files.push_back(shard->files[0]);
  }
  return model;
}

absl::StatusOr<std::string> FindCheckpoint(const std::string& folder) {
  std::set<std::string> names;
  std::error_code error;
  for (fs::directory_iterator it(folder, error), end; !error && it != end; it.increment(error)) {
    // Hidden files include the "._" twins that macOS leaves on other file systems.
    if (const std::string name = it->path().filename().string(); !name.starts_with('.'))
      names.insert(name);
  }
  if (error) return Unready("cannot list %s: %s", Quote(folder), error.message());
  const auto ending_in = [&](const char* suffix) {
    std::vector<std::string> found;
    std::ranges::copy_if(names, std::back_inserter(found),
                         [&](const auto& name) { return name.ends_with(suffix); });
    return found;
  };
  // The order in which transformers looks.
  for (const char* usual : {"model.safetensors", "model.safetensors.index.json"}) {
    if (names.contains(usual)) return (fs::path(folder) / usual).string();
  }
  for (const char* suffix : {".safetensors.index.json", ".safetensors"}) {
    const std::vector<std::string> found = ending_in(suffix);
    if (found.empty()) continue;
    if (found.size() == 1 && found[0].find("-of-") == std::string::npos)
      return (fs::path(folder) / found[0]).string();
    return Invalid(
        "%s has %d files like %s, and no one index of them; name the file, or download the index",
        Quote(folder), found.size(), Quote(found[0]));
  }
  return Error(absl::StatusCode::kNotFound, "%s holds no safetensors file; %s", Quote(folder),
               !ending_in(".bin").empty()    ? "convert its PyTorch pickles (.bin) first"
               : !ending_in(".gguf").empty() ? "name one of its GGUF files"
               : names.contains("snapshots") ? "name one of the folders under its snapshots/"
                                             : "name the folder of a checkpoint");
}

}  // namespace

absl::StatusOr<Model> OpenModel(const std::string& path) {
  std::error_code error;
  ASSIGN_OR_RETURN(const std::string file,
                   fs::is_directory(path, error) ? FindCheckpoint(path) : path);
  if (file.ends_with(".json")) return OpenSharded(file);
  for (const Format& format : Formats()) {
    if (format.open == nullptr) continue;
    ASSIGN_OR_RETURN(std::optional<Model> model, format.open(file));
    if (model) return *std::move(model);
  }
  if (file.ends_with(".gguf")) return Within("not a GGUF file", OpenShard(file));
  return file.ends_with(".nnue") ? Within("not a Stockfish net", OpenShard(file)) : OpenShard(file);
}

}  // namespace quantd
