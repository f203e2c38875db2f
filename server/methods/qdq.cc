#include <algorithm>

#include "kernels/text.h"
#include "server/methods/methods.h"
#include "server/methods/options.h"
#include "server/methods/pass.h"

namespace quantd::server {
namespace {

using v1::Qdq;

// The axis with a scale for each index; none for one scale in all.
using ScaleAxis = std::optional<int>;

absl::Status CheckOptions(const Qdq& options) {
  RETURN_IF_ERROR(CheckKnown("target", options.target()));
  const int32_t bits = options.has_num_bits() ? options.num_bits() : 8;
  if (bits != 8 || (options.exponent_bits() != 0 && options.exponent_bits() != 4)) {
    return Invalid(
        "num_bits is %d and exponent_bits %d; qdq has INT8 (8 and 0) and FP8 E4M3 (8 and 4), and "
        "per_block has other widths",
        bits, options.exponent_bits());
  }
  if (options.has_role() && options.role() != "weight" && options.role() != "input") {
    return Invalid("role is %s; use \"weight\" or \"input\"", Quote(options.role()));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> RoleOf(const Qdq& options, const Plan& plan, const std::string& layer) {
  if (options.has_role()) return options.role();
  if (!plan.Has(layer, "input")) return "weight";
  if (!plan.Has(layer, "weight")) return "input";
  return Invalid("%s has both a weight and an input; say which with the option `role`",
                 LayerLabel(layer));
}

absl::StatusOr<ScaleAxis> AxisOf(const Qdq& options, const Shape& shape,
                                 const std::optional<Input>& amax) {
  const int rank = static_cast<int>(shape.size());
  ScaleAxis axis;
  if (options.has_axis()) {
    if (options.axis() < -rank || options.axis() >= rank) {
      return Invalid("axis %d is not in shape %s; choose one that is, or leave it out",
                     options.axis(), ShapeString(shape));
    }
    axis = (options.axis() + rank) % rank;
  }
  if (!amax || (amax->elements == 1 && !axis)) return axis;
  const auto is_long = [](int64_t size) { return size > 1; };
  if (std::ranges::count_if(amax->shape, is_long) > 1) {
    return Invalid("amax has shape %s, which scales several axes; use one axis, or per_block",
                   ShapeString(amax->shape));
  }
  if (amax->shape.size() > 1 && amax->elements > 1) {
    const auto own =
        static_cast<int>(std::ranges::find_if(amax->shape, is_long) - amax->shape.begin());
    if (axis.value_or(own) != own) {
      return Invalid(
          "amax has shape %s, which is not along axis %d; reshape it, or correct the axis",
          ShapeString(amax->shape), *axis);
    }
    axis = own;
  }
  const int chosen = axis.value_or(0);
  if (chosen >= rank || shape[chosen] != amax->elements) {
    return Invalid(
        "amax has %d values, which does not fit axis %d of shape %s; correct it, or set `axis`",
        amax->elements, chosen, ShapeString(shape));
  }
  return chosen;
}

absl::Status CheckTarget(const Qdq& options, const Input& input, ScaleAxis axis) {
  if (options.target() == Qdq::TARGET_ONNX) return absl::OkStatus();
  const bool int8 = options.exponent_bits() == 0;
  if (axis && (!int8 || *axis != 0)) {
    return Invalid(
        "TensorRT has scales per channel only for INT8 on axis 0, not %s on axis %d; use one "
        "scale, or the target \"onnx\"",
        int8 ? "INT8" : "FP8", *axis);
  }
  if (options.target() == Qdq::TARGET_TENSORRT_RTX && int8 && input.role == "input") {
    return Invalid(
        "TensorRT-RTX has no INT8 activations; use FP8 (exponent_bits 4), or another target");
  }
  return absl::OkStatus();
}

struct QdqJob {
  absl::Status operator()(Exchange& io) const {
    std::optional<Ranges> ranges;
    if (amax || observed) {
      ASSIGN_OR_RETURN(std::vector<float> magnitudes, amax ? Given(io) : FromSession());
      ranges = {std::vector<float>(magnitudes.size()), std::move(magnitudes)};
    }
    ASSIGN_OR_RETURN(const auto sums, RunPass(pass, {.ranges = ranges ? &*ranges : nullptr}, io));
    AddFigures(pass.input, sums, *report);
    if (sums.degenerate_blocks > 0) {
      report->add_fallbacks(absl::StrFormat("%d of %d scales are 1, since their amax is 0",
                                            sums.degenerate_blocks, pass.blocking.blocks()));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<float>> Given(Exchange& io) const {
    ASSIGN_OR_RETURN(std::vector<float> values, ReceiveFloats(io, amax.value()));
    const float least = std::ranges::min(values);
    if (least >= 0) return values;
    return Invalid("%s holds %g; it is a magnitude, so give 0 or more", amax.value().Label(),
                   least);
  }

  absl::StatusOr<std::vector<float>> FromSession() const {
    ASSIGN_OR_RETURN(const Statistics statistics, session->Load(observed.value()));
    std::vector<float> magnitudes = statistics.Magnitudes();
    if (pass.blocking.blocks() == 1) magnitudes = {std::ranges::max(magnitudes)};
    return magnitudes;
  }

  Pass pass;
  std::optional<Input> amax;
  std::optional<Snapshot::Found> observed;
  Snapshot* session;
  v1::LayerReport* report;
};

absl::StatusOr<std::optional<Snapshot::Found>> FindObserved(Snapshot& session, const Input& input,
                                                            ScaleAxis axis) {
  ASSIGN_OR_RETURN(auto found,
                   session.Find(input.layer, input.role == "weight" ? v1::EntryKey::ROLE_WEIGHT
                                                                    : v1::EntryKey::ROLE_INPUT));
  if (!found) return found;
  const StatisticsSpec& spec = found->spec;
  const int own =
      spec.channel_axis >= 0 ? spec.channel_axis : static_cast<int>(input.shape.size()) - 1;
  const bool same_width =
      own >= 0 && own < std::ssize(input.shape) && spec.width == input.shape[own];
  if (axis ? own == *axis && same_width : same_width || input.shape.empty() || session.ragged())
    return found;
  if (!axis) {
    return Unready(
        "%s has shape %s, but the session observed %d channels on axis %d; delete those "
        "statistics, or give an amax",
        input.Label(), ShapeString(input.shape), spec.width, own);
  }
  return Unready(
      "%s needs ranges for axis %d of shape %s, but the session has %d on axis %d; observe it with "
      "that channel axis, or give an amax",
      input.Label(), *axis, ShapeString(input.shape), spec.width, own);
}

absl::StatusOr<Job> PlanQdqLayer(const MethodRequest& request, const v1::Consumer& target) {
  const std::string& layer = target.layer();
  const Qdq& options = request.rule.method().qdq();
  Plan& plan = request.plan;
  std::optional<Input> amax;
  if (plan.Has(layer, "amax")) {
    ASSIGN_OR_RETURN(amax, plan.TakeFloats(layer, "amax"));
    plan.Hold(amax->bytes + 8 * amax->elements);
  }
  ASSIGN_OR_RETURN(const std::string role, RoleOf(options, plan, layer));
  ASSIGN_OR_RETURN(const Input input, plan.TakeFloats(layer, role));
  ASSIGN_OR_RETURN(const ScaleAxis axis, Within(input.Label(), AxisOf(options, input.shape, amax)));
  RETURN_IF_ERROR(Within(input.Label(), CheckTarget(options, input, axis)));

  const bool int8 = options.exponent_bits() == 0;
  const kernels::Grid grid =
      int8 ? kernels::IntegerGrid(-128, 127) : kernels::FloatGrid(kernels::E4M3());
  QdqJob job{.pass = {.input = input,
                      .blocking = axis ? kernels::Blocking::Channels(input.shape, *axis)
                                       : kernels::Blocking::Whole(input.elements),
                      .grid = grid,
                      .rule = {.divisor = grid.max, .one_if_zero = true}},
             .amax = amax,
             .session = &request.session,
             .report = &plan.Report(layer)};
  if (!amax) {
    ASSIGN_OR_RETURN(job.observed, FindObserved(request.session, input, axis));
  }
  if (target.rescaled() && role == "weight") {
    if (amax)
      return Invalid(
          "%s was rescaled by smoothing, so its amax no longer applies; remove one or the other",
          input.Label());
    if (job.observed)
      job.report->add_fallbacks(
          "amax comes from the weight: the session's is from before smoothing");
    job.observed.reset();
  }
  if (job.observed) {
    NoteObserved(*job.observed, *job.report);
    plan.Hold(3 * job.observed->spec.bytes());
  }
  job.report->mutable_qdq()->set_amax_source(amax ? "given" : job.observed ? "session" : "tensor");
  Pass& pass = job.pass;
  pass.emulated = plan.AddOutput(layer, "output", input.dtype, input.shape);
  pass.scales =
      plan.AddOutput(layer, "scale", DType::kF32, axis ? Shape{input.shape[*axis]} : Shape{});
  if (options.codes()) pass.codes = plan.AddOutput(layer, "codes", grid.storage, input.shape);
  pass.Reserve(plan, /*has_ranges=*/amax || job.observed, /*is_held=*/false);
  v1::Encoding& encoding = plan.AddEncoding(input);
  encoding.set_codes_role("output");
  encoding.add_auxiliary_roles("scale");
  if (options.codes()) encoding.add_auxiliary_roles("codes");
  return job;
}

}  // namespace

absl::StatusOr<Job> PlanQdq(const MethodRequest& request) {
  RETURN_IF_ERROR(Within(request.Label(), CheckOptions(request.rule.method().qdq())));
  std::vector<Job> jobs;
  for (const v1::Consumer& target : request.targets) {
    ASSIGN_OR_RETURN(jobs.emplace_back(), PlanQdqLayer(request, target));
  }
  return InSequence(std::move(jobs));
}

}  // namespace quantd::server
