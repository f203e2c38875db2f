#include "client/model/plan/model_plan.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "client/model/plan/bundles.h"
#include "client/model/plan/calls.h"
#include "client/model/plan/idle_layers.h"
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

// Makes a dry run of each call, and readies it for the real one.
class Planner {
 public:
  Planner(const TensorService& service, const RunSession* session, const QuantizeOptions& options)
      : service_(service), session_(session), options_(options), wait_(options.writer_wait) {
    plan_.mutable_report()->set_dry_run(options.dry_run);
  }

  // Returns whether to go on.
  bool Add(Bundle bundle) {
    v1::QuantizeRequest::Start start = DryRunOf(bundle);
    auto replies = service_.Call(start, {}, options_.call);
    if (bundle.size() > 1 && Faults::MayBeOfOneUnit(replies.status()))
      return std::ranges::all_of(bundle, [&](const auto& call) { return Add({&call, 1}); });
    if (!replies.ok()) return faults_.Add(replies.status(), start.unit());
    if (const absl::Status status = CheckFoldedScales(start.unit(), replies->admitted.admission());
        !status.ok()) {
      faults_.Add(status, start.unit());
      return false;
    }
    Keep(std::move(start), std::move(replies->admitted));
    return true;
  }

  absl::StatusOr<v1::PackedPlan> Finish() && {
    RETURN_IF_ERROR(faults_.status());
    return std::move(plan_);
  }

 private:
  v1::QuantizeRequest::Start DryRunOf(Bundle bundle) {
    v1::QuantizeRequest::Start start = Joined(bundle);
    // The factors that earlier calls have folded into these calls' units.
    for (const v1::QuantizeRequest::Start& call : bundle) {
      const v1::Consumer& first = call.unit().consumers(0);
      const auto scale = folded_scales_.find(first.layer());
      if (first.rescaled() && scale != folded_scales_.end()) *start.add_tensors() = scale->second;
    }
    if (session_ != nullptr) *start.mutable_session() = session_->ref;
    *start.mutable_writer_wait() = wire::ToProto(std::exchange(wait_, absl::ZeroDuration()));
    start.set_allow_partial(options_.allow_partial);
    start.set_dry_run(true);
    start.set_assume_gram(options_.dry_run);
    start.set_assume_ranges(options_.dry_run && options_.assume_ranges);
    start.set_defer_reports(true);
    return start;
  }

  void Keep(v1::QuantizeRequest::Start start, v1::QuantizeResponse::Admitted admitted) {
    for (const v1::TensorHeader& output : admitted.admission().outputs()) {
      if (output.role() == wire::kFoldedScaleRole) folded_scales_[output.layer()] = output;
    }
    for (const v1::Encoding& encoding : admitted.encodings())
      plan_.add_encodings(encoding.SerializeAsString());
    if (options_.dry_run) {
      v1::QuantizeResponse::Result result;
      result.mutable_layers()->Swap(admitted.mutable_layers());
      plan_.add_results(result.SerializeAsString());
    }
    v1::Report& report = *plan_.mutable_report();
    report.set_peak_reserved_bytes(
        std::max(report.peak_reserved_bytes(), admitted.admission().reserved_bytes()));
    if (admitted.has_calibration()) *report.mutable_calibration() = admitted.calibration();
    // From here on the pins, not the writers, decide whether the state will do.
    *start.mutable_pinned() = admitted.revisions();
    start.set_allow_partial(true);
    start.set_dry_run(false);
    v1::ModelPlan::Call call;
    *call.mutable_start() = std::move(start);
    *call.mutable_admission() = std::move(*admitted.mutable_admission());
    plan_.add_calls(call.SerializeAsString());
  }

  const TensorService& service_;
  const RunSession* session_;
  const QuantizeOptions& options_;
  absl::Duration wait_;                                    // Only the first call waits for writers.
  std::map<std::string, v1::TensorHeader> folded_scales_;  // By layer.
  Faults faults_;
  v1::PackedPlan plan_;
};

}  // namespace

absl::StatusOr<v1::PackedPlan> PlanModel(const TensorService& service, const RunSession* session,
                                         const Job& job, const Selection& selection,
                                         const QuantizeOptions& options) {
  ASSIGN_OR_RETURN(const Layers layers, LayersOf(job.model));
  ASSIGN_OR_RETURN(const Calls calls, Calls::Of(selection, layers, job.units));
  ASSIGN_OR_RETURN(IdleLayers idle, IdleLayers::Find(session, selection));
  Planner planner(service, session, options);
  const auto call_at = [&](size_t number) {
    v1::QuantizeRequest::Start call = calls[number];
    idle.Excuse(call);
    return call;
  };
  ForEachBundle(calls.size(), call_at, [&](Bundle bundle) { return planner.Add(bundle); });
  ASSIGN_OR_RETURN(v1::PackedPlan plan, std::move(planner).Finish());
  idle.Warn(*plan.mutable_report());
  return plan;
}

}  // namespace quantd::client
