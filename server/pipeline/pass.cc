#include "server/pipeline/pass.h"

#include <cmath>

#include "kernels/base/status.h"
#include "kernels/codecs/elements.h"
#include "proto/wire.h"

namespace quantd::server {
namespace {

using kernels::ElementBytes;

// Scales, zero points, multipliers and the kernels' scratch, at most.
constexpr int64_t kBytesPerBlock = 24;

absl::Status IssueSlab(const Pass& pass, const PassData& data, const kernels::Slab& slab,
                       SlabPump& pump, kernels::Stream& stream) {
  const DType dtype = pass.input.dtype;
  kernels::QuantizeOp op{
      .source = {nullptr, dtype, slab.layout, data.factors}, .grid = pass.grid, .rule = pass.rule};
  if (data.held != nullptr) {
    op.source.data = kernels::ElementAt(data.held->get(), dtype, slab.first_element);
  } else {
    ASSIGN_OR_RETURN(op.source.data, pump.In(slab.elements * ElementBytes(dtype)));
  }
  if (data.factors.per_row) {
    op.source.factors.forward += slab.first_index;
    op.source.factors.inverse += slab.first_index;
  }
  const int64_t blocks = slab.layout.blocks();
  if (data.ranges != nullptr) {
    op.min = stream.InArray(std::span(data.ranges->min).subspan(slab.first_block, blocks));
    op.max = stream.InArray(std::span(data.ranges->max).subspan(slab.first_block, blocks));
  }
  const int64_t per_channel = pass.rule.blocks_per_channel;
  if (!data.channel_scales.empty()) {
    op.given_channel_scales = stream.InArray(
        data.channel_scales.subspan(slab.first_block / per_channel, blocks / per_channel));
  }
  op.importance = data.importance;
  op.codes = pump.Out(pass.codes, pass.grid.Bytes(slab.elements));
  op.emulated = pump.Out(pass.emulated, slab.elements * ElementBytes(dtype));
  if (slab.first_index == 0 || !pass.blocking.spans_first_axis()) {
    op.scales = pump.Out(pass.scales, blocks * ElementBytes(pass.rule.type));
    op.zero_points = pump.Out(pass.zero_points, blocks * ElementBytes(pass.grid.storage));
    op.multipliers = static_cast<uint8_t*>(pump.Out(pass.multipliers, blocks));
    op.channel_scales =
        static_cast<float*>(pump.Out(pass.channel_scales, blocks / per_channel * 4));
  }
  op.sums = pump.Sums(slab);
  stream.Run(op);
  return pump.EndSlab();
}

}  // namespace

bool Pass::MeasuresWhole() const {
  return grid.coding != kernels::Coding::kFixedPoint && grid.codec == nullptr &&
         blocking.spans_first_axis();
}

void Pass::Reserve(Plan& plan, bool has_ranges, bool is_held) const {
  plan.Needs(kernels::QuantizeOp{.grid = grid});
  const kernels::Slab slab = blocking.Slice(0, blocking.SlabLength());
  const int64_t in = slab.elements * ElementBytes(input.dtype);
  const int64_t out = grid.Bytes(slab.elements) + (emulated != kNoOutput ? in : 0) +
                      slab.layout.blocks() * kBytesPerBlock;
  const bool receives_whole = MeasuresWhole() && !has_ranges && !is_held;
  plan.Borrow(PumpBytes(in, out) + (receives_whole ? input.bytes : 0));
}

absl::StatusOr<kernels::ErrorSums> RunPass(const Pass& pass, PassData data, Exchange& io) {
  if (!data.blocks.empty()) {
    RETURN_IF_ERROR(io.send(pass.codes, data.blocks));
    return kernels::ErrorSums{};
  }
  kernels::Buffer received;
  Ranges measured;
  if (pass.MeasuresWhole() && data.ranges == nullptr) {
    if (data.held == nullptr) {
      ASSIGN_OR_RETURN(received, Receive(io, pass.input));
      data.held = &received;
    }
    const kernels::Source whole{data.held->get(), pass.input.dtype, pass.blocking.layout(),
                                data.factors};
    ASSIGN_OR_RETURN(measured, Measure(io, pass.input, whole));
    data.ranges = &measured;
  }
  SlabPump pump(io, pass.input);
  const int64_t length = pass.blocking.SlabLength();
  int64_t slabs = 0;
  for (int64_t first = 0; first < pass.blocking.length(); first += length, ++slabs) {
    RETURN_IF_ERROR(IssueSlab(pass, data, pass.blocking.Slice(first, length), pump, io.stream));
  }
  ASSIGN_OR_RETURN(kernels::ErrorSums sums, pump.Finish());
  // Every slab counted the same blocks.
  if (pass.blocking.spans_first_axis()) sums.degenerate_blocks /= slabs;
  return sums;
}

void AddFigures(const Input& input, const kernels::ErrorSums& sums, v1::LayerReport& report) {
  const double clipped =
      std::round(report.clipped_share() * static_cast<double>(report.elements())) +
      static_cast<double>(sums.clipped);
  report.set_elements(report.elements() + input.elements);
  report.set_clipped_share(clipped / static_cast<double>(report.elements()));
  report.set_signal(report.signal() + sums.signal);
  report.set_noise(report.noise() + sums.noise);
  report.set_max_error(std::max<double>(report.max_error(), sums.max_error));
  wire::SetSqnr(report);
}

}  // namespace quantd::server
