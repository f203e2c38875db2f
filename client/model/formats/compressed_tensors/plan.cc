#include "client/model/formats/compressed_tensors/plan.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "client/model/formats/compressed_tensors/selection.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/scheme.h"
#include "proto/units.h"

namespace quantd::formats {
namespace {

bool HasScalePerTensor(const v1::Rule& rule) {
  const absl::StatusOr<Scheme> scheme = Scheme::Of(rule.method().per_block());
  return (scheme.ok() && (scheme->has_global_scale() || scheme->is_per_tensor())) ||
         HasStaticScale(rule.activations());
}

// Gives the rule the format's defaults.
absl::Status AdaptRule(v1::Rule& rule) {
  if (rule.method().has_keep() || rule.method().kind_case() == v1::Method::KIND_NOT_SET)
    return absl::OkStatus();
  const v1::PerBlock& given = rule.method().per_block();
  // The server names the layers of a rule whose options are wrong.
  const absl::StatusOr<Scheme> scheme = Scheme::Of(given);
  if (!rule.method().has_per_block() ||
      (scheme.ok() && (scheme->is_codec() || scheme->has_channel_scales() ||
                       (!scheme->is_symmetric() && !scheme->has_zero_points())))) {
    return Invalid(
        "the rule for %s does not fit compressed-tensors, which holds per_block with signed codes, "
        "and without LPBQ or a codec; use a preset such as w8a8, fp8 or w4a16, or end the output "
        "in .safetensors for the raw format",
        Quote(rule.match()));
  }
  if (given.scale_type() == v1::PerBlock::SCALE_TYPE_UNSPECIFIED) {
    rule.mutable_method()->mutable_per_block()->set_scale_type(v1::PerBlock::SCALE_TYPE_WEIGHT);
  }
  for (v1::Transform& transform : *rule.mutable_transforms()) {
    if (transform.has_smooth()) transform.mutable_smooth()->set_only_folded(true);
    if (transform.has_awq()) transform.mutable_awq()->set_only_folded(true);
  }
  return absl::OkStatus();
}

std::map<std::string, size_t> UnitOfEachLayer(const std::vector<v1::Unit>& units) {
  std::map<std::string, size_t> unit_of;
  for (size_t i = 0; i < units.size(); ++i) {
    for (const v1::Consumer& consumer : units[i].consumers()) unit_of[consumer.layer()] = i;
  }
  return unit_of;
}

}  // namespace

absl::Status CompressedTensorsPlan::Arrange(const Assets& assets,
                                            const CompressedTensorsOptions& options, Model& model) {
  ASSIGN_OR_RETURN(architecture_, Architecture::Of(assets.config(), options.architecture));
  architecture_.set_in_sentence_transformer(assets.Contains("modules.json"));
  tied_layers_ = options.tied_layers;
  stacks_ = Unstack(architecture_, model);
  warnings_.clear();
  if (!architecture_.known()) {
    warnings_.push_back(
        absl::StrCat("the output is unverified: ", Architecture::TableVersion(),
                     " has no model of type ", Quote(architecture_.type()),
                     " that quantd knows, so layers were chosen by their names and ",
                     "shapes; check it with `python -m quantd verify`"));
  }
  return absl::OkStatus();
}

absl::Status CompressedTensorsPlan::Adapt(const Model& model, v1::Recipe& recipe,
                                          std::vector<v1::Unit>& units) {
  for (v1::Rule& rule : *recipe.mutable_rules()) RETURN_IF_ERROR(AdaptRule(rule));
  LeaveOutRearranged(model, units);
  AddFusedUnits(model, std::ranges::any_of(recipe.rules(), HasScalePerTensor), units);
  DeclareInterleavedExperts(model, units);
  return absl::OkStatus();
}

// Calibration names the layers that the loader made of a rearranged one. That stays in float.
void CompressedTensorsPlan::LeaveOutRearranged(const Model& model,
                                               std::vector<v1::Unit>& units) const {
  std::set<std::string> made;
  for (const absl::string_view matrix : MatricesOf(model)) {
    const std::string layer(matrix);
    const Held held = architecture_.HeldAs(layer);
    if (held != Held::kRearranged && held != Held::kConverted) continue;
    for (const std::string& name : architecture_.LoaderNames(layer)) made.insert(name);
  }
  const auto is_made = [&](const std::string& layer) {
    return !model.tensors.contains(layer + ".weight") &&
           (architecture_.HeldAs(layer) == Held::kRearranged ||
            made.contains(architecture_.LoaderNames(layer).front()));
  };
  wire::LeaveOut(is_made, units);
}

// The layers of one call share their per-tensor scales, as those that vLLM fuses must.
void CompressedTensorsPlan::AddFusedUnits(const Model& model, bool shares_scales,
                                          std::vector<v1::Unit>& units) {
  std::map<std::string, size_t> unit_of = UnitOfEachLayer(units);
  std::vector<FusedSet> sets = FusedSets(architecture_, MatricesOf(model));
  // Where sets overlap, the larger holds the smaller.
  std::ranges::stable_sort(sets, std::greater(),
                           [](const FusedSet& set) { return set.layers.size(); });
  const auto inputs = [&](absl::string_view layer) {
    return model.tensors.at(absl::StrCat(layer, ".weight")).shape[1];
  };
  for (const auto& [kind, layers] : sets) {
    const auto is_alike = [&, width = inputs(layers[0])](const auto& layer) {
      return inputs(layer) == width;
    };
    if (kind == FusedSet::Kind::kExperts || !std::ranges::all_of(layers, is_alike)) continue;
    v1::Unit unplaced;
    std::set<size_t> owners;
    for (const absl::string_view layer : layers) {
      const auto [place, is_new] = unit_of.try_emplace(std::string(layer), units.size());
      if (is_new) unplaced.add_consumers()->set_layer(place->first);
      owners.insert(place->second);
    }
    if (unplaced.consumers_size() > 0) units.push_back(unplaced);
    if (owners.size() > 1 && std::exchange(shares_scales, false)) {
      warnings_.push_back(
          absl::StrCat(LayerLabel(layers[0]),
                       " is not in one unit with the layers that vLLM may fuse it with, so their "
                       "scales differ, and vLLM would then load wrong weights"));
    }
  }
}

// They are stored [in, out], which only a unit can say.
void CompressedTensorsPlan::DeclareInterleavedExperts(const Model& model,
                                                      std::vector<v1::Unit>& units) const {
  const std::map<std::string, size_t> unit_of = UnitOfEachLayer(units);
  for (const absl::string_view matrix : MatricesOf(model)) {
    const std::string layer(matrix);
    if (unit_of.contains(layer) || !IsInterleavedExpert(architecture_, layer)) continue;
    v1::Consumer& consumer = *units.emplace_back().add_consumers();
    consumer.set_layer(layer);
    consumer.set_input_axis(0);
  }
}

absl::Status CompressedTensorsPlan::Select(Model& model, Selection& selection) const {
  RETURN_IF_ERROR(SelectForCompressedTensors(architecture_, model, selection));
  std::set<std::string> quantized;
  for (const auto& [layer, rule] : selection.rules) quantized.insert(ExpertsOf(layer));
  for (const v1::Encoding& encoding : model.encodings)
    quantized.insert(ExpertsOf(encoding.tensor().layer()));
  const auto needs_stack = [&](const std::string& layer) {
    const std::string experts = ExpertsOf(layer);
    if (quantized.contains(experts) || architecture_.HeldAs(layer) != Held::kUnknown) return false;
    // The stack takes the place of its matrices in the report too.
    if (const auto stack = architecture_.SavedStackOf(experts);
        stack && selection.reasons.contains(layer)) {
      const std::string reason = selection.reasons.at(layer);
      selection.reasons[stack->gate_up] = selection.reasons[stack->down] = reason;
    }
    return true;
  };
  Restack(architecture_, stacks_, needs_stack, model);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> CompressedTensorsPlan::Check(const Inventory& inventory) {
  ASSIGN_OR_RETURN(layout_, LayOutCompressedTensors(inventory, architecture_, tied_layers_));
  std::vector<std::string> warnings = layout_.warnings;
  warnings.insert(warnings.end(), warnings_.begin(), warnings_.end());
  if (const std::optional<std::string> unknown = OfUnknownLayers(inventory))
    warnings.push_back(*unknown);
  return warnings;
}

// The table may lack layers that only some configurations of a model have.
std::optional<std::string> CompressedTensorsPlan::OfUnknownLayers(
    const Inventory& inventory) const {
  NameSet quantized;
  for (size_t i = 0; i < inventory.encodings.size(); ++i)
    quantized.insert(inventory.encodings.layer(i));
  std::vector<std::string> unknown;
  for (size_t i = 0; i < inventory.tensors.size(); ++i) {
    const v1::TensorHeader& tensor = inventory.tensors.form(i);
    const std::string layer(inventory.tensors.layer(i));
    if (architecture_.known() && tensor.role() == "weight" && tensor.shape_size() == 2 &&
        PatternOf(layer) != layer && !quantized.contains(layer) &&
        architecture_.HeldAs(layer) == Held::kUnknown && architecture_.TowerOf(layer).empty()) {
      unknown.push_back(layer);
    }
  }
  if (unknown.empty()) return std::nullopt;
  return absl::StrCat(Architecture::TableVersion(), " is not known to load ",
                      Counted(std::ssize(unknown), "layer"), " in this model, such as ",
                      Quote(unknown[0]), "; each stays in float");
}

}  // namespace quantd::formats
