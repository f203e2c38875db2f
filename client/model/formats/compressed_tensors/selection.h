// Which layers a compressed-tensors checkpoint can hold quantized, and which it should.
#pragma once

#include "client/model/formats/compressed_tensors/architecture.h"
#include "client/model/names.h"
#include "quantd/model.h"

namespace quantd::formats {

// Layers that a runtime multiplies by as one, and that so need one scheme.
struct FusedSet {
  enum class Kind : uint8_t {
    kEverywhere,  // vLLM joins layers of these names in any model,
    kThisModel,   // or in this one. Either way they share their per-tensor scales too.
    kExperts,     // All the matrices of a layer's experts.
  };

  Kind kind;
  std::vector<absl::string_view> layers;
};

// Their names are those of `layers`.
std::vector<FusedSet> FusedSets(const Architecture& architecture, const NameSet& layers);

// The layers whose `weight` is a matrix, by the model's own names.
NameSet MatricesOf(const Model& model);

// Takes out the unsuitable layers of rules with `skip_unsuitable`, and gives the reason for every
// matrix that it would not quantize. InvalidArgument if another rule demands one that no loader
// would restore.
absl::Status SelectForCompressedTensors(const Architecture& architecture, const Model& model,
                                        Selection& selection);

}  // namespace quantd::formats
