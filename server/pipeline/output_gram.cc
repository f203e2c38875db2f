#include "server/pipeline/output_gram.h"

#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/units.h"
#include "server/pipeline/slabs.h"

namespace quantd::server {

absl::StatusOr<std::optional<OutputGram>> OutputGram::Take(const v1::Consumer& target, Plan& plan) {
  const std::string& layer = target.layer();
  if (!plan.Has(layer, wire::kOutputGramRole)) return std::nullopt;
  ASSIGN_OR_RETURN(const Input weight, plan.Describe(layer, "weight"));
  ASSIGN_OR_RETURN(const Input gram, TakeGram(plan, layer, wire::kOutputGramRole));
  OutputGram taken(gram);
  const int64_t width = WidthOfGram(gram);
  if (weight.shape.size() != 2 || weight.shape[1 - wire::InputAxis(target)] != width) {
    return Invalid("%s is for a matrix with %d outputs, but %s has shape %s; check input_axis",
                   gram.Label(), width, weight.Label(), ShapeString(weight.shape));
  }
  if (!plan.Has(layer, wire::kOutputScaleRole)) return taken;
  ASSIGN_OR_RETURN(const Input scale, plan.TakeStatistics(layer, wire::kOutputScaleRole));
  if (scale.shape != Shape{width}) {
    return Invalid("%s has shape %s; send one value for each of the %d outputs", scale.Label(),
                   ShapeString(scale.shape), width);
  }
  taken.output_scale_ = scale;
  return taken;
}

int64_t OutputGram::DeviceBytes() const {
  const int64_t width = WidthOfGram(gram_);
  return 4 * kernels::TriangleSize(width) + kernels::FactoriseBytes(width);
}

absl::Status OutputGram::Receive(Exchange& io) {
  ASSIGN_OR_RETURN(received_, ReceiveGram(io, gram_));
  if (!output_scale_) return absl::OkStatus();
  ASSIGN_OR_RETURN(gradient_scales_, ReceiveFloats(io, *output_scale_));
  for (size_t i = 0; i < gradient_scales_.size(); ++i) {
    float& scale = gradient_scales_[i];
    if (scale <= 0)
      return Invalid("%s holds %g; send ones, or what a fold made of them", output_scale_->Label(),
                     scale);
    scale = 1 / scale;
    received_.diagonal[i] *= double{scale} * scale;
  }
  return absl::OkStatus();
}

absl::StatusOr<kernels::FactoredHessian> OutputGram::Factorise(double damping,
                                                               kernels::Stream& stream) {
  ReceivedGram received = std::move(received_);
  ASSIGN_OR_RETURN(const kernels::Buffer packed,
                   stream.Mirror(std::as_writable_bytes(std::span(received.packed))));
  const kernels::Gram gram{kernels::As<float>(packed), 1, gradient_scales_, received.diagonal};
  return Within(gram_.Label(), kernels::Factorise(gram, /*groups=*/{1}, damping, stream));
}

}  // namespace quantd::server
