#include "client/model/plan/selection.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/model/conventions.h"
#include "client/model/formats/compressed_tensors/quantized_source.h"
#include "client/model/formats/formats.h"
#include "client/model/formats/gguf/imatrix.h"
#include "client/model/formats/gguf/mixes.h"
#include "client/model/formats/nnue/architecture.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/units.h"
#include "proto/wire.h"

namespace quantd::client {
namespace {

constexpr size_t kNamesShown = 3;

absl::Status NothingLeft(const Selection& matched, const Selection& selection) {
  std::map<std::string, std::vector<std::string>> layers;  // By reason.
  for (const auto& [layer, rule] : matched.rules)
    layers[selection.reasons.at(layer)].push_back(Quote(layer));
  std::vector<std::string> lines;
  lines.reserve(layers.size());
  for (const auto& [reason, names] : layers)
    lines.push_back(absl::StrCat(reason, ": ", Listed(names)));
  return Invalid(
      "the format takes none of the recipe's layers; change the recipe, or write raw\n%s",
      Listed(lines, "\n"));
}

// Calibration names the single experts of a stack, which the model may hold whole.
void LeaveOutStackedExperts(const Layers& layers, std::vector<v1::Unit>& units) {
  std::set<std::string> apart;
  for (const auto& [layer, tensors] : layers) apart.insert(formats::ExpertsOf(std::string(layer)));
  const auto is_stacked = [&](const std::string& layer) {
    const std::string experts = formats::ExpertsOf(layer);
    return !experts.empty() && !apart.contains(experts);
  };
  wire::LeaveOut(is_stacked, units);
}

std::string ReasonFor(const v1::TensorHeader& tensor, const Selection& selection) {
  for (const std::string& name : {wire::TensorName(tensor), tensor.layer()}) {
    if (selection.reasons.contains(name)) return selection.reasons.at(name);
  }
  return tensor.role() == "weight" ? "the recipe keeps it" : "it is no layer's weight";
}

std::string MostlyFloat(const v1::Report& report, int64_t float_bytes, int64_t all_bytes) {
  std::vector<v1::FloatTensor> largest(report.left_in_float().begin(),
                                       report.left_in_float().end());
  std::ranges::stable_sort(largest, std::greater(), &v1::FloatTensor::bytes);
  largest.resize(std::min(largest.size(), kNamesShown));
  std::string text = absl::StrFormat(
      "%d%% of the model's bytes are not quantized",
      static_cast<int>(100.0 * static_cast<double>(float_bytes) / static_cast<double>(all_bytes)));
  for (const v1::FloatTensor& tensor : largest) {
    absl::StrAppend(&text, "; ", Quote(tensor.name()), " has ", ByteString(tensor.bytes()),
                    ", and ", tensor.reason());
  }
  return text;
}

}  // namespace

absl::StatusOr<Job> Prepare(Job job, ModelSink& output, const QuantizeOptions& options) {
  Model& model = job.model;
  if (!model.encodings.empty()) {
    return Invalid(
        "the model is quantized already (%s is); start from the original, or dequantize it",
        wire::TensorLabel(model.encodings[0].tensor()));
  }
  RETURN_IF_ERROR(LayersOf(model).status());
  RETURN_IF_ERROR(ArrangeFor(job.recipe, model));
  int64_t source_bytes = 0;
  for (const auto& [name, tensor] : model.tensors)
    source_bytes += ByteSize(tensor.dtype, tensor.shape).value_or(0);
  ASSIGN_OR_RETURN(const int64_t restored, formats::RestoreFloats(model));
  if (restored > 0) {
    job.source_bytes = source_bytes;
    job.warnings.push_back(absl::StrCat(
        "the source is quantized already, in ", Counted(restored, "tensor"),
        "; the report's errors are against their decoded values, and add to the source's own"));
  }
  RETURN_IF_ERROR(output.Arrange(model));
  RETURN_IF_ERROR(output.Adapt(model, job.recipe, job.units));
  const bool has_imatrix = !options.imatrix.empty();
  if (has_imatrix) RETURN_IF_ERROR(formats::gguf::AddImportance(options.imatrix, model));
  ASSIGN_OR_RETURN(Layers layers, LayersOf(model));
  ASSIGN_OR_RETURN(const Selection matched, Match(job.recipe, layers, options.ignore));
  job.selection = matched;
  formats::nnue::ApplyScales(model, job.selection);
  job.selection.any_group_size = options.target_bits.has_value();
  ASSIGN_OR_RETURN(auto warnings, formats::gguf::ApplyMixes(model, job.selection));
  job.warnings.insert(job.warnings.end(), warnings.begin(), warnings.end());
  RETURN_IF_ERROR(output.Select(model, job.selection));
  if (job.selection.rules.empty()) return NothingLeft(matched, job.selection);
  if (has_imatrix) {
    ASSIGN_OR_RETURN(warnings, formats::gguf::UseImportance(model, job.selection));
    job.warnings.insert(job.warnings.end(), warnings.begin(), warnings.end());
  }
  ASSIGN_OR_RETURN(layers, LayersOf(model));
  LeaveOutStackedExperts(layers, job.units);
  for (const auto& [name, tensor] : model.tensors) {
    if (!name.ends_with(absl::StrCat(".", wire::kInputSquaresRole)))
      job.model_bytes += ByteSize(tensor.dtype, tensor.shape).value_or(0);
  }
  // Formats are never chosen among tiles.
  if (!options.target_bits) job.tiles = PartialTiles::Pad(job.selection, model);
  return job;
}

void ListUnquantized(const Job& job, const Inventory& output, v1::Report& report) {
  NameSet quantized;
  for (size_t i = 0; i < output.encodings.size(); ++i) quantized.insert(output.encodings.name(i));
  int64_t float_bytes = 0;
  for (size_t i = 0; i < output.tensors.size(); ++i) {
    const std::string name(output.tensors.name(i));
    if (quantized.contains(name) || !job.model.tensors.contains(name)) continue;
    const v1::TensorHeader header = output.tensors[i];
    report.add_unquantized(name);
    if (header.shape_size() < 2 || !IsQuantizable(wire::FromProto(header.dtype()))) continue;
    v1::FloatTensor& tensor = *report.add_left_in_float();
    tensor.set_name(name);
    tensor.set_reason(ReasonFor(header, job.selection));
    tensor.set_bytes(wire::ByteSize(header).value_or(0));
    float_bytes += tensor.bytes();
  }
  if (2 * float_bytes > report.model_bytes_before())
    report.add_warnings(MostlyFloat(report, float_bytes, report.model_bytes_before()));
  if (job.source_bytes == 0) return;
  report.set_model_bytes_before(job.source_bytes);
  if (report.model_bytes_after() > job.source_bytes) {
    report.add_warnings(absl::StrCat("the output, of ", ByteString(report.model_bytes_after()),
                                     ", is larger than its source, of ",
                                     ByteString(job.source_bytes)));
  }
}

}  // namespace quantd::client
