#include "client/model/plan/target_bits.h"

#include <re2/re2.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <queue>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/model/conventions.h"
#include "client/model/plan/calls.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/scheme.h"
#include "proto/units.h"
#include "proto/wire.h"

namespace quantd::client {
namespace {

using Start = v1::QuantizeRequest::Start;

// The formats to choose from: the rule's own, 8 bits, the groups that vLLM has kernels for, and in
// the rule's own groups each other width. Only a rule with `bits` gets those, as not every runtime
// that loads 4 and 8 bits loads them.
constexpr int kOwn = 0;
constexpr int kEightBits = 1;
constexpr int kFirstGroupSize = 2;
constexpr int64_t kGroupSizes[] = {-1, 128, 64, 32};
constexpr int kFirstWidth = kFirstGroupSize + std::size(kGroupSizes);
constexpr int kWidths[] = {2, 3, 4, 5, 6, 7};
constexpr int kFormats = kFirstWidth + std::size(kWidths);
// A rule with a block codec has these in their place. Each is the best of its size, or the best for
// rows that do not fill blocks of 256.
constexpr const char* kCodecs[] = {"q2_k", "q3_k", "iq4_xs", "iq4_nl", "q4_k",
                                   "q5_0", "q5_k", "q6_k",   "q8_0"};
static_assert(std::ssize(kCodecs) < kFormats);
// Well within what RE2 compiles.
constexpr size_t kMaxPatternBytes = 16'384;

struct Tradeoff {
  int format = kOwn;
  double bits = 0;
  double loss = 0;
};

// What the choice needs of a unit's consumer.
struct Member {
  const std::string* layer;  // The selection's own name for it.
  int input_axis;
  std::optional<double> sensitivity;
  int64_t elements = 0;
  double loss = 0;  // In the latest trial.
};

// Layers that get one format.
struct Group {
  const v1::Rule* rule;
  std::vector<Member> layers = {};
  std::vector<Tradeoff> tradeoffs = {};  // Of the formats that fit it.
  size_t chosen = 0;                     // One of those.
  bool has_experts = false;
};

void SetBits(int bits, v1::PerBlock& method) {
  method.set_bits(bits);
  method.clear_pack();
  if (bits <= 4) method.set_pack(true);
  method.clear_quant_min();
  method.clear_quant_max();
}

std::optional<v1::Rule> InFormat(v1::Rule rule, int format) {
  v1::PerBlock& method = *rule.mutable_method()->mutable_per_block();
  const bool fp4 = method.format() == v1::NUMBER_FORMAT_FP4_E2M1;
  if (format == kOwn) return rule;
  if (!method.codec().empty()) {
    if (format > std::ssize(kCodecs) || method.codec() == kCodecs[format - 1]) return std::nullopt;
    method.set_codec(kCodecs[format - 1]);
    return rule;
  }
  if (format != kEightBits && fp4) return std::nullopt;
  if (format >= kFirstWidth) {
    const int bits = kWidths[format - kFirstWidth];
    if (!method.has_bits() || method.bits() == bits) return std::nullopt;
    SetBits(bits, method);
    return rule;
  }
  method.clear_block_shape();
  method.set_group_size(format == kEightBits ? -1 : kGroupSizes[format - kFirstGroupSize]);
  if (format != kEightBits) return rule;
  method.clear_pack();
  method.clear_scale_bits();
  if (fp4) {
    method.set_format(v1::NUMBER_FORMAT_FP8_E4M3);
    method.set_scale_type(v1::PerBlock::SCALE_TYPE_WEIGHT);
  } else if (method.has_bits()) {
    SetBits(8, method);
  } else {
    method.set_quant_min(-128);
    method.set_quant_max(127);
  }
  return rule;
}

// Names that must get one format, joined as they are found.
class Partners {
 public:
  void Join(absl::string_view a, absl::string_view b) {
    const absl::string_view first = Leader(a), second = Leader(b);
    if (first != second) follows_[second] = first;
  }

  absl::string_view Leader(absl::string_view name) const {
    while (follows_.contains(name)) name = follows_.at(name);
    return name;
  }

 private:
  absl::btree_map<absl::string_view, absl::string_view> follows_;
};

absl::StatusOr<std::deque<Group>> GroupsOf(const Selection& selection, const Layers& layers,
                                           const std::vector<v1::Unit>& units) {
  ASSIGN_OR_RETURN(const Calls calls, Calls::Of(selection, layers, units));
  Partners partners;
  std::deque<Member> members;
  for (size_t number = 0; number < calls.size(); ++number) {
    const Start call = calls[number];
    const size_t first = members.size();
    for (const v1::Consumer& consumer : call.unit().consumers()) {
      if (consumer.rescale_only()) continue;
      members.push_back(
          {&selection.rules.find(consumer.layer())->first, wire::InputAxis(consumer),
           consumer.has_sensitivity() ? std::optional(consumer.sensitivity()) : std::nullopt});
    }
    const std::string label = LayerLabel(*members[first].layer);
    const v1::Method& method = call.rule().method();
    if (method.has_per_block())
      RETURN_IF_ERROR(Within(label, Scheme::Of(method.per_block()).status()));
    const v1::PerBlock& options = method.per_block();
    const bool has_choices = options.pack() || options.has_bits() || !options.codec().empty();
    if (!has_choices || call.rule().has_activations()) {
      return Invalid(
          "%s: formats can be chosen only for weights with `pack`, `bits` or a `codec`, and no "
          "activations; start from a recipe such as w4a16, w3a16-best, nvfp4 or q4_k_m, or give "
          "the layer a `keep` rule",
          label);
    }
    for (size_t i = first; i < members.size(); ++i) {
      const std::string& layer = *members[i].layer;
      partners.Join(*members[first].layer, layer);
      // Runtimes load the experts of a layer in one format.
      if (const std::string experts = formats::ExpertsOf(layer); !experts.empty())
        partners.Join(absl::string_view(layer).substr(0, experts.size()), layer);
    }
  }
  for (const std::vector<std::string>& set : selection.fused) {
    for (const std::string& layer : set) partners.Join(set[0], layer);
  }
  std::deque<Group> groups;
  absl::btree_map<std::pair<absl::string_view, const v1::Rule*>, size_t> places;
  for (const Member& member : members) {
    const v1::Rule* rule = selection.rules.at(*member.layer).get();
    const auto [place, is_new] =
        places.try_emplace({partners.Leader(*member.layer), rule}, groups.size());
    if (is_new) groups.push_back({rule});
    Group& group = groups[place->second];
    group.layers.push_back(member);
    group.has_experts |= selection.for_runtimes && !formats::ExpertsOf(*member.layer).empty();
  }
  return groups;
}

// What the group's weights take under the rule. None if it does not fit them all.
std::optional<int64_t> BytesUnder(const v1::Rule& rule, const Group& group, const Layers& layers) {
  const absl::StatusOr<Scheme> scheme = Scheme::Of(rule.method().per_block());
  // vLLM has FP8 experts only with FP8 inputs.
  if (!scheme.ok() || (group.has_experts && scheme->is_float() && !scheme->is_packed()))
    return std::nullopt;
  int64_t bytes = 0;
  for (const Member& member : group.layers) {
    const TensorSource* weight = WeightOf(layers.at(*member.layer));
    if (weight == nullptr) return std::nullopt;
    const auto blocking = scheme->BlockingOf(weight->shape, member.input_axis);
    if (!blocking.ok()) return std::nullopt;
    bytes += scheme->StoredBytes(weight->dtype, *blocking);
  }
  return bytes;
}

// Gathers groups under as few rules as it can.
class RecipeBuilder {
 public:
  void Add(v1::Rule rule, const Group& group) {
    rule.clear_optional();
    v1::Rule*& open = open_[rule.SerializeAsString()];
    if (open == nullptr || open->match().size() > kMaxPatternBytes)
      *(open = recipe.add_rules()) = rule;
    std::set<std::string> patterns;
    for (const Member& member : group.layers) {
      const std::string& layer = *member.layer;
      // The experts of a layer are all in one group, under one pattern for each of their matrices.
      const std::string experts = formats::ExpertsOf(layer);
      patterns.insert(
          experts.empty() || !group.has_experts
              ? RE2::QuoteMeta(layer)
              : absl::StrCat(RE2::QuoteMeta(experts), R"(\.\d+)",
                             RE2::QuoteMeta(layer.substr(layer.find('.', experts.size() + 1)))));
    }
    absl::StrAppend(open->mutable_match(), open->match().empty() ? "" : "|",
                    absl::StrJoin(patterns, "|"));
  }

  v1::Recipe recipe;

 private:
  std::map<std::string, v1::Rule*> open_;
};

class Chooser {
 public:
  Chooser(std::deque<Group> groups, const Layers& layers, Trial trial)
      : groups_(std::move(groups)), layers_(layers), trial_(trial) {
    bool any_matters = false;
    for (Group& group : groups_) {
      for (Member& member : group.layers) {
        members_[*member.layer] = &member;
        weighed_ &= member.sensitivity.has_value();
        any_matters |= member.sensitivity > 0;
      }
    }
    weighed_ &= any_matters;
  }

  absl::Status Measure(int format) {
    Selection selection;
    std::map<std::string, std::shared_ptr<const v1::Rule>> rules;  // By their bytes.
    std::vector<Group*> tried;
    for (Group& group : groups_) {
      const std::optional<v1::Rule> rule = InFormat(*group.rule, format);
      const std::optional<int64_t> bytes = rule ? BytesUnder(*rule, group, layers_) : std::nullopt;
      if (!rule || !bytes) continue;
      group.tradeoffs.reserve(group.tradeoffs.size() + 1);
      group.tradeoffs.push_back({format, 8 * static_cast<double>(*bytes)});
      const v1::Rule to_try = ForTrial(*rule);
      std::shared_ptr<const v1::Rule>& shared = rules[to_try.SerializeAsString()];
      if (shared == nullptr) shared = std::make_shared<v1::Rule>(to_try);
      for (const Member& member : group.layers) selection.rules[*member.layer] = shared;
      tried.push_back(&group);
    }
    if (tried.empty()) return absl::OkStatus();
    const auto take = [&](const v1::LayerReport& layer) {
      Member& member = *members_.at(layer.name());
      member.elements = layer.elements();
      member.loss = Loss(member, layer);
    };
    RETURN_IF_ERROR(trial_(std::move(selection), /*observed=*/!weighed_, take));
    for (Group* group : tried) {
      for (const Member& member : group->layers) group->tradeoffs.back().loss += member.loss;
    }
    return absl::OkStatus();
  }

  absl::StatusOr<v1::Report> Choose(double target_bits) {
    double elements = 0;
    for (const auto& [layer, member] : members_) elements += static_cast<double>(member->elements);
    double bits = 0;
    for (Group& group : groups_) {
      if (group.tradeoffs.empty()) {
        return Invalid("%s fits none of the formats to choose from; give it a `keep` rule",
                       LayerLabel(*group.layers[0].layer));
      }
      const auto smallest = std::ranges::min_element(group.tradeoffs, {}, [](const Tradeoff& each) {
        return std::pair(each.bits, each.loss);
      });
      group.chosen = smallest - group.tradeoffs.begin();
      bits += group.tradeoffs[group.chosen].bits;
    }
    if (bits > target_bits * elements) {
      return Invalid(
          "the smallest formats take %.3f bits for each weight, which is over the target of %g; "
          "raise it",
          std::ceil(1000 * bits / elements) / 1000, target_bits);
    }
    bits = Spend(bits, target_bits * elements);
    RecipeBuilder builder;
    for (const Group& group : groups_) {
      const int format = group.tradeoffs[group.chosen].format;
      builder.Add(InFormat(*group.rule, format).value_or(*group.rule), group);
    }
    v1::Report report;
    *report.mutable_recipe() = std::move(builder.recipe);
    report.set_bits_per_weight(bits / elements);
    if (!weighed_) {
      report.add_warnings(
          "formats were chosen as if every layer's relative error mattered alike; measure the "
          "layers' sensitivities for a better choice");
    }
    return report;
  }

 private:
  // Rounds to nearest, which is quick, and ranks formats much as the full rule would.
  v1::Rule ForTrial(v1::Rule rule) const {
    rule.clear_optional();
    rule.clear_transforms();
    rule.clear_rounding();
    // Without sensitivities the loss is the output's, where that can be had; a sample is too rough.
    if (!rule.has_measure_output()) rule.set_measure_output(!weighed_);
    rule.set_allow_missing_gram(true);
    v1::PerBlock& method = *rule.mutable_method()->mutable_per_block();
    if (method.scale_fit() == v1::PerBlock::SCALE_FIT_SEARCH) method.clear_scale_fit();
    if (method.signed_scales()) method.set_scale_fit(v1::PerBlock::SCALE_FIT_ENDS);
    return rule;
  }

  double Loss(const Member& member, const v1::LayerReport& layer) const {
    if (weighed_) return member.sensitivity.value_or(0) * layer.noise();
    const double signal = layer.has_output() ? layer.output().signal() : layer.signal();
    return signal > 0 ? (layer.has_output() ? layer.output().noise() : layer.noise()) / signal : 0;
  }

  struct Upgrade {
    double rate = 0;  // The loss saved for each bit.
    double cost = 0;
    size_t tradeoff = 0;
  };

  // The change that gains most for each bit. Its rate is 0 if none both gains and fits.
  static Upgrade BestUpgrade(const Group& group, double spare) {
    const Tradeoff& now = group.tradeoffs.at(group.chosen);
    Upgrade best;
    for (size_t index = 0; index < group.tradeoffs.size(); ++index) {
      const Tradeoff& tradeoff = group.tradeoffs[index];
      const double cost = tradeoff.bits - now.bits;
      const double rate = (now.loss - tradeoff.loss) / std::max(cost, 1.0);
      if (cost <= spare && rate > best.rate) best = {rate, cost, index};
    }
    return best;
  }

  // Makes the best change while one fits, and returns the bits then taken. The spare bits only
  // shrink, so a queued rate is an upper bound, and is checked when it comes to the top.
  double Spend(double bits, double budget) {
    std::priority_queue<std::pair<double, int64_t>>
        queue;  // Negated indices: the first wins a tie.
    const auto offer = [&](int64_t index) {
      const double rate = BestUpgrade(groups_[index], budget - bits).rate;
      if (rate > 0) queue.emplace(rate, -index);
    };
    for (int64_t index = 0; index < std::ssize(groups_); ++index) offer(index);
    while (!queue.empty()) {
      const auto [rate, negated] = queue.top();
      queue.pop();
      Group& group = groups_[-negated];
      if (const Upgrade best = BestUpgrade(group, budget - bits); best.rate == rate) {
        group.chosen = best.tradeoff;
        bits += best.cost;
      }
      offer(-negated);
    }
    return bits;
  }

  std::deque<Group> groups_;
  absl::btree_map<absl::string_view, Member*> members_;
  const Layers& layers_;
  Trial trial_;
  bool weighed_ = true;  // Whether every layer has a sensitivity, and not all are 0.
};

}  // namespace

absl::StatusOr<v1::Report> ChooseFormats(const Selection& selection, const Layers& layers,
                                         const std::vector<v1::Unit>& units, double target_bits,
                                         Trial trial) {
  if (!std::isfinite(target_bits) || target_bits <= 0)
    return Invalid("the target is %g bits; give a number such as 4.5", target_bits);
  ASSIGN_OR_RETURN(std::deque<Group> groups, GroupsOf(selection, layers, units));
  Chooser chooser(std::move(groups), layers, trial);
  for (int format = 0; format < kFormats; ++format) RETURN_IF_ERROR(chooser.Measure(format));
  return chooser.Choose(target_bits);
}

}  // namespace quantd::client
