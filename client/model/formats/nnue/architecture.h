// Stockfish's networks as data: their features, shapes and scales, and the engines that load each.
#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "quantd/model.h"

namespace quantd::formats::nnue {

// HalfKAv2_hm, the features that every architecture has.
inline constexpr int64_t kKingBuckets = 32;
inline constexpr int64_t kSquares = 64;
inline constexpr int64_t kPlanes = 11;  // Five pieces in two colours, then both kings.
inline constexpr int64_t kKingPlane = 10;
inline constexpr int64_t kBucketFeatures = kPlanes * kSquares;
inline constexpr int64_t kFeatures = kKingBuckets * kBucketFeatures;
inline constexpr int64_t kStacks = 8;  // And as many PSQT columns.
inline constexpr int kMostActivation = 127;
// The trainer's output, times this, is in the engine's units.
inline constexpr double kScoreScale = 600;

// Where a bucket has its own king.
constexpr int64_t KingSquare(int64_t bucket) { return 8 * (7 - bucket / 4) + 7 - bucket % 4; }

// Features whose weights are I8. They come before those of HalfKAv2_hm, in the layer "input".
struct Int8Features {
  const char* layer;
  int64_t rows;
  int64_t most_active;  // In one position, for one side.
  int least_code;       // That the trainer clips to.
};

// A layer of each of the stacks.
struct Dense {
  const char* layer;
  int64_t outputs;
  int64_t inputs;  // 0 for L1.
  double weight_scale;
  double bias_scale;
  // Of its outputs, the first so many go on, through a clipped ReLU. If `is_squared`, their clipped
  // squares go before them.
  int64_t activated = 0;
  bool is_squared = false;
};

struct Architecture {
  const char* name;
  uint32_t version;
  uint32_t feature_hash;
  std::span<const Int8Features> int8_features;
  double transformer_scale;
  bool joins_psqt;  // The file has one array of PSQT values, and not one after each set's weights.
  // The trainer has a tensor for each set of features, and not one `input.weight` for all.
  bool trains_sets_apart;
  double activation_scale;
  std::array<Dense, 3> dense;
  // l1's last output is added to the evaluation. With 2, the one before it is, less the last.
  int skip_outputs;
  bool output_reads_l1;  // l1's activations come before l2's in the output layer's input.

  uint32_t TransformerHash(int64_t l1) const;
  uint32_t StackHash(int64_t l1) const;
};

// The oldest first.
std::span<const Architecture> Architectures();
// The one whose layers a model has, in the names of its Parts.
const Architecture& ArchitectureWith(absl::FunctionRef<bool(const std::string&)> has_tensor);

// One of a net's tensors. Those of the dense layers hold each stack's rows in turn.
struct Part {
  std::string layer;
  std::string role;
  DType dtype;
  Shape shape;
  float scale;  // As the engine assumes.

  std::string name() const { return layer + "." + role; }
};

// Both in the file's order. The parts of an array are stored one after another.
std::vector<std::vector<Part>> TransformerArrays(const Architecture& architecture, int64_t l1);
std::vector<Part> DenseParts(const Architecture& architecture, int64_t l1);
std::vector<Part> Parts(const Architecture& architecture, int64_t l1);

// The options of the method nnue that give a layer its scales. None is set that has its default.
v1::Nnue MethodFor(const Architecture& architecture, const std::string& layer);
// Gives those to the layers whose rule has only their role.
void ApplyScales(const Model& model, Selection& selection);

struct Engine {
  const char* name;
  const Architecture& architecture;
  int64_t l1;
  bool compressed;
  int64_t accumulator_limit;  // Halved where the engine doubles the transformer on loading.
  int pawn_value;             // In its units, at the material or the move that it normalizes to.
  bool is_small_net = false;
};

// The oldest first. A release with two nets has two rows.
std::span<const Engine> Engines();

}  // namespace quantd::formats::nnue
