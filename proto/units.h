#pragma once

#include <span>

#include "absl/status/status.h"
#include "quantd/v1/unit.pb.h"

namespace quantd::wire {

// Checks all that can be checked without the tensors: names, axes and slices,
// that no layer consumes twice, and that no channel is produced for two units.
absl::Status CheckUnits(std::span<const v1::Unit> units);

inline int InputAxis(const v1::Consumer& consumer) {
  return consumer.has_input_axis() ? consumer.input_axis() : 1;
}

}  // namespace quantd::wire
