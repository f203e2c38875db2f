// Runs a block codec over a tensor, with the factors and error sums that affine grids get.
#include "kernels/cpu/block_codecs.h"

#include <array>
#include <vector>

#include "kernels/codecs/elements.h"
#include "kernels/cpu/operations.h"

namespace quantd::kernels::cpu {
namespace {

constexpr int64_t kElementsInATask = 32768;

// Adds up `body(first block, end)` over runs of blocks.
template <class Body>
ErrorSums SumBlocks(const BlockLayout& layout, const BlockCodec& codec, ThreadPool& pool,
                    const Body& body) {
  const int64_t length = kElementsInATask / codec.values;
  const int64_t blocks = layout.rows * layout.cols / codec.values;
  std::vector<ErrorSums> parts((blocks + length - 1) / length);
  pool.ForRuns(blocks, length,
               [&](int64_t first, int64_t end) { parts[first / length] = body(first, end); });
  ErrorSums total;
  for (const ErrorSums& part : parts) total.Add(part);
  return total;
}

ErrorSums DecodeBlockRun(const DequantizeOp& op, int64_t first, int64_t end) {
  const BlockCodec& codec = *op.grid.codec;
  ErrorSums sums;
  std::array<float, kMaxBlockValues> values{};
  for (int64_t block = first; block < end; ++block) {
    codec.Decode(ElementAt(op.codes, DType::kU8, block * codec.bytes), values.data());
    const int64_t start = block * codec.values;
    const int64_t column = start % op.layout.cols;
    for (int i = 0; i < codec.values; ++i) {
      if (op.factors.inverse != nullptr) values[i] *= op.factors.inverse[column + i];
      StoreBits(Narrow(values[i], op.dtype), op.values, op.dtype, start + i);
      if (!(fabsf(values[i]) < OverflowOf(op.dtype)))
        sums.first_bad_output = std::min(sums.first_bad_output, start + i);
    }
  }
  return sums;
}

}  // namespace

void EncodeBlocks(const QuantizeOp& op, ThreadPool& pool) {
  *op.sums = SumBlocks(op.source.layout, *op.grid.codec, pool,
                       [&](int64_t first, int64_t end) { return EncodeBlockRun(op, first, end); });
}

void DecodeBlocks(const DequantizeOp& op, ThreadPool& pool) {
  *op.sums = SumBlocks(op.layout, *op.grid.codec, pool,
                       [&](int64_t first, int64_t end) { return DecodeBlockRun(op, first, end); });
}

void Execute(const EncodeColumnsOp& op, ThreadPool& pool) {
  pool.ForRuns(op.columns.rows, kStripRows,
               [&](int64_t first, int64_t end) { EncodeColumnStrip(op, first, end); });
}

}  // namespace quantd::kernels::cpu
