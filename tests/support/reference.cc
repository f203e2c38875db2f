#include "tests/support/reference.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <vector>

#include "kernels/codecs/elements.h"
#include "kernels/host_stream.h"
#include "tests/support/reference_codecs.h"
#include "tests/support/reference_fitting.h"

namespace quantd::testing {
namespace {

using namespace kernels;  // NOLINT(google-build-using-namespace)

int64_t BlockOf(const BlockLayout& layout, int64_t i) {
  return layout.BlockRow(i / layout.cols) * layout.blocks_per_row() +
         i % layout.cols / layout.block_cols;
}

float Times(float x, const float* factors, bool per_row, int64_t cols, int64_t i) {
  return factors == nullptr ? x : x * factors[per_row ? i / cols : i % cols];
}

float Smoothed(const Source& source, int64_t i) {
  return Times(LoadFloat(source.data, source.dtype, i), source.factors.forward,
               source.factors.per_row, source.layout.cols, i);
}

float StoreFloat(float x, void* data, DType dtype, int64_t i) {
  StoreBits(Narrow(x, dtype), data, dtype, i);
  return LoadFloat(data, dtype, i);
}

class ReferenceStream final : public HostStream {
 public:
  void Run(const Op& op) override {
    std::visit([](const auto& each) { Execute(each); }, op);
  }

 private:
  static void Execute(const auto& op) {
    if constexpr (requires { ExecuteFitting(op); }) return ExecuteFitting(op);
    throw std::logic_error("the reference has no products or factorisations");
  }

  static void Execute(const RangeOp& op) {
    const BlockLayout& layout = op.source.layout;
    for (int64_t i = 0; i < layout.rows * layout.cols; ++i) {
      const float x = Smoothed(op.source, i) + 0.0F;
      const int64_t block = BlockOf(layout, i);
      if (x < op.min[block]) op.min[block] = x;
      if (x > op.max[block] || std::isnan(x)) op.max[block] = x;
    }
  }

  static void Execute(const MomentsOp& op) {
    for (int64_t i = 0; i < op.outer * op.channels * op.inner; ++i) {
      const double x = LoadFloat(op.data, op.dtype, i);
      op.sum[i / op.inner % op.channels] += x;
      op.sum_squares[i / op.inner % op.channels] += x * x;
    }
  }

  static void Execute(const HistogramOp& op) {
    for (int64_t i = 0; i < op.elements; ++i)
      ++op.counts[HistogramBin(LoadFloat(op.data, op.dtype, i))];
  }

  static void QuantizeInBlocks(const QuantizeOp& op) {
    const Source& source = op.source;
    std::vector<float> values(source.layout.rows * source.layout.cols);
    for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = Smoothed(source, i);
    EncodeBlocks(op, values);
    *op.sums = {};
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      float restored = Times(values[i], source.factors.inverse, false, source.layout.cols, i);
      if (op.emulated != nullptr) restored = StoreFloat(restored, op.emulated, source.dtype, i);
      op.sums->AddElement(LoadFloat(source.data, source.dtype, i), restored, source.dtype, i);
    }
  }

  static void DequantizeBlocks(const DequantizeOp& op) {
    const std::vector<float> values = DecodeBlocks(op);
    *op.sums = {};
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      const float value = Times(values[i], op.factors.inverse, false, op.layout.cols, i);
      op.sums->AddElement(0, StoreFloat(value, op.values, op.dtype, i), op.dtype, i);
    }
  }

  static void Execute(const QuantizeOp& op) {
    if (op.grid.codec != nullptr) return QuantizeInBlocks(op);
    const Source& source = op.source;
    ErrorSums sums;
    std::vector<BlockScale> scales(source.layout.blocks());
    if (op.grid.coding != Coding::kFixedPoint) ChooseScales(op, scales, sums);
    for (int64_t i = 0; i < source.layout.rows * source.layout.cols; ++i) {
      const BlockScale& block = scales[BlockOf(source.layout, i)];
      const Coded coded = Encode(Smoothed(source, i), block.scale, block.zero_point, op.grid);
      float restored = Times(coded.restored, source.factors.inverse, source.factors.per_row,
                             source.layout.cols, i);
      if (op.emulated != nullptr) restored = StoreFloat(restored, op.emulated, source.dtype, i);
      if (op.codes != nullptr && op.grid.bits == 4) {
        const uint32_t low = i % 2 == 0 ? 0 : LoadBits(op.codes, DType::kU8, i / 2);
        StoreBits(low | (coded.bits & 15) << (i % 2 * 4), op.codes, DType::kU8, i / 2);
      } else if (op.codes != nullptr) {
        StoreBits(coded.bits, op.codes, op.grid.storage, i);
      }
      sums.AddElement(LoadFloat(source.data, source.dtype, i), restored, source.dtype, i);
      if (op.grid.coding == Coding::kFixedPoint) {
        sums.max_magnitude = std::max(sums.max_magnitude, std::abs(Smoothed(source, i)));
      }
      sums.clipped += coded.clipped ? 1 : 0;
      sums.overflowed += coded.overflowed ? 1 : 0;
    }
    *op.sums = sums;
  }

  static void Execute(const DequantizeOp& op) {
    if (op.grid.codec != nullptr) return DequantizeBlocks(op);
    ErrorSums sums;
    for (int64_t i = 0; i < op.layout.rows * op.layout.cols; ++i) {
      const int64_t block = BlockOf(op.layout, i);
      const uint32_t bits = op.grid.bits == 4
                                ? LoadBits(op.codes, DType::kU8, i / 2) >> (i % 2 * 4) & 15
                                : LoadBits(op.codes, op.grid.storage, i);
      const float scale = op.scales == nullptr
                              ? 0
                              : ScaleValue(LoadBits(op.scales, op.scale_type, block), op.scale_type,
                                           op.global_scale);
      const float zero_point =
          op.zero_points == nullptr
              ? 0
              : ZeroPointValue(LoadBits(op.zero_points, op.grid.storage, block), op.grid.storage);
      const float value = Times(Decode(bits, scale, zero_point, op.grid), op.factors.inverse,
                                op.factors.per_row, op.layout.cols, i);
      sums.AddElement(0, StoreFloat(value, op.values, op.dtype, i), op.dtype, i);
    }
    *op.sums = sums;
  }

  static void Execute(const AdjustOp& op) {
    ErrorSums sums;
    for (int64_t i = 0; i < op.rows * op.cols; ++i) {
      const float x = LoadFloat(op.data, op.dtype, i);
      const float operand =
          op.operands == nullptr ? 0 : op.operands[op.per_row ? i / op.cols : i % op.cols];
      const float stored =
          StoreFloat(Adjust(x, operand, op.bound, op.kind), op.values, op.dtype, i);
      sums.AddElement(x, stored, op.dtype, i);
      sums.clipped += stored != x ? 1 : 0;
      sums.overflowed +=
          op.kind != Adjustment::kClip && RescaleFails(x, operand, stored, op.kind) ? 1 : 0;
    }
    *op.sums = sums;
  }

  static void ChooseScales(const QuantizeOp& op, std::vector<BlockScale>& scales, ErrorSums& sums) {
    const int64_t blocks = std::ssize(scales);
    std::vector<float> min(blocks, INFINITY), max(blocks, -INFINITY);
    if (op.min == nullptr) Execute(RangeOp{op.source, min.data(), max.data()});
    for (int64_t i = 0; i < blocks; ++i) {
      scales[i] = op.min == nullptr ? ChooseScale(min[i], max[i], op.rule, op.grid)
                                    : ChooseScale(op.min[i], op.max[i], op.rule, op.grid);
    }
    const int64_t group = op.rule.blocks_per_channel;
    for (int64_t first = 0; op.rule.multiplier_bits > 0 && first < blocks; first += group) {
      const float largest =
          std::ranges::max(std::span(scales).subspan(first, group), {}, &BlockScale::scale).scale;
      const float channel = op.channel_scales[first / group] =
          op.given_channel_scales != nullptr ? op.given_channel_scales[first / group]
                                             : ChannelScale(largest, op.rule);
      for (int64_t i = first; i < first + group; ++i) {
        const float multiplier = ScaleMultiplier(scales[i].scale, channel, op.rule);
        op.multipliers[i] = static_cast<uint8_t>(multiplier);
        scales[i] = MultipliedScale(multiplier, channel, op.rule);
      }
    }
    for (int64_t i = 0; i < blocks; ++i) {
      sums.degenerate_blocks += scales[i].degenerate ? 1 : 0;
      if (op.scales != nullptr) StoreBits(scales[i].stored, op.scales, op.rule.type, i);
      if (op.zero_points == nullptr) continue;
      StoreBits(static_cast<int32_t>(scales[i].zero_point), op.zero_points, op.grid.storage, i);
    }
  }
};

class ReferenceBackend final : public Backend {
 public:
  std::string Name() const override { return "reference"; }
  absl::StatusOr<std::unique_ptr<Stream>> NewStream(int64_t /*bytes*/) override {
    return std::make_unique<ReferenceStream>();
  }
};

}  // namespace

std::unique_ptr<kernels::Backend> NewReferenceBackend() {
  return std::make_unique<ReferenceBackend>();
}

}  // namespace quantd::testing
