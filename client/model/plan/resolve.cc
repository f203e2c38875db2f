#include "client/model/plan/resolve.h"

#include <re2/re2.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "absl/strings/strip.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/units.h"
#include "proto/wire.h"

namespace quantd::client {
namespace {

using Start = v1::QuantizeRequest::Start;
using Matches = decltype(Selection::rules);

// Each may be tried on every layer.
constexpr int kMaxRules = 4096;

bool HasWeightOfRank(const std::vector<v1::TensorHeader>& tensors, int min_rank) {
  return std::ranges::any_of(tensors, [&](const v1::TensorHeader& tensor) {
    return tensor.role() == "weight" && IsQuantizable(wire::FromProto(tensor.dtype())) &&
           tensor.shape_size() >= min_rank && ElementCount(wire::ToShape(tensor.shape())) > 0;
  });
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
      const auto& [name, tensors] = *layer;
      if (name.empty() || matches.contains(name) || !RE2::FullMatch(name, pattern)) continue;
      if (rule.min_rank() <= 0 || HasWeightOfRank(tensors, rule.min_rank())) matches[name] = bare;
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
  for (const auto& [layer, tensors] : layers) {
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

bool Smooths(const v1::Rule& rule) {
  return rule.method().has_smoothquant() || !rule.transforms().empty();
}

// The layers whose tensors the call declares.
std::vector<std::string> LayersIn(const v1::Unit& unit) {
  std::vector<std::string> names;
  for (const v1::Consumer& consumer : unit.consumers()) names.push_back(consumer.layer());
  if (unit.has_producer()) names.push_back(unit.producer().layer());
  return names;
}

class Resolver {
 public:
  Resolver(const Layers& layers, Matches matches) : layers_(layers), matches_(std::move(matches)) {}

  // Makes a call for each rule that the unit's consumers have.
  absl::Status AddUnit(const v1::Unit& unit) {
    for (const std::string& name : LayersIn(unit)) {
      if (layers_.contains(name)) continue;
      return Invalid("the unit of %s names %s, which the model lacks; correct the units",
                     LayerLabel(unit.consumers(0).layer()), LayerLabel(name));
    }
    std::vector<const v1::Rule*> rules;
    for (const v1::Consumer& consumer : unit.consumers()) {
      const v1::Rule* rule = RuleOf(consumer);
      if (rule != nullptr && std::ranges::count(rules, rule) == 0) rules.push_back(rule);
    }
    if (unit.has_producer() &&
        std::ranges::count_if(rules, [](auto* rule) { return Smooths(*rule); }) > 1) {
      return Invalid(
          "%s shares its input with layers that another rule smooths; give them one rule",
          LayerLabel(unit.consumers(0).layer()));
    }
    for (const v1::Rule* rule : rules) AddCall(*rule, unit);
    for (const v1::Consumer& consumer : unit.consumers()) placed_.insert(consumer.layer());
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<Start>> Finish() {
    for (const auto& [name, rule] : matches_) {
      if (placed_.contains(name)) continue;
      v1::Unit alone;
      alone.add_consumers()->set_layer(name);
      AddCall(*rule, alone);
    }
    std::ranges::stable_sort(calls_, NaturalLess, [](const Start& call) -> const std::string& {
      return call.unit().consumers(0).layer();
    });
    return Ordered();
  }

 private:
  const v1::Rule* RuleOf(const v1::Consumer& consumer) const {
    const auto match = matches_.find(consumer.layer());
    return match == matches_.end() || consumer.rescale_only() ? nullptr : match->second.get();
  }

  void AddCall(const v1::Rule& rule, const v1::Unit& whole) {
    Start& call = calls_.emplace_back();
    *call.mutable_rule() = rule;
    call.mutable_rule()->clear_skip_unsuitable();
    v1::Unit& unit = *call.mutable_unit();
    // Folding changes the input of every consumer, so all must be rescaled.
    if (Smooths(rule) && whole.has_producer()) *unit.mutable_producer() = whole.producer();
    for (v1::Consumer consumer : whole.consumers()) {
      consumer.set_rescale_only(RuleOf(consumer) != &rule);
      if (!consumer.rescale_only() || Smooths(rule)) *unit.add_consumers() = std::move(consumer);
    }
    for (const std::string& name : LayersIn(unit)) {
      const std::vector<v1::TensorHeader>& tensors = layers_.at(name);
      call.mutable_tensors()->Add(tensors.begin(), tensors.end());
    }
  }

  // A call that follows a fold in its own unit must learn what became of the unit's input.
  void AskForFoldedScales() {
    std::set<std::string> firsts;
    for (const Start& call : calls_) {
      const auto& consumers = call.unit().consumers();
      firsts.insert(std::ranges::find(consumers, false, &v1::Consumer::rescale_only)->layer());
    }
    for (Start& call : calls_) {
      const bool folds = call.unit().has_producer();
      for (v1::Consumer& consumer : *call.mutable_unit()->mutable_consumers()) {
        consumer.set_wants_folded_scale(folds && consumer.rescale_only() &&
                                        firsts.contains(consumer.layer()));
      }
    }
  }

  // Depth first, so that a rescaled layer is quantized, and freed, soon after.
  absl::StatusOr<std::vector<Start>> Ordered() {
    std::multimap<std::string, size_t> rescalers;
    for (size_t i = 0; i < calls_.size(); ++i) {
      const v1::Unit& unit = calls_[i].unit();
      if (!unit.has_producer()) continue;
      rescalers.emplace(unit.producer().layer(), i);
      for (const v1::Consumer& consumer : unit.consumers()) {
        if (consumer.rescale_only()) rescalers.emplace(consumer.layer(), i);
      }
    }
    for (Start& call : calls_) {
      for (v1::Consumer& consumer : *call.mutable_unit()->mutable_consumers()) {
        consumer.set_rescaled(!consumer.rescale_only() && rescalers.contains(consumer.layer()));
      }
    }
    AskForFoldedScales();
    enum class Mark : uint8_t { kNew, kOpen, kDone };
    std::vector<Mark> marks(calls_.size(), Mark::kNew);
    std::vector<Start> ordered;
    std::vector<size_t> stack;
    for (size_t i = calls_.size(); i-- > 0;) stack.push_back(i);
    while (!stack.empty()) {
      const size_t top = stack.back();
      if (marks[top] != Mark::kNew) {
        if (std::exchange(marks[top], Mark::kDone) == Mark::kOpen)
          ordered.push_back(std::move(calls_[top]));
        stack.pop_back();
        continue;
      }
      marks[top] = Mark::kOpen;
      for (const v1::Consumer& consumer : calls_[top].unit().consumers()) {
        if (consumer.rescale_only()) continue;
        for (auto [first, end] = rescalers.equal_range(consumer.layer()); first != end; ++first) {
          if (marks[first->second] == Mark::kOpen) {
            return Invalid("the units form a circle through %s; leave one without its producer",
                           LayerLabel(consumer.layer()));
          }
          if (marks[first->second] == Mark::kNew) stack.push_back(first->second);
        }
      }
    }
    return ordered;
  }

  const Layers& layers_;
  const Matches matches_;
  std::set<std::string> placed_;
  std::vector<Start> calls_;
};

}  // namespace

absl::StatusOr<Layers> LayersOf(const Model& model) {
  Layers layers;
  for (const auto& [name, source] : model.tensors) {
    v1::TensorHeader header = wire::HeaderNamed(name, source.dtype, source.shape);
    // Apart, so that a layer whose name fits still does with its outputs' roles.
    if (!header.layer().empty()) RETURN_IF_ERROR(wire::CheckName("layer", header.layer()));
    if (name.empty() || !header.role().empty())
      RETURN_IF_ERROR(wire::CheckName("tensor", header.role()));
    RETURN_IF_ERROR(wire::ByteSize(header).status());
    layers[header.layer()].push_back(std::move(header));
  }
  return layers;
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

absl::StatusOr<std::vector<Start>> Resolve(const Selection& selection, const Layers& layers,
                                           const std::vector<v1::Unit>& units) {
  RETURN_IF_ERROR(wire::CheckUnits(units));
  Resolver resolver(layers, selection.rules);
  for (const v1::Unit& unit : units) RETURN_IF_ERROR(resolver.AddUnit(unit));
  return resolver.Finish();
}

absl::StatusOr<std::vector<Start>> Resolve(const v1::Recipe& recipe, const Layers& layers,
                                           const std::vector<v1::Unit>& units) {
  ASSIGN_OR_RETURN(const Selection selection, Match(recipe, layers));
  return Resolve(selection, layers, units);
}

}  // namespace quantd::client
