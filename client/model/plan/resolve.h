// Gives each of a model's layers its rule in a recipe.
#pragma once

#include <string>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/inlined_vector.h"
#include "quantd/model.h"

namespace quantd::client {

using NamedTensor = decltype(Model::tensors)::value_type;
using Layer = absl::InlinedVector<const NamedTensor*, 2>;
// A model's tensors, by layer. They must stay in the model for as long as this is used.
using Layers = absl::btree_map<absl::string_view, Layer>;

// InvalidArgument for a tensor with a malformed name, type or shape.
absl::StatusOr<Layers> LayersOf(const Model& model);

v1::TensorHeader HeaderOf(const NamedTensor& tensor);
// Null if it has none.
const TensorSource* WeightOf(const Layer& layer);

// The layers that the recipe quantizes, less those that an expression in `ignore` matches, or
// whose module one does. Their rules lack `match`, which may be long.
absl::StatusOr<Selection> Match(const v1::Recipe& recipe, const Layers& layers,
                                const std::vector<std::string>& ignore = {});

// Orders names as people do: "layers.2" before "layers.10".
bool NaturalLess(const std::string& a, const std::string& b);

}  // namespace quantd::client
