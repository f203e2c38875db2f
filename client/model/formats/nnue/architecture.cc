#include "client/model/formats/nnue/architecture.h"

#include <algorithm>
#include <bit>

#include "absl/strings/match.h"

namespace quantd::formats::nnue {
namespace {

constexpr double kPsqtScale = 9600;

constexpr Int8Features kThreats[] = {{"input.threats", 79'856, 128, -128}};
constexpr Int8Features kThreatsAndPawnPairs[] = {{"input.threats", 59'808, 128, -127},
                                                 {"input.pawn_pairs", 4'560, 128, -127}};

constexpr std::array<Dense, 3> kNarrowStack = {
    {{"layer_stacks.l1", 16, 0, 64, 8128, 15, true},
     {"layer_stacks.l2", 32, 30, 64, 8128, 32},
     {"layer_stacks.output", 1, 32, 9600.0 / 127, 9600}}};
constexpr std::array<Dense, 3> kWideStack = {{{"layer_stacks.l1", 32, 0, 128, 16384, 32, true},
                                              {"layer_stacks.l2", 32, 64, 64, 8192, 32, true},
                                              {"layer_stacks.output", 1, 128, 128, 16384}}};

constexpr Architecture kArchitectures[] = {
    {.name = "HalfKAv2_hm alone",
     .version = 0x7AF32F20,
     .feature_hash = 0x7F234CB8,
     .int8_features = {},
     .transformer_scale = 127,
     .joins_psqt = true,
     .trains_sets_apart = false,
     .activation_scale = 127,
     .dense = kNarrowStack,
     .skip_outputs = 1,
     .output_reads_l1 = false},
    {.name = "threat features",
     .version = 0x7AF32F20,
     .feature_hash = 0x8F234CB8,
     .int8_features = kThreats,
     .transformer_scale = 255,
     .joins_psqt = true,
     .trains_sets_apart = false,
     .activation_scale = 127,
     .dense = kNarrowStack,
     .skip_outputs = 1,
     .output_reads_l1 = false},
    {.name = "threat and pawn-pair features",
     .version = 0x6A448AFA,
     .feature_hash = 0xCB685B13,
     .int8_features = kThreatsAndPawnPairs,
     .transformer_scale = 256,
     .joins_psqt = false,
     .trains_sets_apart = true,
     .activation_scale = 128,
     .dense = kWideStack,
     .skip_outputs = 2,
     .output_reads_l1 = true},
};
// Its scales are the method's defaults.
constexpr const Architecture& kHalfKa = kArchitectures[0];

constexpr Engine kEngines[] = {{"15.1", kHalfKa, 1024, false, 32767, 361},
                               {"16", kHalfKa, 1536, true, 32767, 328},
                               {"16.1", kHalfKa, 2560, true, 32767, 356},
                               {"16.1", kHalfKa, 128, true, 32767, 356, true},
                               {"17", kHalfKa, 3072, true, 16383, 372},
                               {"17", kHalfKa, 128, true, 16383, 372, true},
                               {"17.1", kHalfKa, 3072, true, 16383, 377},
                               {"17.1", kHalfKa, 128, true, 16383, 377, true},
                               {"18", kArchitectures[1], 1024, true, 32767, 385},
                               {"18", kHalfKa, 128, true, 16383, 385, true},
                               {"SFNNv16", kArchitectures[2], 1024, true, 32767, 385}};

}  // namespace

uint32_t Architecture::TransformerHash(int64_t l1) const {
  return feature_hash ^ static_cast<uint32_t>(2 * l1);
}

uint32_t Architecture::StackHash(int64_t l1) const {
  uint32_t hash = 0xEC42E90D ^ static_cast<uint32_t>(2 * l1);
  for (const Dense& layer : dense) {
    hash = (0xCC03DAE4 + static_cast<uint32_t>(layer.outputs)) ^ std::rotr(hash, 1);
    if (layer.activated > 0) hash += 0x538D24C7;
  }
  return hash;
}

std::span<const Architecture> Architectures() { return kArchitectures; }
std::span<const Engine> Engines() { return kEngines; }

const Architecture& ArchitectureWith(absl::FunctionRef<bool(const std::string&)> has_tensor) {
  const Architecture* fullest = &kHalfKa;
  for (const Architecture& each : kArchitectures) {
    const auto is_present = [&](const Int8Features& set) {
      return has_tensor(std::string(set.layer) + ".weight");
    };
    if (std::ranges::all_of(each.int8_features, is_present)) fullest = &each;
  }
  return *fullest;
}

std::vector<std::vector<Part>> TransformerArrays(const Architecture& architecture, int64_t l1) {
  const auto scale = static_cast<float>(architecture.transformer_scale);
  std::vector<std::vector<Part>> arrays = {{{"input", "bias", DType::kI16, {l1}, scale}}};
  std::vector<Part> psqt;
  const auto add = [&](const char* layer, DType dtype, int64_t rows) {
    arrays.push_back({{layer, "weight", dtype, {rows, l1}, scale}});
    psqt.push_back({layer, "psqt_weight", DType::kI32, {rows, kStacks}, kPsqtScale});
    if (!architecture.joins_psqt) arrays.push_back({psqt.back()});
  };
  for (const Int8Features& set : architecture.int8_features) add(set.layer, DType::kI8, set.rows);
  add("input", DType::kI16, kFeatures);
  if (architecture.joins_psqt) arrays.push_back(psqt);
  return arrays;
}

std::vector<Part> DenseParts(const Architecture& architecture, int64_t l1) {
  std::vector<Part> parts;
  for (const Dense& dense : architecture.dense) {
    const int64_t rows = kStacks * dense.outputs;
    const Shape matrix = {rows, dense.inputs > 0 ? dense.inputs : l1};
    parts.push_back(
        {dense.layer, "bias", DType::kI32, {rows}, static_cast<float>(dense.bias_scale)});
    parts.push_back(
        {dense.layer, "weight", DType::kI8, matrix, static_cast<float>(dense.weight_scale)});
  }
  return parts;
}

std::vector<Part> Parts(const Architecture& architecture, int64_t l1) {
  std::vector<Part> parts;
  for (const std::vector<Part>& array : TransformerArrays(architecture, l1))
    parts.insert(parts.end(), array.begin(), array.end());
  std::ranges::move(DenseParts(architecture, l1), std::back_inserter(parts));
  return parts;
}

v1::Nnue MethodFor(const Architecture& architecture, const std::string& layer) {
  v1::Nnue method;
  if (layer == "input" || absl::StartsWith(layer, "input.")) {
    method.set_role(layer == "input" ? v1::Nnue::ROLE_FEATURE_TRANSFORMER
                                     : v1::Nnue::ROLE_INT8_FEATURES);
    if (architecture.transformer_scale != kHalfKa.transformer_scale)
      method.set_quantized_one(architecture.transformer_scale);
  }
  for (size_t i = 0; i < architecture.dense.size(); ++i) {
    const Dense& own = architecture.dense[i];
    if (own.layer != layer) continue;
    method.set_role(own.activated > 0 ? v1::Nnue::ROLE_HIDDEN : v1::Nnue::ROLE_OUTPUT);
    if (own.weight_scale != kHalfKa.dense[i].weight_scale)
      method.set_weight_scale(own.weight_scale);
    if (own.bias_scale != kHalfKa.dense[i].bias_scale) method.set_bias_scale(own.bias_scale);
  }
  return method;
}

void ApplyScales(const Model& model, Selection& selection) {
  const Architecture& architecture =
      ArchitectureWith([&](const std::string& name) { return model.tensors.contains(name); });
  if (&architecture == &kHalfKa) return;
  for (auto& [layer, rule] : selection.rules) {
    const v1::Nnue wanted = MethodFor(architecture, layer);
    v1::Nnue only_role;
    only_role.set_role(wanted.role());
    if (!rule->method().has_nnue() ||
        rule->method().nnue().SerializeAsString() != only_role.SerializeAsString())
      continue;
    auto scaled = std::make_shared<v1::Rule>(*rule);
    *scaled->mutable_method()->mutable_nnue() = wanted;
    rule = std::move(scaled);
  }
}

}  // namespace quantd::formats::nnue
