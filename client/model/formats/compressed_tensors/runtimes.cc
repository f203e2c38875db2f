#include "client/model/formats/compressed_tensors/runtimes.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/model/formats/compressed_tensors/packing.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"

namespace quantd::formats {
namespace {

using nlohmann::ordered_json;

enum Runtime : uint8_t { kTransformers, kVllm, kSglang };
constexpr const char* kRuntimeNames[] = {"transformers", "vLLM", "SGLang"};

enum Takes : uint8_t { kNothing, kLinear, kExpertsToo };

struct Row {
  // "weights/inputs": the weights' type and strategy, and the inputs' strategy or else any "zero
  // points". Integers that are packed into words are "int", whatever their width.
  const char* scheme;
  const char* name;
  std::array<Takes, 3> takes;  // By runtime.
  const char* on_gpus = "";    // How vLLM and SGLang then run it.
};

constexpr const char* kFp8Needs =
    "FP8 products need compute capability 8.9; older GPUs use only the weights";

constexpr const char* kNeedsBlackwell =
    "its products need compute capability 10; older GPUs use only the weights";

// The first two columns are what scripts/test and `scripts/test vllm` find. SGLang's is read from
// the source of its release 1.0.1. Any other scheme loads in transformers alone, as Linear layers.
constexpr Row kRows[] = {
    {"int8 channel/token", "INT8 with inputs by token", {kExpertsToo, kExpertsToo, kLinear}},
    {"int8 tensor/token", "INT8 by tensor with inputs by token", {kLinear, kLinear, kLinear}},
    {"int8 channel/tensor", "INT8 with static input scales", {kLinear, kLinear, kLinear}},
    {"int8 tensor/tensor", "INT8 with static input scales", {kLinear, kLinear, kLinear}},
    {"float8 channel/token",
     "FP8 with inputs by token",
     {kExpertsToo, kExpertsToo, kExpertsToo},
     kFp8Needs},
    {"float8 tensor/tensor",
     "FP8 with static input scales",
     {kExpertsToo, kExpertsToo, kExpertsToo},
     kFp8Needs},
    {"float8 tensor/token",
     "FP8 by tensor with inputs by token",
     {kExpertsToo, kLinear, kLinear},
     kFp8Needs},
    {"float8 channel/tensor",
     "FP8 by channel with static input scales",
     {kExpertsToo, kLinear, kLinear},
     kFp8Needs},
    {"float8 block/group", "FP8 in tiles", {kLinear, kExpertsToo, kExpertsToo}, kFp8Needs},
    {"float8 channel/", "FP8 with float inputs", {kExpertsToo, kLinear, kLinear}},
    {"float8 tensor/", "FP8 by tensor with float inputs", {kExpertsToo, kLinear, kLinear}},
    {"float8 block/", "FP8 in tiles with float inputs", {kLinear, kLinear, kLinear}},
    {"int channel/", "integers with float inputs", {kExpertsToo, kExpertsToo, kExpertsToo}},
    {"int group/", "integers with float inputs", {kExpertsToo, kExpertsToo, kExpertsToo}},
    {"int channel/zero points", "integers with zero points", {kLinear, kExpertsToo, kExpertsToo}},
    {"int group/zero points", "integers with zero points", {kLinear, kExpertsToo, kExpertsToo}},
    {"int channel/token", "packed integers with INT8 inputs", {kLinear, kLinear, kNothing}},
    {"int group/token", "packed integers with INT8 inputs", {kLinear, kLinear, kNothing}},
    {"int odd group/",
     "integers in groups other than of 32, 64 or 128",
     {kExpertsToo, kNothing, kNothing}},
    {"float4 tensor_group/", "NVFP4", {kLinear, kExpertsToo, kExpertsToo}},
    {"float4 group/",
     "MXFP4",
     {kExpertsToo, kExpertsToo, kExpertsToo},
     "vLLM also rounds the inputs to MXFP4 on Blackwell, which loses more than the report shows"},
    {"float4 tensor_group/tensor_group",
     "NVFP4",
     {kLinear, kExpertsToo, kExpertsToo},
     kNeedsBlackwell},
    {"float4 group/group",
     "MXFP4 with MXFP4 inputs",
     {kExpertsToo, kExpertsToo, kExpertsToo},
     kNeedsBlackwell},
    {"mxfp8 group/group", "MXFP8", {kLinear, kExpertsToo, kLinear}, kNeedsBlackwell},
    {"mxfp8 group/",
     "MXFP8",
     {kLinear, kExpertsToo, kLinear},
     "vLLM also rounds the inputs to MXFP8 on Blackwell"},
};
constexpr Row kOtherSchemes = {"", "this scheme of groups or tiles", {kLinear, kNothing, kNothing}};

const Row& RowOf(const ordered_json& scheme) {
  const ordered_json& weights = scheme.at("weights");
  const ordered_json& inputs = scheme.at("input_activations");
  std::string type = weights.at("type"), strategy = weights.at("strategy");
  if (scheme.at("format") == "mxfp8-quantized") {
    type = "mxfp8";
  } else if (scheme.at("format") != "pack-quantized") {
    absl::StrAppend(&type, weights.at("num_bits").get<int>());
  }
  if (const int64_t size = weights.value("group_size", int64_t{0});
      type == "int" && size != 0 && size != 32 && size != 64 && size != 128) {
    strategy = "odd group";
  }
  const bool usual_tiles = !weights.contains("block_structure") ||
                           (weights.at("block_structure") == Shape{128, 128} &&
                            (inputs.is_null() || inputs.value("group_size", int64_t{128}) == 128));
  const std::string besides = !inputs.is_null() ? inputs.at("strategy").get<std::string>()
                              : weights.at("symmetric").get<bool>() ? ""
                                                                    : "zero points";
  const std::string key = absl::StrCat(type, " ", strategy, "/", besides);
  const auto* row = std::ranges::find(kRows, key, &Row::scheme);
  return row != std::end(kRows) && usual_tiles ? *row : kOtherSchemes;
}

bool IsFp8(const ordered_json& scheme) {
  return scheme.at("weights").at("type") == "float" && scheme.at("weights").at("num_bits") == 8;
}

bool HasZeroPointsInPartOfAWord(const QuantizedLayer& layer) {
  const int bits = layer.scheme->at("weights").at("num_bits");
  return layer.encoding->per_block().asymmetric() &&
         !FillWholeWords(layer.encoding->tensor().shape(0), bits);
}

class Judge {
 public:
  explicit Judge(const Architecture& architecture)
      : architecture_(architecture), float_splits_(architecture.splits()) {
    for (const char* name : kRuntimeNames) runtimes_.emplace_back().set_name(name);
    if (architecture.known()) runtimes_[kTransformers].set_loads(true);
    if (architecture.in_vllm()) runtimes_[kVllm].set_loads(true);
  }

  void AddLayer(const std::string& layer, const QuantizedLayer& quantized) {
    const Row& row = RowOf(*quantized.scheme);
    const bool expert = !ExpertsOf(layer).empty();
    const Held held = architecture_.HeldAs(layer);
    for (const Runtime runtime : {kTransformers, kVllm, kSglang}) {
      const bool merged = expert && (runtime != kTransformers || held != Held::kLinear);
      if (row.takes[runtime] < (merged ? kExpertsToo : kLinear))
        Refuse(runtime,
               absl::StrCat("it has no ", merged ? "experts" : "layers", " in ", row.name));
      if (runtime != kTransformers && *row.on_gpus != '\0') Note(runtime, row.on_gpus);
    }
    AddWidthAndSigns(quantized);
    if (held == Held::kEmbedding) AddEmbedding(*quantized.scheme);
    if (expert && held != Held::kLinear) AddMergedExpert(layer, *quantized.scheme);
    if (held == Held::kRouter || architecture_.IsFloatInVllm(layer))
      Refuse(kVllm, "it builds routers and some other layers in float, and a rule names one");

    if (quantized.encoding->block_shape(0) > 1 && architecture_.IsPermutedInVllm(layer))
      Refuse(kVllm, "it reorders the rows of queries and keys, which it cannot do in tiles");
    if (quantized.encoding->per_block().asymmetric() && architecture_.IsPermutedInVllm(layer))
      Refuse(kVllm, "it reorders the rows of queries and keys, but not their zero points");

    const bool fp4 = quantized.encoding->format() == v1::NUMBER_FORMAT_FP4_E2M1;
    if (fp4 && quantized.encoding->tensor().dtype() != v1::DATA_TYPE_BF16)
      Warn(kTransformers, "it unpacks FP4 to BF16 only; load this model with dtype=torch.bfloat16");
    const bool packed = fp4 || quantized.scheme->at("format") == "pack-quantized";
    reads_packed_ |= (packed && architecture_.ReadsWeightOnLoading(layer)) ||
                     architecture_.in_sentence_transformer();
    for (const std::string& name : architecture_.LoaderNames(layer))
      std::erase_if(float_splits_, [&](const std::string& end) { return name.ends_with(end); });
    has_other_than_fp8_ |= !IsFp8(*quantized.scheme);
    has_packed_experts_ |= packed && expert && held == Held::kExpert;
    has_merged_experts_ |= expert && held == Held::kExpert;
    if (!expert) dense_schemes_.insert(quantized.scheme);

    // Ranks divide some layers along their inputs, and each share must hold whole groups.
    const v1::Encoding& encoding = *quantized.encoding;
    if (const int64_t group = encoding.block_shape(1); group > 1) {
      while (encoding.tensor().shape(1) / group % most_ranks_ != 0) most_ranks_ /= 2;
    }
  }

  // transformers passes whatever it converts on loading through the experts' scheme, and only FP8
  // lets a float tensor by.
  void AddFloat(const std::string& layer) {
    const Held held = architecture_.HeldAs(layer);
    const auto is_split = [&](const std::string& end) {
      return std::ranges::any_of(architecture_.LoaderNames(layer),
                                 [&](const std::string& name) { return name.ends_with(end); });
    };
    if (held == Held::kExpert ||
        (held == Held::kConverted && std::ranges::none_of(architecture_.splits(), is_split))) {
      converted_float_ = layer;
    }
  }

  void AddSet(const FusedSet& set, const QuantizedLayers& layers) {
    const auto scheme_of = [&](absl::string_view layer) {
      const auto found = layers.find(layer);
      return found == layers.end() ? nullptr : found->second.scheme;
    };
    for (const absl::string_view layer : set.layers) {
      const auto found = layers.find(layer);
      if (set.kind != FusedSet::Kind::kExperts && layer != set.layers.back() &&
          found != layers.end() && HasZeroPointsInPartOfAWord(found->second)) {
        Refuse(kVllm, "it misplaces the zero points of fused layers, if they fill no whole words");
      }
      if (scheme_of(layer) == scheme_of(set.layers[0])) continue;
      if (set.kind != FusedSet::Kind::kThisModel) {
        unlike_[set.kind == FusedSet::Kind::kExperts].insert(Quote(layer));
      } else if (runtimes_[kVllm].loads() || !runtimes_[kVllm].has_loads()) {
        Refuse(kVllm, absl::StrCat("it fuses ", Quote(layer), " with ", Quote(set.layers[0]),
                                   ", which has another format"));
      }
    }
  }

  absl::StatusOr<Verdicts> Finish() {
    for (const bool experts : {false, true}) {
      if (unlike_[experts].empty()) continue;
      return Invalid("compressed-tensors is loaded %s; give these the rule of their partners: %s",
                     experts ? "with one format for all of a layer's experts"
                             : "by vLLM with q, k and v fused, and gate and up",
                     Listed({unlike_[experts].begin(), unlike_[experts].end()}));
    }
    for (const std::string& name : float_splits_) {
      Refuse(kTransformers, absl::StrCat("it fails on any quantized model whose ", name,
                                         " it might have to cut out of a float weight"));
    }
    if (has_packed_experts_ && !converted_float_.empty()) {
      Refuse(kTransformers,
             absl::StrCat("beside packed experts, it loses float tensors that it joins "
                          "or rearranges, such as ",
                          Quote(converted_float_)));
    }
    if (reads_packed_ && dense_schemes_.size() > 1) {
      Refuse(kTransformers,
             "it must unpack this model's weights on loading, and can then take only one format");
    } else if (reads_packed_) {
      Note(kTransformers,
           "the config has it restore this model's weights on loading, and leave inputs in float");
    }
    for (const Runtime runtime : {kVllm, kSglang}) {
      if (most_ranks_ < kManyRanks)
        Note(runtime, absl::StrCat("its groups divide over up to ",
                                   Counted(most_ranks_, "tensor-parallel rank")));
    }
    Note(kSglang, "quantd has been checked only against its source");
    if (!architecture_.in_vllm()) Note(kVllm, "it has no model of its own for this architecture");
    if (std::ranges::all_of(runtimes_,
                            [](const auto& each) { return each.has_loads() && !each.loads(); })) {
      return Invalid(
          "no runtime would load the output: %s; use a preset such as fp8 or w4a16, leave "
          "those layers in float, or write raw",
          absl::StrJoin(refusals_, "; "));
    }
    const bool converts = has_merged_experts_ || !converted_float_.empty();
    return Verdicts{runtimes_, warnings_, reads_packed_,
                    converts && has_other_than_fp8_ && !has_packed_experts_};
  }

 private:
  static constexpr int64_t kManyRanks = 8;

  void AddWidthAndSigns(const QuantizedLayer& quantized) {
    if (const int bits = quantized.scheme->at("weights").at("num_bits"); bits != 4 && bits != 8) {
      Refuse(kSglang, "it has integers only of 4 and 8 bits");
      Note(kVllm, "widths other than 4 and 8 bits need its Humming kernels");
    } else if (quantized.encoding->per_block().signed_scales()) {
      // Its Marlin kernel for INT8 inputs reads the scales as unsigned integers.
      if (quantized.encoding->has_activations()) {
        Refuse(kVllm, "it misreads negative scales when inputs are INT8");
      } else {
        Note(kVllm, "do not set VLLM_MARLIN_INPUT_DTYPE=int8, which misreads negative scales");
      }
    }
  }

  void AddEmbedding(const ordered_json& scheme) {
    reads_packed_ = true;  // transformers initialises every embedding, by its `weight`.
    Refuse(kSglang, "quantd does not know it to have quantized embeddings");
    const ordered_json& weights = scheme.at("weights");
    if (!architecture_.has_quantized_embedding_in_vllm()) {
      Refuse(kVllm, "it builds this model's embedding in float, and a rule names that");
    } else if (32 % weights.at("num_bits").get<int>() != 0 || weights.at("symmetric") == false) {
      Refuse(kVllm, "it has embeddings only of 2, 4 or 8 bits, without zero points");
    }
  }

  void AddMergedExpert(const std::string& layer, const ordered_json& scheme) {
    if (architecture_.HeldAs(layer) == Held::kUnknown &&
        architecture_.SavedStackOf(ExpertsOf(layer))) {
      Refuse(kTransformers,
             "it takes this model's experts only in float, and would leave them uninitialised; for "
             "it, ignore '.*experts'");
    }
    const ordered_json codes = {scheme.at("format"), scheme.at("weights").at("num_bits")};
    if (expert_codes_.is_null()) expert_codes_ = codes;
    if (expert_codes_ != codes)
      Refuse(kTransformers, "it unpacks the experts of all layers with one number of bits");
  }

  // Returns whether the note is new.
  bool Note(Runtime runtime, const std::string& text) {
    if (std::ranges::count(runtimes_[runtime].notes(), text) > 0) return false;
    runtimes_[runtime].add_notes(text);
    return true;
  }

  void Warn(Runtime runtime, const std::string& text) {
    if (Note(runtime, text)) warnings_.push_back(absl::StrCat(kRuntimeNames[runtime], ": ", text));
  }

  void Refuse(Runtime runtime, const std::string& why) {
    runtimes_[runtime].set_loads(false);
    if (!Note(runtime, why)) return;
    refusals_.push_back(absl::StrCat(kRuntimeNames[runtime], " cannot load it, since ", why));
    if (runtime == kTransformers || (runtime == kVllm && architecture_.in_vllm()))
      warnings_.push_back(
          absl::StrCat(kRuntimeNames[runtime], " cannot load the output, since ", why));
  }

  const Architecture& architecture_;
  std::vector<v1::Runtime> runtimes_;
  std::vector<std::string> warnings_;
  std::vector<std::string> refusals_;
  std::array<std::set<std::string>, 2> unlike_;  // Layers unlike their partners; then experts.
  std::set<const ordered_json*> dense_schemes_;
  ordered_json expert_codes_;
  std::set<std::string> float_splits_;
  std::string converted_float_;  // One such layer.
  bool reads_packed_ = false;
  bool has_other_than_fp8_ = false;
  bool has_merged_experts_ = false;
  bool has_packed_experts_ = false;
  int64_t most_ranks_ = kManyRanks;
};

}  // namespace

absl::StatusOr<Verdicts> JudgeRuntimes(const Architecture& architecture,
                                       const QuantizedLayers& layers, const NameSet& float_layers,
                                       const std::vector<FusedSet>& sets) {
  Judge judge(architecture);
  for (const auto& [name, layer] : layers) judge.AddLayer(std::string(name), layer);
  for (const absl::string_view name : float_layers) judge.AddFloat(std::string(name));
  for (const FusedSet& set : sets) judge.AddSet(set, layers);
  return judge.Finish();
}

}  // namespace quantd::formats
