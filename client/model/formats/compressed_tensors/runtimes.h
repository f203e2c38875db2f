// What each runtime takes of compressed-tensors.
#pragma once

#include <nlohmann/json.hpp>

#include "absl/container/btree_map.h"
#include "client/model/formats/compressed_tensors/architecture.h"
#include "client/model/formats/compressed_tensors/selection.h"
#include "quantd/v1/quantize.pb.h"

namespace quantd::formats {

struct QuantizedLayer {
  const v1::Encoding* encoding;          // Without the layer's name.
  const nlohmann::ordered_json* scheme;  // Its entry in `config_groups`. Equal ones are the same.
};
using QuantizedLayers = absl::btree_map<absl::string_view, QuantizedLayer>;

struct Verdicts {
  std::vector<v1::Runtime> runtimes;
  // Those of the notes that a user must not miss.
  std::vector<std::string> warnings;
  // The model's code reads weights while it loads, so transformers must not leave them packed.
  bool unpack_on_loading = false;
  // It joins float or INT8 tensors on loading, which it does rightly only on its path for FP8
  // experts.
  bool needs_fp8_experts = false;
};

// InvalidArgument if no runtime would load the checkpoint.
absl::StatusOr<Verdicts> JudgeRuntimes(const Architecture& architecture,
                                       const QuantizedLayers& layers, const NameSet& float_layers,
                                       const std::vector<FusedSet>& sets);

}  // namespace quantd::formats
