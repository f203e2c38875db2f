// A net's dense layers, rounded again with a sample of their inputs.
#pragma once

#include <optional>

#include "client/model/formats/nnue/dense_stack.h"
#include "client/model/formats/nnue/net.h"

namespace quantd::formats::nnue {

class Compensation {
 public:
  // `floats` has the DenseParts. A stack is left as it is unless that helps on held-out positions.
  static absl::StatusOr<Compensation> Fit(const Engine& engine, int64_t l1, const Model& floats,
                                          const std::string& sample_path);

  // Replaces the codes of a net that was rounded to nearest, and its layers' figures.
  void Apply(Net& net, v1::Report& report) const;

 private:
  struct Stack {
    DenseStack floats;
    std::optional<DenseStack> compensated;
  };

  std::array<Stack, kStacks> stacks_;
  v1::NnueNet::Evaluation figures_;
  std::vector<std::string> warnings_;
};

}  // namespace quantd::formats::nnue
