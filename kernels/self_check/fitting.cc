// Backends may round sums differently, and GPTQ turns the least difference into another code. So
// the inputs here are small multiples of a quarter, and the scales of a sweep are powers of two:
// the sums that decide a code are then exact.
#include "kernels/self_check/fitting.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "kernels/base/status.h"
#include "kernels/fitting/weights.h"

namespace quantd::kernels {
namespace {

// More rows than a warp has, and more columns than a thread block has threads.
constexpr int64_t kRows = 37;
constexpr int64_t kFittedWidth = 270;
constexpr double kTolerance = 1e-5;

struct Result {
  const char* what;
  std::vector<double> values = {};
};

// Issues operations on one stream, and collects their outputs.
class FittingTrial {
 public:
  explicit FittingTrial(Stream& stream) : stream_(stream) {}

  absl::StatusOr<std::vector<Result>> Run() {
    RunMatrices();
    RunGram();
    RunScales({.divisor = 15, .asymmetric = true, .type = DType::kBF16}, IntegerGrid(0, 15));
    RunScales({.divisor = 7, .multiplier_bits = 4, .blocks_per_channel = 3}, IntegerGrid(-7, 7));
    RunSweep(IntegerGrid(-8, 7), /*count=*/24, /*is_compensated=*/true);
    RunSweep(FloatGrid(E2M1()), /*count=*/16, /*is_compensated=*/true);
    RunSweep(IntegerGrid(-8, 7), /*count=*/kFittedWidth, /*is_compensated=*/false);
    for (const BlockCodec& codec : BlockCodecs()) RunCodec(codec);
    RETURN_IF_ERROR(status_);
    return std::move(results_);
  }

 private:
  // Multiples of a quarter, from `least` to `most`.
  template <class T = float>
  std::vector<T> Quarters(int64_t count, double least, double most) {
    std::vector<T> values(count);
    const auto steps = static_cast<uint32_t>(4 * (most - least)) + 1;
    for (T& value : values)
      value = static_cast<T>(least + static_cast<double>(random_() % steps) / 4);
    return values;
  }

  template <class T>
  T* OnDevice(const std::vector<T>& values) {
    absl::StatusOr<Buffer> buffer = stream_.UploadArray(values);
    status_.Update(buffer.status());
    return buffer.ok() ? As<T>(buffers_.emplace_back(*std::move(buffer))) : nullptr;
  }
  template <class T = float>
  T* Zeros(int64_t count) {
    return OnDevice(std::vector<T>(count));
  }

  void Issue(const Op& op) {
    if (status_.ok()) stream_.Run(op);
  }

  template <class T>
  void Collect(const char* what, const T* device, int64_t count) {
    if (!status_.ok()) return;
    std::vector<T> values(count);
    stream_.ReadArray(device, values);
    status_ = stream_.Finish();
    results_.push_back({what, {values.begin(), values.end()}});
  }

  std::vector<int64_t> Shuffled(int64_t count) {
    std::vector<int64_t> order = Offsets(count, 1);
    std::shuffle(order.begin(), order.end(), random_);
    return order;
  }

  void RunMatrices() {
    constexpr int64_t kElements = kRows * kFittedWidth;
    std::vector<uint16_t> bf16;
    for (const float value : Quarters(kElements, -8, 8))
      bf16.push_back(Narrow(value, DType::kBF16));
    const uint16_t* weights = OnDevice(bf16);
    float* gathered = Zeros(kElements);
    Issue(GatherOp{weights, DType::kBF16, kFittedWidth, kRows, OnDevice(Shuffled(kFittedWidth)),
                   OnDevice(Offsets(kRows, kFittedWidth)), OnDevice(Quarters(kFittedWidth, 1, 2)),
                   gathered});
    Collect("a gathered matrix", gathered, kElements);

    auto* sums = OnDevice(std::vector<ErrorSums>(1));
    Issue(DifferenceOp{weights, DType::kBF16, kElements, gathered, sums});
    Collect("a difference", gathered, kElements);
    Collect("a difference's signal and noise", reinterpret_cast<double*>(sums), 2);

    auto* dots = Zeros<double>(kRows);
    Issue(DotOp{kRows,
                kFittedWidth,
                {OnDevice(Quarters(kElements, -8, 8)), kFittedWidth},
                {gathered, kRows, true},
                dots});
    Collect("dot products", dots, kRows);
  }

  void RunGram() {
    constexpr int64_t kFirst = kFittedWidth - kRows;
    const int64_t size = TriangleSize(kFittedWidth);
    const ScaledGram gram{OnDevice(Quarters(size, 1, 8)), kFittedWidth,
                          OnDevice(Quarters(kFittedWidth, 1, 2)), 0.3};
    float* rows = OnDevice(Quarters(kRows * kFittedWidth, 1, 2));
    Issue(GramRowsOp{gram, kFirst, kFittedWidth, rows});
    Collect("rows of a Gram matrix", rows, kRows * kFittedWidth);
    double* sums = OnDevice(Quarters<double>(size, 1, 8));
    Issue(AddRowsOp{kFirst, kFittedWidth, rows, sums});
    Collect("a sum of Gram matrices", sums, size);

    float* hessian = Zeros(kFittedWidth * kFittedWidth);
    float* diagonal = Zeros(kFittedWidth);
    Issue(HessianOp{gram, OnDevice(Shuffled(kFittedWidth)), 0.5, 0.01, hessian});
    Collect("a Hessian", hessian, kFittedWidth * kFittedWidth);
    Issue(UnitFactorOp{kFittedWidth, hessian, diagonal});
    Collect("a unit factor", hessian, kFittedWidth * kFittedWidth);
    Collect("a factor's diagonal", diagonal, kFittedWidth);
  }

  // Three blocks in each row.
  BlockScales RunScales(const ScaleRule& rule, const Grid& grid) {
    const BlockScales blocks{.grid = grid,
                             .rule = rule,
                             .blocks = 3 * kRows,
                             .row_stride = 3,
                             .block_stride = 1,
                             .min = OnDevice(Quarters(3 * kRows, -8, -1)),
                             .max = OnDevice(Quarters(3 * kRows, 1, 8)),
                             .scales = Zeros(3 * kRows),
                             .zero_points = Zeros(3 * kRows),
                             .channel_scales = Zeros(kRows)};
    Issue(ScalesOp{blocks});
    Collect("scales", blocks.scales, blocks.blocks);
    Collect("zero points", blocks.zero_points, blocks.blocks);
    Collect("channel scales", blocks.channel_scales, kRows);
    return blocks;
  }

  void RunSweep(const Grid& grid, int64_t count, bool is_compensated) {
    const BlockScales blocks = RunScales({.type = DType::kF8E8M0}, grid);
    ColumnRun run{.count = count,
                  .rows = kRows,
                  .weights = OnDevice(Quarters(count * kRows, -8, 8)),
                  .diagonal = OnDevice(Quarters(count, 0.25, 1)),
                  .blocks = OnDevice(std::vector<int64_t>(count, 1))};
    if (is_compensated) {
      run.compensation = OnDevice(Quarters(count * kRows, -1, 1));
      run.unit_upper = {OnDevice(Quarters(count * (count + 3), -0.25, 0.25)), count + 3};
    }
    const std::vector<float> stretches = {1, 0.5, 2, 4};
    Issue(SearchScalesOp{run, blocks, OnDevice(stretches), static_cast<int>(stretches.size())});
    Collect("scales that were searched for", blocks.scales, blocks.blocks);
    Collect("their ranges' lower ends", blocks.min, blocks.blocks);
    Collect("their ranges' upper ends", blocks.max, blocks.blocks);

    std::vector<int64_t> mixed = Shuffled(count);
    for (int64_t& block : mixed) block %= 3;
    run.blocks = OnDevice(mixed);
    float* errors = Zeros(count * kRows);
    Issue(RoundColumnsOp{run, blocks, errors});
    Collect("compensated weights", run.weights, count * kRows);
    Collect("rounding errors", errors, count * kRows);
  }

  // The second of a row's two blocks, with its channels in reverse.
  void RunCodec(const BlockCodec& codec) {
    const int64_t count = codec.values, row_bytes = int64_t{2} * codec.bytes;
    std::vector<float> unit_upper = Quarters(count * (count + 3), -0.25, 0.25);
    for (float& share : unit_upper) share /= 8;
    const ColumnRun run{.count = count,
                        .rows = kRows,
                        .weights = OnDevice(Quarters(count * kRows, -8, 8)),
                        .compensation = OnDevice(Quarters(count * kRows, -1, 1)),
                        .unit_upper = {OnDevice(unit_upper), count + 3},
                        .diagonal = OnDevice(Quarters(count, 0.25, 1))};
    std::vector<int64_t> channels = Offsets(count, 1);
    for (int64_t& channel : channels) channel = 2 * count - 1 - channel;
    auto* blocks = Zeros<uint8_t>(kRows * row_bytes);
    float* errors = Zeros(count * kRows);
    Issue(EncodeColumnsOp{run, CodecGrid(codec), OnDevice(channels),
                          reinterpret_cast<std::byte*>(blocks), row_bytes, errors});
    Collect(codec.name, blocks, kRows * row_bytes);
    Collect("a block codec's errors", errors, count * kRows);
  }

  Stream& stream_;
  std::mt19937 random_{0};  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  absl::Status status_;
  std::vector<Buffer> buffers_;
  std::vector<Result> results_;
};

absl::StatusOr<std::vector<Result>> ResultsOf(Backend& backend) {
  constexpr int64_t kBytes = int64_t{8} << 20;
  ASSIGN_OR_RETURN(const auto stream, backend.NewStream(kBytes));
  return FittingTrial(*stream).Run();
}

}  // namespace

absl::Status CheckFitting(Backend& reference, Backend& subject) {
  ASSIGN_OR_RETURN(const std::vector<Result> wanted, ResultsOf(reference));
  ASSIGN_OR_RETURN(const std::vector<Result> got, ResultsOf(subject));
  for (size_t i = 0; i < wanted.size(); ++i) {
    for (size_t j = 0; j < wanted[i].values.size(); ++j) {
      const double own = got[i].values[j], other = wanted[i].values[j];
      if (std::abs(own - other) <= kTolerance * std::abs(other)) continue;
      return Error(absl::StatusCode::kInternal, "%s: element %d is %.10g, not %.10g",
                   wanted[i].what, j, own, other);
    }
  }
  return absl::OkStatus();
}

}  // namespace quantd::kernels
