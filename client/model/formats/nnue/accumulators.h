// How far the sums of a net's feature transformer can go.
#pragma once

#include "client/model/formats/nnue/net.h"

namespace quantd::formats::nnue {

struct Interval {
  int64_t min;
  int64_t max;
};

// Bounds every accumulator over all positions with one own king, up to 31 other pieces on squares
// of their own, and as many of each set of I8 features as can be active.
Interval AccumulatorRange(const Net& net);

}  // namespace quantd::formats::nnue
