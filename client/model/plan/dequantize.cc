#include "client/model/plan/dequantize.h"

#include "client/model/formats/compressed_tensors/quantized_source.h"
#include "client/model/formats/formats.h"
#include "client/model/plan/resolve.h"
#include "client/model/plan/rewrite.h"
#include "kernels/base/status.h"
#include "proto/wire.h"

namespace quantd::client {
namespace {

// Writes the model's tensors as they are, and returns the format's warnings.
absl::StatusOr<std::vector<std::string>> Copy(const Model& model, ModelSink& output,
                                              const Progress& progress, const CallOptions& call) {
  Rewrite copy(model);
  const Inventory inventory = copy.Settle({});
  ASSIGN_OR_RETURN(auto warnings, CheckOutput(output, inventory));
  const auto no_calls = [](size_t, TensorTraffic&, const CallOptions&) { return absl::OkStatus(); };
  RETURN_IF_ERROR(copy.Run(output, inventory, no_calls, 1, progress, call));
  RETURN_IF_ERROR(output.Commit());
  return warnings;
}

absl::Status DequantizeCheckpoint(Model model, ModelSink& output,
                                  const DequantizeOptions& options) {
  RETURN_IF_ERROR(LayersOf(model).status());
  if (options.dtype && !IsQuantizable(*options.dtype))
    return Invalid("the type to restore is %s; use F32, F16 or BF16", DTypeName(*options.dtype));
  ASSIGN_OR_RETURN(const int64_t restored, formats::RestoreFloats(model, options.dtype));
  if (restored == 0) {
    return Invalid(
        "the model has no encodings, so it is not in quantd's raw format, and no weight in FP8, "
        "MXFP4 or compressed-tensors; give a quantized model");
  }
  RETURN_IF_ERROR(output.Arrange(model));
  ASSIGN_OR_RETURN(const auto warnings, Copy(model, output, options.progress, options.call));
  if (options.on_done) options.on_done({restored, warnings});
  return absl::OkStatus();
}

}  // namespace

absl::Status DequantizeModel(const TensorService& service, Model model, ModelSink& output,
                             const DequantizeOptions& options) {
  if (model.encodings.empty()) return DequantizeCheckpoint(std::move(model), output, options);
  const PartialTiles tiles = PartialTiles::PadCodes(model);
  ASSIGN_OR_RETURN(const Layers layers, LayersOf(model));
  const auto start_of = [&](const v1::Encoding& encoding) {
    v1::DequantizeRequest::Start start;
    *start.mutable_encoding() = encoding;
    for (const NamedTensor* tensor : layers.at(encoding.tensor().layer()))
      *start.add_tensors() = HeaderOf(*tensor);
    if (options.dtype) start.set_dtype(wire::ToProto(*options.dtype));
    return start;
  };
  Rewrite rewrite(model);
  std::vector<v1::Admission> admissions;
  for (const v1::Encoding& encoding : model.encodings) {
    if (!layers.contains(encoding.tensor().layer())) {
      return Invalid("%s has an encoding but no tensors; use the file as it was written",
                     wire::TensorLabel(encoding.tensor()));
    }
    v1::DequantizeRequest::Start start = start_of(encoding);
    start.set_dry_run(true);
    ASSIGN_OR_RETURN(const auto replies, service.Call(start, {}, options.call));
    for (const std::string& role : encoding.auxiliary_roles())
      rewrite.Drop(encoding.tensor().layer() + "." + role);
    RETURN_IF_ERROR(
        rewrite.Declare(start.tensors(), admissions.emplace_back(replies.admitted.admission())));
  }
  const auto run = [&](size_t number, TensorTraffic& traffic, const CallOptions& call) {
    traffic.expected = &admissions[number];
    return service.Call(start_of(model.encodings[number]), traffic, call).status();
  };
  const std::unique_ptr<ModelSink> as_source = UndoArrangement(model, output);
  ModelSink& sink = as_source != nullptr ? *as_source : output;
  const Inventory inventory = rewrite.Settle(tiles);
  RETURN_IF_ERROR(
      rewrite.Run(sink, inventory, run, options.concurrency, options.progress, options.call));
  RETURN_IF_ERROR(sink.Commit());
  if (options.on_done) options.on_done({std::ssize(model.encodings)});
  return absl::OkStatus();
}

}  // namespace quantd::client
