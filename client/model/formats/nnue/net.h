// The bytes of a Stockfish network.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/model/formats/nnue/architecture.h"
#include "quantd/tensor.h"

namespace quantd::formats::nnue {

struct Net {
  const Architecture* architecture = Architectures().data();
  int64_t l1 = 0;
  std::string description;
  bool compressed = false;  // The transformer's I16 and I32 arrays are in LEB128.
  std::map<std::string, Tensor> tensors = {};  // Exactly the Parts.
};

// Whether a file that starts so is a net of any Stockfish release.
bool IsNet(Bytes start);
// InvalidArgument, saying what it is, for another architecture or a damaged file.
absl::StatusOr<Net> ParseNet(Bytes file);
std::vector<std::byte> SerializeNet(const Net& net);

// Of a tensor in I8, I16 or I32.
int32_t ValueAt(const Tensor& tensor, int64_t index);

}  // namespace quantd::formats::nnue
