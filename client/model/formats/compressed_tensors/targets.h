// Names layers in a `quantization_config`, so that every loader finds just those.
//
// transformers matches `targets` and `ignore` against the names of its own modules, which may
// differ from the checkpoint's. vLLM first renames the checkpoint's names as it does the tensors,
// but a pattern's prefix only at the pattern's start. So a layer is listed both ways.
#pragma once

#include "client/model/formats/compressed_tensors/architecture.h"
#include "client/model/names.h"

namespace quantd::formats {

// The entries that match `layers`, under any of their names, and none of `others`. A "#" in a
// name stands for any number. Layers that differ only in their block share a pattern, since the
// loaders try each entry on each module.
std::vector<std::string> TargetsFor(const Architecture& architecture, const NameSet& layers,
                                    const NameSet& others);

// Likewise for layers in float, along with those that the model may have besides.
std::vector<std::string> IgnoreListFor(const Architecture& architecture, const NameSet& layers,
                                       const NameSet& quantized);

}  // namespace quantd::formats
