// llama.cpp's importance matrices: for each input channel of a weight, the sum of its squares over
// some text. That is the diagonal of the Gram matrix.
#pragma once

#include "quantd/model.h"

namespace quantd::formats::gguf {

// Gives each layer that the file has an entry for the tensor `input_squares`. If the head has
// none, it gets an estimate.
absl::Status AddImportance(const std::string& path, Model& model);
// Has the selected layers use those, and takes the others' away. Returns warnings.
absl::StatusOr<std::vector<std::string>> UseImportance(Model& model, Selection& selection);

struct Importance {
  std::vector<double> sum_squares;
  int64_t rows = 0;
};
// `layers` have the names of a GGUF file, or those of Llama in transformers. `source` says where
// they were observed. Returns the layers that are left out, as they have neither.
absl::StatusOr<std::vector<std::string>> WriteImatrix(
    const std::string& path, const std::map<std::string, Importance>& layers,
    const std::string& source);

}  // namespace quantd::formats::gguf
