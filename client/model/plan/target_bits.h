// Chooses each unit's format, for the least loss in a given size.
#pragma once

#include "absl/functional/function_ref.h"
#include "client/model/plan/resolve.h"

namespace quantd::client {

using TakeFigures = absl::FunctionRef<void(const v1::LayerReport&)>;
// Quantizes those layers into nothing, with or without the session's statistics. It hands over
// their figures one at a time, in any order.
using Trial = absl::FunctionRef<absl::Status(Selection, bool observed, TakeFigures)>;

// Returns a report with just `recipe`, `bits_per_weight` and any warnings. The recipe's
// rules keep their stages, and change only their number format and group size.
absl::StatusOr<v1::Report> ChooseFormats(const Selection& selection, const Layers& layers,
                                         const std::vector<v1::Unit>& units, double target_bits,
                                         Trial trial);

}  // namespace quantd::client
