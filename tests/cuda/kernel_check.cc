// quantd-kernel-check: runs the conformance cases on each GPU, and times the
// kernels beside a device-to-device copy. It needs only libc and the driver.
//
//   quantd-kernel-check [CYCLES [ROWS]]
#include <cuda_runtime.h>
#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <random>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "kernels/blocking.h"
#include "kernels/codecs/elements.h"
#include "kernels/cuda/backend.h"
#include "kernels/self_check/operations.h"
#include "tests/support/reference.h"

namespace quantd::kernels {
namespace {

constexpr int64_t kCols = 14336;

// The median time of one launch, over batches of launches with one wait each.
absl::StatusOr<double> Seconds(int launches, const std::function<void()>& launch,
                               const std::function<absl::Status()>& wait) {
  std::vector<double> times;
  for (int batch = 0; batch < 5; ++batch) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < launches; ++i) launch();
    RETURN_IF_ERROR(wait());
    times.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / launches);
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

class Timings {
 public:
  Timings(Stream& stream, int64_t rows, DType dtype)
      : stream_(stream), rows_(rows), dtype_(dtype), launches_(rows < 1024 ? 1 : 20) {}

  absl::Status Print() {
    RETURN_IF_ERROR(Prepare());
    RETURN_IF_ERROR(TimeCopy());
    const Factors smoothing{As<float>(factors_), As<float>(factors_)};
    const Grid int4 = WithBits(IntegerGrid(-8, 7), 4), fp4 = WithBits(FloatGrid(E2M1()), 4);
    const Grid int8 = IntegerGrid(-128, 127);
    auto* small = As<float>(small_);
    const auto range = [&](const char* name, const Shape& block) {
      const Source source = Blocks(block);
      const int64_t blocks = source.layout.blocks();
      Time(name, RangeOp{source, small, small + blocks}, 8 * blocks);
    };
    range("range, columns", {-1, 1});
    range("range, blocks of 128", {1, 128});
    Time("moments",
         MomentsOp{input_.get(), dtype_, rows_, kCols, 1, As<double>(small_),
                   As<double>(small_) + kCols},
         0);
    Time("histogram", HistogramOp{input_.get(), dtype_, rows_ * kCols, As<int64_t>(small_)}, 0);
    const ScaleRule ends{.divisor = 7, .type = dtype_, .low_divisor = 8};
    TimeQuantize("smoothquant", {Blocks({1, -1}, smoothing), int8, {.divisor = 127}});
    TimeQuantize("int8, rows", {Blocks({1, -1}), int8, {.divisor = 127.5F, .type = dtype_}});
    TimeQuantize("int4, groups of 16", {Blocks({1, 16}), int4, ends});
    TimeQuantize("int4, groups of 32", {Blocks({1, 32}), int4, ends});
    TimeQuantize("int4, groups of 128", {Blocks({1, 128}), int4, ends});
    TimeQuantize("int4, zero points", {.source = Blocks({1, 128}),
                                       .grid = int4,
                                       .rule = {.divisor = 15, .asymmetric = true, .type = dtype_},
                                       .zero_points = output_.get() + bytes() / 2});
    TimeQuantize("lpbq, groups of 32",
                 {Blocks({1, 32}),
                  int4,
                  {.divisor = 7.5F, .multiplier_bits = 4, .blocks_per_channel = kCols / 32}});
    TimeQuantize(
        "nvfp4",
        {Blocks({1, 16}), fp4, {.divisor = 6, .type = DType::kF8E4M3, .global_scale = 600}});
    TimeQuantize("mxfp4", {Blocks({1, 32}), fp4, {.divisor = 6, .type = DType::kF8E8M0}});
    TimeQuantize("mxfp8",
                 {Blocks({1, 32}), FloatGrid(E4M3()), {.divisor = 448, .type = DType::kF8E8M0}});
    TimeQuantize("fp8, rows", {Blocks({1, -1}), FloatGrid(E4M3()), {.divisor = 448}});
    TimeQuantize("fp8, short rows", {Blocks({1, kCols / 4}), FloatGrid(E4M3()), {.divisor = 448}});
    TimeQuantize(
        "fp8, square blocks",
        {Blocks({std::min<int64_t>(rows_, 128), 128}), FloatGrid(E4M3()), {.divisor = 448}});
    for (const BlockCodec& codec : BlockCodecs()) {
      if (absl::EndsWith(codec.name, "4_0") || absl::EndsWith(codec.name, "4_k"))
        TimeQuantize(codec.name, {Blocks({1, codec.values}), CodecGrid(codec)});
    }
    TimeQuantize("nnue", {Blocks({-1, -1}), FixedPointGrid(DType::kI16, 127)});
    const float* one = As<float>(factors_);
    Time("q/dq, given scale",
         QuantizeOp{.source = Blocks({-1, -1}),
                    .grid = int8,
                    .rule = {.divisor = 30},
                    .min = one,
                    .max = one,
                    .emulated = output_.get(),
                    .sums = As<ErrorSums>(sums_)},
         bytes());
    Time("rescale",
         AdjustOp{input_.get(), dtype_, rows_, kCols, Adjustment::kDivide, one, false, 0,
                  output_.get(), As<ErrorSums>(sums_)},
         bytes());
    // Any bytes will do for codes, and any finite values for scales.
    Time("dequantize int4",
         DequantizeOp{.codes = input_.get(),
                      .grid = int4,
                      .layout = Blocks({1, 128}).layout,
                      .scales = input_.get(),
                      .scale_type = dtype_,
                      .values = output_.get(),
                      .dtype = dtype_,
                      .sums = As<ErrorSums>(sums_)},
         rows_ * kCols / 2);
    return status_;
  }

 private:
  int64_t bytes() const { return rows_ * kCols * ElementBytes(dtype_); }

  Source Blocks(const Shape& block, const Factors& factors = {}) const {
    return {input_.get(), dtype_, Blocking::Create({rows_, kCols}, block).value().layout(),
            factors};
  }

  absl::Status Prepare() {
    ASSIGN_OR_RETURN(input_, stream_.Allocate(bytes()));
    ASSIGN_OR_RETURN(output_, stream_.Allocate(bytes()));
    ASSIGN_OR_RETURN(sums_, stream_.Allocate(sizeof(ErrorSums)));
    const std::vector<float> ones(std::max(rows_, kCols), 1), zeros(rows_ * kCols / 16 + 4 * kCols);
    ASSIGN_OR_RETURN(factors_, stream_.Upload(std::as_bytes(std::span(ones))));
    ASSIGN_OR_RETURN(small_, stream_.Upload(std::as_bytes(std::span(zeros))));
    std::mt19937 random(1);
    std::normal_distribution<float> normal;
    std::vector<std::byte> row(bytes() / rows_);
    for (int64_t i = 0; i < kCols; ++i)
      StoreBits(Narrow(normal(random), dtype_), row.data(), dtype_, i);
    for (int64_t i = 0; i < rows_; ++i) stream_.Write(row, input_.get() + i * row.size());
    return stream_.Finish();
  }

  absl::Status TimeCopy() {
    cudaStream_t copies = nullptr;
    cudaError_t error = cudaStreamCreateWithFlags(&copies, cudaStreamNonBlocking);
    const auto copy = [&] {
      if (error == cudaSuccess)
        error =
            cudaMemcpyAsync(output_.get(), input_.get(), bytes(), cudaMemcpyDeviceToDevice, copies);
    };
    const auto seconds = Seconds(launches_, copy, [&] {
      if (error == cudaSuccess) error = cudaStreamSynchronize(copies);
      return error == cudaSuccess ? absl::OkStatus()
                                  : absl::InternalError(cudaGetErrorString(error));
    });
    cudaStreamDestroy(copies);
    RETURN_IF_ERROR(seconds.status());
    copy_rate_ = 2.0 * static_cast<double>(bytes()) / *seconds;
    Line("device copy", copy_rate_);
    return absl::OkStatus();
  }

  void TimeQuantize(const char* name, QuantizeOp op) {
    op.codes = output_.get();
    op.sums = As<ErrorSums>(sums_);
    const bool scaled = op.grid.coding != Coding::kFixedPoint && op.grid.codec == nullptr;
    if (scaled) op.scales = small_.get();
    Time(name, op,
         op.grid.Bytes(rows_ * kCols) +
             (scaled ? op.source.layout.blocks() * ElementBytes(op.rule.type) : 0));
  }

  // The operation moves the matrix once, and `other_bytes` besides.
  template <class Op>
  void Time(const char* name, const Op& op, int64_t other_bytes) {
    // One launch that a profiler can pick out, which also loads the kernel.
    nvtxRangePushA(absl::StrCat("sample ", DTypeName(dtype_)).c_str());
    nvtxRangePushA(absl::StrCat("[", name, "]").c_str());
    stream_.Run(op);
    nvtxRangePop();
    nvtxRangePop();
    const auto seconds =
        Seconds(launches_, [&] { stream_.Run(op); }, [&] { return stream_.Finish(); });
    status_.Update(Within(name, seconds.status()));
    if (seconds.ok()) Line(name, static_cast<double>(bytes() + other_bytes) / *seconds);
  }

  void Line(const char* name, double rate) const {
    std::printf("  %-24s %-5s %9.1f GB/s %6.0f%% of a copy\n", name, DTypeName(dtype_), rate / 1e9,
                100 * rate / copy_rate_);
  }

  Stream& stream_;
  const int64_t rows_;
  const DType dtype_;
  const int launches_;
  Buffer input_, output_, small_, factors_, sums_;
  double copy_rate_ = 0;
  absl::Status status_;
};

absl::Status CheckGpu(int index, uint32_t cycles, int64_t rows) {
  const std::shared_ptr<Backend> reference = testing::NewReferenceBackend();
  ASSIGN_OR_RETURN(const auto gpu, NewCudaBackend({.devices = {index}}, reference));
  std::printf("GPU %d: %s\n", index, gpu->Name().c_str());
  const uint32_t cases = std::max(kStartUpCases, cycles * kConformanceCycle);
  for (uint32_t number = kStartUpCases; number < cases; ++number) {
    RETURN_IF_ERROR(CheckConformance(number, *reference, *gpu));
  }
  std::printf("  %u cases agree with the scalar reference\n", cases);
  // Libraries that are absent are no fault of the GPU, but ones that answer wrongly are.
  const absl::StatusOr<std::string> algebra = gpu->RunnerOf(GemmOp{});
  if (!absl::IsFailedPrecondition(algebra.status())) RETURN_IF_ERROR(algebra.status());
  std::printf("  %s\n", algebra.ok() ? "cuBLAS and cuSOLVER give the right answers"
                                     : std::string(algebra.status().message()).c_str());
  std::printf("  %s, counting bytes read and written:\n", ShapeString(Shape{rows, kCols}).c_str());
  cudaSetDevice(index);
  for (const DType dtype : {DType::kBF16, DType::kF32}) {
    ASSIGN_OR_RETURN(const auto stream, gpu->NewStream(9 * rows * kCols));
    RETURN_IF_ERROR(Timings(*stream, rows, dtype).Print());
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace quantd::kernels

int main(int argc, char** argv) {
  const auto cycles = argc > 1 ? std::strtol(argv[1], nullptr, 10) : 24;
  // Large enough that no GPU's cache holds it.
  const auto rows = argc > 2 ? std::strtol(argv[2], nullptr, 10) : 16384;
  if (argc > 3 || cycles < 1 || cycles > 10'000 || rows < 1 || rows > 1 << 20 ||
      (rows > 128 && rows % 128 != 0)) {
    std::fputs(
        "usage: quantd-kernel-check [CYCLES (24) [ROWS (16384; above 128, a multiple of it)]]\n",
        stderr);
    return 2;
  }
  int count = 0;
  cudaGetDeviceCount(&count);
  int failures = 0;
  // With no GPU, trying the first tells why.
  for (int index = 0; index < std::max(count, 1); ++index) {
    const absl::Status status = quantd::kernels::CheckGpu(index, cycles, rows);
    if (status.ok()) continue;
    std::fprintf(stderr, "quantd-kernel-check: %s\n", std::string(status.message()).c_str());
    ++failures;
  }
  return failures == 0 ? 0 : 1;
}
