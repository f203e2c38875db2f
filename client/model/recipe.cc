#include "quantd/recipe.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "client/io/json.h"
#include "client/model/conventions.h"
#include "client/model/formats/gguf/mixes.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "quantd/v1/management.pb.h"

namespace quantd {
namespace {

// Room for rules that name each layer of the largest models.
constexpr formats::JsonLimits kRecipeLimits = {.bytes = 16 << 20, .values = 1 << 18};

struct PresetSource {
  const char* name;
  const char* description;
  const char* method;  // And any other fields of its rule.
};

constexpr PresetSource kPresets[] = {
    {"smoothquant", "INT8 weights per channel, smoothed by the session's activations",
     R"({"smoothquant": {"alpha": 0.5}})"},
    {"int8", "INT8 weights per channel",
     R"({"per_block": {"group_size": -1, "quant_min": -127, "quant_max": 127}})"},
    {"int4", "INT4 weights in groups of 128, two to a byte",
     R"({"per_block": {"group_size": 128, "quant_min": -8, "quant_max": 7, "pack": true}})"},
    {"lpbq", "INT4 weights in groups of 32, with 4-bit multiples of a scale per channel",
     R"({"per_block": {"group_size": 32, "scale_bits": 4, "pack": true}})"},
    {"w8a8", "INT8 weights per channel, smoothed, with INT8 activations per token",
     R"({"per_block": {"group_size": -1, "quant_min": -128, "quant_max": 127, "scale_type": "weight"}},
        "transforms": [{"smooth": {"alpha": 0.5}}], "activations": {"scales": "token"})"},
    {"w8a8-static", "As w8a8, with one calibrated scale for each input",
     R"({"per_block": {"group_size": -1, "quant_min": -128, "quant_max": 127, "scale_type": "weight"}},
        "transforms": [{"smooth": {"alpha": 0.5}}], "activations": {"scales": "tensor"})"},
    {"fp8", "FP8 weights per channel, with FP8 activations per token",
     R"({"per_block": {"group_size": -1, "format": "fp8_e4m3", "scale_type": "weight"}},
        "activations": {"format": "fp8_e4m3", "scales": "token"})"},
    {"fp8-static", "FP8 weights per tensor, with one calibrated scale for each input",
     R"({"per_block": {"block_shape": [-1, -1], "format": "fp8_e4m3", "scale_type": "weight"}},
        "activations": {"format": "fp8_e4m3", "scales": "tensor"})"},
    {"fp8-block", "FP8 weights in tiles of 128 x 128, with FP8 activations in groups of 128",
     R"({"per_block": {"block_shape": [128, 128], "format": "fp8_e4m3", "scale_type": "weight"}},
        "activations": {"format": "fp8_e4m3", "scales": "group", "group_size": 128})"},
    {"w4a16", "INT4 weights in groups of 128, with scales in the weights' type",
     R"({"per_block": {"group_size": 128, "quant_min": -8, "quant_max": 7, "pack": true,
                       "scale_type": "weight", "scale_fit": "ends"}})"},
    {"nvfp4", "FP4 weights in groups of 16, with FP8 scales",
     R"({"per_block": {"group_size": 16, "format": "fp4_e2m1", "pack": true, "scale_type": "fp8_e4m3"}})"},
    {"mxfp4", "FP4 weights in groups of 32, with scales that are powers of two",
     R"({"per_block": {"group_size": 32, "format": "fp4_e2m1", "pack": true, "scale_type": "e8m0"}})"},
    {"w2a16-asym", "INT2 weights in groups of 64, with zero points",
     R"({"per_block": {"group_size": 64, "bits": 2, "pack": true, "asymmetric": true,
                       "scale_type": "weight"}})"},
    {"w3a16", "INT3 weights in groups of 128, with scales of either sign",
     R"({"per_block": {"group_size": 128, "bits": 3, "pack": true, "scale_type": "weight",
                       "scale_fit": "ends", "signed_scales": true}})"},
    {"w4a16-signed", "As w4a16, with scales of either sign",
     R"({"per_block": {"group_size": 128, "bits": 4, "pack": true, "scale_type": "weight",
                       "scale_fit": "ends", "signed_scales": true}})"},
    {"w4a16-asym", "INT4 weights in groups of 128, with zero points",
     R"({"per_block": {"group_size": 128, "bits": 4, "pack": true, "asymmetric": true,
                       "scale_type": "weight"}})"},
    {"w5a16", "INT5 weights in groups of 128",
     R"({"per_block": {"group_size": 128, "bits": 5, "scale_type": "weight", "scale_fit": "ends"}})"},
    {"w6a16", "INT6 weights in groups of 128",
     R"({"per_block": {"group_size": 128, "bits": 6, "scale_type": "weight", "scale_fit": "ends"}})"},
    {"w8a16", "INT8 weights in groups of 128",
     R"({"per_block": {"group_size": 128, "bits": 8, "scale_type": "weight", "scale_fit": "ends"}})"},
    {"w4a8", "As w4a16, with INT8 activations per token",
     R"({"per_block": {"group_size": 128, "bits": 4, "pack": true, "scale_type": "weight",
                       "scale_fit": "ends"}},
        "activations": {"scales": "token"})"},
    {"nvfp4-a4", "As nvfp4, with NVFP4 activations under one calibrated scale for each input",
     R"({"per_block": {"group_size": 16, "format": "fp4_e2m1", "pack": true, "scale_type": "fp8_e4m3"}},
        "activations": {"format": "fp4_e2m1", "scales": "group", "group_size": 16,
                        "scale_type": "fp8_e4m3"})"},
    {"mxfp4-a4", "As mxfp4, with MXFP4 activations",
     R"({"per_block": {"group_size": 32, "format": "fp4_e2m1", "pack": true, "scale_type": "e8m0"}},
        "activations": {"format": "fp4_e2m1", "scales": "group", "group_size": 32,
                        "scale_type": "e8m0"})"},
    {"mxfp8", "FP8 weights and activations in groups of 32, with scales that are powers of two",
     R"({"per_block": {"group_size": 32, "format": "fp8_e4m3", "scale_type": "e8m0"}},
        "activations": {"format": "fp8_e4m3", "scales": "group", "group_size": 32,
                        "scale_type": "e8m0"})"},
    {"w8a8-best", "As w8a8, with alpha and scales searched for, and GPTQ",
     R"({"per_block": {"group_size": -1, "quant_min": -128, "quant_max": 127, "scale_type": "weight",
                       "scale_fit": "search"}},
        "transforms": [{"smooth": {"alpha_search": true}}], "guard": true,
        "rounding": {"gptq": {"across_rows": true}}, "activations": {"scales": "token"})"},
    {"qdq-int8", "Emulated INT8 weights per channel",
     R"({"qdq": {"exponent_bits": 0, "axis": 0, "role": "weight"}})"},
    {"qdq-fp8", "Emulated FP8 weights per tensor",
     R"({"qdq": {"exponent_bits": 4, "role": "weight"}})"},
};

// Each of these has a namesake that ends in "-best", and adds the stages that fit it to data.
constexpr const char* kFitted[] = {"w2a16-asym", "w3a16", "w4a16",    "w4a16-asym", "w4a16-signed",
                                   "w4a8",       "nvfp4", "nvfp4-a4", "mxfp4-a4"};

constexpr const char* kNnueRecipe = R"json({"rules": [
  {"match": "input", "method": {"nnue": {"role": "feature_transformer"}}},
  {"match": "input\\.(threats|pawn_pairs)", "optional": true,
   "method": {"nnue": {"role": "int8_features"}}},
  {"match": "layer_stacks\\.l[12]", "method": {"nnue": {"role": "hidden"}}},
  {"match": "layer_stacks\\.output", "method": {"nnue": {"role": "output"}}}]})json";

Preset BestOf(Preset preset) {
  v1::Rule& rule = *preset.recipe.mutable_rules()->rbegin();
  rule.add_transforms()->mutable_awq();
  rule.mutable_method()->mutable_per_block()->set_scale_fit(v1::PerBlock::SCALE_FIT_SEARCH);
  rule.mutable_rounding()->mutable_gptq()->set_across_rows(true);
  rule.set_guard(true);
  rule.set_shift_inputs(rule.activations().format() == v1::NUMBER_FORMAT_FP4_E2M1);
  // FP4's scales are too coarse for that, and a codec's are inside its blocks.
  const v1::PerBlock& method = rule.method().per_block();
  rule.set_train_scales(method.format() != v1::NUMBER_FORMAT_FP4_E2M1 && method.codec().empty());
  return {
      preset.name + "-best",
      absl::StrCat("As ", preset.name, ", with AWQ, searched scales and GPTQ for the model's loss"),
      std::move(preset.recipe)};
}

std::vector<Preset> BuildPresets() {
  std::vector<Preset> presets;
  for (const PresetSource& source : kPresets) {
    const std::string json =
        absl::StrCat(R"({"rules": [{"match": )", nlohmann::json(formats::kUsuallyKept).dump(),
                     R"(, "optional": true, "method": {"keep": {}}})",
                     R"(, {"match": ".*", "min_rank": 2, "skip_unsuitable": true, "method": )",
                     source.method, "}]}");
    presets.push_back({source.name, source.description, ParseRecipe(json).value()});
    if (std::ranges::count(kFitted, presets.back().name) > 0)
      presets.push_back(BestOf(presets.back()));
  }
  presets.push_back({"nnue", "Stockfish's fixed point, for a checkpoint of its trainer",
                     ParseRecipe(kNnueRecipe).value()});
  return presets;
}

std::vector<Preset> BuildGgufPresets() {
  std::vector<Preset> presets;
  for (const auto& [name, base] : formats::gguf::Mixes()) {
    Preset preset{name, absl::StrCat("llama.cpp's ", absl::AsciiStrToUpper(name)), {}};
    v1::Rule& rule = *preset.recipe.add_rules();
    rule.set_match(".*");
    rule.set_min_rank(2);
    rule.set_gguf_mix(name);
    rule.mutable_method()->mutable_per_block()->set_codec(base);
    presets.push_back(preset);
    presets.push_back(BestOf(std::move(preset)));
  }
  return presets;
}

absl::Status LoadMessage(const std::string& path, google::protobuf::Message& message,
                         formats::JsonLimits limits = {}) {
  ASSIGN_OR_RETURN(const nlohmann::json json, formats::ReadJsonFile(path, limits));
  return Within(Quote(path), formats::ToMessage(json, message));
}

}  // namespace

const std::vector<Preset>& Presets() {
  static const auto* const presets = new std::vector<Preset>(BuildPresets());
  return *presets;
}

const std::vector<Preset>& GgufPresets() {
  static const auto* const presets = new std::vector<Preset>(BuildGgufPresets());
  return *presets;
}

absl::StatusOr<v1::Recipe> ParseRecipe(const std::string& json) {
  ASSIGN_OR_RETURN(const nlohmann::json parsed,
                   formats::ParseJson(json, /*comments=*/true, kRecipeLimits));
  v1::Recipe recipe;
  RETURN_IF_ERROR(formats::ToMessage(parsed, recipe));
  return recipe;
}

absl::StatusOr<v1::Recipe> LoadRecipe(const std::string& preset_or_path) {
  std::vector<std::string> names;
  for (const std::vector<Preset>* presets : {&Presets(), &GgufPresets()}) {
    for (const Preset& preset : *presets) {
      if (formats::SameName(preset.name, preset_or_path)) return preset.recipe;
      names.push_back(preset.name);
    }
  }
  std::error_code error;
  if (!std::filesystem::exists(preset_or_path, error) && !error) {
    return Error(absl::StatusCode::kNotFound, "the recipe %s is neither a preset nor a file; %s",
                 Quote(preset_or_path), formats::Suggest(preset_or_path, names));
  }
  v1::Recipe recipe;
  RETURN_IF_ERROR(LoadMessage(preset_or_path, recipe, kRecipeLimits));
  return recipe;
}

absl::Status SetGroupSize(v1::Recipe& recipe, int64_t group_size) {
  bool used = false;
  for (v1::Rule& rule : *recipe.mutable_rules()) {
    if (!rule.method().per_block().has_group_size()) continue;
    rule.mutable_method()->mutable_per_block()->set_group_size(group_size);
    used = true;
  }
  if (used) return absl::OkStatus();
  return Invalid("a group size of %d was given, but no rule has a group_size; leave it out",
                 group_size);
}

absl::StatusOr<std::vector<v1::Unit>> LoadUnits(const std::string& path) {
  v1::ListUnitsResponse list;
  RETURN_IF_ERROR(LoadMessage(path, list));
  return std::vector<v1::Unit>(list.units().begin(), list.units().end());
}

std::string ToJson(const google::protobuf::Message& message, bool defaults) {
  return formats::FromMessage(message, defaults).dump(2, ' ', /*ensure_ascii=*/true);
}

}  // namespace quantd
