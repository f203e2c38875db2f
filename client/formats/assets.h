// The files that go with a model's weights: config.json, and the tokenizer's.
#pragma once

#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <vector>

#include "client/formats/output_folder.h"

namespace quantd::formats {

// Whether a file of that name goes with a model's weights: a tokenizer's, say.
bool IsAsset(const std::string& name);

// InvalidArgument if the file is a folder's checkpoint, and a config.json there says that it
// is quantized.
absl::Status CheckConfigBeside(const std::string& checkpoint);

// None if the folder does not exist.
absl::StatusOr<std::set<std::string>> NamesIn(const std::filesystem::path& folder);

class Assets {
 public:
  // InvalidArgument without a config.json, for that of a quantized model, or if a file
  // has not been downloaded.
  static absl::StatusOr<Assets> Read(const std::string& folder);

  const std::vector<std::string>& warnings() const { return warnings_; }
  bool Contains(const std::string& name) const;
  // Copies them, and adds `quantization` to the configuration.
  absl::Status Write(const OutputFolder& output, const nlohmann::json& quantization) const;

 private:
  std::filesystem::path folder_;
  nlohmann::json config_;
  std::set<std::string> others_;
  std::vector<std::string> warnings_;
};

}  // namespace quantd::formats
