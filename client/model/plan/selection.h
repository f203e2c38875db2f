// Settles what a run quantizes, and accounts for what it does not.
#pragma once

#include "client/model/inventory.h"
#include "client/model/plan/partial_tiles.h"
#include "client/model/plan/resolve.h"
#include "quantd/run_options.h"

namespace quantd::client {

// A model and its recipe, as the output's format has them.
struct Job {
  Model model;
  v1::Recipe recipe;
  std::vector<v1::Unit> units;
  Selection selection = {};
  std::vector<std::string> warnings = {};
  PartialTiles tiles = {};   // What `model` is padded with.
  int64_t model_bytes = 0;   // Without that.
  int64_t source_bytes = 0;  // Of a source that was quantized already.
};

// Restores a quantized source, matches the recipe, and lets `output` have its say. It reads
// no weights, and makes no call.
absl::StatusOr<Job> Prepare(Job job, ModelSink& output, const QuantizeOptions& options);

// Lists the tensors that are not quantized, with the reasons, and warns if they are most of the
// model, or if it has grown.
void ListUnquantized(const Job& job, const Inventory& output, v1::Report& report);

}  // namespace quantd::client
