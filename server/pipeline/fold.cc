#include "server/pipeline/fold.h"

#include <algorithm>

#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/units.h"

namespace quantd::server {

using kernels::Adjustment;

ChannelMatrix ChannelMatrix::Of(const Input& input, int axis) {
  const int64_t cols = input.elements / input.shape[0];
  // A vector is one row, so that it is worked on in whole SIMD vectors.
  if (input.shape.size() == 1) return {.cols = input.elements, .channels = input.elements};
  return {.rows = input.shape[0],
          .cols = cols,
          .per_row = axis == 0,
          .channels = input.shape[axis],
          .repeat = axis == 0 ? 1 : cols / input.shape[1]};
}

std::vector<float> ChannelMatrix::Spread(const std::vector<float>& by_channel) const {
  std::vector<float> spread;
  spread.reserve(channels * repeat);
  for (const float value : by_channel) spread.insert(spread.end(), repeat, value);
  return spread;
}

absl::StatusOr<Fold> Fold::Create(const MethodRequest& request, int64_t width) {
  Fold fold;
  fold.producer_ = request.unit.producer();
  fold.sources_ = width;
  if (fold.producer_.has_tied()) {
    const v1::Producer::TiedChannels& tied = fold.producer_.tied();
    if (width % (tied.head_size() * tied.repeats()) != 0) {
      return Invalid(
          "%s has %d input channels, which is no multiple of head_size %d times repeats "
          "%d; correct the unit's `tied`",
          request.Label(), width, tied.head_size(), tied.repeats());
    }
    fold.sources_ /= tied.repeats();
  }
  Plan& plan = request.plan;
  RETURN_IF_ERROR(fold.AddProducer(plan, "weight"));
  for (const char* role : {"bias", wire::kOutputScaleRole}) {
    if (plan.Has(fold.producer(), role)) RETURN_IF_ERROR(fold.AddProducer(plan, role));
  }
  for (const v1::Consumer& consumer : request.unit.consumers()) {
    if (!consumer.rescale_only()) continue;
    ASSIGN_OR_RETURN(Input weight, plan.TakeFloats(consumer.layer(), "weight"));
    const int axis = wire::InputAxis(consumer);
    if (weight.shape.size() < 2 || weight.shape[axis] != width) {
      return Invalid("%s has shape %s, but its unit's input has %d channels; correct the unit",
                     weight.Label(), ShapeString(weight.shape), width);
    }
    fold.Add(plan, std::move(weight), axis, Adjustment::kMultiply);
    if (!consumer.wants_folded_scale()) continue;
    fold.folded_scales_.push_back(
        plan.AddOutput(consumer.layer(), wire::kFoldedScaleRole, DType::kF32, {width}));
  }
  return fold;
}

absl::Status Fold::AddProducer(Plan& plan, const char* role) {
  ASSIGN_OR_RETURN(Input input, plan.TakeFloats(producer(), role));
  const int axis = input.shape.size() > 1 ? producer_.output_axis() : 0;
  const int64_t channels = input.shape.empty() ? 0 : input.shape[axis];
  const v1::Producer::RowSlice& rows = producer_.rows();
  const bool fits = producer_.has_rows()
                        ? rows.count() == sources_ && rows.offset() + rows.count() <= channels
                        : channels == sources_;
  if (!fits) {
    return Invalid(
        "%s has shape %s, but must produce the %d channels that its unit reads%s; correct the "
        "unit's `rows`, `tied` or `output_axis`, or leave it without a producer",
        input.Label(), ShapeString(input.shape), sources_,
        producer_.has_rows() ? absl::StrFormat(", in %d rows from %d", rows.count(), rows.offset())
                             : "");
  }
  const bool one_plus = producer_.form() == v1::Producer::FORM_ONE_PLUS_W && input.role == "weight";
  Add(plan, std::move(input), axis, one_plus ? Adjustment::kDivideOnePlus : Adjustment::kDivide);
  return absl::OkStatus();
}

void Fold::Add(Plan& plan, Input input, int axis, Adjustment kind) {
  const ChannelMatrix matrix = ChannelMatrix::Of(input, axis);
  plan.Hold(2 * input.bytes);
  plan.Borrow(16 * matrix.channels * matrix.repeat);
  const Output output = plan.AddOutput(input.layer, input.role, input.dtype, input.shape);
  members_.push_back({std::move(input), matrix, kind, output});
}

int64_t Fold::Source(int64_t channel) const {
  if (!producer_.has_tied()) return channel;
  const int64_t head = producer_.tied().head_size();
  return channel / (head * producer_.tied().repeats()) * head + channel % head;
}

std::vector<float> Fold::Pooled(const std::vector<float>& values) const {
  std::vector<float> largest(sources_), pooled(values.size());
  for (int64_t channel = 0; channel < std::ssize(values); ++channel)
    largest[Source(channel)] = std::max(largest[Source(channel)], values[channel]);
  for (int64_t channel = 0; channel < std::ssize(values); ++channel)
    pooled[channel] = largest[Source(channel)];
  return pooled;
}

absl::StatusOr<std::string> Fold::Run(std::span<const kernels::Buffer> data,
                                      const std::vector<float>& factors, Exchange& io) const {
  std::vector<kernels::Buffer> results;
  std::string refusal;
  for (size_t i = 0; i < members_.size(); ++i) {
    const auto& [input, matrix, kind, output] = members_[i];
    std::vector<float> operands = factors;
    if (kind != Adjustment::kMultiply) {
      operands.assign(matrix.channels, 1);
      for (int64_t channel = 0; channel < std::ssize(factors); ++channel) {
        operands[producer_.rows().offset() + Source(channel)] = factors[channel];
      }
    }
    operands = matrix.Spread(operands);
    ASSIGN_OR_RETURN(results.emplace_back(), io.stream.Allocate(input.bytes));
    kernels::ErrorSums sums;
    io.stream.Run(kernels::AdjustOp{.data = data[i].get(),
                                    .dtype = input.dtype,
                                    .rows = matrix.rows,
                                    .cols = matrix.cols,
                                    .kind = kind,
                                    .operands = io.stream.InArray<float>(operands),
                                    .per_row = matrix.per_row,
                                    .values = results.back().get(),
                                    .sums = io.stream.OutArray(std::span(&sums, 1))});
    RETURN_IF_ERROR(io.stream.Finish());
    RETURN_IF_ERROR(CheckFinite(input, {.first_bad_input = sums.first_bad_input}));
    if (sums.overflowed > 0 && refusal.empty()) {
      refusal = absl::StrFormat("%d rescaled values of %s do not fit %s", sums.overflowed,
                                input.Label(), DTypeName(input.dtype));
    }
  }
  for (size_t i = 0; i < members_.size(); ++i) {
    RETURN_IF_ERROR(SendFromDevice(io, members_[i].output, refusal.empty() ? results[i] : data[i],
                                   members_[i].input.bytes));
  }
  std::vector<float> folded = factors;
  for (float& scale : folded) scale = refusal.empty() ? 1 / scale : 1;
  for (const Output output : folded_scales_) RETURN_IF_ERROR(SendFloats(io, output, folded));
  return refusal;
}

}  // namespace quantd::server
