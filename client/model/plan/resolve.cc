#include "client/model/plan/resolve.h"

#include <re2/re2.h>

#include <algorithm>
#include <cstring>

#include "absl/strings/strip.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/wire.h"

namespace quantd::client {
namespace {

using Matches = decltype(Selection::rules);

// Each may be tried on every layer.
constexpr int kMaxRules = 4096;

bool HasWeightOfRank(const Layer& layer, int min_rank) {
  const TensorSource* weight = WeightOf(layer);
  return weight != nullptr && IsQuantizable(weight->dtype) &&
         std::ssize(weight->shape) >= min_rank && ElementCount(weight->shape) > 0;
}

std::string Examples(const Layers& layers) {
  std::string examples;
  int shown = 0;
  for (const auto& [name, tensors] : layers) {
    if (!name.empty() && shown++ < 3) examples += (examples.empty() ? "" : ", ") + Quote(name);
  }
  return examples.empty() ? "this model has none" : "such as " + examples;
}

absl::Status NoMatch(const v1::Rule& rule, int number, const Layers& layers) {
  return Invalid(
      "rule %d (match %s%s) matches no layer that earlier rules left; it must match a whole layer "
      "name, which is a tensor's without its last part (%s), or be marked optional",
      number, Quote(rule.match()),
      rule.min_rank() > 0 ? absl::StrFormat(", min_rank %d", rule.min_rank()) : "",
      Examples(layers));
}

absl::StatusOr<Matches> MatchRules(const v1::Recipe& recipe, const Layers& layers) {
  if (recipe.rules().empty()) return Invalid("the recipe has no rules; add one, or use a preset");
  if (recipe.rules_size() > kMaxRules) {
    return Invalid("the recipe has %d rules; keep to %d, by joining alike ones' match with |",
                   recipe.rules_size(), kMaxRules);
  }
  Matches matches;
  int number = 0;
  for (const v1::Rule& rule : recipe.rules()) {
    ++number;
    const RE2 pattern(rule.match(), RE2::Quiet);
    if (!pattern.ok()) {
      return Invalid("rule %d: match %s is not an RE2 expression (%s); write .* for any text",
                     number, Quote(rule.match()), Printable(pattern.error()));
    }
    if (rule.method().kind_case() == v1::Method::KIND_NOT_SET) {
      return Invalid("rule %d has no method; choose smoothquant, nnue, per_block, qdq or keep",
                     number);
    }
    const auto bare = std::make_shared<v1::Rule>(rule);
    bare->clear_match();
    const size_t before = matches.size();
    // Only the names between these can match, which for a rule that lists its layers are few.
    std::string least;
    std::string most;
    const bool is_bounded = pattern.PossibleMatchRange(&least, &most, /*maxlen=*/128);
    const auto end = is_bounded ? layers.upper_bound(most) : layers.end();
    for (auto layer = is_bounded ? layers.lower_bound(least) : layers.begin(); layer != end;
         ++layer) {
      const std::string name(layer->first);
      if (name.empty() || matches.contains(name) || !RE2::FullMatch(name, pattern)) continue;
      if (rule.min_rank() <= 0 || HasWeightOfRank(layer->second, rule.min_rank()))
        matches[name] = bare;
    }
    if (matches.size() == before && !rule.optional()) return NoMatch(rule, number, layers);
  }
  return matches;
}

absl::Status Ignore(const std::string& expression, const Layers& layers, Selection& selection) {
  // Other tools mark an expression so.
  const std::string bare(absl::StripPrefix(expression, "re:"));
  const RE2 pattern(bare, RE2::Quiet);
  if (!pattern.ok()) {
    return Invalid(
        "the pattern to ignore, %s, is not an RE2 expression (%s); write .* for any text",
        Quote(expression), Printable(pattern.error()));
  }
  const auto covers = [&](const std::string& layer) {
    for (size_t dot = layer.find('.'); dot != std::string::npos; dot = layer.find('.', dot + 1)) {
      if (RE2::FullMatch(re2::StringPiece(layer.data(), dot), pattern)) return true;
    }
    return RE2::FullMatch(layer, pattern);
  };
  bool used = covers("lm_head");  // A tied head has no tensor, and is in float anyway.
  for (const auto& [name, tensors] : layers) {
    const std::string layer(name);
    if (!covers(layer)) continue;
    used = true;
    selection.rules.erase(layer);
    selection.reasons[layer] = "it is ignored";
  }
  if (used) return absl::OkStatus();
  return Invalid(
      "the pattern to ignore, %s, matches no layer or module; it must match a whole name (%s), so "
      "write .* for any text",
      Quote(expression), Examples(layers));
}

}  // namespace

absl::StatusOr<Layers> LayersOf(const Model& model) {
  Layers layers;
  for (const NamedTensor& tensor : model.tensors) {
    const std::string& name = tensor.first;
    const v1::TensorHeader header = HeaderOf(tensor);
    // Apart, so that a layer whose name fits still does with its outputs' roles.
    if (!header.layer().empty()) RETURN_IF_ERROR(wire::CheckName("layer", header.layer()));
    if (name.empty() || !header.role().empty())
      RETURN_IF_ERROR(wire::CheckName("tensor", header.role()));
    RETURN_IF_ERROR(wire::ByteSize(header).status());
    layers[absl::string_view(name).substr(0, header.layer().size())].push_back(&tensor);
  }
  return layers;
}

v1::TensorHeader HeaderOf(const NamedTensor& tensor) {
  return wire::HeaderNamed(tensor.first, tensor.second.dtype, tensor.second.shape);
}

const TensorSource* WeightOf(const Layer& layer) {
  for (const NamedTensor* tensor : layer) {
    if (tensor->first.ends_with(".weight")) return &tensor->second;
  }
  return nullptr;
}

absl::StatusOr<Selection> Match(const v1::Recipe& recipe, const Layers& layers,
                                const std::vector<std::string>& ignore) {
  Selection selection;
  ASSIGN_OR_RETURN(selection.rules, MatchRules(recipe, layers));
  std::erase_if(selection.rules,
                [](const auto& match) { return match.second->method().has_keep(); });
  for (const std::string& expression : ignore)
    RETURN_IF_ERROR(Ignore(expression, layers, selection));
  if (selection.rules.empty())
    return Invalid("the recipe leaves no layer to quantize; check its rules");
  return selection;
}

bool NaturalLess(const std::string& a, const std::string& b) {
  return strverscmp(a.c_str(), b.c_str()) < 0;
}

}  // namespace quantd::client
