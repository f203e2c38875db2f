#include "client/model/formats/compressed_tensors/assets.h"

#include <re2/re2.h>

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/io/files.h"
#include "client/io/json.h"
#include "client/io/work_folder.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/wire.h"

namespace quantd::formats {
namespace {

namespace fs = std::filesystem;

constexpr const char* kConfigName = "config.json";
// With this file, transformers would look for an adapter's weights too.
constexpr const char* kAdapterName = "adapter_config.json";
constexpr const char* kQuantizationKey = "quantization_config";
// The first releases of compressed-tensors wrote this one, and vLLM still looks for it.
constexpr const char* kOlderQuantizationKey = "compression_config";

// Python writes NaN and Infinity, which JSON lacks. Between reading and writing they are
// strings that start with this.
const std::string& NumberMark() {
  static const auto* const mark = new std::string(wire::RandomName());
  return *mark;
}

std::string WithNumbersMarked(const std::string& text) {
  static const LazyRE2 kToken = {
      R"((?s)("(?:[^"\\]|\\.)*"|//[^\n]*|/\*.*?\*/|-?Infinity|NaN|[^"/IN-]+|.))", RE2::Latin1};
  std::string marked, token;
  for (re2::StringPiece rest = text; RE2::Consume(&rest, *kToken, &token);) {
    const bool special = token == "NaN" || token == "Infinity" || token == "-Infinity";
    marked += special ? absl::StrCat("\"", NumberMark(), token, "\"") : token;
  }
  return marked;
}

constexpr JsonLimits kConfigLimits = {.bytes = 16 << 20};

absl::StatusOr<nlohmann::json> ParseConfig(const std::string& text) {
  ASSIGN_OR_RETURN(nlohmann::json config,
                   ParseJson(WithNumbersMarked(text), /*comments=*/true, kConfigLimits));
  if (!config.is_object()) return Invalid("it is not a model's configuration; restore it");
  return config;
}

// They describe how the source was quantized, and would mislead a loader of the output.
bool IsOfQuantization(const std::string& name) {
  return name == "hf_quant_config.json" || name == "quantize_config.json" ||
         name == "quant_config.json";
}

// Chat templates, and the parts of a SentenceTransformer, such as its pooling.
std::set<std::string> FoldersReferredTo(const fs::path& folder) {
  std::set<std::string> names = {"additional_chat_templates"};
  for (const nlohmann::json& part : ReadJsonFile(folder / "modules.json").value_or(nullptr)) {
    if (part.contains("path") && part["path"].is_string()) names.insert(part["path"]);
  }
  return names;
}

absl::StatusOr<nlohmann::json> ReadConfig(const std::string& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadText(path, kConfigLimits.bytes));
  return Within(Quote(path), ParseConfig(text));
}

absl::Status CheckDownloaded(const std::string& path) {
  ASSIGN_OR_RETURN(const auto file, InputFile::Open(path));
  std::string start(std::min<int64_t>(file->size(), 32), '\0');
  RETURN_IF_ERROR(file->Read(0, wire::AsMutableBytes(start)));
  return Within(Quote(path), CheckNotPointer(start));
}

absl::Status CopyFile(const std::string& from, const std::string& to) {
  ASSIGN_OR_RETURN(const auto input, InputFile::Open(from));
  ASSIGN_OR_RETURN(const auto output, OutputFile::Create(to));
  std::vector<std::byte> piece;
  for (int64_t offset = 0; offset < input->size(); offset += wire::kChunkBytes) {
    piece.resize(std::min(wire::kChunkBytes, input->size() - offset));
    RETURN_IF_ERROR(input->Read(offset, piece));
    RETURN_IF_ERROR(output->Write(offset, piece));
  }
  return output->Commit();
}

}  // namespace

bool IsAsset(const std::string& name) {
  static const LazyRE2 kAsset = {
      R"((?is)(licen[cs]e|notice).*|[^.].*\.(json|txt|model(\.v\d+)?|spm|bpe|codes|tiktoken|jinja|py|md))",
      RE2::Latin1};
  return RE2::FullMatch(name, *kAsset) && !name.ends_with(".index.json") && name != kAdapterName;
}

nlohmann::json QuantizationBeside(const std::string& checkpoint) {
  const fs::path file(checkpoint);
  if (!file.filename().string().starts_with("model")) return nullptr;
  const nlohmann::json config = ReadConfig(file.parent_path() / kConfigName).value_or(nullptr);
  const auto quantization_of = [](const nlohmann::json& part) {
    const char* key = part.contains(kQuantizationKey) ? kQuantizationKey : kOlderQuantizationKey;
    return part.contains(key) ? part[key] : nullptr;
  };
  // A model of several parts may have it in one, such as `text_config`.
  nlohmann::json found = quantization_of(config);
  for (const nlohmann::json& part : config) found = found.is_null() ? quantization_of(part) : found;
  return found;
}

absl::StatusOr<Assets> Assets::Read(const std::string& folder) {
  ASSIGN_OR_RETURN(const std::set<std::string> names, NamesIn(folder));
  const auto config = std::ranges::find_if(names, [&](const std::string& name) {
    return names.contains(kConfigName) ? name == kConfigName
                                       : absl::EqualsIgnoreCase(name, kConfigName);
  });
  if (config == names.end()) {
    return Invalid(
        "compressed-tensors needs the model's config.json, which is not in %s; put it there, or "
        "end the output in .safetensors for the raw format, or in .gguf for a GGUF file",
        folder.empty() ? "a folder of assets" : Quote(folder));
  }
  Assets assets;
  assets.folder_ = folder;
  const std::string path = (assets.folder_ / *config).string();
  ASSIGN_OR_RETURN(assets.config_, ReadConfig(path));
  const std::set<std::string> wanted = FoldersReferredTo(folder);
  std::error_code error;
  for (const std::string& name : names) {
    if (name == *config || name.starts_with('.') || IsOfQuantization(name) ||
        WorkFolder::IsNamed(name))
      continue;
    const bool is_folder = fs::is_directory(assets.folder_ / name, error);
    if (is_folder && wanted.contains(name)) {
      RETURN_IF_ERROR(assets.AddFolder(name));
    } else {
      (!is_folder && IsAsset(name) ? assets.files_ : assets.others_).insert(name);
    }
  }
  for (const std::string& name : assets.files_)
    RETURN_IF_ERROR(CheckDownloaded(assets.folder_ / name));
  return assets;
}

absl::Status Assets::AddFolder(const std::string& name) {
  std::error_code error;
  for (fs::recursive_directory_iterator it(folder_ / name, error), end; !error && it != end;
       it.increment(error)) {
    if (it->is_regular_file(error)) files_.insert(it->path().lexically_relative(folder_));
  }
  if (!error) return absl::OkStatus();
  return Unready("cannot list %s: %s", Quote((folder_ / name).string()), error.message());
}

bool Assets::Contains(const std::string& name) const {
  const auto inside = files_.lower_bound(name + "/");
  return name == kConfigName || files_.contains(name) ||
         (inside != files_.end() && inside->starts_with(name + "/"));
}

std::optional<std::string> Assets::LeftBehind(const std::vector<std::string>& sources,
                                              const fs::path& output) const {
  constexpr size_t kShown = 20;
  std::set<std::string> left = others_;
  for (const std::string& source : sources) left.erase(fs::path(source).filename());
  std::vector<std::string> names;
  std::error_code error;
  for (const std::string& name : left) {
    if (!fs::equivalent(folder_ / name, output, error)) names.push_back(Quote(name));
  }
  if (names.empty()) return std::nullopt;
  const size_t count = names.size();
  names.resize(std::min(count, kShown));
  return absl::StrCat("the output lacks these of the model's folder; copy any that it needs: ",
                      absl::StrJoin(names, ", "),
                      count > kShown ? absl::StrCat(" and ", count - kShown, " more") : "",
                      left.contains(kAdapterName)
                          ? ". The adapter is not merged; for that, load the model with it in "
                            "Python, and quantize the module"
                          : "");
}

absl::Status Assets::Write(const OutputFolder& output, const std::string& config) const {
  for (const std::string& name : files_) {
    std::error_code ignored;  // Creating the file then fails, and says why.
    fs::create_directories(fs::path(output / name).parent_path(), ignored);
    RETURN_IF_ERROR(CopyFile((folder_ / name).string(), output / name));
  }
  return WriteWhole(output / kConfigName, wire::AsBytes(config));
}

std::string Assets::ConfigText(nlohmann::json quantization) const {
  nlohmann::json config = config_;
  config.erase(kQuantizationKey);
  config.erase(kOlderQuantizationKey);
  for (nlohmann::json& part : config) {
    if (part.is_object()) part.erase(kQuantizationKey);
  }
  if (!quantization.is_null()) config[kQuantizationKey] = std::move(quantization);
  std::string text = config.dump(2) + "\n";
  RE2::GlobalReplace(&text, absl::StrCat("\"", NumberMark(), "([^\"]*)\""), "\\1");
  return text;
}

}  // namespace quantd::formats
