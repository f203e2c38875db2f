#include "client/formats/assets.h"

#include <re2/re2.h>

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/formats/files.h"
#include "client/formats/json.h"
#include "kernels/status.h"
#include "kernels/text.h"
#include "proto/wire.h"

namespace quantd::formats {
namespace {

namespace fs = std::filesystem;

constexpr const char* kConfigName = "config.json";
constexpr const char* kTemplatesFolder = "additional_chat_templates";
constexpr const char* kQuantizationKey = "quantization_config";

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

absl::Status CheckUnquantized(const nlohmann::json& config, const std::string& path) {
  const auto is_quantized = [](const nlohmann::json& part) {
    return part.contains(kQuantizationKey) && !part[kQuantizationKey].is_null();
  };
  // A model of several parts may have it in one, such as `text_config`.
  if (!is_quantized(config) && std::none_of(config.begin(), config.end(), is_quantized))
    return absl::OkStatus();
  return Invalid("the model is quantized already, as the %s in %s says; start from the original",
                 kQuantizationKey, Quote(path));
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
  return RE2::FullMatch(name, *kAsset) && !name.ends_with(".index.json");
}

absl::Status CheckConfigBeside(const std::string& checkpoint) {
  const fs::path file(checkpoint);
  if (!file.filename().string().starts_with("model")) return absl::OkStatus();
  const std::string path = (file.parent_path() / kConfigName).string();
  const absl::StatusOr<nlohmann::json> config = ReadConfig(path);
  return config.ok() ? CheckUnquantized(*config, path) : absl::OkStatus();
}

absl::StatusOr<std::set<std::string>> NamesIn(const fs::path& folder) {
  std::set<std::string> names;
  std::error_code error;
  for (fs::directory_iterator it(folder, error), end; !error && it != end; it.increment(error)) {
    names.insert(it->path().filename().string());
  }
  if (!error || error == std::errc::no_such_file_or_directory) return names;
  return Invalid("cannot list %s: %s; name a folder", Quote(folder.string()), error.message());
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
        "end the output in .safetensors for the raw format",
        folder.empty() ? "a folder of assets" : Quote(folder));
  }
  Assets assets;
  assets.folder_ = folder;
  const std::string path = (assets.folder_ / *config).string();
  ASSIGN_OR_RETURN(assets.config_, ReadConfig(path));
  RETURN_IF_ERROR(CheckUnquantized(assets.config_, path));
  if (names.contains(kTemplatesFolder))
    assets.warnings_.push_back(
        absl::StrCat("the folder ", kTemplatesFolder, " is not copied; copy it into the output"));
  std::error_code error;
  for (const std::string& name : names) {
    if (name == *config || !IsAsset(name) || fs::is_directory(assets.folder_ / name, error))
      continue;
    RETURN_IF_ERROR(CheckDownloaded((assets.folder_ / name).string()));
    assets.others_.insert(name);
  }
  return assets;
}

bool Assets::Contains(const std::string& name) const {
  return name == kConfigName || others_.contains(name);
}

absl::Status Assets::Write(const OutputFolder& output, const nlohmann::json& quantization) const {
  for (const std::string& name : others_)
    RETURN_IF_ERROR(CopyFile((folder_ / name).string(), output / name));
  nlohmann::json config = config_;
  config[kQuantizationKey] = quantization;
  std::string text = config.dump(2) + "\n";
  RE2::GlobalReplace(&text, absl::StrCat("\"", NumberMark(), "([^\"]*)\""), "\\1");
  return WriteWhole(output / kConfigName, wire::AsBytes(text));
}

}  // namespace quantd::formats
