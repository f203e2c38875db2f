#include "client/model/plan/model_plan.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "client/model/plan/bundles.h"
#include "client/model/plan/partial_tiles.h"
#include "client/model/plan/rewrite.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/units.h"
#include "proto/wire.h"

namespace quantd::client {
namespace {

// Gathers the faults of many calls into one status, with alike ones together.
class Faults {
 public:
  static bool MayBeOfOneUnit(const absl::Status& status) {
    return absl::IsInvalidArgument(status) || absl::IsFailedPrecondition(status) ||
           absl::IsResourceExhausted(status);
  }

  // Returns whether other calls may still have faults of their own.
  bool Add(const absl::Status& status, const v1::Unit& unit) {
    if (code_ == absl::StatusCode::kOk) code_ = status.code();
    const std::string message(status.message());
    std::vector<std::pair<std::string, std::string>> blanks;
    for (const v1::Consumer& consumer : unit.consumers())
      blanks.emplace_back(Quote(consumer.layer()), "");
    const std::string pattern = absl::StrReplaceAll(message, blanks);
    const auto [kind, is_new] = kinds_.try_emplace(pattern, groups_.size());
    if (is_new) groups_.push_back({message});
    const bool names_a_layer = pattern != message;
    for (size_t i = 0; !is_new && names_a_layer && i < blanks.size(); ++i) {
      groups_[kind->second].others.push_back(blanks[i].first);
    }
    return (is_new || names_a_layer) && MayBeOfOneUnit(status);
  }

  absl::Status status() const {
    std::vector<std::string> lines;
    for (const Group& group : groups_) {
      lines.push_back(group.message);
      if (group.others.empty()) continue;
      lines.push_back(
          absl::StrCat("  likewise ", group.others.size(), " more: ", Listed(group.others)));
    }
    return {code_, Listed(lines, "\n")};
  }

 private:
  struct Group {
    std::string message;
    std::vector<std::string> others = {};
  };

  absl::StatusCode code_ = absl::StatusCode::kOk;
  std::map<std::string, size_t> kinds_;
  std::vector<Group> groups_;
};

std::string FoldedScaleOf(const std::string& layer) { return layer + "." + wire::kFoldedScaleRole; }

// Declares the factors that earlier calls have folded into these calls' units.
void AddFoldedScales(Bundle bundle, const Rewrite& rewrite, v1::QuantizeRequest::Start& start) {
  for (const v1::QuantizeRequest::Start& call : bundle) {
    const v1::Consumer& first = call.unit().consumers(0);
    const v1::TensorHeader* scale = rewrite.Find(FoldedScaleOf(first.layer()));
    if (first.rescaled() && scale != nullptr) *start.add_tensors() = *scale;
  }
}

// A server that does not know of them would fold, and leave the next call its stale statistics.
absl::Status CheckFoldedScales(const v1::Unit& unit, const v1::Admission& admission) {
  const auto is_output = [&](const std::string& name) {
    return std::ranges::count(admission.outputs(), name, wire::TensorName) > 0;
  };
  for (const v1::Consumer& consumer : unit.consumers()) {
    const std::string& layer = consumer.layer();
    if (!consumer.wants_folded_scale() || is_output(FoldedScaleOf(layer)) ||
        !is_output(layer + ".weight"))
      continue;
    return Unready(
        "%s shares its input with layers that another rule smooths, which this server cannot allow "
        "for; upgrade it, or give them one rule",
        LayerLabel(layer));
  }
  return absl::OkStatus();
}

// Makes a dry run of every call, and readies each for the real one.
absl::Status CheckCalls(const TensorService& service, const RunSession* session,
                        const QuantizeOptions& options, Bundle calls, Rewrite& rewrite,
                        v1::ModelPlan& plan) {
  Faults faults;
  v1::Report& report = *plan.mutable_report();
  absl::Duration wait = options.writer_wait;
  std::vector<Bundle> left = Bundled(calls);
  std::ranges::reverse(left);
  while (!left.empty()) {
    const Bundle bundle = left.back();
    left.pop_back();
    v1::QuantizeRequest::Start start = Joined(bundle);
    AddFoldedScales(bundle, rewrite, start);
    if (session != nullptr) *start.mutable_session() = session->ref;
    *start.mutable_writer_wait() = wire::ToProto(std::exchange(wait, absl::ZeroDuration()));
    start.set_allow_partial(options.allow_partial);
    start.set_dry_run(true);
    start.set_assume_gram(options.dry_run);
    start.set_assume_ranges(options.dry_run && options.assume_ranges);
    start.set_defer_reports(true);
    auto replies = service.Call(start, {}, options.call);
    if (bundle.size() > 1 && Faults::MayBeOfOneUnit(replies.status())) {
      for (size_t i = bundle.size(); i-- > 0;) left.push_back(bundle.subspan(i, 1));
      continue;
    }
    if (!replies.ok()) {
      if (faults.Add(replies.status(), start.unit())) continue;
      break;
    }
    v1::QuantizeResponse::Admitted& admitted = replies->admitted;
    RETURN_IF_ERROR(CheckFoldedScales(start.unit(), admitted.admission()));
    RETURN_IF_ERROR(rewrite.Declare(start.tensors(), admitted.admission()));
    plan.mutable_encodings()->MergeFrom(admitted.encodings());
    if (options.dry_run) report.mutable_layers()->MergeFrom(admitted.layers());
    report.set_peak_reserved_bytes(
        std::max(report.peak_reserved_bytes(), admitted.admission().reserved_bytes()));
    if (admitted.has_calibration()) *report.mutable_calibration() = admitted.calibration();
    // From here on the pins, not the writers, decide whether the state will do.
    *start.mutable_pinned() = admitted.revisions();
    start.set_allow_partial(true);
    start.set_dry_run(false);
    v1::ModelPlan::Call& call = *plan.add_calls();
    *call.mutable_start() = std::move(start);
    *call.mutable_admission() = std::move(*admitted.mutable_admission());
  }
  return faults.status();
}

// A model has layers that calibration never runs, such as experts that got no token. Under a
// preset those are rounded without their stages, and each says so.
absl::Status ExcuseIdleLayers(const RunSession& session, const Selection& selection,
                              std::vector<v1::QuantizeRequest::Start>& calls, v1::Report& report) {
  const auto can_be_excused = [&](const v1::QuantizeRequest::Start& call) {
    const v1::Rule& rule = call.rule();
    return (!rule.transforms().empty() || rule.rounding().has_gptq()) &&
           std::ranges::all_of(call.unit().consumers(), [&](const v1::Consumer& each) {
             return each.rescale_only() || selection.rules.at(each.layer())->skip_unsuitable();
           });
  };
  if (!selection.for_runtimes || std::ranges::none_of(calls, can_be_excused))
    return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::vector<v1::Entry> entries, session.list_entries());
  std::set<std::string> observed;
  for (const v1::Entry& entry : entries) {
    observed.insert(entry.key().layer());
    observed.insert(entry.aliases().begin(), entry.aliases().end());
  }
  const auto is_idle = [&](const v1::Consumer& each) {
    return !each.rescale_only() && !observed.contains(each.layer());
  };
  // That is the wrong session, or one that is yet to be filled.
  if (std::ranges::none_of(selection.rules,
                           [&](const auto& each) { return observed.contains(each.first); }))
    return absl::OkStatus();
  std::vector<std::string> idle;
  for (v1::QuantizeRequest::Start& call : calls) {
    const auto& consumers = call.unit().consumers();
    const bool is_served = std::ranges::any_of(
        consumers, [&](const v1::Consumer& each) { return observed.contains(each.layer()); });
    if (!can_be_excused(call) || std::ranges::none_of(consumers, is_idle)) continue;
    call.mutable_rule()->set_allow_missing_gram(true);
    for (v1::Transform& transform : *call.mutable_rule()->mutable_transforms()) {
      if (transform.has_smooth())
        transform.mutable_smooth()->set_missing_statistics(v1::MISSING_STATISTICS_UNSMOOTHED);
      if (transform.has_awq())
        transform.mutable_awq()->set_missing_statistics(v1::MISSING_STATISTICS_UNSMOOTHED);
    }
    for (const v1::Consumer& consumer : consumers) {
      // Smoothing can go by the others of the unit, but GPTQ needs the layer's own input.
      if (is_idle(consumer) && (call.rule().rounding().has_gptq() || !is_served))
        idle.push_back(consumer.layer());
    }
  }
  if (!idle.empty()) {
    report.add_warnings(absl::StrCat("calibration did not reach ",
                                     Counted(std::ssize(idle), "layer"), ", such as ",
                                     Quote(idle[0]), "; each is rounded to nearest"));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::ModelPlan> PlanModel(const TensorService& service, const RunSession* session,
                                        const Job& job, const QuantizeOptions& options) {
  Model model = job.model;
  PartialTiles::Pad(job.selection, model);
  ASSIGN_OR_RETURN(const Layers layers, LayersOf(model));
  ASSIGN_OR_RETURN(auto calls, Resolve(job.selection, layers, job.units));
  v1::ModelPlan plan;
  plan.mutable_report()->set_dry_run(options.dry_run);
  if (session != nullptr)
    RETURN_IF_ERROR(ExcuseIdleLayers(*session, job.selection, calls, *plan.mutable_report()));
  Rewrite rewrite(model);
  RETURN_IF_ERROR(CheckCalls(service, session, options, calls, rewrite, plan));
  return plan;
}

}  // namespace quantd::client
