#include "client/model/plan/target_bits.h"

#include <re2/re2.h>

#include <algorithm>
#include <cmath>
#include <queue>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/model/conventions.h"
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
  double bits = 0;
  double loss = 0;
};

// Layers that get one format.
struct Group {
  v1::Rule rule;
  std::vector<v1::Consumer> layers = {};
  std::map<int, Tradeoff> tradeoffs = {};  // Of the formats that fit it.
  int chosen = kOwn;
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
  void Join(const std::string& a, const std::string& b) {
    const std::string first = Leader(a), second = Leader(b);
    if (first != second) follows_[second] = first;
  }

  std::string Leader(std::string name) const {
    while (follows_.contains(name)) name = follows_.at(name);
    return name;
  }

 private:
  std::map<std::string, std::string> follows_;
};

absl::StatusOr<std::vector<Group>> GroupsOf(const std::vector<Start>& calls,
                                            const Selection& selection) {
  Partners partners;
  std::vector<v1::Consumer> consumers;
  for (const Start& call : calls) {
    const size_t first = consumers.size();
    std::ranges::copy_if(call.unit().consumers(), std::back_inserter(consumers),
                         [](const v1::Consumer& each) { return !each.rescale_only(); });
    const std::string label = LayerLabel(consumers[first].layer());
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
    for (size_t i = first; i < consumers.size(); ++i) {
      const std::string& layer = consumers[i].layer();
      partners.Join(consumers[first].layer(), layer);
      // Runtimes load the experts of a layer in one format.
      if (const std::string experts = formats::ExpertsOf(layer); !experts.empty())
        partners.Join(experts, layer);
    }
  }
  for (const std::vector<std::string>& set : selection.fused) {
    for (const std::string& layer : set) partners.Join(set[0], layer);
  }
  std::vector<Group> groups;
  std::map<std::pair<std::string, const v1::Rule*>, size_t> places;
  for (const v1::Consumer& consumer : consumers) {
    const v1::Rule& rule = *selection.rules.at(consumer.layer());
    const auto [place, is_new] =
        places.try_emplace({partners.Leader(consumer.layer()), &rule}, groups.size());
    if (is_new) groups.push_back({rule});
    Group& group = groups[place->second];
    group.layers.push_back(consumer);
    group.has_experts |= selection.for_runtimes && !formats::ExpertsOf(consumer.layer()).empty();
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
  for (const v1::Consumer& consumer : group.layers) {
    const std::vector<v1::TensorHeader>& tensors = layers.at(consumer.layer());
    const auto weight = std::ranges::find(tensors, "weight", &v1::TensorHeader::role);
    if (weight == tensors.end()) return std::nullopt;
    const auto blocking =
        scheme->BlockingOf(wire::ToShape(weight->shape()), wire::InputAxis(consumer));
    if (!blocking.ok()) return std::nullopt;
    bytes += scheme->StoredBytes(wire::FromProto(weight->dtype()), *blocking);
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
    for (const v1::Consumer& consumer : group.layers) {
      const std::string& layer = consumer.layer();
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
  Chooser(std::vector<Group> groups, const Layers& layers, Trial trial)
      : groups_(std::move(groups)), layers_(layers), trial_(trial) {
    for (const Group& group : groups_)
      weighed_ &= std::ranges::all_of(group.layers, &v1::Consumer::has_sensitivity);
    weighed_ &= std::ranges::any_of(groups_, [](const Group& group) {
      return std::ranges::any_of(group.layers,
                                 [](const auto& layer) { return layer.sensitivity() > 0; });
    });
  }

  // Rounds to nearest, which is quick, and ranks formats much as the full rule would.
  absl::Status Measure(int format) {
    RecipeBuilder builder;
    std::vector<Group*> tried;
    for (Group& group : groups_) {
      std::optional<v1::Rule> rule = InFormat(group.rule, format);
      const std::optional<int64_t> bytes = rule ? BytesUnder(*rule, group, layers_) : std::nullopt;
      if (!rule || !bytes) continue;
      group.tradeoffs[format].bits = 8 * static_cast<double>(*bytes);
      rule->clear_transforms();
      rule->clear_rounding();
      // Without sensitivities the loss is the output's, where that can be had; a sample is too
      // rough.
      if (!rule->has_measure_output()) rule->set_measure_output(!weighed_);
      rule->set_allow_missing_gram(true);
      v1::PerBlock& method = *rule->mutable_method()->mutable_per_block();
      if (method.scale_fit() == v1::PerBlock::SCALE_FIT_SEARCH) method.clear_scale_fit();
      builder.Add(*std::move(rule), group);
      tried.push_back(&group);
    }
    if (tried.empty()) return absl::OkStatus();
    ASSIGN_OR_RETURN(const v1::Report report, trial_(builder.recipe, /*observed=*/!weighed_));
    std::map<std::string, const v1::LayerReport*> figures;
    for (const v1::LayerReport& layer : report.layers()) figures[layer.name()] = &layer;
    for (Group* group : tried) {
      Tradeoff& tradeoff = group->tradeoffs[format];
      for (const v1::Consumer& consumer : group->layers) {
        const v1::LayerReport& layer = *figures.at(consumer.layer());
        elements_[layer.name()] = layer.elements();
        tradeoff.loss += Loss(consumer, layer);
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<v1::Report> Choose(double target_bits) {
    double elements = 0;
    for (const auto& [layer, count] : elements_) elements += static_cast<double>(count);
    double bits = 0;
    for (Group& group : groups_) {
      if (group.tradeoffs.empty()) {
        return Invalid("%s fits none of the formats to choose from; give it a `keep` rule",
                       LayerLabel(group.layers[0].layer()));
      }
      group.chosen = std::ranges::min_element(group.tradeoffs, {}, [](const auto& each) {
                       return std::pair(each.second.bits, each.second.loss);
                     })->first;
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
    for (const Group& group : groups_)
      builder.Add(InFormat(group.rule, group.chosen).value_or(group.rule), group);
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
  double Loss(const v1::Consumer& consumer, const v1::LayerReport& layer) const {
    if (weighed_) return consumer.sensitivity() * layer.noise();
    const double signal = layer.has_output() ? layer.output().signal() : layer.signal();
    return signal > 0 ? (layer.has_output() ? layer.output().noise() : layer.noise()) / signal : 0;
  }

  struct Upgrade {
    double rate = 0;  // The loss saved for each bit.
    double cost = 0;
    int format = kOwn;
  };

  // The change that gains most for each bit. Its rate is 0 if none both gains and fits.
  static Upgrade BestUpgrade(const Group& group, double spare) {
    const Tradeoff& now = group.tradeoffs.at(group.chosen);
    Upgrade best;
    for (const auto& [format, tradeoff] : group.tradeoffs) {
      const double cost = tradeoff.bits - now.bits;
      const double rate = (now.loss - tradeoff.loss) / std::max(cost, 1.0);
      if (cost <= spare && rate > best.rate) best = {rate, cost, format};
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
        group.chosen = best.format;
        bits += best.cost;
      }
      offer(-negated);
    }
    return bits;
  }

  std::vector<Group> groups_;
  const Layers& layers_;
  Trial trial_;
  bool weighed_ = true;  // Whether every layer has a sensitivity, and not all are 0.
  std::map<std::string, int64_t> elements_;
};

}  // namespace

absl::StatusOr<v1::Report> ChooseFormats(const Selection& selection, const Layers& layers,
                                         const std::vector<v1::Unit>& units, double target_bits,
                                         Trial trial) {
  if (!std::isfinite(target_bits) || target_bits <= 0)
    return Invalid("the target is %g bits; give a number such as 4.5", target_bits);
  ASSIGN_OR_RETURN(const std::vector<Start> calls, Resolve(selection, layers, units));
  ASSIGN_OR_RETURN(std::vector<Group> groups, GroupsOf(calls, selection));
  Chooser chooser(std::move(groups), layers, trial);
  for (int format = 0; format < kFormats; ++format) RETURN_IF_ERROR(chooser.Measure(format));
  return chooser.Choose(target_bits);
}

}  // namespace quantd::client
