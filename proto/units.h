#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "quantd/v1/unit.pb.h"

namespace quantd::wire {

// Checks all that can be checked without the tensors: names, axes and slices,
// that no layer consumes twice, and that no channel is produced for two units.
absl::Status CheckUnits(std::span<const v1::Unit> units);

// The roles of tensors that bring a call statistics, rather than weights.
inline constexpr const char* kFoldedScaleRole = "folded_scale";
inline constexpr const char* kInputGramRole = "input_gram";
inline constexpr const char* kInputSquaresRole = "input_squares";  // Its diagonal alone.
inline constexpr const char* kOutputGramRole = "output_gram";
inline constexpr const char* kOutputScaleRole = "output_scale";

inline int InputAxis(const v1::Consumer& consumer) {
  return consumer.has_input_axis() ? consumer.input_axis() : 1;
}

// Takes those layers out of the units. They cannot then be rescaled, so nothing is folded into
// their input.
void LeaveOut(absl::FunctionRef<bool(const std::string&)> is_absent, std::vector<v1::Unit>& units);

}  // namespace quantd::wire
