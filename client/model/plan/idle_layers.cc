#include "client/model/plan/idle_layers.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"

namespace quantd::client {
namespace {

bool HasStages(const v1::Rule& rule) {
  return !rule.transforms().empty() || rule.rounding().has_gptq();
}

}  // namespace

absl::StatusOr<IdleLayers> IdleLayers::Find(const RunSession* session, const Selection& selection) {
  IdleLayers idle(selection);
  const auto can_be_excused = [](const auto& each) {
    return HasStages(*each.second) && each.second->skip_unsuitable();
  };
  if (session == nullptr || !selection.for_runtimes ||
      std::ranges::none_of(selection.rules, can_be_excused))
    return idle;
  ASSIGN_OR_RETURN(const std::vector<v1::Entry> entries, session->list_entries());
  for (const v1::Entry& entry : entries) {
    idle.observed_.insert(entry.key().layer());
    idle.observed_.insert(entry.aliases().begin(), entry.aliases().end());
  }
  // That is the wrong session, or one that is yet to be filled.
  if (std::ranges::none_of(selection.rules,
                           [&](const auto& each) { return idle.observed_.contains(each.first); }))
    idle.observed_.clear();
  return idle;
}

void IdleLayers::Excuse(v1::QuantizeRequest::Start& call) {
  const auto& consumers = call.unit().consumers();
  const auto is_observed = [&](const v1::Consumer& each) {
    return observed_.contains(each.layer());
  };
  const auto is_idle = [&](const v1::Consumer& each) {
    return !each.rescale_only() && !is_observed(each);
  };
  const auto is_demanded = [&](const v1::Consumer& each) {
    return !each.rescale_only() && !selection_->rules.at(each.layer())->skip_unsuitable();
  };
  if (observed_.empty() || !HasStages(call.rule()) || std::ranges::any_of(consumers, is_demanded) ||
      std::ranges::none_of(consumers, is_idle))
    return;
  call.mutable_rule()->set_allow_missing_gram(true);
  for (v1::Transform& transform : *call.mutable_rule()->mutable_transforms()) {
    if (transform.has_smooth())
      transform.mutable_smooth()->set_missing_statistics(v1::MISSING_STATISTICS_UNSMOOTHED);
    if (transform.has_awq())
      transform.mutable_awq()->set_missing_statistics(v1::MISSING_STATISTICS_UNSMOOTHED);
  }
  // Smoothing can go by the others of the unit, but GPTQ needs the layer's own input.
  if (!call.rule().rounding().has_gptq() && std::ranges::any_of(consumers, is_observed)) return;
  for (const v1::Consumer& consumer : consumers) {
    if (is_idle(consumer) && count_++ == 0) example_ = consumer.layer();
  }
}

void IdleLayers::Warn(v1::Report& report) const {
  if (count_ == 0) return;
  report.add_warnings(absl::StrCat("calibration did not reach ", Counted(count_, "layer"),
                                   ", such as ", Quote(example_), "; each is rounded to nearest"));
}

}  // namespace quantd::client
