#include "client/model/formats/compressed_tensors/selection.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "client/model/formats/compressed_tensors/packing.h"
#include "client/model/formats/compressed_tensors/schemes.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/scheme.h"

namespace quantd::formats {
namespace {

using Names = std::vector<std::string>;

struct Obstacle {
  enum class Level : uint8_t {
    kAdvice,  // A rule that names the layer gets its way.
    kShape,   // The server or the format refuses such a rule later, with the figures.
    kLoader,  // The output would be written, and load wrongly.
  };

  Level level;
  std::string reason;
};
using Level = Obstacle::Level;

// The schemes in which vLLM gives experts their biases.
bool IsInt8WithTokens(const v1::Rule& rule) {
  const absl::StatusOr<Scheme> scheme = Scheme::Of(rule.method().per_block());
  return scheme.ok() && scheme->is_integer() && !PacksIntoWords(*scheme, rule.has_activations());
}

class Selector {
 public:
  Selector(const Architecture& architecture, const Model& model, Selection& selection)
      : architecture_(architecture),
        model_(model),
        selection_(selection),
        matrices_(MatricesOf(model)),
        sets_(FusedSets(architecture, matrices_)) {
    for (const absl::string_view name : matrices_) {
      const std::string layer(name);
      has_blocks_ |= PatternOf(layer) != layer;
      if (const std::string experts = ExpertsOf(layer); !experts.empty())
        expert_numbers_[experts].insert(name.substr(0, layer.find('.', experts.size() + 1)));
    }
    for (const FusedSet& set : sets_) {
      if (set.kind != FusedSet::Kind::kExperts)
        followed_.insert(set.layers.begin(), set.layers.end() - 1);
    }
  }

  absl::Status Run() {
    std::map<std::string, Names> refused;  // By reason.
    for (const auto& [name, tensor] : model_.tensors) {
      if (tensor.shape.size() < 2 || !IsQuantizable(tensor.dtype)) continue;
      if (!name.ends_with(".weight")) {
        selection_.reasons[name] = "it is a bare parameter, which no runtime loads quantized";
        continue;
      }
      const std::string layer(absl::StripSuffix(name, ".weight"));
      const auto chosen = selection_.rules.find(layer);
      const v1::Rule* rule = chosen == selection_.rules.end() ? nullptr : chosen->second.get();
      const std::optional<Obstacle> obstacle = ObstacleTo(layer, tensor.shape, rule);
      if (!obstacle) continue;
      if (rule == nullptr || rule->skip_unsuitable()) {
        Leave(layer, obstacle->reason);
      } else if (obstacle->level == Level::kLoader) {
        refused[obstacle->reason].push_back(Quote(layer));
      }
    }
    Names lines;
    for (const auto& [reason, layers] : refused) {
      lines.push_back(absl::StrCat("a rule names a layer that must stay in float, since ", reason,
                                   "; keep it out of the rule, or write raw: ", Listed(layers)));
    }
    if (!lines.empty()) return absl::InvalidArgumentError(Listed(lines, "\n"));
    while (LeavePartners()) {
    }
    for (const FusedSet& set : sets_)
      selection_.fused.emplace_back(set.layers.begin(), set.layers.end());
    return absl::OkStatus();
  }

 private:
  void Leave(const std::string& layer, const std::string& reason) {
    selection_.rules.erase(layer);
    selection_.reasons.try_emplace(layer, reason);
  }

  // Returns whether there were any, since sets may overlap.
  bool LeavePartners() {
    const size_t before = selection_.rules.size();
    for (const FusedSet& set : sets_) {
      const auto left = std::ranges::find_if(set.layers, [&](absl::string_view layer) {
        return !selection_.rules.contains(std::string(layer));
      });
      if (left == set.layers.end()) continue;
      const std::string reason = absl::StrCat(
          set.kind == FusedSet::Kind::kExperts ? "a layer's experts share one format with "
                                               : "vLLM fuses it with ",
          left->substr(left->rfind('.') + 1), ", which stays in float");
      for (const absl::string_view name : set.layers) {
        const std::string layer(name);
        const auto chosen = selection_.rules.find(layer);
        if (chosen != selection_.rules.end() && chosen->second->skip_unsuitable())
          Leave(layer, reason);
      }
    }
    return selection_.rules.size() < before;
  }

  // The gravest one. `rule` is null for a layer that no rule quantizes.
  std::optional<Obstacle> ObstacleTo(const std::string& layer, const Shape& shape,
                                     const v1::Rule* rule) const {
    if (shape.size() != 2) {
      return Obstacle{Level::kShape,
                      "it is a convolution or a stack, and compressed-tensors holds only matrices"};
    }
    std::optional<Obstacle> of_loader = OfLoader(layer, shape, rule);
    if (of_loader && of_loader->level == Level::kLoader) return of_loader;
    if (const std::string tower = architecture_.TowerOf(layer); !tower.empty()) {
      return Obstacle{Level::kAdvice, absl::StrCat("it is in ", tower,
                                                   ", a tower or projector of a multimodal model")};
    }
    if (of_loader) return of_loader;
    if (architecture_.IsFloatInVllm(layer))
      return Obstacle{Level::kAdvice, "vLLM builds it in float"};
    return rule != nullptr ? OfSizes(layer, shape, *rule) : std::nullopt;
  }

  std::optional<Obstacle> OfLoader(const std::string& layer, const Shape& shape,
                                   const v1::Rule* rule) const {
    switch (architecture_.HeldAs(layer)) {
      case Held::kLinear:
      case Held::kExpert:
        return std::nullopt;
      case Held::kHead:
        return Obstacle{Level::kAdvice, "it is an output head"};
      case Held::kRouter:
        return Obstacle{Level::kAdvice, "it is the router of a mixture of experts"};
      case Held::kBareRouter:
        return Obstacle{Level::kLoader,
                        "it is a router, which transformers holds as no Linear layer"};
      case Held::kPrecise:
        return Obstacle{Level::kAdvice, "transformers keeps it in F32"};
      case Held::kTied:
        return Obstacle{Level::kLoader, "it is a head or layer that may be tied to another"};
      case Held::kEmbedding:
        return OfEmbedding(rule);
      case Held::kTransposed:
        return Obstacle{Level::kLoader,
                        "it is a Conv1D, stored [in, out], which only the raw format holds"};
      case Held::kRearranged:
      case Held::kConverted:
        return Obstacle{Level::kLoader, "transformers splits, joins or permutes it on loading"};
      case Held::kOther:
        return Obstacle{Level::kLoader, "transformers holds it as no Linear layer"};
      case Held::kUnused:
        return Obstacle{Level::kAdvice, "transformers does not load it"};
      case Held::kUnknown:
        break;
    }
    if (const std::optional<Stack> stack = architecture_.SavedStackOf(ExpertsOf(layer)))
      return OfStack(*stack, rule);
    if (architecture_.known())
      return Obstacle{Level::kAdvice, "transformers is not known to load it"};
    // The careful choice. Embeddings and heads have many names, but are in no list of blocks.
    if (has_blocks_ && PatternOf(layer) == layer)
      return Obstacle{Level::kAdvice, "it is outside the blocks of an unknown model"};
    if (IsBesideExperts(layer, shape[0]))
      return Obstacle{Level::kAdvice, "it is the router of a mixture of experts"};
    return std::nullopt;
  }

  Obstacle OfEmbedding(const v1::Rule* rule) const {
    if (rule == nullptr || rule->skip_unsuitable()) return {Level::kAdvice, "it is an embedding"};
    if (architecture_.HasTiedLayers()) {
      return {Level::kLoader,
              "it is an embedding that the head may be tied to (save the model with "
              "tie_word_embeddings off to quantize either)"};
    }
    const absl::StatusOr<Scheme> scheme = Scheme::Of(rule->method().per_block());
    if (rule->has_activations() || (scheme.ok() && !scheme->is_integer()))
      return {Level::kLoader, "it is an embedding, which is loaded only as integers, as in w8a16"};
    return {Level::kAdvice, "it is an embedding"};
  }

  // For experts that transformers loads only as a stack of floats.
  std::optional<Obstacle> OfStack(const Stack& stack, const v1::Rule* rule) const {
    if (!architecture_.in_vllm()) {
      return Obstacle{Level::kLoader,
                      "transformers loads these experts only in float, and vLLM lacks the model"};
    }
    if (stack.interleaved() && rule != nullptr && !IsInt8WithTokens(*rule)) {
      return Obstacle{Level::kLoader,
                      "no runtime loads experts with biases in this scheme (vLLM does in w8a8)"};
    }
    return std::nullopt;
  }

  // Whether it has an output for each of the experts of a module that holds it.
  bool IsBesideExperts(const std::string& layer, int64_t outputs) const {
    for (size_t dot = layer.find('.'); dot != std::string::npos; dot = layer.find('.', dot + 1)) {
      const auto experts = expert_numbers_.find(layer.substr(0, dot) + ".experts");
      if (experts != expert_numbers_.end() && outputs <= std::ssize(experts->second))
        return ExpertsOf(layer).empty() && layer.find("expert", dot) == std::string::npos;
    }
    return false;
  }

  std::optional<Obstacle> OfSizes(const std::string& layer, const Shape& shape,
                                  const v1::Rule& rule) const {
    const absl::StatusOr<Scheme> scheme = Scheme::Of(rule.method().per_block());
    if (!scheme.ok()) return std::nullopt;  // The server refuses it.
    const auto [tile, block_cols] = scheme->MatrixBlock().value_or(std::pair(-1, -1));
    const bool integer = scheme->is_integer();
    const bool regroups = integer && rule.method().per_block().has_group_size();
    const int64_t group = selection_.any_group_size && regroups ? -1 : block_cols;
    const int64_t fill_words = PacksIntoWords(*scheme, rule.has_activations())
                                   ? 32 / std::gcd(32, scheme->dense_bits())
                                   : 1;
    for (const int64_t size : {group, rule.activations().group_size(), fill_words}) {
      if (size <= 0 || shape[1] % size == 0) continue;
      const int64_t smaller = shape[1] % 64 == 0 ? 64 : 32;
      const bool has_remedy = size == group && regroups && shape[1] % smaller == 0;
      return Obstacle{
          Level::kShape,
          absl::StrCat("its ", shape[1], " inputs are no multiple of ", size,
                       has_remedy ? absl::StrCat(" (a group size of ", smaller, " fits)") : "")};
    }
    // Only the last row of tiles may be partial, also of layers that vLLM has joined.
    if (tile > 0 && shape[0] % tile != 0 &&
        (followed_.contains(layer) || !rule.transforms().empty()))
      return Obstacle{Level::kLoader,
                      absl::StrCat("its ", shape[0], " outputs are no multiple of ", tile)};
    if (tile > 1 && architecture_.IsPermutedInVllm(layer))
      return Obstacle{Level::kAdvice, "vLLM reorders its rows, which it cannot do in tiles"};
    return rule.method().per_block().asymmetric() ? OfZeroPoints(layer, shape, *scheme)
                                                  : std::nullopt;
  }

  // They are packed into words along the outputs, which vLLM then moves as if they were rows.
  std::optional<Obstacle> OfZeroPoints(const std::string& layer, const Shape& shape,
                                       const Scheme& scheme) const {
    if (architecture_.IsPermutedInVllm(layer))
      return Obstacle{Level::kAdvice, "vLLM reorders its rows, but not their zero points"};
    if (followed_.contains(layer) && !FillWholeWords(shape[0], scheme.dense_bits())) {
      return Obstacle{Level::kAdvice,
                      absl::StrCat("vLLM fuses it with another, and the zero points of its ",
                                   shape[0], " outputs fill no whole words")};
    }
    return std::nullopt;
  }

  const Architecture& architecture_;
  const Model& model_;
  Selection& selection_;
  const NameSet matrices_;
  const std::vector<FusedSet> sets_;
  bool has_blocks_ = false;
  std::map<std::string, NameSet> expert_numbers_;  // By the name of the experts.
  NameSet followed_;                               // Layers of a fused set, but for its last.
};

}  // namespace

std::vector<FusedSet> FusedSets(const Architecture& architecture, const NameSet& layers) {
  std::map<Names, FusedSet::Kind> kinds;
  for (const Names& endings : UsuallyFused()) kinds[endings] = FusedSet::Kind::kEverywhere;
  for (const Names& endings : architecture.fused())
    kinds.try_emplace(endings, FusedSet::Kind::kThisModel);
  std::vector<FusedSet> sets;
  std::map<std::string, std::vector<absl::string_view>> experts;
  for (const absl::string_view own : layers) {
    const std::string layer(own);
    if (const std::string name = ExpertsOf(layer); !name.empty()) experts[name].push_back(own);
    for (const auto& [endings, kind] : kinds) {
      if (layer != endings[0] && !layer.ends_with("." + endings[0])) continue;
      FusedSet set{kind, {}};
      for (const std::string& ending : endings) {
        const auto member = layers.find(layer.substr(0, layer.size() - endings[0].size()) + ending);
        if (member != layers.end()) set.layers.push_back(*member);
      }
      const bool whole = set.layers.size() == endings.size();
      if (whole || (kind == FusedSet::Kind::kEverywhere && set.layers.size() > 1))
        sets.push_back(std::move(set));
    }
  }
  for (auto& [name, members] : experts)
    sets.push_back({FusedSet::Kind::kExperts, std::move(members)});
  return sets;
}

NameSet MatricesOf(const Model& model) {
  NameSet layers;
  for (const auto& [name, tensor] : model.tensors) {
    if (name.ends_with(".weight") && tensor.shape.size() == 2)
      layers.emplace(absl::StripSuffix(name, ".weight"));
  }
  return layers;
}

absl::Status SelectForCompressedTensors(const Architecture& architecture, const Model& model,
                                        Selection& selection) {
  selection.for_runtimes = true;
  return Selector(architecture, model, selection).Run();
}

}  // namespace quantd::formats
