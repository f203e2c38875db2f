#include "client/model/formats/formats.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "client/model/formats/compressed_tensors/preview.h"
#include "client/model/formats/gguf/source.h"
#include "client/model/formats/nnue/nnue.h"
#include "client/model/formats/nnue/trainer.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"

namespace quantd {
namespace {

// The first is also that of a run into memory, and the second of any other output's name.
constexpr Format kFormats[] = {
    {.name = "raw",
     .ending = ".safetensors",
     .new_sink = [](const std::string& path, const SinkOptions&) { return NewRawSink(path); }},
    {.name = "compressed-tensors",
     .ending = "",
     .new_sink =
         [](const std::string& path, const SinkOptions& options) {
           return NewCompressedTensorsSink(path, options.compressed_tensors);
         },
     .new_preview =
         [](const SinkOptions& options) {
           return formats::NewCompressedTensorsPreview(options.compressed_tensors);
         }},
    {.name = "nnue",
     .ending = ".nnue",
     .new_sink = [](const std::string& path,
                    const SinkOptions& options) { return NewNnueSink(path, options.nnue); },
     .open = formats::OpenNnue,
     .method = v1::Method::kNnue,
     .arrange = formats::FromTrainer,
     .unarrange = formats::ToTrainer},
    {.name = "gguf",
     .ending = ".gguf",
     .new_sink = [](const std::string& path, const SinkOptions&) { return NewGgufSink(path); },
     .open = formats::gguf::Open},
};

// "a, b or c", of the formats that have that field.
std::string Choices(const char* Format::* field) {
  std::vector<std::string> all;
  for (const Format& format : kFormats) {
    if (*(format.*field) != 0) all.emplace_back(format.*field);
  }
  return absl::StrJoin(all.begin(), all.end() - 1, ", ") + " or " + all.back();
}

}  // namespace

std::span<const Format> Formats() { return kFormats; }

absl::StatusOr<Format> ChooseFormat(const std::string& output, const std::string& name) {
  for (const Format& format : kFormats) {
    const bool is_suggested =
        !format.is_folder() && absl::EndsWithIgnoreCase(output, format.ending);
    if (name.empty() ? is_suggested : name == format.name) return format;
  }
  if (!name.empty())
    return Invalid("there is no format %s; use %s", Quote(name), Choices(&Format::name));
  if (absl::EndsWithIgnoreCase(output, ".onnx"))
    return Invalid("an .onnx file needs a graph; use the Python module quantd.onnx");
  for (const char* ending : {".bin", ".pt", ".safetensor"}) {
    if (!absl::EndsWithIgnoreCase(output, ending)) continue;
    return Invalid("quantd writes no %s files; name a %s file, or a folder", ending,
                   Choices(&Format::ending));
  }
  return kFormats[output.empty() ? 0 : 1];
}

Format::Sink NewSink(const std::string& output, const Format& format, const SinkOptions& options) {
  if (format.method != v1::Method::kNnue &&
      (options.nnue.engine || options.nnue.description || options.nnue.sample)) {
    return Invalid(
        "an engine, a description and a sample are for nets, but the format is %s; leave them out",
        format.name);
  }
  if (output.empty() && options.nnue.sample)
    return Invalid("a sample is used as a net is written; name a .nnue file as the output");
  if (!output.empty()) return format.new_sink(output, options);
  return format.new_preview != nullptr ? format.new_preview(options)
                                       : std::make_unique<MemorySink>();
}

Format::Sink NewFloatSink(const std::string& output, const Model& source) {
  if (absl::EndsWithIgnoreCase(output, ".gguf")) return NewGgufSink(output);
  for (const char* ending : {".nnue", ".onnx", ".bin", ".ckpt", ".pt", ".pth"}) {
    if (!absl::EndsWithIgnoreCase(output, ending)) continue;
    return Invalid("dequantizing writes safetensors, not %s; end %s in .safetensors", ending,
                   Quote(output));
  }
  if (output.empty()) return std::make_unique<MemorySink>();
  const bool is_checkpoint = source.encodings.empty() && !source.files.empty();
  if (is_checkpoint && !absl::EndsWithIgnoreCase(output, ".safetensors"))
    return NewFloatFolderSink(output);
  return NewRawSink(output);
}

absl::Status ArrangeFor(const v1::Recipe& recipe, Model& model) {
  for (const Format& format : kFormats) {
    const auto uses = [&](const v1::Rule& rule) {
      return rule.method().kind_case() == format.method;
    };
    if (format.arrange == nullptr || std::ranges::none_of(recipe.rules(), uses)) continue;
    ASSIGN_OR_RETURN(model, format.arrange(model));
  }
  return absl::OkStatus();
}

std::unique_ptr<ModelSink> UndoArrangement(const Model& quantized, ModelSink& output) {
  for (const Format& format : kFormats) {
    if (format.unarrange == nullptr) continue;
    if (std::unique_ptr<ModelSink> sink = format.unarrange(quantized, output)) return sink;
  }
  return nullptr;
}

}  // namespace quantd
