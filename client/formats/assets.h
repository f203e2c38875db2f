// The files that go with a model's weights: config.json, and the tokenizer's.
#pragma once

#include <nlohmann/json.hpp>
#include <set>
#include <string>

#include "client/formats/output_folder.h"

namespace quantd::formats {

// None if the folder does not exist.
absl::StatusOr<std::set<std::string>> NamesIn(const std::filesystem::path& folder);

class Assets {
 public:
  // InvalidArgument without a config.json, for that of a quantized model, or if a file
  // has not been downloaded.
  static absl::StatusOr<Assets> Read(const std::string& folder);

  bool Contains(const std::string& name) const;
  // Copies them, and adds `quantization` to the configuration.
  absl::Status Write(const OutputFolder& output, const nlohmann::json& quantization) const;

 private:
  std::filesystem::path folder_;
  nlohmann::json config_;
  std::set<std::string> others_;
};

}  // namespace quantd::formats
