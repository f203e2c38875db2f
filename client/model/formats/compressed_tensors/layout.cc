#include "client/model/formats/compressed_tensors/layout.h"

#include <algorithm>
#include <deque>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/model/formats/compressed_tensors/runtimes.h"
#include "client/model/formats/compressed_tensors/schemes.h"
#include "client/model/formats/compressed_tensors/targets.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/scheme.h"
#include "proto/wire.h"

namespace quantd::formats {
namespace {

using nlohmann::ordered_json;

// It matches nothing, but transformers takes it for the experts' group. Its name comes first.
ordered_json GroupOfNoExperts() {
  return {{"targets", {"re:.*selects_how_experts_load$"}},
          {"weights",
           {{"num_bits", 8}, {"type", "float"}, {"symmetric", true}, {"strategy", "channel"}}},
          {"format", "float-quantized"}};
}

ordered_json Fp8KvCache() {
  return {{"num_bits", 8},
          {"type", "float"},
          {"symmetric", true},
          {"dynamic", false},
          {"strategy", "tensor"}};
}

class Translator {
 public:
  Translator(const Inventory& inventory, const Architecture& architecture)
      : tensors_(inventory.tensors), encodings_(inventory.encodings), architecture_(architecture) {
    for (size_t i = 0; i < tensors_.size(); ++i) left_[tensors_.name(i)] = i;
  }

  absl::StatusOr<CompressedLayout> Run(const std::vector<std::string>& tied_layers) {
    std::map<std::string, std::vector<std::string>> faults;
    for (size_t i = 0; i < encodings_.size(); ++i) {
      const absl::string_view layer = encodings_.layer(i);
      const absl::StatusOr<ordered_json> scheme = AddLayer(encodings_[i]);
      if (!scheme.ok()) {
        faults[std::string(scheme.status().message())].push_back(Quote(layer));
        continue;
      }
      const auto known = std::ranges::find(schemes_, *scheme);
      quantized_[layer] = {&encodings_.form(i),
                           known != schemes_.end() ? &*known : &schemes_.emplace_back(*scheme)};
    }
    std::vector<std::string> lines;
    lines.reserve(faults.size());
    for (const auto& [why, layers] : faults) {
      lines.push_back(absl::StrCat("compressed-tensors ", why, ": ", Listed(layers)));
    }
    if (!lines.empty()) return absl::InvalidArgumentError(Listed(lines, "\n"));

    for (const auto& [name, index] : left_) AddFloat(index);
    NameSet matrices = floats_;
    for (const auto& [layer, quantized] : quantized_) matrices.insert(layer);
    ASSIGN_OR_RETURN(Verdicts verdicts, JudgeRuntimes(architecture_, quantized_, float_weights_,
                                                      FusedSets(architecture_, matrices)));
    layout_.runtimes = std::move(verdicts.runtimes);
    layout_.warnings = std::move(verdicts.warnings);
    // vLLM gives every language model a head of this name, even if it is tied.
    if (!quantized_.contains("lm_head")) floats_.insert("lm_head");
    floats_.insert(tied_layers.begin(), tied_layers.end());
    layout_.config = Config();
    if (HasKvScales()) layout_.config["kv_cache_scheme"] = Fp8KvCache();
    if (verdicts.unpack_on_loading) layout_.config["dequantize"] = true;
    if (verdicts.needs_fp8_experts)
      layout_.config["config_groups"]["for_transformers"] = GroupOfNoExperts();
    return std::move(layout_);
  }

 private:
  void AddFloat(size_t index) {
    const std::string name(tensors_.name(index));
    const v1::TensorHeader header = tensors_[index];
    layout_.tensors.Add(header, index);
    if (header.role() == "weight") float_weights_.insert(tensors_.layer(index));
    if (header.role() == "weight" && header.shape_size() == 2) {
      floats_.insert(tensors_.layer(index));
      has_strangers_ |= architecture_.HeldAs(header.layer()) == Held::kUnknown &&
                        architecture_.TowerOf(header.layer()).empty();
    }
    if (header.shape_size() != 3) return;
    // vLLM asks for the scheme of a stack by the names of its matrices.
    const std::optional<Stack> stack = architecture_.StackOf(name);
    if (stack) names_.KeepIn(floats_, absl::StrCat(stack->experts, ".0.", stack->parts[0]));
    has_strangers_ |=
        !stack && header.role() != "weight" && name.find("expert") != std::string::npos;
  }

  bool HasKvScales() const {
    return std::ranges::any_of(left_, [&](const auto& each) {
      const v1::TensorHeader& header = tensors_.form(each.second);
      return header.role() == "k_scale" && wire::ToShape(header.shape()) == Shape{1} &&
             left_.contains(absl::StrCat(tensors_.layer(each.second), ".v_scale"));
    });
  }

  // Removes the layer's tensor of that role from those left to store.
  std::optional<size_t> Claim(const std::string& layer, const std::string& role) {
    const auto node = left_.extract(layer + "." + role);
    return node.empty() || role.empty() ? std::nullopt : std::optional(node.mapped());
  }

  DType TypeOf(size_t index) const { return wire::FromProto(tensors_.form(index).dtype()); }

  // Whether it is stored [in, out], as a unit says or its bias shows.
  bool IsTransposed(const v1::Encoding& encoding) const {
    const auto bias = left_.find(encoding.tensor().layer() + ".bias");
    return (encoding.has_input_axis() && encoding.input_axis() == 0) ||
           (bias != left_.end() &&
            ElementCount(wire::ToShape(tensors_.form(bias->second).shape())) !=
                encoding.tensor().shape(0));
  }

  // Returns the layer's entry in `config_groups`, without its targets.
  absl::StatusOr<ordered_json> AddLayer(const v1::Encoding& encoding) {
    const std::string& layer = encoding.tensor().layer();
    const Shape shape = wire::ToShape(encoding.tensor().shape());
    if (encoding.tensor().role() != "weight" || shape.size() != 2 ||
        IsTransposed(encoding) != IsInterleavedExpert(architecture_, layer)) {
      return Invalid(
          "holds only Linear weights stored [out, in], not Conv1D or convolutions; write the raw "
          "format, or keep these layers out of the recipe");
    }
    const std::optional<size_t> codes = Claim(layer, encoding.codes_role());
    const std::optional<size_t> scales = Claim(layer, encoding.scales_role());
    const std::optional<size_t> zero_points = Claim(layer, encoding.zero_points_role());
    Claim(layer, encoding.input_scale_role());  // All ones, since smoothing was folded or left out.
    if (!codes || !scales) return Invalid("needs codes and scales; use per_block");
    ASSIGN_OR_RETURN(
        const Scheme scheme,
        Within("has other types",
               Scheme::Of(encoding, TypeOf(*codes),
                          zero_points ? std::optional(TypeOf(*zero_points)) : std::nullopt)));
    ASSIGN_OR_RETURN(StoredScheme stored, StoredSchemeOf(encoding, scheme, TypeOf(*scales)));

    const auto store = [&](const char* role, DType dtype, const Shape& sizes, size_t source,
                           std::optional<Packer> packer = {}) {
      layout_.tensors.Add(wire::MakeHeader(layer, role, dtype, sizes), source, {std::move(packer)});
    };
    if (PacksIntoWords(scheme, encoding.has_activations())) {
      const int bits = scheme.dense_bits();
      store("weight_packed", DType::kI32, PackedCodesShape(shape, bits), *codes,
            Packer::OfCodes(bits, scheme.bits()));
      if (zero_points && encoding.per_block().asymmetric()) {
        store("weight_zero_point", DType::kI32, PackedZeroPointsShape(stored.scales, bits),
              *zero_points, Packer::OfZeroPoints(bits, stored.scales));
      }
      const Bytes sizes = std::as_bytes(std::span(shape));
      layout_.tensors.Add(wire::MakeHeader(layer, "weight_shape", DType::kI64, {2}), std::nullopt,
                          {.constant = {sizes.begin(), sizes.end()}});
    } else if (scheme.is_packed()) {
      store("weight_packed", DType::kU8, {shape[0], shape[1] / 2}, *codes);
    } else {
      store("weight", TypeOf(*codes), shape, *codes);
    }
    store("weight_scale", TypeOf(*scales) == DType::kF8E8M0 ? DType::kU8 : TypeOf(*scales),
          stored.scales, *scales);
    if (const auto global = Claim(layer, encoding.global_scale_role()))
      store("weight_global_scale", DType::kF32, {1}, *global);
    if (const auto input = Claim(layer, "activation_scale"))
      store("input_scale", TypeOf(*input), {1}, *input);
    if (const auto global = Claim(layer, "activation_global_scale"))
      store("input_global_scale", DType::kF32, {1}, *global);
    return std::move(stored.group);
  }

  // Whether the layers can be named by their class, which reaches them under any name that a
  // runtime has for them. That takes knowing every Linear layer that must be left out.
  bool CanTargetLinear() const {
    return schemes_.size() == 1 && architecture_.known() && !has_strangers_ &&
           std::ranges::none_of(quantized_, [&](const auto& each) {
             const Held held = architecture_.HeldAs(std::string(each.first));
             return held == Held::kHead || held == Held::kEmbedding;
           });
  }

  // Whether there are quantized embeddings, and all are among those layers.
  bool HasAllEmbeddings(const NameSet& layers) const {
    std::set<bool> are_among;
    for (const auto& [layer, quantized] : quantized_) {
      if (architecture_.HeldAs(std::string(layer)) == Held::kEmbedding)
        are_among.insert(layers.contains(layer));
    }
    return are_among == std::set{true};
  }

  ordered_json Config() const {
    // transformers takes the first group that mentions experts for that of all routed experts.
    std::vector<const ordered_json*> groups;
    for (const bool experts : {true, false}) {
      for (const auto& [layer, quantized] : quantized_) {
        if (ExpertsOf(std::string(layer)).empty() != experts &&
            std::ranges::count(groups, quantized.scheme) == 0)
          groups.push_back(quantized.scheme);
      }
    }
    ordered_json config = {{"quant_method", "compressed-tensors"},
                           {"format", groups[0]->at("format")},
                           {"quantization_status", "compressed"}};
    NameSet all;
    for (size_t i = 0; i < groups.size(); ++i) {
      NameSet members, others = floats_;
      for (const auto& [layer, quantized] : quantized_)
        (quantized.scheme == groups[i] ? members : others).insert(layer);
      if (groups[i]->at("format") != groups[0]->at("format")) config["format"] = "mixed-precision";
      ordered_json& group = config["config_groups"]["group_" + std::to_string(i)] = *groups[i];
      group["targets"] = CanTargetLinear() ? std::vector<std::string>{"Linear"}
                                           : TargetsFor(architecture_, members, others);
      // vLLM gives most embeddings no name, and so finds their scheme only by their class.
      if (HasAllEmbeddings(members)) group["targets"].push_back("Embedding");
      all.merge(members);
    }
    config["ignore"] = IgnoreListFor(architecture_, floats_, all);
    return config;
  }

  const HeaderTable& tensors_;
  const EncodingTable& encodings_;
  const Architecture& architecture_;
  NameStore names_;  // Those that the inventory lacks.
  absl::btree_map<absl::string_view, size_t> left_;
  std::deque<ordered_json> schemes_;  // Each once.
  QuantizedLayers quantized_;
  NameSet floats_;              // The layers that are not.
  bool has_strangers_ = false;  // Whether the architecture lacks some of those.
  NameSet float_weights_;       // The layers with a float weight of any shape.
  CompressedLayout layout_;
};

}  // namespace

bool IsInterleavedExpert(const Architecture& architecture, const std::string& layer) {
  const std::string experts = ExpertsOf(layer);
  const std::optional<Stack> stack =
      experts.empty() ? std::nullopt : architecture.SavedStackOf(experts);
  return stack && stack->interleaved();
}

absl::StatusOr<CompressedLayout> LayOutCompressedTensors(
    const Inventory& inventory, const Architecture& architecture,
    const std::vector<std::string>& tied_layers) {
  if (inventory.encodings.empty())
    return Invalid("nothing is quantized; write a .safetensors file");
  return Translator(inventory, architecture).Run(tied_layers);
}

}  // namespace quantd::formats
