#include <cmath>

#include "kernels/base/text.h"
#include "proto/options.h"
#include "proto/wire.h"
#include "server/methods/methods.h"
#include "server/pipeline/pass.h"

namespace quantd::server {
namespace {

using v1::Nnue;

// How one of a layer's tensors is stored. Constants are rounded to f32 once.
struct FixedPoint {
  const char* role;
  DType storage;
  double scale;
  double bound = INFINITY;
  bool saturates = false;  // Otherwise a code that does not fit is an error.

  kernels::Grid grid() const {
    return kernels::FixedPointGrid(storage, static_cast<float>(scale), static_cast<float>(bound));
  }
};

bool HasFeatures(const Nnue& options) {
  return options.role() == Nnue::ROLE_FEATURE_TRANSFORMER ||
         options.role() == Nnue::ROLE_INT8_FEATURES;
}

// The tensors that a layer of this role may have, its weight first.
absl::StatusOr<std::vector<FixedPoint>> TensorsOf(const Nnue& options) {
  const auto constant = [](const char* name, bool is_set, double value, double fallback) {
    return Option<double>(name, is_set, value, {fallback, 1e-9, 1e9});
  };
  ASSIGN_OR_RETURN(const double score,
                   constant("nnue2score", options.has_nnue2score(), options.nnue2score(), 600));
  ASSIGN_OR_RETURN(const double hidden,
                   constant("weight_scale_hidden", options.has_weight_scale_hidden(),
                            options.weight_scale_hidden(), 64));
  ASSIGN_OR_RETURN(const double out, constant("weight_scale_out", options.has_weight_scale_out(),
                                              options.weight_scale_out(), 16));
  ASSIGN_OR_RETURN(const double one, constant("quantized_one", options.has_quantized_one(),
                                              options.quantized_one(), 127));
  const auto dense = [&](double usual_weight_scale,
                         double usual_bias_scale) -> absl::StatusOr<std::vector<FixedPoint>> {
    ASSIGN_OR_RETURN(const double weight, constant("weight_scale", options.has_weight_scale(),
                                                   options.weight_scale(), usual_weight_scale));
    ASSIGN_OR_RETURN(const double bias, constant("bias_scale", options.has_bias_scale(),
                                                 options.bias_scale(), usual_bias_scale));
    return std::vector<FixedPoint>{{"weight", DType::kI8, weight, one / weight},
                                   {"bias", DType::kI32, bias}};
  };
  if (HasFeatures(options) && (options.has_weight_scale() || options.has_bias_scale()))
    return Invalid("weight_scale and bias_scale are for dense layers; set quantized_one");
  switch (options.role()) {
    case Nnue::ROLE_FEATURE_TRANSFORMER:
      return std::vector<FixedPoint>{{"weight", DType::kI16, one},
                                     {"bias", DType::kI16, one},
                                     {"psqt_weight", DType::kI32, score * out}};
    case Nnue::ROLE_INT8_FEATURES:
      return std::vector<FixedPoint>{{"weight", DType::kI8, one, INFINITY, /*saturates=*/true},
                                     {"psqt_weight", DType::kI32, score * out}};
    case Nnue::ROLE_HIDDEN:
      return dense(hidden, hidden * one);
    case Nnue::ROLE_OUTPUT:
      return dense(score * out / one, score * out);
    default:
      return Invalid(
          "nnue needs a role; choose feature_transformer, int8_features, hidden or output");
  }
}

Job PlanTensor(Plan& plan, const Input& input, const FixedPoint& format) {
  Pass pass{input, kernels::Blocking::Whole(input.elements), format.grid()};
  pass.codes = plan.AddOutput(input.layer, input.role, format.storage, input.shape);
  pass.Reserve(plan, /*has_ranges=*/false, /*is_held=*/false);
  v1::Encoding& encoding = plan.AddEncoding(input);
  encoding.set_codes_role(input.role);
  encoding.set_fixed_point_scale(pass.grid.multiplier);
  return [pass, format, &report = plan.Report(input.layer)](Exchange& io) {
    const kernels::Grid& grid = pass.grid;
    ASSIGN_OR_RETURN(const kernels::ErrorSums sums, RunPass(pass, {}, io));
    if (sums.overflowed > 0 && !format.saturates) {
      return Invalid(
          "%s: %d of its values do not fit %s at scale %g, which holds %g to %g, while the largest "
          "magnitude is %g; clip them in training, or lower the scale",
          pass.input.Label(), sums.overflowed, DTypeName(grid.storage), grid.multiplier,
          grid.min / grid.multiplier, grid.max / grid.multiplier, sums.max_magnitude);
    }
    AddFigures(pass.input, sums, report);
    if (pass.input.role != "weight") return absl::OkStatus();
    v1::NnueClipping& clipping = *report.mutable_nnue();
    clipping.set_clipped(sums.clipped);
    clipping.set_total_elements(pass.input.elements);
    clipping.set_clipped_max(std::max(0.0F, sums.max_magnitude - grid.bound));
    clipping.set_max_weight(std::isfinite(format.bound) ? format.bound : 0);
    if (format.saturates) {
      clipping.set_clipped(sums.overflowed);
      clipping.set_clipped_max(sums.overflowed > 0 ? sums.max_error : 0);
      clipping.set_max_weight(grid.max / grid.multiplier);
    }
    return absl::OkStatus();
  };
}

struct ClipJob {
  absl::Status operator()(Exchange& io) const {
    std::vector<float> offsets;
    if (virtual_weight) {
      ASSIGN_OR_RETURN(offsets, ReceiveFloats(io, *virtual_weight));
    }
    ASSIGN_OR_RETURN(const kernels::Buffer operands, io.stream.UploadArray(offsets));
    SlabPump pump(io, weight);
    const int64_t length = repeats.SlabLength();
    for (int64_t first = 0; first < repeats.length(); first += length) {
      const kernels::Slab slab = repeats.Slice(first, length);
      const int64_t bytes = slab.elements * kernels::ElementBytes(weight.dtype);
      ASSIGN_OR_RETURN(const void* data, pump.In(bytes));
      io.stream.Run(
          kernels::AdjustOp{.data = data,
                            .dtype = weight.dtype,
                            .rows = slab.layout.rows,
                            .cols = slab.layout.cols,
                            .kind = kernels::Adjustment::kClip,
                            .operands = virtual_weight ? kernels::As<float>(operands) : nullptr,
                            .bound = static_cast<float>(bound),
                            .values = pump.Out(output, bytes),
                            .sums = pump.Sums(slab)});
      RETURN_IF_ERROR(pump.EndSlab());
    }
    ASSIGN_OR_RETURN(const kernels::ErrorSums sums, pump.Finish());
    clipping->set_clipped(sums.clipped);
    clipping->set_total_elements(weight.elements);
    clipping->set_clipped_max(sums.max_error);
    clipping->set_max_weight(bound);
    return absl::OkStatus();
  }

  Input weight;
  std::optional<Input> virtual_weight;
  kernels::Blocking repeats;  // The weight, with a row for each copy of the virtual weight.
  double bound;
  Output output;
  v1::NnueClipping* clipping;
};

}  // namespace

absl::StatusOr<Job> PlanNnue(const MethodRequest& request) {
  Plan& plan = request.plan;
  ASSIGN_OR_RETURN(const auto formats,
                   Within(request.Label(), TensorsOf(request.rule.method().nnue())));
  std::vector<Job> jobs;
  for (const v1::Consumer& target : request.targets) {
    const std::string& layer = target.layer();
    if (!HasFeatures(request.rule.method().nnue()) && plan.Has(layer, "psqt_weight")) {
      return Invalid("%s has a psqt_weight, which only a feature_transformer has; correct the role",
                     LayerLabel(layer));
    }
    for (const FixedPoint& format : formats) {
      if (&format != formats.data() && !plan.Has(layer, format.role)) continue;
      ASSIGN_OR_RETURN(const Input input, plan.TakeFloats(layer, format.role));
      jobs.push_back(PlanTensor(plan, input, format));
    }
  }
  return InSequence(std::move(jobs));
}

absl::StatusOr<Job> PlanClip(const v1::ClipWeightsRequest::Start& start, Plan& plan,
                             v1::NnueClipping& clipping) {
  const std::string& layer = plan.tensors()[0].layer();
  for (const v1::TensorHeader& tensor : plan.tensors()) {
    if (tensor.layer() == layer) continue;
    return Invalid("%s and %s are in one call; clip one layer at a time", LayerLabel(layer),
                   LayerLabel(tensor.layer()));
  }
  if (wire::HasUnknownFields(start.nnue())) {
    return Invalid("%s: the options have fields that this server (%s) does not know; upgrade it",
                   LayerLabel(layer), QUANTD_VERSION);
  }
  ASSIGN_OR_RETURN(const auto formats, Within(LayerLabel(layer), TensorsOf(start.nnue())));
  if (!std::isfinite(formats[0].bound)) {
    return Invalid(
        "%s: a feature_transformer has no bounds, nor have int8_features; clip hidden and output "
        "layers",
        LayerLabel(layer));
  }
  std::optional<Input> extra;
  if (plan.Has(layer, "virtual_weight")) {
    ASSIGN_OR_RETURN(extra, plan.TakeFloats(layer, "virtual_weight"));
    plan.Hold(12 * extra->elements);
  }
  ASSIGN_OR_RETURN(const Input weight, plan.TakeFloats(layer, "weight"));
  if (extra &&
      (extra->shape.size() != weight.shape.size() || weight.shape.empty() ||
       weight.shape[0] % extra->shape[0] != 0 ||
       !std::equal(weight.shape.begin() + 1, weight.shape.end(), extra->shape.begin() + 1))) {
    return Invalid("%s has shape %s, which does not repeat down the weight's %s; correct it",
                   extra->Label(), ShapeString(extra->shape), ShapeString(weight.shape));
  }
  const auto repeats =
      extra ? kernels::Blocking::Rows(weight.elements / extra->elements, extra->elements)
            : kernels::Blocking::Whole(weight.elements);
  const int64_t slab =
      repeats.Slice(0, repeats.SlabLength()).elements * kernels::ElementBytes(weight.dtype);
  plan.Borrow(PumpBytes(slab, slab));
  return ClipJob{weight,
                 extra,
                 repeats,
                 formats[0].bound,
                 plan.AddOutput(layer, "weight", weight.dtype, weight.shape),
                 &clipping};
}

}  // namespace quantd::server
