// The words of compressed-tensors' format "pack-quantized".
//
// A signed code of b bits is stored as code + 2^(b - 1). The i-th of a row lies at bit i * b of the
// row's little-endian 32-bit words, and may straddle two. Zero points are packed likewise, but down
// each column, and the last word of a column is filled up with zeros.
#pragma once

#include <vector>

#include "quantd/tensor.h"
#include "quantd/v1/quantize.pb.h"

namespace quantd::formats {

// How many fewer bytes the weight's codes take in the format than as the server sends them.
int64_t BytesSavedByPacking(const v1::Encoding& encoding);

// The shape of the words that hold these.
Shape PackedCodesShape(const Shape& codes, int bits);
Shape PackedZeroPointsShape(const Shape& zero_points, int bits);

// Whether the zero points of that many outputs leave no part of a word to fill up.
inline bool FillWholeWords(int64_t outputs, int bits) { return outputs * bits % 32 == 0; }

// Turns one tensor into words, as its bytes arrive.
class Packer {
 public:
  struct Piece {
    int64_t offset;
    Bytes data;
  };

  // Codes come in two's complement, in `source_bits` (4 or 8) each. Rows must fill whole words.
  static Packer OfCodes(int bits, int source_bits) { return {bits, source_bits, {}}; }
  // Zero points come as a matrix of I8.
  static Packer OfZeroPoints(int bits, Shape shape) { return {bits, 8, std::move(shape)}; }

  // Takes the tensor's next bytes, or with an offset of 0 starts again. Returns the words' bytes
  // that are now known, which lie in `scratch`.
  Piece Add(int64_t offset, Bytes data, std::vector<uint64_t>& scratch);
  // Whether it is as new: it needs nothing of what has come, in order to go on.
  bool is_idle() const { return waiting_.empty(); }

  auto operator<=>(const Packer&) const = default;

 private:
  Packer(int bits, int source_bits, Shape zero_points)
      : bits_(bits), source_bits_(source_bits), zero_points_(std::move(zero_points)) {}

  Piece AddWholeBytes(int64_t offset, Bytes data, std::vector<uint64_t>& scratch) const;
  Piece AddCodes(int64_t offset, Bytes data, std::vector<uint64_t>& scratch);
  Piece AddZeroPoints(int64_t offset, Bytes data, std::vector<uint64_t>& scratch);
  uint64_t Stored(uint64_t code) const {
    return (code + (1U << (bits_ - 1))) & ((1U << bits_) - 1);
  }

  int bits_;
  int source_bits_;
  Shape zero_points_;               // Empty for codes.
  std::vector<std::byte> waiting_;  // What has come, and is not yet packed.
};

}  // namespace quantd::formats
