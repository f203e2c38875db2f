#include <hwy/targets.h>
#include <oneapi/tbb/global_control.h>

#include <random>

#include "kernels/blocking.h"
#include "kernels/fitting/gptq.h"
#include "kernels/host_stream.h"
#include "kernels/self_check/operations.h"
#include "kernels/self_check/serving.h"
#include "kernels/statistics/levels.h"
#include "kernels/wrappers.h"
#include "tests/kernels/backend_suite.h"
#include "tests/support/checks.h"
#include "tests/support/reference.h"

namespace quantd::testing {
namespace {

// The CPU backend on one instruction set, with more threads than cores if asked.
class PinnedCpu final : public kernels::Backend {
 public:
  PinnedCpu(int64_t target, int threads)
      : allowed_(tbb::global_control::max_allowed_parallelism, threads),
        cpu_(kernels::NewCpuBackend(threads)) {
    hwy::SetSupportedTargetsForTest(target);
    EXPECT_THAT(Name(), ::testing::HasSubstr(hwy::TargetName(target)));
  }
  ~PinnedCpu() override { hwy::SetSupportedTargetsForTest(0); }

  std::string Name() const override { return cpu_->Name(); }
  absl::StatusOr<std::unique_ptr<kernels::Stream>> NewStream(int64_t bytes) override {
    return cpu_->NewStream(bytes);
  }

 private:
  tbb::global_control allowed_;
  std::unique_ptr<kernels::Backend> cpu_;
};

std::vector<Subject> CpuSubjects() {
  std::vector<Subject> subjects;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    for (const int threads : subjects.empty() ? std::vector{1, 2, 7} : std::vector{3}) {
      subjects.push_back(
          {std::string(hwy::TargetName(target)) + "_" + std::to_string(threads) + "_threads",
           [=] { return std::make_unique<PinnedCpu>(target, threads); }, QUANTD_TEST_CYCLES});
    }
  }
  return subjects;
}

INSTANTIATE_TEST_SUITE_P(Cpu, BackendTest, ::testing::ValuesIn(CpuSubjects()),
                         ::testing::PrintToStringParamName());

using CpuFittingTest = BackendTest;
INSTANTIATE_TEST_SUITE_P(Cpu, CpuFittingTest, ::testing::ValuesIn(CpuSubjects()),
                         ::testing::PrintToStringParamName());

TEST_P(CpuFittingTest, ProductsAndFactorsWithKnownAnswers) {
  EXPECT_OK(kernels::CheckAlgebra(*Must(backend_->NewStream(0))));
}

TEST_P(CpuFittingTest, AFactorisationStopsOnceItIsCancelled) {
  constexpr int64_t kWidth = 2000;
  std::vector<float> matrix(kWidth * kWidth);
  for (int64_t i = 0; i < kWidth; ++i) matrix[i * kWidth + i] = 4;
  const std::function<bool()> has_begun = [&] { return matrix.front() == 2; };
  int failure = 0;
  Must(backend_->NewStream(0))
      ->Run(kernels::CholeskyOp{kWidth, matrix.data(), &failure, &has_begun});
  EXPECT_EQ(matrix.front(), 2);
  EXPECT_EQ(matrix.back(), 4);
  EXPECT_NE(failure, 0);
}

using CpuLevelsTest = BackendTest;
INSTANTIATE_TEST_SUITE_P(Cpu, CpuLevelsTest, ::testing::ValuesIn(CpuSubjects()),
                         ::testing::PrintToStringParamName());

TEST_P(CpuLevelsTest, ValuesOneStepAboveTheirLevelsAreFoundAndNoOthers) {
  const kernels::Levels levels{0x3C000000, 90'001, 1'200'007, 17};
  std::mt19937 random(1);
  for (const float sign : {1.0F, -1.0F}) {
    for (const uint32_t least_code : {0, 2}) {
      std::vector<uint8_t> codes;
      std::vector<float> values;
      std::vector<uint32_t> want;
      for (uint32_t i = 0; i < 5003; ++i) {
        const float level = levels[codes.emplace_back(least_code + random() % (256 - least_code))];
        const bool is_above = random() % 2 == 0;
        values.push_back(sign * (is_above ? std::nextafter(level, INFINITY) : level));
        if (is_above) want.push_back(i);
      }
      std::vector<uint32_t> got(values.size());
      got.resize(kernels::FindAboveLevels(values, sign, codes.data(), levels, got.data()));
      EXPECT_EQ(got, want);
    }
  }
}

TEST(CancellableStreamTest, NothingRunsOnceTheCallIsCancelled) {
  const auto backend = kernels::NewCpuBackend();
  kernels::CancellableStream stream(Must(backend->NewStream(0)), [] { return true; });
  const float one = 1;
  float sum = 0;
  const auto add_one = [&] {
    stream.Run(kernels::GemmOp{1, 1, 1, {&one, 1}, {&one, 1}, &sum, 1, /*accumulate=*/true});
    return stream.Finish();
  };
  ASSERT_TRUE(Eventually([&] { return absl::IsCancelled(add_one()); }));
  sum = 0;
  EXPECT_TRUE(absl::IsCancelled(add_one()));
  EXPECT_EQ(sum, 0);
}

// The sizes cross every tile, strip, run and panel, and none is a multiple of one.
TEST_P(CpuFittingTest, GptqCompensatesAsItsDerivationSays) {
  constexpr int64_t kRows = 70, kWidth = 850, kTokens = 300;
  const Tensor inputs = Gaussian({kTokens, kWidth}, 1);
  const Tensor weight = Gaussian({kRows, kWidth}, 2);
  const auto stream = Must(backend_->NewStream(0));
  std::vector<double> packed(kWidth * (kWidth + 1) / 2);
  ASSERT_OK(
      kernels::AddToGram(inputs.data.data(), DType::kF32, kTokens, kWidth, packed.data(), *stream));
  const std::vector<float> floats(packed.begin(), packed.end());
  kernels::Gram gram{floats.data()};
  for (int64_t i = 0; i < kWidth; ++i) gram.signal.push_back(packed[i * (i + 3) / 2]);
  const auto hessian = Must(kernels::Factorise(gram, /*groups=*/{1}, /*damping=*/0.05, *stream));
  auto* upper = kernels::As<float>(hessian.unit_upper);
  for (int64_t i = 0; i < kWidth; ++i) upper[i * kWidth + i] = 1;

  // U^T D U is the damped X^T X.
  const std::vector<double> x = Values(inputs);
  for (int64_t i = 0; i < kWidth; i += 37) {
    for (int64_t j = i; j < kWidth; j += 29) {
      double wanted = 0, got = 0;
      for (int64_t t = 0; t < kTokens; ++t)
        wanted += x[t * kWidth + hessian.order[i]] * x[t * kWidth + hessian.order[j]];
      for (int64_t k = 0; k <= i; ++k)
        got += upper[k * kWidth + i] * hessian.diagonal[k] * upper[k * kWidth + j];
      ASSERT_NEAR(got, wanted / kernels::PositiveMedian(gram.signal) + (i == j ? 0.05 : 0), 1e-4)
          << i << ", " << j;
    }
  }

  // Every scale is 1, so a rounded value is the nearest integer.
  kernels::Fitted fitted{std::vector<float>(kRows, -127), std::vector<float>(kRows, 127)};
  ASSERT_OK(kernels::Fit({.data = weight.data.data(),
                          .rows = kRows,
                          .cols = kWidth,
                          .grid = kernels::IntegerGrid(-127, 127),
                          .rule = {.divisor = 127},
                          .block_cols = kWidth},
                         hessian, /*search=*/false, fitted, *stream));
  const std::vector<double> w = Values(weight);
  for (const int64_t row : {0, 63, 64, 69}) {
    const float* compensated = kernels::As<float>(fitted.values) + row * kWidth;
    std::vector<double> errors;
    errors.reserve(kWidth);
    for (const int64_t channel : hessian.order)
      errors.push_back(w[row * kWidth + channel] - std::rint(compensated[channel]));
    for (int64_t j = 0; j < kWidth; ++j) {
      double wanted = w[row * kWidth + hessian.order[j]];
      for (int64_t i = j + 1; i < kWidth; ++i) wanted += upper[j * kWidth + i] * errors[i];
      ASSERT_NEAR(compensated[hessian.order[j]], wanted, 1e-4) << row << ", " << j;
    }
  }
}

TEST(CpuBackendTest, ErrorSumsRepeatExactlyForAnyThreadCount) {
  const Tensor weight = Gaussian({700, 1500}, 3);
  std::vector<double> noises;
  for (const int threads : {1, 2, 5}) {
    PinnedCpu backend(hwy::SupportedAndGeneratedTargets()[0], threads);
    kernels::ErrorSums sums;
    Must(backend.NewStream(0))
        ->Run(kernels::QuantizeOp{.source = {weight.data.data(), DType::kF32,
                                             kernels::Blocking::Rows(700, 1500).layout()},
                                  .grid = kernels::IntegerGrid(-8, 7),
                                  .rule = {.divisor = 7},
                                  .sums = &sums});
    noises.push_back(sums.noise);
  }
  EXPECT_GT(noises[0], 0);
  EXPECT_THAT(noises, ::testing::Each(noises[0]));
}

// Rounds with slightly too large a scale, and is right in all else.
class SkewedBackend final : public kernels::Backend {
  class Skewed final : public kernels::HostStream {
   public:
    void Run(const kernels::Op& op) override {
      kernels::Op wrong = op;
      if (auto* quantize = std::get_if<kernels::QuantizeOp>(&wrong))
        quantize->rule.divisor = std::nextafter(quantize->rule.divisor, 0.0F);
      right_->Run(wrong);
    }

   private:
    std::unique_ptr<kernels::Stream> right_ = Must(NewReferenceBackend()->NewStream(0));
  };

 public:
  std::string Name() const override { return "skewed"; }
  absl::StatusOr<std::unique_ptr<kernels::Stream>> NewStream(int64_t /*bytes*/) override {
    return std::make_unique<Skewed>();
  }
};

TEST(ConformanceTest, NoticesAnErrorInTheLastPlace) {
  SkewedBackend skewed;
  absl::Status status;
  for (uint32_t number = 0; number < kernels::kConformanceCycle; ++number) {
    status.Update(kernels::CheckConformance(number, *NewReferenceBackend(), skewed));
  }
  EXPECT_TRUE(Fails(status, absl::StatusCode::kInternal, {"case ", "byte"}));
}

}  // namespace
}  // namespace quantd::testing
