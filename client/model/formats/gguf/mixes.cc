#include "client/model/formats/gguf/mixes.h"

#include <re2/re2.h>

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/io/json.h"
#include "client/model/formats/gguf/source.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/units.h"
#include "proto/wire.h"

namespace quantd::formats::gguf {
namespace {

enum class Role : uint8_t { kHead, kKeys, kValues, kAttentionOutput, kDown, kOther };

// All that a tensor's type depends on, besides its width.
struct Place {
  Role role = Role::kOther;
  bool is_expert = false;
  int64_t index = 0;  // Among the model's tensors of that role,
  int64_t count = 0;  // of which there are so many.
  int64_t heads_per_key = 1;
  bool has_eight_experts = false;
  bool is_70b = false;
  bool has_importance = false;
};

bool Always(const Place& /*place*/) { return true; }
bool FirstTwo(const Place& place) { return place.index < 2; }
bool FirstFour(const Place& place) { return place.index < 4; }
bool FirstSixteenth(const Place& place) { return place.index < place.count / 16; }
bool FirstEighth(const Place& place) { return place.index < place.count / 8; }
bool EarlyWithImportance(const Place& place) { return FirstEighth(place) && place.has_importance; }
bool EarlyWithout(const Place& place) { return FirstEighth(place) && !place.has_importance; }
// The first and last eighths, and every third between them.
bool Favoured(const Place& place) {
  return FirstEighth(place) || place.index >= 7 * place.count / 8 ||
         (place.index - place.count / 8) % 3 == 2;
}
// Then the tensor is small beside the queries', and more bits cost little.
bool SharesKeys(const Place& place) { return place.heads_per_key >= 4; }
bool EightExperts(const Place& place) { return place.has_eight_experts; }

struct Upgrade {
  Role role;
  bool (*applies)(const Place& place);
  const char* codec;
};

struct Mix {
  const char* name;
  uint32_t file_type;
  const char* base;
  std::vector<Upgrade> upgrades = {};  // The first that applies counts.
  const char* experts = nullptr;       // If set, they have this, and nothing is upgraded.
};

const std::vector<Mix>& AllMixes() {
  using enum Role;
  static constexpr Upgrade kOutputBesideExperts{kAttentionOutput, EightExperts, "q5_k"};
  // Of those with one base, the first gives its number to a file that has no mix.
  // clang-format off
  static const auto* const mixes = new std::vector<Mix>{
      {"q2_k", 10, "q2_k", {{kValues, SharesKeys, "q4_k"}, {kValues, Always, "q3_k"},
                            {kDown, Always, "q3_k"},
                            kOutputBesideExperts, {kAttentionOutput, Always, "q3_k"}}},
      {"q3_k_s", 11, "q3_k", {kOutputBesideExperts}},
      {"q3_k_m", 12, "q3_k", {{kValues, FirstTwo, "q5_k"}, {kValues, Always, "q4_k"},
                              {kDown, FirstSixteenth, "q5_k"}, {kDown, Always, "q4_k"},
                              kOutputBesideExperts, {kAttentionOutput, Always, "q4_k"}}},
      {"q3_k_l", 13, "q3_k", {{kValues, Always, "q5_k"}, {kDown, Always, "q5_k"},
                              {kAttentionOutput, EightExperts, "q3_k"},
                              {kAttentionOutput, Always, "q5_k"}}},
      {"iq4_xs", 30, "iq4_xs", {{kValues, SharesKeys, "q5_k"}, {kDown, EarlyWithout, "q5_k"},
                                kOutputBesideExperts}},
      {"iq4_nl", 25, "iq4_nl", {{kValues, SharesKeys, "q5_k"}, {kDown, EarlyWithout, "q5_k"},
                                kOutputBesideExperts}},
      {"q4_0", 2, "q4_0", {{kDown, EarlyWithImportance, "q4_1"}}},
      {"q4_1", 3, "q4_1"},
      {"q4_k_s", 14, "q4_k", {{kValues, FirstFour, "q5_k"}, {kDown, FirstEighth, "q5_k"},
                              kOutputBesideExperts}},
      {"q4_k_m", 15, "q4_k", {{kValues, Favoured, "q6_k"}, {kDown, Favoured, "q6_k"},
                              kOutputBesideExperts}},
      {"q5_0", 8, "q5_0", {{kDown, EarlyWithImportance, "q5_1"}}},
      {"q5_1", 9, "q5_1"},
      {"q5_k_s", 16, "q5_k"},
      {"q5_k_m", 17, "q5_k", {{kValues, Favoured, "q6_k"}, {kDown, Favoured, "q6_k"}}},
      {"q6_k", 18, "q6_k"},
      {"q8_0", 7, "q8_0"},
      {"mxfp4_moe", 38, "q8_0", {}, "mxfp4"},
  };
  // clang-format on
  return *mixes;
}

// For rows that the first's blocks do not divide. The second's have 32 values.
constexpr std::pair<absl::string_view, const char*> kFallbacks[] = {
    {"q2_k", "q4_0"}, {"q3_k", "q4_0"}, {"q4_k", "q5_0"},
    {"q5_k", "q5_1"}, {"q6_k", "q8_0"}, {"iq4_xs", "iq4_nl"}};

// Layers that llama.cpp leaves in float, since they are small and delicate, or since it does not
// multiply by them. Each is a part of a name, in one architecture or with "" in all.
constexpr std::pair<absl::string_view, const char*> kKept[] = {
    {"",
     R"(_norm$|ffn_gate_inp$|ffn_gate_tid2eid$|engram_gate$|altup|laurel|per_layer_model_proj)"
     R"(|position_embd|^token_types$|ssm_conv1d|shortconv\.conv$|conv2d_spatial$|conv_dw)"
     R"(|^a\.conv1d\.|^a\.gen\.wav\.quant\.|a\.rvq\.codebook|mm\.a\.code_embd|indexer\.[kq]_proj$)"
     R"(|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)$|attn_rel_b$)"
     R"(|sam\.(pos_embd|neck\.|net_)|\.rel_pos|\.patch_(embd|merger))"},
    {"glm5-next", R"(hc_|indexer(\.attn_q_b|\.attn_k|\.proj|_compressor_(gate|ape)))"
                  R"(|(ssm_[fg]_[ab]|ssm_beta|attn_kv_a_mqa|attn_[kv]_b)$)"},
    {"inkling2", R"((_conv|_clip|_res_query|attn_rel_bias)$|\.loop_)"},
    {"inkling2_loop", R"((_conv|_clip|_res_query|attn_rel_bias)$|\.loop_)"},
    {"kimi-k31", R"(indexer\.(attn_q_b|attn_k|proj))"},
    {"limite", "attn_(ve_)?gate$|mudd_"},
    {"metis16", "^depth_mem_|^cont_|stream_embd|attn_pass_lora|ffn_exp_embd|hc_"},
    {"vllm-decision2", R"(^decision\.)"},
    {"xing4_0", "hc_"},
    {"zaya1", "ffn_router_|cca_conv_grp"},
};

std::string KeptIn(const std::string& architecture) {
  std::vector<std::string> patterns;
  for (const auto& [name, pattern] : kKept) {
    if (name.empty() || name == architecture) patterns.emplace_back(pattern);
  }
  return absl::StrJoin(patterns, "|");
}

absl::StatusOr<const Mix*> MixNamed(const std::string& name) {
  std::vector<std::string> names;
  for (const Mix& mix : AllMixes()) {
    if (SameName(mix.name, name)) return &mix;
    names.emplace_back(mix.name);
  }
  return Invalid("there is no gguf_mix %s; %s", Quote(name), Suggest(name, names));
}

std::string LayerOf(const std::string& name) {
  return wire::HeaderNamed(name, DType::kF32, {}).layer();
}

Role RoleOf(const std::string& layer, bool has_head) {
  const auto ends = [&](const char* ending) { return absl::EndsWith(layer, ending); };
  const bool is_embedding = layer == "token_embd" || layer == "per_layer_token_embd";
  if (layer == "output" || (is_embedding && !has_head)) return Role::kHead;
  if (ends("attn_v") || ends("attn_qkv") || ends("attn_qkv_gate") || ends("attn_kv_b"))
    return Role::kValues;
  if (ends("attn_k")) return Role::kKeys;
  if (ends("attn_output")) return Role::kAttentionOutput;
  return absl::StrContains(layer, "ffn_down") ? Role::kDown : Role::kOther;
}

// For each of the source's tensors.
std::vector<Place> PlacesIn(const Source& source, const std::string& architecture) {
  const auto number = [&](const char* key, int64_t otherwise) {
    return source.keys.Integer(absl::StrCat(architecture, ".", key)).value_or(otherwise);
  };
  const int64_t blocks = std::clamp<int64_t>(number("block_count", 0), 0, INT32_MAX);
  const int64_t heads = number("attention.head_count", 0);
  const int64_t key_heads = number("attention.head_count_kv", heads);
  const bool is_like_llama = architecture == "llama" || architecture == "qwen2";
  const Place of_model{.heads_per_key = key_heads > 0 ? heads / key_heads : 0,
                       .has_eight_experts = number("expert_count", 0) == 8,
                       .is_70b = is_like_llama && blocks == 80 && heads != key_heads};
  const bool has_head = std::ranges::count(source.tensors, "output.weight", &TensorInfo::name) > 0;

  const RE2 in_block(R"(blk\.(\d{1,9})\.)");
  std::vector<Place> places;
  std::vector<size_t> values;
  for (const TensorInfo& tensor : source.tensors) {
    Place& place = places.emplace_back(of_model);
    place.role = RoleOf(LayerOf(tensor.name), has_head);
    place.is_expert = absl::StrContains(tensor.name, "exps.");
    place.count = blocks;
    RE2::PartialMatch(tensor.name, in_block, &place.index);
    if (place.role == Role::kValues && absl::EndsWith(tensor.name, ".weight"))
      values.push_back(places.size() - 1);
  }
  // Not every block need have attention.
  std::ranges::stable_sort(values, {}, [&](size_t each) { return places[each].index; });
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    places[values[i]].index = i;
    places[values[i]].count = std::ssize(values);
  }
  return places;
}

bool Divides(absl::string_view codec, int64_t width) {
  const std::optional<Type> type = Type::OfCodec(codec);
  return type && width % type->codec->values == 0;
}

absl::string_view WantedCodec(const Mix& mix, const Place& place, int64_t width) {
  const absl::string_view base = mix.base;
  if (mix.experts != nullptr) return place.is_expert ? mix.experts : base;
  if (place.role == Role::kHead) return base != "q8_0" && Divides(base, width) ? "q6_k" : "q8_0";
  if (place.has_eight_experts && (place.role == Role::kKeys || place.role == Role::kValues))
    return "q8_0";
  const auto upgrade = std::ranges::find_if(mix.upgrades, [&](const Upgrade& each) {
    return each.role == place.role && each.applies(place);
  });
  const absl::string_view codec = upgrade != mix.upgrades.end() ? upgrade->codec : base;
  const bool is_coarse = codec == "q3_k" || codec == "q4_k";
  return place.is_70b && place.role == Role::kValues && is_coarse ? "q5_k" : codec;
}

// Empty if there is none.
absl::string_view FittingCodec(absl::string_view wanted, int64_t width) {
  if (Divides(wanted, width)) return wanted;
  for (const auto& [codec, fallback] : kFallbacks) {
    if (codec == wanted && Divides(fallback, width)) return fallback;
  }
  return "";
}

class Mixer {
 public:
  Mixer(const std::string& architecture, Selection& selection)
      : kept_(KeptIn(architecture)), selection_(selection) {}

  absl::Status Add(const TensorInfo& tensor, Place place, bool has_imatrix) {
    for (const std::string& name : NamesOf(tensor)) {
      const std::string layer = LayerOf(name);
      const auto rule = selection_.rules.find(layer);
      if (name != layer + ".weight" || rule == selection_.rules.end() ||
          rule->second->gguf_mix().empty())
        continue;
      ASSIGN_OR_RETURN(const Mix* mix, MixNamed(rule->second->gguf_mix()));
      const v1::PerBlock& method = rule->second->method().per_block();
      place.has_importance = has_imatrix || method.scale_fit() == v1::PerBlock::SCALE_FIT_SEARCH;
      const int64_t width = tensor.shape.empty() ? 1 : tensor.shape.back();
      const absl::string_view wanted = WantedCodec(*mix, place, width);
      const absl::string_view codec = FittingCodec(wanted, width);
      const bool is_kept =
          ElementCount(tensor.shape) <= width || RE2::PartialMatch(LayerOf(tensor.name), kept_);
      if (is_kept || codec.empty()) {
        selection_.reasons[layer] =
            is_kept ? "llama.cpp leaves it in float" : "its rows do not fill blocks of 32";
        selection_.rules.erase(rule);
        continue;
      }
      if (codec != wanted) fallbacks_[{wanted, codec}].push_back(layer);
      // The head may be the embedding too, which a fold would change.
      rule->second = RuleFor(rule->second, codec, /*smooths=*/place.role != Role::kHead);
    }
    return absl::OkStatus();
  }

  std::vector<std::string> Warnings() const {
    std::vector<std::string> warnings;
    warnings.reserve(fallbacks_.size());
    for (const auto& [codecs, layers] : fallbacks_) {
      warnings.push_back(absl::StrCat(
          codecs.second, " takes the place of ", codecs.first, " in ",
          Counted(std::ssize(layers), "layer"), " whose rows do not fill blocks of 256, such as ",
          Quote(layers[0]), "; llama.cpp does the same, and the file is larger for it"));
    }
    return warnings;
  }

 private:
  using Rule = std::shared_ptr<const v1::Rule>;

  // Layers that get the same rule share it.
  Rule RuleFor(const Rule& given, absl::string_view codec, bool smooths) {
    Rule& known = rules_[{given, codec, smooths && !given->transforms().empty()}];
    if (known != nullptr) return known;
    v1::Rule rule = *given;
    rule.clear_gguf_mix();
    rule.mutable_method()->mutable_per_block()->set_codec(std::string(codec));
    if (!smooths) rule.clear_transforms();
    return known = std::make_shared<const v1::Rule>(std::move(rule));
  }

  const RE2 kept_;
  Selection& selection_;
  std::map<std::tuple<Rule, absl::string_view, bool>, Rule> rules_;
  std::map<std::pair<absl::string_view, absl::string_view>, std::vector<std::string>> fallbacks_;
};

}  // namespace

std::vector<MixName> Mixes() {
  std::vector<MixName> names;
  for (const Mix& mix : AllMixes()) names.push_back({mix.name, mix.base});
  return names;
}

absl::StatusOr<std::vector<std::string>> ApplyMixes(const Model& model, Selection& selection) {
  const auto first_mixed = [&] {
    return std::ranges::find_if(selection.rules,
                                [](const auto& each) { return !each.second->gguf_mix().empty(); });
  };
  if (first_mixed() == selection.rules.end()) return std::vector<std::string>();
  const std::string label = "the mix " + Quote(first_mixed()->second->gguf_mix());
  ASSIGN_OR_RETURN(const Source source, SourceOf(model.files, label));
  const std::string architecture = source.keys.Text(kArchitectureKey).value_or("");
  const bool has_imatrix = std::ranges::any_of(model.tensors, [](const auto& each) {
    return absl::EndsWith(each.first, wire::kInputSquaresRole);
  });
  const std::vector<Place> places = PlacesIn(source, architecture);
  Mixer mixer(architecture, selection);
  for (size_t i = 0; i < places.size(); ++i)
    RETURN_IF_ERROR(mixer.Add(source.tensors[i], places[i], has_imatrix));
  if (first_mixed() == selection.rules.end()) return mixer.Warnings();
  return Invalid("%s has no weight in the GGUF file for %s to take; give the rule a min_rank of 2",
                 LayerLabel(first_mixed()->first), label);
}

uint32_t FileType(const std::string& mix, const Type& usual) {
  if (usual.codec == nullptr)
    return usual.dtype == DType::kBF16 ? 32 : usual.dtype == DType::kF16 ? 1 : 0;
  if (const auto named = MixNamed(mix); named.ok()) return (*named)->file_type;
  const absl::string_view codec = usual.codec->name;
  const auto like = std::ranges::find_if(AllMixes(), [&](const Mix& each) {
    return codec == (each.experts != nullptr ? each.experts : each.base);
  });
  return like->file_type;
}

}  // namespace quantd::formats::gguf
