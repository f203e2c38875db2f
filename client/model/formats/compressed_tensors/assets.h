// The files that go with a model's weights: config.json, and the tokenizer's.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "client/io/output_folder.h"

namespace quantd::formats {

// Whether a file of that name goes with a model's weights: a tokenizer's, say.
bool IsAsset(const std::string& name);

// The `quantization_config` in the config.json beside the file, if that is a folder's checkpoint.
// Otherwise null.
nlohmann::json QuantizationBeside(const std::string& checkpoint);

class Assets {
 public:
  // InvalidArgument without a config.json, or if a file has not been downloaded.
  static absl::StatusOr<Assets> Read(const std::string& folder);

  const nlohmann::json& config() const { return config_; }
  // Whether it has a file or a folder of that name.
  bool Contains(const std::string& name) const;
  // A warning of what else the folder holds, besides the model's `sources` and the `output`.
  std::optional<std::string> LeftBehind(const std::vector<std::string>& sources,
                                        const std::filesystem::path& output) const;
  // The text of config.json. `quantization`, unless null, takes the place of any in it.
  std::string ConfigText(nlohmann::json quantization) const;
  // Copies them, with that text as config.json.
  absl::Status Write(const OutputFolder& output, const std::string& config) const;

 private:
  absl::Status AddFolder(const std::string& name);

  std::filesystem::path folder_;
  nlohmann::json config_;
  std::set<std::string> files_;  // Relative to the folder.
  std::set<std::string> others_;
};

}  // namespace quantd::formats
