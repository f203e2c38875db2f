// llama.cpp's mixes, such as Q4_K_M: which type each tensor of a model gets under that name.
#pragma once

#include "client/model/formats/gguf/container.h"
#include "quantd/model.h"

namespace quantd::formats::gguf {

struct MixName {
  const char* name;
  const char* base;  // The codec of most tensors.
};
std::vector<MixName> Mixes();

// Gives each layer whose rule has a `gguf_mix` its codec, or takes it out. Returns warnings.
absl::StatusOr<std::vector<std::string>> ApplyMixes(const Model& model, Selection& selection);

// The `general.file_type` of that mix, or without one, of a file that mostly has that type.
uint32_t FileType(const std::string& mix, const Type& usual);

}  // namespace quantd::formats::gguf
