#include "client/model/plan/calls.h"

#include <algorithm>

#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/units.h"

namespace quantd::client {
namespace {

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

}  // namespace

absl::StatusOr<Calls> Calls::Of(const Selection& selection, const Layers& layers,
                                const std::vector<v1::Unit>& units) {
  RETURN_IF_ERROR(wire::CheckUnits(units));
  Calls calls(selection, layers);
  NameSet in_units;
  for (const v1::Unit& unit : units) {
    RETURN_IF_ERROR(calls.AddUnit(unit));
    for (const v1::Consumer& consumer : unit.consumers()) in_units.insert(consumer.layer());
  }
  for (const auto& [layer, rule] : selection.rules) {
    if (!in_units.contains(layer)) calls.calls_.push_back({rule.get(), nullptr, &layer});
  }
  std::ranges::stable_sort(calls.calls_, NaturalLess, [](const Call& call) -> const std::string& {
    return *call.first_layer;
  });
  RETURN_IF_ERROR(calls.Order());
  return calls;
}

const v1::Rule* Calls::RuleOf(const v1::Consumer& consumer) const {
  const auto match = selection_->rules.find(consumer.layer());
  return match == selection_->rules.end() || consumer.rescale_only() ? nullptr
                                                                     : match->second.get();
}

std::vector<absl::string_view> Calls::QuantizedBy(const Call& call) const {
  if (call.unit == nullptr) return {*call.first_layer};
  std::vector<absl::string_view> layers;
  for (const v1::Consumer& consumer : call.unit->consumers()) {
    if (RuleOf(consumer) == call.rule) layers.emplace_back(consumer.layer());
  }
  return layers;
}

absl::Status Calls::AddUnit(const v1::Unit& unit) {
  const std::string& first = unit.consumers(0).layer();
  for (const std::string& name : LayersIn(unit)) {
    if (layers_->contains(name)) continue;
    return Invalid("the unit of %s names %s, which the model lacks; correct the units",
                   LayerLabel(first), LayerLabel(name));
  }
  std::vector<const v1::Rule*> rules;
  for (const v1::Consumer& consumer : unit.consumers()) {
    const v1::Rule* rule = RuleOf(consumer);
    if (rule == nullptr || std::ranges::count(rules, rule) > 0) continue;
    rules.push_back(rule);
    calls_.push_back({rule, &unit, Smooths(*rule) ? &first : &consumer.layer()});
  }
  if (unit.has_producer() &&
      std::ranges::count_if(rules, [](auto* rule) { return Smooths(*rule); }) > 1) {
    return Invalid("%s shares its input with layers that another rule smooths; give them one rule",
                   LayerLabel(first));
  }
  return absl::OkStatus();
}

// Depth first, so that a rescaled layer is quantized, and freed, soon after.
absl::Status Calls::Order() {
  absl::btree_multimap<absl::string_view, size_t> rescalers;
  for (size_t i = 0; i < calls_.size(); ++i) {
    const auto& [rule, unit, first_layer] = calls_[i];
    if (unit == nullptr || !unit->has_producer() || !Smooths(*rule)) continue;
    rescalers.emplace(unit->producer().layer(), i);
    for (const v1::Consumer& consumer : unit->consumers()) {
      if (RuleOf(consumer) != rule) rescalers.emplace(consumer.layer(), i);
    }
  }
  for (const auto& [layer, call] : rescalers) rescaled_.insert(layer);

  enum class Mark : uint8_t { kNew, kOpen, kDone };
  std::vector<Mark> marks(calls_.size(), Mark::kNew);
  std::vector<Call> ordered;
  ordered.reserve(calls_.size());
  std::vector<size_t> stack;
  for (size_t i = calls_.size(); i-- > 0;) stack.push_back(i);
  while (!stack.empty()) {
    const size_t top = stack.back();
    if (marks[top] != Mark::kNew) {
      if (std::exchange(marks[top], Mark::kDone) == Mark::kOpen) ordered.push_back(calls_[top]);
      stack.pop_back();
      continue;
    }
    marks[top] = Mark::kOpen;
    const std::vector<absl::string_view> quantized = QuantizedBy(calls_[top]);
    if (rescaled_.contains(quantized[0])) rescaled_first_.insert(quantized[0]);
    for (const absl::string_view layer : quantized) {
      for (auto [first, end] = rescalers.equal_range(layer); first != end; ++first) {
        if (marks[first->second] == Mark::kOpen) {
          return Invalid("the units form a circle through %s; leave one without its producer",
                         LayerLabel(layer));
        }
        if (marks[first->second] == Mark::kNew) stack.push_back(first->second);
      }
    }
  }
  calls_ = std::move(ordered);
  return absl::OkStatus();
}

v1::QuantizeRequest::Start Calls::operator[](size_t number) const {
  const auto& [rule, whole, first_layer] = calls_[number];
  v1::QuantizeRequest::Start call;
  *call.mutable_rule() = *rule;
  call.mutable_rule()->clear_skip_unsuitable();
  v1::Unit& unit = *call.mutable_unit();
  if (whole == nullptr) {
    unit.add_consumers()->set_layer(*first_layer);
  } else {
    // Folding changes the input of every consumer, so all must be rescaled.
    if (Smooths(*rule) && whole->has_producer()) *unit.mutable_producer() = whole->producer();
    for (v1::Consumer consumer : whole->consumers()) {
      consumer.set_rescale_only(RuleOf(consumer) != rule);
      if (!consumer.rescale_only() || Smooths(*rule)) *unit.add_consumers() = std::move(consumer);
    }
  }
  for (v1::Consumer& consumer : *unit.mutable_consumers()) {
    consumer.set_rescaled(!consumer.rescale_only() && rescaled_.contains(consumer.layer()));
    // A call that follows a fold in its own unit must learn what became of the unit's input.
    consumer.set_wants_folded_scale(unit.has_producer() && consumer.rescale_only() &&
                                    rescaled_first_.contains(consumer.layer()));
  }
  for (const std::string& layer : LayersIn(unit)) {
    for (const NamedTensor* tensor : layers_->at(layer)) *call.add_tensors() = HeaderOf(*tensor);
  }
  return call;
}

}  // namespace quantd::client
