#include "client/model/formats/safetensors/raw.h"

#include <numeric>

#include "absl/strings/str_cat.h"
#include "client/io/json.h"
#include "client/model/formats/safetensors/safetensors.h"
#include "client/model/inventory.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/wire.h"

namespace quantd {
namespace formats {
namespace {

constexpr const char* kVersionKey = "quantd.format_version";
constexpr const char* kEncodingsKey = "quantd.encodings";
// Each encoding's `per_block`. It is apart, since the first release refuses fields that it lacks.
constexpr const char* kSchemesKey = "quantd.schemes";
constexpr const char* kRawVersion = "1";

void AddEncodings(const EncodingTable& table, std::map<std::string, std::string>& metadata) {
  metadata[kVersionKey] = kRawVersion;
  std::string& encodings = metadata[kEncodingsKey] = "";
  std::string& schemes = metadata[kSchemesKey] = "";
  std::map<const v1::Encoding*, std::string> scheme_of;  // Many layers share each form.
  for (size_t i = 0; i < table.size(); ++i) {
    v1::Encoding encoding = table[i];
    const auto [scheme, is_new] = scheme_of.try_emplace(&table.form(i));
    if (is_new) scheme->second = FromMessage(encoding.per_block(), /*defaults=*/false).dump();
    encoding.clear_per_block();
    absl::StrAppend(&schemes, i == 0 ? "[" : ",", scheme->second);
    absl::StrAppend(&encodings, i == 0 ? "[" : ",",
                    FromMessage(encoding, /*defaults=*/false).dump());
  }
  encodings += ']';
  schemes += ']';
}

class RawSink final : public InventorySink {
 public:
  explicit RawSink(std::unique_ptr<OutputFile> file)
      : path_(file->path()), writer_(std::move(file)) {}

  std::optional<Destination> destination() const override { return Destination{path_}; }
  void StageIn(const std::string& folder) override { staging_ = folder; }

  absl::Status BeginInventory(const Inventory& inventory) override {
    RETURN_IF_ERROR(CheckDistinct(path_, inventory.sources));
    RETURN_IF_ERROR(CheckRoom(path_, TotalBytes(inventory.tensors) - BytesOnDisk(staging_)));
    if (!staging_.empty()) {
      ASSIGN_OR_RETURN(auto file, OutputFile::Staged(path_, staging_ + "/model.safetensors"));
      writer_ = SafetensorsWriter(std::move(file));
    }
    std::map<std::string, std::string> metadata = inventory.metadata;
    if (!inventory.encodings.empty()) AddEncodings(inventory.encodings, metadata);
    std::vector<size_t> rows(inventory.tensors.size());
    std::iota(rows.begin(), rows.end(), 0);
    return writer_.Begin(inventory.tensors, rows, std::move(metadata));
  }
  absl::Status Write(size_t tensor, int64_t offset, Bytes data) override {
    return writer_.Write(tensor, offset, data);
  }
  absl::Status Commit() override { return writer_.file().Commit(); }

 private:
  std::string path_;
  std::string staging_;
  SafetensorsWriter writer_;
};

absl::Status AddSchemes(const std::string& text, std::vector<v1::Encoding>& encodings) {
  ASSIGN_OR_RETURN(const nlohmann::json schemes, ParseJson(text, /*comments=*/false));
  if (!schemes.is_array() || schemes.size() != encodings.size())
    return Invalid("it is no list of %d; use the file as it was written", encodings.size());
  for (size_t i = 0; i < encodings.size(); ++i) {
    if (!schemes[i].empty())
      RETURN_IF_ERROR(ToMessage(schemes[i], *encodings[i].mutable_per_block()));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status TakeEncodings(Model& model) {
  const auto version = model.metadata.extract(kVersionKey);
  if (version.empty()) return absl::OkStatus();
  if (version.mapped() != kRawVersion) {
    return Unready(
        "it is in version %s of the raw format, but this quantd reads %s; upgrade quantd",
        Quote(version.mapped()), kRawVersion);
  }
  const auto text = model.metadata.extract(kEncodingsKey);
  ASSIGN_OR_RETURN(
      const nlohmann::json encodings,
      Within(kEncodingsKey, ParseJson(text.empty() ? "" : text.mapped(), /*comments=*/false)));
  for (const nlohmann::json& encoding : encodings) {
    RETURN_IF_ERROR(Within(kEncodingsKey, ToMessage(encoding, model.encodings.emplace_back())));
  }
  const auto schemes = model.metadata.extract(kSchemesKey);
  return schemes.empty() ? absl::OkStatus()
                         : Within(kSchemesKey, AddSchemes(schemes.mapped(), model.encodings));
}

}  // namespace formats

absl::StatusOr<std::unique_ptr<ModelSink>> NewRawSink(const std::string& path) {
  ASSIGN_OR_RETURN(auto file, formats::OutputFile::Create(path));
  return std::make_unique<formats::RawSink>(std::move(file));
}

}  // namespace quantd
