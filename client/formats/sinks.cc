#include "client/formats/sinks.h"

#include "absl/strings/match.h"
#include "client/formats/ct_scheme.h"
#include "kernels/status.h"
#include "kernels/text.h"

namespace quantd {
namespace {

// Lays the model out as for the format, but keeps it in memory as it is made.
class CompressedTensorsPreview final : public MemorySink {
 public:
  absl::Status Adapt(const Model& model, v1::Recipe& recipe,
                     std::vector<v1::Unit>& units) override {
    return formats::AdaptToCompressedTensors(model, recipe, units).status();
  }
  absl::StatusOr<std::vector<std::string>> Check(const Manifest& manifest) override {
    ASSIGN_OR_RETURN(auto layout, formats::LayOutCompressedTensors(manifest, {}));
    return std::move(layout.warnings);
  }
};

}  // namespace

const char* FormatName(Format format) {
  constexpr const char* kNames[] = {"raw", "compressed-tensors", "nnue"};
  return kNames[static_cast<size_t>(format)];
}

absl::StatusOr<Format> ChooseFormat(const std::string& output, const std::string& name) {
  for (const Format format : {Format::kRaw, Format::kCompressedTensors, Format::kNnue}) {
    if (name == FormatName(format)) return format;
  }
  if (!name.empty())
    return Invalid("there is no format %s; use raw, compressed-tensors or nnue", Quote(name));
  if (output.empty() || absl::EndsWithIgnoreCase(output, ".safetensors")) return Format::kRaw;
  if (absl::EndsWithIgnoreCase(output, ".nnue")) return Format::kNnue;
  if (absl::EndsWithIgnoreCase(output, ".onnx"))
    return Invalid("an .onnx file needs a graph; use the Python module quantd.onnx");
  for (const char* ending : {".gguf", ".bin", ".pt", ".safetensor"}) {
    if (!absl::EndsWithIgnoreCase(output, ending)) continue;
    return Invalid("quantd writes no %s files; name a .safetensors or .nnue file, or a folder",
                   ending);
  }
  return Format::kCompressedTensors;
}

absl::Status CheckFloatsName(const std::string& output) {
  for (const char* ending : {".nnue", ".onnx", ".gguf", ".bin", ".ckpt", ".pt", ".pth"}) {
    if (!absl::EndsWithIgnoreCase(output, ending)) continue;
    return Invalid("dequantizing writes safetensors, not %s; end %s in .safetensors", ending,
                   Quote(output));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<ModelSink>> NewSink(const std::string& output, Format format,
                                                   const SinkOptions& options) {
  if (format != Format::kNnue && (options.nnue.engine || options.nnue.description)) {
    return Invalid("an engine and a description are for nets, but the format is %s; leave them out",
                   FormatName(format));
  }
  if (output.empty() && format == Format::kCompressedTensors)
    return std::make_unique<CompressedTensorsPreview>();
  if (output.empty()) return std::make_unique<MemorySink>();
  if (format == Format::kNnue) return NewNnueSink(output, options.nnue);
  if (format == Format::kRaw) return NewRawSink(output);
  return NewCompressedTensorsSink(output, options.compressed_tensors);
}

}  // namespace quantd
