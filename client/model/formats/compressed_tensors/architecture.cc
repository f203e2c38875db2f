#include "client/model/formats/compressed_tensors/architecture.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "client/io/json.h"
#include "kernels/base/status.h"

namespace quantd::formats {
namespace {

using nlohmann::json;
using Names = std::vector<std::string>;

// A table has a line ["NAME", {facts}] for each model, after one with its loader's release.
// NOLINTBEGIN(clang-diagnostic-overlength-strings)
constexpr char kTransformersTable[] =
#include "transformers_table.inc"
    ;
constexpr char kVllmTable[] =
#include "vllm_table.inc"
    ;
// NOLINTEND(clang-diagnostic-overlength-strings)

constexpr std::pair<const char*, Held> kHeldNames[] = {{"linear", Held::kLinear},
                                                       {"expert", Held::kExpert},
                                                       {"head", Held::kHead},
                                                       {"router", Held::kRouter},
                                                       {"bare_router", Held::kBareRouter},
                                                       {"precise", Held::kPrecise},
                                                       {"tied", Held::kTied},
                                                       {"embedding", Held::kEmbedding},
                                                       {"transposed", Held::kTransposed},
                                                       {"rearranged", Held::kRearranged},
                                                       {"converted", Held::kConverted},
                                                       {"other", Held::kOther},
                                                       {"unused", Held::kUnused}};

// Null if the table lacks the model. Only its line is parsed.
json FactsIn(absl::string_view table, const std::string& model) {
  const size_t start = table.find(absl::StrCat("\n[\"", model, "\",{"));
  if (start == absl::string_view::npos) return nullptr;
  const absl::string_view rest = table.substr(start + 1);
  return json::parse(rest.substr(0, rest.find('\n')))[1];
}

// One field's values, of all the models in the table.
template <class Value>
std::set<Value> OfAllModels(absl::string_view table, const char* field) {
  std::set<Value> values;
  for (const absl::string_view line : absl::StrSplit(table, '\n', absl::SkipEmpty())) {
    if (const json facts = json::parse(line)[1]; facts.is_object())
      values.merge(facts.value(field, std::set<Value>()));
  }
  return values;
}

// A user's configuration may hold anything.
std::string TextAt(const json& config, const char* pointer) {
  const json::json_pointer place(pointer);
  return config.contains(place) && config[place].is_string() ? config[place].get<std::string>()
                                                             : "";
}

// The pattern, with the numbers that `example` has.
std::string Numbered(std::string pattern, const std::string& example) {
  for (const std::string& part : Names(absl::StrSplit(example, '.'))) {
    if (const size_t place = pattern.find('#'); IsNumber(part) && place != std::string::npos)
      pattern.replace(place, 1, part);
  }
  return pattern;
}

// Without what lies between its first part and its block: "a.#.d" for "a.b.c.#.d".
std::string OutlineOf(const std::string& pattern) {
  const size_t block = pattern.find(".#.");
  if (block == std::string::npos) return pattern;
  return pattern.substr(0, pattern.find('.')) + pattern.substr(block);
}

bool IsWithin(const std::string& name, const std::string& module) {
  return name == module || name.starts_with(module + ".");
}

Stack StackFrom(const json& facts) {
  return {facts.at("gate_up"), facts.at("down"),       facts.at("experts"),
          facts.at("parts"),   facts.at("transposed"), facts.at("saved")};
}

}  // namespace

absl::StatusOr<Architecture> Architecture::Of(const json& config, const std::string& described) {
  json given = json::object();
  if (!described.empty()) {
    ASSIGN_OR_RETURN(given, Within("the architecture", ParseJson(described, /*comments=*/false)));
  }
  Architecture architecture;
  try {
    const json own_config = config.is_null() ? given.value("config", json()) : config;
    architecture.type_ = TextAt(own_config, "/model_type");
    if (const json facts = FactsIn(kTransformersTable, architecture.type_); !facts.is_null()) {
      architecture.Add(facts);
      architecture.AddTextModel(facts, TextAt(own_config, "/text_config/model_type"));
    }
    architecture.TieHead(own_config);
    architecture.Add(given);
    architecture.AddVllm(own_config);
    architecture.IndexOutlines();
  } catch (const json::exception& error) {
    return Invalid("the architecture is malformed (%s); leave it out", error.what());
  }
  // The careful choice for an unknown model is to leave what any known one calls a tower.
  if (!architecture.known() && config.is_object() &&
      (config.contains("vision_config") || config.contains("audio_config"))) {
    architecture.towers_ = OfAllModels<std::string>(kTransformersTable, "towers");
    architecture.bases_ = {"model"};
  }
  return architecture;
}

std::string Architecture::TableVersion() {
  const absl::string_view table = kTransformersTable;
  return absl::StrJoin(json::parse(table.substr(0, table.find('\n'))).get<Names>(), " ");
}

// What is added later counts.
void Architecture::Add(const json& facts) {
  const json layers = facts.value("layers", json::object());
  const json renamed = facts.value("renamed", json::object());
  for (const auto& [kind, held] : kHeldNames) {
    for (const std::string& pattern : layers.value(kind, Names())) {
      const Names names = renamed.value(pattern, Names{pattern});
      layers_[pattern] = {held, names};
      const bool in_block = pattern.find('#') != std::string::npos;
      if (held == Held::kHead || held == Held::kTied || held == Held::kRearranged ||
          held == Held::kConverted || (held == Held::kLinear && !in_block)) {
        optional_.insert(names.begin(), names.end());
      }
    }
  }
  bases_.merge(facts.value("base", std::set<std::string>()));
  towers_.merge(facts.value("towers", std::set<std::string>()));
  read_on_loading_.merge(facts.value("initialised", std::set<std::string>()));
  splits_.merge(facts.value("splits", std::set<std::string>()));
  for (const json& stack : facts.value("stacks", json::array()))
    stacks_.push_back(StackFrom(stack));
}

// A multimodal model may hold any language model, and the table has it with only one. This adds
// the layers of the type that the configuration names, under the prefixes that that one's have.
void Architecture::AddTextModel(const json& facts, const std::string& type) {
  const json text_facts = FactsIn(kTransformersTable, type);
  if (text_facts.is_null()) return;
  Architecture text;
  text.Add(text_facts);
  splits_.merge(text.splits_);
  std::set<std::pair<std::string, std::string>> prefixes;  // The checkpoint's, and the loader's.
  for (const std::string& model : facts.value("text_models", Names())) {
    for (const auto& [pattern, layer] : layers_) {
      const std::string& name = layer.loader_names.front();
      const std::string rest = name.substr(std::min(name.size(), model.size() + 1));
      if (IsWithin(name, model) && pattern.ends_with(rest) && text.layers_.contains(rest))
        prefixes.emplace(pattern.substr(0, pattern.size() - rest.size()), model + ".");
    }
  }
  for (const auto& [saved, loaded] : prefixes) {
    for (auto [pattern, layer] : text.layers_) {
      for (std::string& name : layer.loader_names) name.insert(0, loaded);
      layers_.try_emplace(saved + pattern, layer);
    }
    for (const std::string& name : text.read_on_loading_) read_on_loading_.insert(loaded + name);
    for (Stack stack : text.stacks_) {
      for (std::string* name : {&stack.gate_up, &stack.down, &stack.experts})
        name->insert(0, saved);
      stacks_.push_back(stack);
    }
  }
}

// The table has the type's default, which the configuration may change.
void Architecture::TieHead(const json& config) {
  const json::json_pointer option("/tie_word_embeddings");
  if (!config.contains(option) || !config[option].is_boolean()) return;
  for (auto& [pattern, layer] : layers_) {
    if (pattern.ends_with("lm_head") && (layer.held == Held::kHead || layer.held == Held::kTied))
      layer.held = config[option] ? Held::kTied : Held::kHead;
  }
}

void Architecture::AddVllm(const json& config) {
  const json facts = FactsIn(kVllmTable, TextAt(config, "/architectures/0"));
  in_vllm_ = !facts.is_null();
  if (in_vllm_) {
    fused_ = facts.value("fused", fused_);
    float_in_vllm_ = facts.value("float", float_in_vllm_);
    has_quantized_embedding_in_vllm_ = facts.value("embedding", false);
    permuted_in_vllm_ = facts.value("permuted", permuted_in_vllm_);
  } else if (!known()) {
    fused_ = OfAllModels<Names>(kVllmTable, "fused");
  }
}

std::vector<std::string> Architecture::FormsOf(const std::string& name) const {
  Names forms = {PatternOf(name)};
  for (const std::string& base : bases_) {
    if (forms[0].starts_with(base + ".")) forms.push_back(forms[0].substr(base.size() + 1));
  }
  return forms;
}

const Architecture::Layer* Architecture::Find(const std::string& layer) const {
  for (const std::string& form : FormsOf(layer)) {
    if (const auto found = layers_.find(form); found != layers_.end()) return &found->second;
  }
  const auto similar = by_outline_.find(OutlineOf(FormsOf(layer).back()));
  return similar != by_outline_.end() && similar->second ? &*similar->second : nullptr;
}

// The table has the names that transformers would save, and it loads others too.
void Architecture::IndexOutlines() {
  for (const auto& [pattern, layer] : layers_) {
    if (pattern.find(".#.") == std::string::npos) continue;
    auto& known = by_outline_.try_emplace(OutlineOf(pattern), layer).first->second;
    // Merged experts have no module, and so no name that matters.
    if (known && (known->held != layer.held ||
                  (layer.held != Held::kExpert && known->loader_names != layer.loader_names))) {
      known.reset();
    }
  }
}

Held Architecture::HeldAs(const std::string& layer) const {
  const Layer* found = Find(layer);
  return found != nullptr ? found->held : Held::kUnknown;
}

bool Architecture::HasTiedLayers() const {
  return std::ranges::any_of(layers_,
                             [](const auto& each) { return each.second.held == Held::kTied; });
}

std::vector<std::string> Architecture::LoaderNames(const std::string& layer) const {
  const Layer* found = Find(layer);
  Names names = found != nullptr ? found->loader_names : Names{FormsOf(layer).back()};
  for (std::string& name : names) name = Numbered(name, layer);
  return names;
}

std::string Architecture::TowerOf(const std::string& layer) const {
  Names names = FormsOf(layer);
  if (const Layer* found = Find(layer)) names = found->loader_names;
  for (const std::string& tower : towers_) {
    if (std::ranges::any_of(names, [&](const auto& name) { return IsWithin(name, tower); }))
      return tower;
  }
  return "";
}

bool Architecture::ReadsWeightOnLoading(const std::string& layer) const {
  const Layer* found = Find(layer);
  return found != nullptr && std::ranges::any_of(found->loader_names, [&](const auto& name) {
           return read_on_loading_.contains(name);
         });
}

bool Architecture::IsFloatInVllm(const std::string& layer) const {
  const std::string pattern = "." + PatternOf(layer);
  return std::ranges::any_of(float_in_vllm_,
                             [&](const auto& ending) { return pattern.ends_with("." + ending); });
}

bool Architecture::IsPermutedInVllm(const std::string& layer) const {
  return permuted_in_vllm_.contains(layer.substr(layer.rfind('.') + 1));
}

std::optional<Stack> Architecture::FindStack(const std::string& name, std::string Stack::* field,
                                             bool only_saved) const {
  const Names forms = FormsOf(name);
  for (const std::string& form : forms) {
    for (const Stack& pattern : stacks_) {
      if (pattern.*field != form || (only_saved && !pattern.saved)) continue;
      const std::string prefix = forms[0].substr(0, forms[0].size() - form.size());
      Stack stack = pattern;
      for (std::string* each : {&stack.gate_up, &stack.down, &stack.experts})
        *each = Numbered(prefix + *each, name);
      return stack;
    }
  }
  return std::nullopt;
}

std::optional<Stack> Architecture::StackOf(const std::string& tensor) const {
  return FindStack(tensor, &Stack::gate_up, /*only_saved=*/false);
}

std::optional<Stack> Architecture::SavedStackOf(const std::string& experts) const {
  return FindStack(experts, &Stack::experts, /*only_saved=*/true);
}

}  // namespace quantd::formats
