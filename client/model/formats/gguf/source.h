// A model in GGUF files, as llama.cpp's converter writes them.
#pragma once

#include "client/model/formats/gguf/container.h"
#include "quantd/model.h"

namespace quantd::formats::gguf {

// A model keeps this one key in its metadata.
inline constexpr const char* kArchitectureKey = "general.architecture";

// All the parts of a split model as one, without the keys that tell of the split.
struct Source : Contents {
  std::vector<std::string> files;
};

// `path` is the file, or any of the parts.
absl::StatusOr<Source> ReadSource(const std::string& path);
// That of a model with those files. InvalidArgument if it has none, with `what` needs one.
absl::StatusOr<Source> SourceOf(const std::vector<std::string>& files, absl::string_view what);

// What a model calls the tensor. Each matrix of a stack, such as the experts in
// "blk.0.ffn_up_exps.weight", is a layer of its own: "blk.0.ffn_up_exps.7.weight".
std::vector<std::string> NamesOf(const TensorInfo& tensor);
// The layer of the matrix with that number.
std::string LayerInStack(const std::string& stack, int64_t number);

// None if the file is not GGUF. A tensor in blocks is one that is quantized, with an encoding.
absl::StatusOr<std::optional<Model>> Open(const std::string& path);

}  // namespace quantd::formats::gguf
