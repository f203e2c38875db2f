// Where Stockfish's trainer, nnue-pytorch, keeps the weights of each architecture.
#pragma once

#include <optional>

#include "client/model/formats/nnue/architecture.h"

namespace quantd::formats::nnue {

// The trainer's virtual features give each king a plane of its own. So do the real ones, where it
// trains the sets apart.
inline constexpr int64_t kVirtualFeatures = kBucketFeatures + kSquares;
inline constexpr const char* kFactorized = "layer_stacks.l1.factorized_linear.";
inline constexpr const char* kOlderFactorized = "layer_stacks.l1_fact.";
inline constexpr const char* kTrainers =
    "quantd reads the checkpoints for Stockfish 15.1 to 18, and SFNNv16";

// The virtual feature that is added to one of HalfKAv2_hm.
int64_t VirtualFeature(int64_t feature);

// One set of features. Each of its rows has L1 columns, and then the PSQT ones.
struct FeatureRows {
  // Where the row of one of the net's features is.
  int64_t RowOf(int64_t feature) const;

  std::string layer;  // The net's.
  int64_t features;
  std::string tensor;  // The trainer's.
  int64_t tensor_rows;
  int64_t first = 0;
  bool has_both_kings = false;
  std::string virtual_tensor = {};  // Empty without virtual features.
  int64_t first_virtual = 0;
};

// As the trainer writes them, with no virtual rows in `input.weight`.
std::vector<FeatureRows> UsualLayout(const Architecture& architecture);

struct TrainerLayout {
  std::string prefix;  // What wrappers, such as Lightning's, put before every name.
  const Architecture* architecture;
  std::vector<FeatureRows> sets;  // Empty if the model has no feature transformer.
};

// None if the model has no `layer_stacks`. Sets are told apart by their rows.
absl::StatusOr<std::optional<TrainerLayout>> FindLayout(const Model& model);

}  // namespace quantd::formats::nnue
