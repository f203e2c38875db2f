// The scalar reference's forms of the block codecs' operations, a block at a time.
#pragma once

#include <array>
#include <vector>

#include "kernels/codecs/scalar_blocks.h"
#include "kernels/fitting/ops.h"

namespace quantd::testing {

struct ScalarBlock {
  std::array<float, kernels::kMaxBlockValues> x{}, weights{}, codes{}, restored{}, s{}, t{};

  kernels::scalar::Work work() {
    return {{x.data()}, {weights.data()}, {codes.data()}, {restored.data()}};
  }
};

inline void PackBlock(const kernels::BlockCodec& codec, const kernels::scalar::Choice& choice,
                      std::byte* bytes) {
  for (int i = 0; i < codec.bytes; ++i) bytes[i] = std::byte{ByteOf(codec, choice, i)};
}

// Writes the codes of the source's values after its factors, and leaves what they stand for.
inline void EncodeBlocks(const kernels::QuantizeOp& op, std::vector<float>& values) {
  const kernels::BlockCodec& codec = *op.grid.codec;
  for (int64_t first = 0; first < std::ssize(values); first += codec.values) {
    ScalarBlock block;
    for (int i = 0; i < codec.values; ++i) {
      block.x[i] = values[first + i];
      block.weights[i] =
          op.importance != nullptr ? op.importance[(first + i) % op.source.layout.cols] : 1;
    }
    const kernels::scalar::Choice choice =
        Quantize(codec, op.importance != nullptr, block.work(), {block.s.data()}, {block.t.data()});
    std::array<std::byte, kernels::kMaxBlockValues> bytes{};
    PackBlock(codec, choice, bytes.data());
    std::copy_n(block.restored.begin(), codec.values, &values[first]);
    if (op.codes == nullptr) continue;
    std::copy_n(bytes.begin(), codec.bytes,
                static_cast<std::byte*>(op.codes) + op.grid.Bytes(first));
  }
}

inline std::vector<float> DecodeBlocks(const kernels::DequantizeOp& op) {
  std::vector<float> values(op.layout.rows * op.layout.cols);
  for (int64_t first = 0; first < std::ssize(values); first += op.grid.codec->values)
    op.grid.codec->Decode(static_cast<const std::byte*>(op.codes) + op.grid.Bytes(first),
                          &values[first]);
  return values;
}

inline void ExecuteFitting(const kernels::EncodeColumnsOp& op) {
  const kernels::BlockCodec& codec = *op.grid.codec;
  const kernels::ColumnRun& run = op.columns;
  for (int64_t row = 0; row < run.rows; ++row) {
    ScalarBlock block;
    std::array<float, kernels::kMaxBlockValues> compensation{}, spare{};
    kernels::scalar::Work work = block.work();
    work.unit_upper = run.unit_upper.data;
    work.stride = run.unit_upper.stride;
    work.compensation = {compensation.data()};
    work.spare = {spare.data()};
    for (int i = 0; i < codec.values; ++i) {
      block.x[i] = run.weights[i * run.rows + row];
      block.weights[i] = run.diagonal[i];
      if (run.compensation != nullptr) compensation[i] = run.compensation[i * run.rows + row];
    }
    PackBlock(codec,
              QuantizeCompensated(codec, op.channels, work, {block.s.data()}, {block.t.data()}),
              op.blocks + row * op.row_bytes + op.grid.Bytes(op.channels[0]));
    for (int i = 0; i < codec.values; ++i)
      op.errors[i * run.rows + row] = block.x[i] - block.restored[i];
  }
}

}  // namespace quantd::testing
