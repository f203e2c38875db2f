#include "client/formats/ct_scheme.h"

#include <re2/re2.h>

#include <algorithm>
#include <deque>
#include <set>
#include <unordered_set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/status.h"
#include "kernels/text.h"
#include "proto/wire.h"

namespace quantd::formats {
namespace {

using nlohmann::ordered_json;

constexpr const char* kUsualHeads[] = {"lm_head",   "lm_head.decoder", "cls.predictions.decoder",
                                       "embed_out", "proj_out",        "vocab_projector"};

// vLLM joins these into one matrix, with one scheme and one of each per-tensor scale.
const std::vector<std::vector<std::string>>& FusedSets() {
  static const auto* const sets = new std::vector<std::vector<std::string>>{
      {"q_proj", "k_proj", "v_proj"}, {"gate_proj", "up_proj"}, {"w1", "w3"}};
  return *sets;
}

// The layers that are fused with `layer`, itself included, if it is the first of its set.
std::vector<std::string> FusedWith(const std::string& layer,
                                   absl::FunctionRef<bool(const std::string&)> exists) {
  const std::string parent = layer.substr(0, layer.rfind('.') + 1);
  std::vector<std::string> members;
  for (const std::vector<std::string>& set : FusedSets()) {
    if (layer != parent + set[0]) continue;
    for (const std::string& name : set) {
      if (exists(parent + name)) members.push_back(parent + name);
    }
  }
  return members;
}

class Translator {
 public:
  explicit Translator(const ModelSink::Manifest& manifest) : manifest_(manifest) {
    for (size_t i = 0; i < manifest.tensors.size(); ++i)
      left_[wire::TensorName(manifest.tensors[i])] = i;
  }

  absl::StatusOr<CompressedLayout> Run(const std::vector<std::string>& tied_layers) {
    for (const v1::Encoding& encoding : manifest_.encodings) {
      const std::string& layer = encoding.tensor().layer();
      const absl::StatusOr<ordered_json> scheme = AddLayer(encoding);
      if (!scheme.ok()) {
        faults_[std::string(scheme.status().message())].push_back(Quote(layer));
        continue;
      }
      const auto known = std::ranges::find(distinct_, *scheme);
      schemes_[layer] = known != distinct_.end() ? &*known : &distinct_.emplace_back(*scheme);
      WarnOfLoaders(encoding, *scheme);
    }
    for (const auto& [name, index] : left_) {
      const v1::TensorHeader& header = manifest_.tensors[index];
      layout_.tensors.push_back({header, index});
      if (header.role() == "weight" && header.shape_size() == 2)
        schemes_.try_emplace(header.layer(), nullptr);
    }
    // A head that is tied to the embedding has no tensor of its own.
    for (const char* head : kUsualHeads) schemes_.try_emplace(head, nullptr);
    for (const std::string& layer : tied_layers) schemes_.try_emplace(layer, nullptr);
    if (faults_.empty()) CheckFused();
    std::vector<std::string> lines;
    lines.reserve(faults_.size());
    for (const auto& [why, layers] : faults_) {
      lines.push_back(absl::StrCat("compressed-tensors ", why, ": ", absl::StrJoin(layers, ", ")));
    }
    if (!lines.empty()) return absl::InvalidArgumentError(absl::StrJoin(lines, "\n"));
    layout_.config = Config();
    return std::move(layout_);
  }

 private:
  // Removes the layer's tensor of that role from those left to store.
  std::optional<size_t> Claim(const std::string& layer, const std::string& role) {
    const auto node = left_.extract(layer + "." + role);
    return node.empty() || role.empty() ? std::nullopt : std::optional(node.mapped());
  }

  DType TypeOf(size_t index) const { return wire::FromProto(manifest_.tensors[index].dtype()); }

  // Whether it is stored [in, out], as a unit says or its bias shows.
  bool IsTransposed(const v1::Encoding& encoding) const {
    const auto bias = left_.find(encoding.tensor().layer() + ".bias");
    return (encoding.has_input_axis() && encoding.input_axis() == 0) ||
           (bias != left_.end() &&
            ElementCount(wire::ToShape(manifest_.tensors[bias->second].shape())) !=
                encoding.tensor().shape(0));
  }

  // Returns the layer's entry in `config_groups`, without its targets.
  absl::StatusOr<ordered_json> AddLayer(const v1::Encoding& encoding) {
    const std::string& layer = encoding.tensor().layer();
    const Shape shape = wire::ToShape(encoding.tensor().shape());
    if (encoding.tensor().role() != "weight" || shape.size() != 2 || IsTransposed(encoding)) {
      return Invalid(
          "holds only Linear weights stored [out, in], not Conv1D or convolutions; write the raw "
          "format, or keep these layers out of the recipe");
    }
    const std::optional<size_t> codes = Claim(layer, encoding.codes_role());
    const std::optional<size_t> scales = Claim(layer, encoding.scales_role());
    const std::optional<size_t> zero_points = Claim(layer, encoding.zero_points_role());
    Claim(layer, encoding.input_scale_role());  // All ones, since smoothing was folded or left out.
    if (!codes || !scales) return Invalid("needs codes and scales; use per_block");
    const bool integer = zero_points.has_value();
    const bool fp4 = encoding.format() == v1::NUMBER_FORMAT_FP4_E2M1;
    const int bits = encoding.packed() ? 4 : 8;
    if ((integer && TypeOf(*zero_points) != DType::kI8) || (fp4 && !encoding.packed())) {
      return Invalid(
          "holds signed integers of up to 8 bits, FP8, and packed FP4; change the recipe, or write "
          "raw");
    }
    if (encoding.has_activations() &&
        (bits != 8 || integer != (encoding.activations().format() == v1::NUMBER_FORMAT_INT))) {
      return Invalid(
          "has activations only in the 8-bit format of the weights; change the recipe, or write "
          "raw");
    }
    ordered_json weights = {{"num_bits", bits},
                            {"type", integer ? "int" : "float"},
                            {"symmetric", true},
                            {"dynamic", false}};
    ASSIGN_OR_RETURN(const Shape scale_shape, DescribeBlocks(encoding, TypeOf(*scales), weights));

    const auto store = [&](const char* role, DType dtype, const Shape& stored, size_t source,
                           int flip = 0) {
      layout_.tensors.push_back(
          {wire::MakeHeader(layer, role, dtype, stored), source, static_cast<std::byte>(flip)});
    };
    const char* format = integer ? "int-quantized" : "float-quantized";
    if (fp4) {
      format = TypeOf(*scales) == DType::kF8E8M0 ? "mxfp4-pack-quantized" : "nvfp4-pack-quantized";
      store("weight_packed", DType::kU8, {shape[0], shape[1] / 2}, *codes);
    } else if (integer && !encoding.has_activations()) {
      if (shape[1] * bits % 32 != 0 || weights.contains("block_structure") ||
          weights["strategy"] == "tensor") {
        return Invalid(
            "packs weight-only integers by channel or group, in rows of whole 32-bit words; change "
            "the recipe, or write raw");
      }
      // Words hold code + 2^(bits - 1), which differs from two's complement in the top bit.
      format = "pack-quantized";
      store("weight_packed", DType::kI32, {shape[0], shape[1] * bits / 32}, *codes,
            bits == 4 ? 0x88 : 0x80);
      const Bytes sizes = std::as_bytes(std::span(shape));
      layout_.tensors.push_back(
          {.header = wire::MakeHeader(layer, "weight_shape", DType::kI64, {2}),
           .constant = {sizes.begin(), sizes.end()}});
    } else {
      store("weight", TypeOf(*codes), shape, *codes);
    }
    store("weight_scale", TypeOf(*scales) == DType::kF8E8M0 ? DType::kU8 : TypeOf(*scales),
          scale_shape, *scales);
    if (const auto global = Claim(layer, encoding.global_scale_role()))
      store("weight_global_scale", DType::kF32, {1}, *global);
    if (const auto input = Claim(layer, "activation_scale"))
      store("input_scale", TypeOf(*input), {1}, *input);
    return ordered_json{
        {"weights", std::move(weights)},
        {"input_activations",
         encoding.has_activations() ? DescribeActivations(encoding.activations()) : nullptr},
        {"output_activations", nullptr},
        {"format", format}};
  }

  // Sets the strategy, and returns the shape that the scales are stored in.
  static absl::StatusOr<Shape> DescribeBlocks(const v1::Encoding& encoding, DType scale_type,
                                              ordered_json& weights) {
    const Shape shape = wire::ToShape(encoding.tensor().shape());
    Shape block = wire::ToShape(encoding.block_shape());
    for (const int axis : {0, 1}) block[axis] = block[axis] == -1 ? shape[axis] : block[axis];
    Shape counts = {shape[0] / block[0], shape[1] / block[1]};
    if (encoding.format() == v1::NUMBER_FORMAT_FP4_E2M1) {
      const bool nvfp4 = scale_type == DType::kF8E4M3 && block == Shape{1, 16};
      if (!nvfp4 && (scale_type != DType::kF8E8M0 || block != Shape{1, 32})) {
        return Invalid(
            "has FP4 only as NVFP4 (groups of 16) and MXFP4 (groups of 32); use those presets as "
            "they are, or write raw");
      }
      weights.update({{"strategy", nvfp4 ? "tensor_group" : "group"},
                      {"group_size", block[1]},
                      {"scale_dtype", nvfp4 ? "torch.float8_e4m3fn" : "torch.uint8"}});
      return counts;
    }
    if (scale_type != wire::FromProto(encoding.tensor().dtype())) {
      return Invalid("keeps scales in the weight's type; remove scale_type, or write raw");
    }
    // A group or a tile may happen to span a layer, which must not change its scheme.
    if (encoding.block_shape(0) == -1 && encoding.block_shape(1) == -1) {
      weights["strategy"] = "tensor";
      return Shape{1};
    }
    if (block[0] == 1 && encoding.block_shape(1) == -1) {
      weights["strategy"] = "channel";
    } else if (block[0] == 1) {
      weights.update({{"strategy", "group"}, {"group_size", block[1]}});
    } else {
      weights.update({{"strategy", "block"}, {"block_structure", block}});
    }
    return counts;
  }

  static ordered_json DescribeActivations(const v1::Activations& activations) {
    const bool is_static = activations.scales() == v1::Activations::SCALES_TENSOR;
    const bool grouped = activations.scales() == v1::Activations::SCALES_GROUP;
    ordered_json json = {{"num_bits", 8},
                         {"type", activations.format() == v1::NUMBER_FORMAT_INT ? "int" : "float"},
                         {"symmetric", true},
                         {"dynamic", !is_static},
                         {"strategy", is_static ? "tensor"
                                      : grouped ? "group"
                                                : "token"}};
    if (grouped) json["group_size"] = activations.group_size();
    return json;
  }

  // What the format allows, but transformers 5 gets wrong.
  void WarnOfLoaders(const v1::Encoding& encoding, const ordered_json& scheme) {
    const auto warn = [&](const char* text) {
      if (std::ranges::count(layout_.warnings, text) == 0) layout_.warnings.emplace_back(text);
    };
    const ordered_json& format = scheme["format"];
    const bool plain_fp8 = format == "float-quantized" &&
                           scheme["weights"]["strategy"] == "channel" &&
                           encoding.activations().scales() != v1::Activations::SCALES_TENSOR;
    if (absl::StrContains(encoding.tensor().layer(), ".experts.") && !plain_fp8 &&
        format != "pack-quantized" && format != "mxfp4-pack-quantized") {
      warn(
          "transformers 5 cannot load experts in this scheme, and loads NVFP4 ones with wrong "
          "weights; for it, use fp8, w4a16 or mxfp4");
    }
    if (encoding.format() == v1::NUMBER_FORMAT_FP4_E2M1 &&
        encoding.tensor().dtype() != v1::DATA_TYPE_BF16) {
      warn("transformers unpacks FP4 to BF16 only; load this model with dtype=torch.bfloat16");
    }
  }

  void CheckFused() {
    for (const auto& [layer, scheme] : schemes_) {
      for (const std::string& other :
           FusedWith(layer, [&](const std::string& name) { return schemes_.contains(name); })) {
        if (schemes_.at(other) == scheme) continue;
        faults_
            ["is loaded by vLLM with q, k and v fused, and gate and up; give these the rule of "
             "their partners"]
                .push_back(Quote(other));
      }
    }
  }

  ordered_json Config() const {
    std::vector<const ordered_json*> groups;
    std::vector<std::vector<std::string>> targets;
    std::vector<std::string> ignored;
    // What follows each dot of each name.
    std::unordered_set<std::string_view> endings;
    for (const auto& [layer, scheme] : schemes_) {
      for (size_t dot = layer.find('.'); dot != std::string::npos; dot = layer.find('.', dot + 1)) {
        endings.insert(std::string_view(layer).substr(dot + 1));
      }
    }
    for (const auto& [layer, scheme] : schemes_) {
      const size_t index = std::ranges::find(groups, scheme) - groups.begin();
      if (index == groups.size() && scheme != nullptr) groups.push_back(scheme);
      targets.resize(groups.size());
      if (scheme != nullptr && distinct_.size() == 1) continue;
      std::vector<std::string>& names = scheme == nullptr ? ignored : targets[index];
      // A loader may put a prefix before the checkpoint's names, as transformers does for a
      // base model's. It also finds the scheme of fused experts only by a pattern.
      const bool ambiguous = endings.contains(layer);
      const bool expert = absl::StrContains(layer, ".experts.");
      if (!expert) names.push_back(layer);
      if (expert || !ambiguous) {
        names.push_back(
            absl::StrCat(ambiguous ? "re:" : "re:(.*\\.)?", RE2::QuoteMeta(layer), "$"));
      }
    }
    ordered_json config = {{"quant_method", "compressed-tensors"},
                           {"format", groups[0]->at("format")},
                           {"quantization_status", "compressed"}};
    for (size_t i = 0; i < groups.size(); ++i) {
      if (groups[i]->at("format") != groups[0]->at("format")) config["format"] = "mixed-precision";
      ordered_json& group = config["config_groups"]["group_" + std::to_string(i)] = *groups[i];
      group["targets"] = groups.size() == 1 ? std::vector<std::string>{"Linear"} : targets[i];
    }
    config["ignore"] = ignored;
    return config;
  }

  const ModelSink::Manifest& manifest_;
  std::map<std::string, size_t> left_;
  std::deque<ordered_json> distinct_;
  std::map<std::string, const ordered_json*> schemes_;  // Null for a matrix that is not quantized.
  std::map<std::string, std::vector<std::string>> faults_;
  CompressedLayout layout_;
};

bool HasScalePerTensor(const v1::Rule& rule) {
  const v1::PerBlock& method = rule.method().per_block();
  return method.scale_type() == v1::PerBlock::SCALE_TYPE_FP8_E4M3 ||
         std::ranges::count(method.block_shape(), -1) == 2 ||
         rule.activations().scales() == v1::Activations::SCALES_TENSOR;
}

absl::Status AdaptRule(v1::Rule& rule) {
  if (rule.method().has_keep() || rule.method().kind_case() == v1::Method::KIND_NOT_SET)
    return absl::OkStatus();
  const v1::PerBlock& given = rule.method().per_block();
  const int64_t middle = int64_t{given.has_quant_min() ? given.quant_min() : -7} +
                         (given.has_quant_max() ? given.quant_max() : 7);
  if (!rule.method().has_per_block() || given.scale_bits() > 0 || given.asymmetric() ||
      (middle + 1) / 2 != 0) {
    return Invalid(
        "the rule for %s does not fit compressed-tensors, which holds symmetric per_block without "
        "LPBQ; use a "
        "preset such as w8a8, fp8 or w4a16, or end the output in .safetensors for the raw format",
        Quote(rule.match()));
  }
  if (given.scale_type() == v1::PerBlock::SCALE_TYPE_UNSPECIFIED) {
    rule.mutable_method()->mutable_per_block()->set_scale_type(v1::PerBlock::SCALE_TYPE_WEIGHT);
  }
  for (v1::Transform& transform : *rule.mutable_transforms()) {
    if (transform.has_smooth()) transform.mutable_smooth()->set_only_folded(true);
    if (transform.has_awq()) transform.mutable_awq()->set_only_folded(true);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<std::string>> AdaptToCompressedTensors(const Model& model,
                                                                  v1::Recipe& recipe,
                                                                  std::vector<v1::Unit>& units) {
  for (v1::Rule& rule : *recipe.mutable_rules()) RETURN_IF_ERROR(AdaptRule(rule));
  std::map<std::string, size_t> unit_of;
  for (size_t i = 0; i < units.size(); ++i) {
    for (const v1::Consumer& consumer : units[i].consumers()) unit_of[consumer.layer()] = i;
  }
  const auto exists = [&](const std::string& layer) {
    return model.tensors.contains(layer + ".weight");
  };
  const bool shares_scales = std::ranges::any_of(recipe.rules(), HasScalePerTensor);
  std::vector<std::string> warnings;
  for (const auto& [name, tensor] : model.tensors) {
    if (!name.ends_with(".weight")) continue;
    const std::vector<std::string> fused = FusedWith(name.substr(0, name.rfind('.')), exists);
    v1::Unit unplaced;
    std::set<size_t> owners;
    for (const std::string& layer : fused) {
      if (!unit_of.contains(layer)) unplaced.add_consumers()->set_layer(layer);
      owners.insert(unit_of.contains(layer) ? unit_of[layer] : SIZE_MAX);
    }
    if (unplaced.consumers_size() > 1) units.push_back(unplaced);
    if (owners.size() > 1 && shares_scales && warnings.empty()) {
      warnings.push_back(
          absl::StrCat(LayerLabel(fused[0]),
                       " is not in one unit with the layers that vLLM may fuse it with, so their "
                       "scales differ, and vLLM would then load wrong weights"));
    }
  }
  return warnings;
}

absl::StatusOr<CompressedLayout> LayOutCompressedTensors(
    const ModelSink::Manifest& manifest, const std::vector<std::string>& tied_layers) {
  if (manifest.encodings.empty()) return Invalid("nothing is quantized; write a .safetensors file");
  return Translator(manifest).Run(tied_layers);
}

}  // namespace quantd::formats
