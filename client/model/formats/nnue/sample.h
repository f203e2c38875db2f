// What a net's stacks were given for some positions: the file of `--sample`.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "client/model/formats/nnue/architecture.h"

namespace quantd::formats::nnue {

// The last eighth of the file's positions is held out. Those of one game, which are alike, then
// stay together.
struct Sample {
  using Positions = std::vector<std::span<const float>>;

  // Reads only the headers.
  static absl::Status Check(const std::string& path, int64_t l1);
  static absl::StatusOr<Sample> Read(const std::string& path, int64_t l1);

  std::unique_ptr<float[]> inputs;
  int64_t positions = 0;
  std::array<Positions, kStacks> to_fit = {};
  std::array<Positions, kStacks> held_out = {};
};

}  // namespace quantd::formats::nnue
