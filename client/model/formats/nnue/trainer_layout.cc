#include "client/model/formats/nnue/trainer_layout.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"

namespace quantd::formats::nnue {
namespace {

constexpr const char* kJoined = "input.weight";

std::string SetTensor(size_t index, const char* role) {
  return absl::StrCat("input.features.", index, ".", role);
}

// The layout, if the trainer's tensors, by their number of rows, are that architecture's.
std::optional<std::vector<FeatureRows>> Match(const Architecture& architecture,
                                              const std::map<std::string, int64_t>& rows) {
  std::vector<FeatureRows> sets = UsualLayout(architecture);
  if (!architecture.trains_sets_apart) {
    if (!rows.contains(kJoined)) return std::nullopt;
    const int64_t real = sets.back().tensor_rows;
    if (rows.at(kJoined) == real) return sets;
    if (rows.at(kJoined) != real + kVirtualFeatures) return std::nullopt;
    for (FeatureRows& set : sets) set.tensor_rows += kVirtualFeatures;
    sets.back().virtual_tensor = kJoined;
    sets.back().first_virtual = real;
    return sets;
  }
  if (rows.size() != sets.size()) return std::nullopt;
  for (FeatureRows& set : sets) {
    const auto found =
        std::ranges::find(rows, set.tensor_rows, [](const auto& each) { return each.second; });
    if (found == rows.end() || found->first == kJoined) return std::nullopt;
    set.tensor = found->first;
    if (!set.virtual_tensor.empty())
      set.virtual_tensor = set.tensor.substr(0, set.tensor.rfind('.')) + ".virtual_weight";
  }
  return sets;
}

}  // namespace

int64_t VirtualFeature(int64_t feature) {
  const int64_t piece = feature % kBucketFeatures;
  const bool enemy_king =
      piece / kSquares == kKingPlane && piece % kSquares != KingSquare(feature / kBucketFeatures);
  return piece + (enemy_king ? kSquares : 0);
}

int64_t FeatureRows::RowOf(int64_t feature) const {
  if (!has_both_kings) return first + feature;
  return first + feature / kBucketFeatures * kVirtualFeatures + VirtualFeature(feature);
}

std::vector<FeatureRows> UsualLayout(const Architecture& architecture) {
  std::vector<FeatureRows> sets;
  for (const Int8Features& set : architecture.int8_features)
    sets.push_back({set.layer, set.rows, SetTensor(sets.size(), "weight"), set.rows});
  sets.push_back({.layer = "input",
                  .features = kFeatures,
                  .tensor = SetTensor(sets.size(), "weight"),
                  .tensor_rows = kKingBuckets * kVirtualFeatures,
                  .has_both_kings = true,
                  .virtual_tensor = SetTensor(sets.size(), "virtual_weight")});
  if (architecture.trains_sets_apart) return sets;

  int64_t rows = 0;
  for (FeatureRows& set : sets) {
    set = {.layer = set.layer,
           .features = set.features,
           .tensor = kJoined,
           .tensor_rows = 0,
           .first = rows};
    rows += set.features;
  }
  for (FeatureRows& set : sets) set.tensor_rows = rows;
  return sets;
}

absl::StatusOr<std::optional<TrainerLayout>> FindLayout(const Model& model) {
  std::set<std::string> prefixes;
  for (const auto& [name, source] : model.tensors) {
    const size_t start = name.find("layer_stacks.");
    if (start != std::string::npos) prefixes.insert(name.substr(0, start));
  }
  if (prefixes.empty()) return std::nullopt;
  if (prefixes.size() > 1) {
    return Invalid("the checkpoint holds several networks, under %s and %s; keep only one",
                   Quote(*prefixes.begin()), Quote(*prefixes.rbegin()));
  }
  TrainerLayout layout{*prefixes.begin(), Architectures().data(), {}};

  std::map<std::string, int64_t> rows;
  std::vector<std::string> described;
  const auto add = [&](const std::string& name) {
    const auto found = model.tensors.find(layout.prefix + name);
    if (found == model.tensors.end()) return false;
    const Shape& shape = found->second.shape;
    rows[name] = shape.size() == 2 && shape[1] > kStacks ? shape[0] : 0;
    described.push_back(absl::StrCat(Quote(found->first), " has shape ", ShapeString(shape)));
    return true;
  };
  for (size_t index = 0; add(SetTensor(index, "weight"));) ++index;
  if (rows.empty()) add(kJoined);
  if (rows.empty()) return layout;

  for (const Architecture& architecture : Architectures()) {
    std::optional<std::vector<FeatureRows>> sets = Match(architecture, rows);
    if (!sets) continue;
    const std::string& extra = sets->back().virtual_tensor;
    if (!model.tensors.contains(layout.prefix + extra)) sets->back().virtual_tensor.clear();
    return TrainerLayout{layout.prefix, &architecture, *std::move(sets)};
  }
  return Invalid("%s, as with other features, or in a development version between releases; %s",
                 absl::StrJoin(described, ", and "), kTrainers);
}

}  // namespace quantd::formats::nnue
