// The CPU kernels on a 4096 x 14336 matrix, with their checks and error sums on.
//
//   kernel_bench [FOLDER] [--benchmark_...]
//
// With a folder, the bf16 matrix is read from FOLDER/matrix, and results are
// written there for comparison.
#include <benchmark/benchmark.h>

#include <cmath>
#include <fstream>
#include <random>

#include "kernels/elements.h"
#include "kernels/observer.h"

namespace quantd::kernels {
namespace {

constexpr int64_t kRows = 4096;
constexpr int64_t kCols = 14336;
constexpr int64_t kElements = kRows * kCols;

class Bench {
 public:
  explicit Bench(std::string folder) : folder_(std::move(folder)) {
    std::mt19937 random(1);
    std::normal_distribution<float> normal;
    if (!folder_.empty()) {
      std::ifstream(folder_ + "/matrix", std::ios::binary).read(As<char>(bf16_), 2 * kElements);
    }
    for (int64_t i = 0; i < kElements; ++i) {
      if (folder_.empty())
        StoreBits(Narrow(normal(random), DType::kBF16), bf16_.get(), DType::kBF16, i);
      As<float>(f32_)[i] = LoadFloat(bf16_.get(), DType::kBF16, i);
    }
    activations_ = Observe(DType::kBF16);
    Keep("observe", std::as_bytes(std::span(activations_)));
    SmoothQuant(DType::kBF16);
    Keep("smoothquant", {codes_.get(), kElements});
  }

  std::vector<float> Observe(DType dtype) {
    const Observer observer = Observer::Create(dtype, {kRows, kCols}, {}, kElements).value();
    const auto whole = [&](int64_t size) { return Bytes(Data(dtype), size); };
    const Statistics statistics = observer.Run(*stream_, whole).value();
    if (!statistics.Validate().ok()) std::abort();
    return statistics.Magnitudes();
  }

  // Both passes over the weight, and the factors between them.
  void SmoothQuant(DType dtype) {
    std::vector<float> forward = Observe(dtype), inverse(kCols);
    for (int64_t i = 0; i < kCols; ++i) {
      // The input's ranges are the matrix's own, in reverse.
      const double a = std::max(activations_[kCols - 1 - i], 1e-5F);
      const double w = std::max(forward[i], 1e-5F);
      forward[i] = static_cast<float>(std::pow(a, 0.5)) / static_cast<float>(std::pow(w, 0.5));
      inverse[i] = 1 / forward[i];
    }
    Quantize(dtype, kCols, IntegerGrid(-128, 127), {.divisor = 127, .min_magnitude = 1e-5F},
             {forward.data(), inverse.data()});
  }

  void Quantize(DType dtype, int64_t group, const Grid& grid, const ScaleRule& rule,
                const Factors& factors = {}) {
    ErrorSums sums;
    stream_->Run(
        QuantizeOp{.source = {Data(dtype), dtype,
                              Blocking::Create({kRows, kCols}, {1, group})->layout(), factors},
                   .grid = grid,
                   .rule = rule,
                   .codes = codes_.get(),
                   .scales = scales_.get(),
                   .sums = &sums});
    benchmark::DoNotOptimize(sums);
  }

  std::string backend() const { return backend_->Name(); }

 private:
  const std::byte* Data(DType dtype) const { return (dtype == DType::kF32 ? f32_ : bf16_).get(); }

  void Keep(const std::string& name, Bytes bytes) const {
    if (folder_.empty()) return;
    std::ofstream(folder_ + "/" + name, std::ios::binary)
        .write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
  }

  std::string folder_;
  std::unique_ptr<Backend> backend_ = NewCpuBackend();
  std::unique_ptr<Stream> stream_ = backend_->NewStream(0).value();
  Buffer bf16_ = stream_->Allocate(2 * kElements).value();
  Buffer f32_ = stream_->Allocate(4 * kElements).value();
  Buffer codes_ = stream_->Allocate(2 * kElements).value();
  Buffer scales_ = stream_->Allocate(kElements).value();
  std::vector<float> activations_;
};

void RegisterAll(Bench& bench) {
  for (const DType dtype : {DType::kBF16, DType::kF32}) {
    const auto add = [&](const std::string& name, const std::function<void()>& run) {
      benchmark::RegisterBenchmark((name + "/" + DTypeName(dtype)).c_str(),
                                   [run](benchmark::State& state) {
                                     while (state.KeepRunning()) run();
                                     state.SetItemsProcessed(state.iterations() * kElements);
                                   })
          ->UseRealTime()
          ->Unit(benchmark::kMillisecond);
    };
    Grid int4 = IntegerGrid(-8, 7);
    int4.packed = true;
    add("observe", [&bench, dtype] { bench.Observe(dtype); });
    add("smoothquant", [&bench, dtype] { bench.SmoothQuant(dtype); });
    add("int4_g128", [=, &bench] { bench.Quantize(dtype, 128, int4, {.divisor = 7.5F}); });
    add("int4_g32", [=, &bench] { bench.Quantize(dtype, 32, int4, {.divisor = 7.5F}); });
    add("fp8", [=, &bench] { bench.Quantize(dtype, kCols, FloatGrid(E4M3()), {.divisor = 448}); });
    add("nnue",
        [=, &bench] { bench.Quantize(dtype, kCols, FixedPointGrid(DType::kI16, 127), {}); });
  }
}

}  // namespace
}  // namespace quantd::kernels

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  quantd::kernels::Bench bench(argc > 1 ? argv[1] : "");
  benchmark::AddCustomContext("backend", bench.backend());
  quantd::kernels::RegisterAll(bench);
  benchmark::RunSpecifiedBenchmarks();
}
