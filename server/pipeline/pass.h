// The stage that rounds and packs, behind every method. Nothing else sends codes.
#pragma once

#include <optional>

#include "server/pipeline/slabs.h"

namespace quantd::server {

// One tensor's way through the pipeline.
struct Pass {
  Input input;
  kernels::Blocking blocking;
  kernels::Grid grid;
  kernels::ScaleRule rule = {};

  Output codes = kNoOutput;
  Output emulated = kNoOutput;
  Output scales = kNoOutput;
  Output zero_points = kNoOutput;
  Output multipliers = kNoOutput;
  Output channel_scales = kNoOutput;

  // Whether measuring the ranges takes the whole tensor, rather than a slab.
  bool MeasuresWhole() const;
  // Tells the plan of the operation, and of the memory that running takes beyond PassData.
  void Reserve(Plan& plan, bool has_ranges, bool is_held) const;
};

// What is known before the pass, if anything.
struct PassData {
  // The tensor on the device. If null, it is the caller's next input.
  const kernels::Buffer* held = nullptr;
  // Of each block. If null, they are measured.
  const Ranges* ranges = nullptr;
  kernels::Factors factors = {};               // For the whole tensor.
  std::span<const float> channel_scales = {};  // For LPBQ. If empty, they follow from the ranges.
  const float* importance = nullptr;           // For a block codec: of each column, on the device.
  // For a block codec whose fit has encoded it. The pass sends them, and measures nothing.
  Bytes blocks = {};
};

absl::StatusOr<kernels::ErrorSums> RunPass(const Pass& pass, PassData data, Exchange& io);

// Adds a tensor's figures to its layer's report.
void AddFigures(const Input& input, const kernels::ErrorSums& sums, v1::LayerReport& report);

}  // namespace quantd::server
