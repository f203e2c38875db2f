#include "client/model/formats/nnue/accumulators.h"

#include <algorithm>
#include <array>
#include <numeric>

namespace quantd::formats::nnue {
namespace {

// The most that the features of a bucket add to each column, with `sign` -1 for the least.
std::vector<int64_t> Reach(const Tensor& weights, int64_t bucket, int sign) {
  constexpr int kOtherPieces = 31;
  const int64_t l1 = weights.shape[1];
  // What the best piece on each square adds. An empty square adds 0.
  std::vector<std::array<int32_t, kSquares>> gains(l1);
  std::vector<int64_t> reach(l1);
  for (int64_t feature = 0; feature < kBucketFeatures; ++feature) {
    const int64_t square = feature % kSquares;
    const bool king = square == KingSquare(bucket);
    if (king && feature / kSquares != kKingPlane) continue;
    for (int64_t column = 0; column < l1; ++column) {
      const int32_t gain =
          sign * ValueAt(weights, (bucket * kBucketFeatures + feature) * l1 + column);
      if (king) {
        reach[column] = gain;
      } else {
        gains[column][square] = std::max(gains[column][square], gain);
      }
    }
  }
  for (int64_t column = 0; column < l1; ++column) {
    const auto best = std::span(gains[column]).first(kOtherPieces);
    std::ranges::nth_element(gains[column], gains[column].begin() + kOtherPieces, std::greater());
    reach[column] = sign * std::accumulate(best.begin(), best.end(), reach[column]);
  }
  return reach;
}

// Adds the most that `count` different rows of I8 weights add to each column, likewise.
void AddReach(const Tensor& weights, int64_t count, int sign, std::vector<int64_t>& reach) {
  constexpr int kMostGain = 128;
  const int64_t l1 = weights.shape[1];
  std::vector<std::array<int32_t, kMostGain + 1>> rows_with_gain(l1);
  for (int64_t row = 0; row < weights.shape[0]; ++row) {
    for (int64_t column = 0; column < l1; ++column) {
      const auto code = std::to_integer<int8_t>(weights.data[row * l1 + column]);
      ++rows_with_gain[column][std::max(0, sign * code)];
    }
  }
  for (int64_t column = 0; column < l1; ++column) {
    int64_t left = count;
    for (int gain = kMostGain; gain > 0; --gain) {
      const int64_t taken = std::min<int64_t>(left, rows_with_gain[column][gain]);
      reach[column] += taken * gain * sign;
      left -= taken;
    }
  }
}

int64_t Extreme(const Net& net, int sign) {
  std::vector<int64_t> shared(net.l1);  // By all king buckets.
  for (int64_t column = 0; column < net.l1; ++column)
    shared[column] = ValueAt(net.tensors.at("input.bias"), column);
  for (const Int8Features& set : net.architecture->int8_features)
    AddReach(net.tensors.at(std::string(set.layer) + ".weight"), set.most_active, sign, shared);
  int64_t most = INT64_MIN;
  for (int64_t bucket = 0; bucket < kKingBuckets; ++bucket) {
    const std::vector<int64_t> own = Reach(net.tensors.at("input.weight"), bucket, sign);
    for (int64_t column = 0; column < net.l1; ++column)
      most = std::max(most, sign * (shared[column] + own[column]));
  }
  return sign * most;
}

}  // namespace

Interval AccumulatorRange(const Net& net) { return {Extreme(net, -1), Extreme(net, 1)}; }

}  // namespace quantd::formats::nnue
