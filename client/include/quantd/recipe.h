// Recipes and units as people write them. The JSON has the fields of the
// protocol's messages. It may hold comments, and enum values may be short and
// in any case ("ratio").
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "quantd/v1/recipe.pb.h"
#include "quantd/v1/unit.pb.h"

namespace quantd {

struct Preset {
  std::string name;
  std::string description;
  v1::Recipe recipe;
};

const std::vector<Preset>& Presets();
// Those for a model in a GGUF file, under llama.cpp's names.
const std::vector<Preset>& GgufPresets();

absl::StatusOr<v1::Recipe> ParseRecipe(const std::string& json);
// The preset of that name, or else the recipe in that file.
absl::StatusOr<v1::Recipe> LoadRecipe(const std::string& preset_or_path);

// Sets the size of the groups in every per_block rule that has them.
// InvalidArgument if none has.
absl::Status SetGroupSize(v1::Recipe& recipe, int64_t group_size);

// Reads {"units": [...]}.
absl::StatusOr<std::vector<v1::Unit>> LoadUnits(const std::string& path);

// Any of the protocol's messages, with its own field names. With `defaults`,
// fields that are 0 or empty are written too.
std::string ToJson(const google::protobuf::Message& message, bool defaults = false);

}  // namespace quantd
