// The stage that chooses scales and values for the least error in a layer's output: the search for
// scales, and GPTQ. It only chooses. The pass then rounds what it chose, as it would any weight.
#pragma once

#include <vector>

#include "kernels/fitting/gptq.h"
#include "proto/scheme.h"
#include "server/pipeline/block_layer.h"
#include "server/pipeline/output_gram.h"
#include "server/pipeline/request.h"

namespace quantd::server {

class Fit {
 public:
  // Finds each layer's `gram` and `signal`. FailedPrecondition if the rule cannot do without.
  static absl::StatusOr<Fit> Create(const MethodRequest& request, const Scheme& scheme,
                                    std::vector<BlockLayer>& layers);

  bool Searches(const BlockLayer& layer) const { return searches_ && layer.signal; }
  bool Compensates(const BlockLayer& layer) const { return gptq_ && layer.gram; }
  // Tells the plan of its operations for a layer, and returns the memory that those take besides
  // the Hessian.
  int64_t Reserve(const BlockLayer& layer, const std::optional<OutputGram>& outputs,
                  Plan& plan) const;

  // For a layer with a `signal`, as the unit's input is now. Without GPTQ it is diagonal.
  absl::StatusOr<kernels::FactoredHessian> HessianOf(const BlockLayer& layer, Exchange& io) const;

  // What it chose for a layer.
  struct Choice {
    // In place of the layer's own. They point into this.
    Pass pass;
    PassData data;
    std::optional<OutputGram> outputs = {};  // Received already.

    Ranges ranges = {};
    kernels::Fitted fitted = {};
    kernels::Buffer importance = nullptr;
  };
  // The Hessian that was last used. The layers of a unit mostly share one.
  struct Cache {
    std::pair<UnitInput::Id, int64_t> key;  // Its entry, and the columns of a block.
    kernels::FactoredHessian hessian;
  };
  // `choice` comes with the layer's own pass and data, which is held and has those `factors`.
  absl::Status Choose(const BlockLayer& layer, const std::vector<float>& factors, Cache& cache,
                      Choice& choice, Exchange& io) const;

 private:
  bool CanCrossRows(const BlockLayer& layer) const;

  Plan* plan_ = nullptr;
  bool searches_ = false;
  bool gptq_ = false;
  bool orders_ = false;
  double output_damping_ = 0;
};

}  // namespace quantd::server
