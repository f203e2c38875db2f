// How the stages of a unit work together: its statistics, its memory, and the last measurement.
#include <cmath>
#include <numeric>

#include "tests/support/service.h"

namespace quantd::testing {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;

constexpr int64_t kChannels = 64;
constexpr const char* kInt4 =
    R"({"per_block": {"group_size": 32, "quant_min": -8, "quant_max": 7}})";
constexpr const char* kWithGptq = R"(, "rounding": {"gptq": {}})";

// Correlated channels, of which every eighth is a hundred times the others' size.
Tensor InputsWithOutliers(int64_t width = kChannels) {
  const std::vector<double> noise = Values(Gaussian({200, width}, 7));
  std::vector<float> x(noise.size());
  for (size_t i = 1; i < x.size(); ++i)
    x[i] = static_cast<float>((noise[i] + noise[i - 1]) * (i % 8 == 0 ? 100 : 1));
  return Floats({200, width}, x);
}

Tensor TimesColumns(const Tensor& matrix, const std::vector<double>& factors) {
  std::vector<float> values;
  for (const double value : Values(matrix))
    values.push_back(static_cast<float>(value * factors[values.size() % factors.size()]));
  return Floats(matrix.shape, values);
}

// X W^T, row by row.
std::vector<double> Outputs(const Tensor& inputs, const Tensor& weight) {
  const std::vector<double> x = Values(inputs), w = Values(weight);
  const size_t width = inputs.shape[1];
  std::vector<double> outputs;
  for (size_t row = 0; row < x.size(); row += width) {
    for (size_t out = 0; out < w.size(); out += width)
      outputs.push_back(std::inner_product(&x[row], &x[row] + width, &w[out], 0.0));
  }
  return outputs;
}

double Sqnr(const std::vector<double>& wanted, const std::vector<double>& got) {
  double signal = 0, noise = 0;
  for (size_t i = 0; i < wanted.size(); ++i) {
    signal += wanted[i] * wanted[i];
    noise += (wanted[i] - got[i]) * (wanted[i] - got[i]);
  }
  return 10 * std::log10(signal / noise);
}

class StagesTest : public ServiceTest {
 protected:
  void ObserveAll(const std::string& layer, const Tensor& x,
                  std::vector<std::string> aliases = {}) {
    ASSERT_OK(Observe(layer, {x}, {.aliases = aliases}));
    ASSERT_OK(
        Observe(layer, {x}, {.role = v1::EntryKey::ROLE_GRAM, .aliases = std::move(aliases)}));
  }

  // "b" is smoothed into the norm, and "a" has `method`.
  absl::StatusOr<Quantized> BesideAFold(const std::string& method) {
    v1::Recipe recipe = RecipeOf(method, "a");
    recipe.MergeFrom(RecipeOf(std::string(kInt4) + R"(, "transforms": [{"smooth": {}}])", "b"));
    return Quantize(unit_, recipe, {.units = UnitsOf(R"([
        {"consumers": [{"layer": "a"}, {"layer": "b"}], "producer": {"layer": "norm"}}])")});
  }

  const Tensor x_ = InputsWithOutliers();
  const Tensors unit_ = {{"a.weight", Gaussian({16, kChannels}, 1)},
                         {"b.weight", Gaussian({16, kChannels}, 2)},
                         {"norm.weight", Floats({kChannels}, std::vector<float>(kChannels, 1))}};
  const Tensors alone_ = {{"a.weight", unit_.at("a.weight")}};
};

TEST_F(StagesTest, ARuleBesideAFoldSeesTheFoldedInput) {
  ObserveAll("a", x_, {"b"});
  const Quantized gptq = Must(BesideAFold(std::string(kInt4) + kWithGptq));
  const Tensor folded = TimesColumns(x_, gptq["norm.weight"]);
  const double real =
      Sqnr(Outputs(x_, unit_.at("a.weight")), Outputs(folded, Dequantize(gptq).at("a.weight")));
  EXPECT_NEAR(gptq.layer().output().sqnr_db(), real, 0.01);
  EXPECT_GT(real, Must(BesideAFold(kInt4)).layer().output().sqnr_db() + 1);
  EXPECT_EQ(gptq.layer().bytes_before(), 4 * 16 * kChannels);
  EXPECT_FALSE(gptq.output->tensors().contains("a.folded_scale"));

  const Quantized fixed =
      Must(BesideAFold(std::string(kInt4) + R"(, "activations": {"scales": "tensor"})"));
  const double largest =
      std::abs(std::ranges::max(Values(folded), {}, [](double v) { return std::abs(v); }));
  EXPECT_NEAR(fixed["a.activation_scale"][0] * 127.5 / largest, 1, 1e-5);
}

TEST_F(StagesTest, ASecondTransformStartsFromTheFirst) {
  ObserveAll("a", x_);
  const auto with = [&](const std::string& transforms) {
    return Must(Quantize(alone_, std::string(kInt4) + R"(, "transforms": )" + transforms));
  };
  // The first leaves inputs and weights with equal ranges, so the second has nothing to move.
  const std::vector<double> once = with(R"([{"smooth": {}}])")["a.input_scale"];
  EXPECT_THAT(with(R"([{"smooth": {}}, {"smooth": {}}])")["a.input_scale"],
              ::testing::Pointwise(::testing::DoubleNear(1e-6), once));
  // The first leaves the outliers where they are, and AWQ then finds them.
  const Quantized both = with(R"([{"smooth": {"alpha": 0}}, {"awq": {}}])");
  EXPECT_GT(both.layer().smoothing().alpha(), 0);
  EXPECT_NEAR(
      both.layer().output().sqnr_db(),
      Sqnr(Outputs(x_, alone_.at("a.weight")), Outputs(x_, Dequantize(both).at("a.weight"))), 0.01);
}

TEST_F(StagesTest, AGramMatrixMayComeWithTheCall) {
  ObserveAll("a", x_);
  const std::vector<double> packed =
      Must(session().GetStatistics("a", v1::EntryKey::ROLE_GRAM)).gram;
  std::vector<float> square(kChannels * kChannels);
  for (int64_t i = 0, next = 0; i < kChannels; ++i) {
    for (int64_t j = 0; j <= i; ++j)
      square[i * kChannels + j] = square[j * kChannels + i] = static_cast<float>(packed[next++]);
  }
  const std::string method = std::string(kInt4) + kWithGptq;
  Tensors model = {{"c.weight", alone_.at("a.weight")},
                   {"c.input_gram", Floats({kChannels, kChannels}, square)}};
  EXPECT_EQ(Must(Quantize(model, method))["c.weight"], Must(Quantize(alone_, method))["a.weight"]);
  model["c.input_gram"] = Floats({std::ssize(packed)}, {packed.begin(), packed.end()});
  EXPECT_EQ(Must(Quantize(model, method))["c.weight"], Must(Quantize(alone_, method))["a.weight"]);
  model["c.input_gram"] = Gaussian({std::ssize(packed) - 1}, 1);
  EXPECT_TRUE(Fails(Quantize(model, method), kInvalid, {"input_gram", "lower triangle"}));
  square[0] = -1;
  model["c.input_gram"] = Floats({kChannels, kChannels}, square);
  EXPECT_TRUE(Fails(Quantize(model, method), kInvalid, {"input_gram", "-1 at [0, 0]"}));
}

TEST_F(StagesTest, RowsCancelErrorsInTheDirectionsThatTheOutputGramWeighs) {
  constexpr int64_t kRows = 200;  // Three whole bands and a part.
  const Tensor x = Gaussian({200, kChannels}, 3);
  ObserveAll("a", x);
  const Tensor weight = Gaussian({kRows, kChannels}, 1);
  // The model minds only the sum of the outputs.
  const Tensor gram = Floats({kRows, kRows}, std::vector<float>(kRows * kRows, 1));
  Tensors model = {{"a.weight", weight}, {"a.output_gram", gram}};
  const std::string method = R"({"per_block": {"group_size": 32, "bits": 4, "scale_fit": "search"}},
                                "rounding": {"gptq": {"across_rows": true}})";
  const auto sqnr_of_sums = [&](const Quantized& result) {
    const auto sums = [&](const Tensor& matrix) {
      std::vector<double> totals(x.shape[0]);
      const std::vector<double> outputs = Outputs(x, matrix);
      for (size_t i = 0; i < outputs.size(); ++i) totals[i / kRows] += outputs[i];
      return totals;
    };
    return Sqnr(sums(weight), sums(Dequantize(result).at("a.weight")));
  };
  const Quantized across = Must(Quantize(model, method));
  const Quantized plain = Must(Quantize({{"a.weight", weight}}, method));
  EXPECT_TRUE(across.layer().output().across_rows());
  EXPECT_FALSE(plain.layer().output().across_rows());
  // Only the errors of the last 8 rows are left, which is 14 dB less than those of 200.
  EXPECT_GT(sqnr_of_sums(across), sqnr_of_sums(plain) + 8);
  EXPECT_EQ(across.layer().bytes_before(), plain.layer().bytes_before());

  model["a.output_scale"] = Floats({kRows}, std::vector<float>(kRows));
  EXPECT_TRUE(Fails(Quantize(model, method), kInvalid, {"output_scale", "holds 0"}));
  model["a.output_scale"] = Floats({2}, {1, 1});
  EXPECT_TRUE(Fails(Quantize(model, method), kInvalid, {"output_scale", "200 outputs"}));
  model["a.output_gram"] = Floats({1, 1}, {1});
  EXPECT_TRUE(Fails(Quantize(model, method), kInvalid, {"output_gram", "[200, 64]"}));
}

TEST_F(StagesTest, SkippingTheFitRoundsToNearestAndStillMeasures) {
  ObserveAll("a", x_);
  const std::string method = R"({"per_block": {"group_size": 32, "bits": 4, "scale_fit": )";
  const Quantized plain = Must(Quantize(alone_, method + R"("ends"}})"));
  const Quantized skipped = Must(Quantize(
      alone_,
      method + R"("search"}}, "transforms": [{"awq": {}}], "skip_fitting": true)" + kWithGptq));
  EXPECT_EQ(skipped["a.weight"], plain["a.weight"]);
  EXPECT_NEAR(skipped.layer().output().sqnr_db(), plain.layer().output().sqnr_db(), 1e-3);
}

TEST_F(StagesTest, AGuardDampsAGramMatrixOfFewRowsMore) {
  ObserveAll("a", Gaussian({4, kChannels}, 3));
  const auto damping = [&](const std::string& stages) {
    return Must(Quantize(alone_, kInt4 + stages)).layer().output().damping();
  };
  EXPECT_EQ(damping(kWithGptq), 0.05);
  EXPECT_EQ(damping(R"(, "guard": true, "rounding": {"gptq": {}})"), 4);
  EXPECT_EQ(damping(R"(, "guard": true, "rounding": {"gptq": {"damping": 0.5}})"), 0.5);
}

TEST_F(StagesTest, ConsumersThatReadTheSameRowsShareTheGramMatrixOfOne) {
  ObserveAll("a", x_);
  const std::vector<double> packed =
      Must(session().GetStatistics("a", v1::EntryKey::ROLE_GRAM)).gram;
  const Tensor& weight = alone_.at("a.weight");
  const Shape shape{std::ssize(packed)};
  const Tensors model = {{"c.weight", weight},
                         {"c.input_gram", Floats(shape, std::vector<float>(packed.size()))},
                         {"d.weight", weight},
                         {"d.input_gram", Floats(shape, {packed.begin(), packed.end()})},
                         {"e.weight", weight}};
  const std::string method = std::string(kInt4) + kWithGptq;
  const auto with_gram_of = [&](const std::string& layer) {
    const std::string consumers =
        R"({"layer": "c"}, {"layer": "d"}, {"layer": "e", "gram_of": ")" + layer + R"("})";
    return Quantize(model, RecipeOf(method),
                    {.units = UnitsOf(R"([{"consumers": [)" + consumers + "]}]")});
  };
  EXPECT_EQ(Must(with_gram_of("d"))["e.weight"], Must(Quantize(alone_, method))["a.weight"]);
  EXPECT_TRUE(Fails(with_gram_of("f"), kInvalid, {"\"e\"", "gram_of \"f\""}));
}

TEST_F(StagesTest, MomentsServeWhereOnlyImportanceIsNeeded) {
  ObserveAll("a", x_);
  ASSERT_OK(Observe("c", {x_}, {.observer = {.moments = true}}));
  const Tensors model = {{"a.weight", alone_.at("a.weight")}, {"c.weight", alone_.at("a.weight")}};
  const std::string search =
      R"({"per_block": {"group_size": 32, "scale_fit": "search"}}, "transforms": [{"awq": {}}])";
  const Quantized both = Must(Quantize(model, search));
  EXPECT_EQ(both["c.weight"], both["a.weight"]);
  EXPECT_EQ(Must(Quantize(model, RecipeOf(search), {.dry_run = true})).layer(1).gram_bytes(), 0);
  EXPECT_TRUE(Fails(Quantize(model, search + kWithGptq), kUnready, {"\"c\"", "for gptq;"}));
}

TEST_F(StagesTest, EntriesUnderOneLayersNameAreKeptApart) {
  // "b" has moments under the name of "a", whose Gram matrix it does not share.
  ASSERT_OK(Observe("a", {x_}, {.aliases = {"b"}, .observer = {.moments = true}}));
  ASSERT_OK(Observe("a", {x_}, {.role = v1::EntryKey::ROLE_GRAM, .aliases = {"d"}}));
  ASSERT_OK(Observe("c", {x_}, {.role = v1::EntryKey::ROLE_GRAM}));
  const Tensor& weight = alone_.at("a.weight");
  const v1::Recipe recipe = RecipeOf(
      R"({"per_block": {"group_size": 32, "scale_fit": "search"}}, "allow_missing_gram": true)" +
      std::string(kWithGptq));
  const auto as_unit = [&](const Tensors& model, const std::string& consumers) {
    const Quantized together =
        Must(Quantize(model, recipe, {.units = UnitsOf(R"([{"consumers": )" + consumers + "}]")}));
    const Quantized apart = Must(Quantize(model, recipe));
    for (const auto& [name, tensor] : apart.output->tensors())
      EXPECT_EQ(together.at(name).data, tensor.data) << name;
  };
  as_unit({{"a.weight", weight}, {"b.weight", weight}, {"c.weight", weight}},
          R"([{"layer": "b"}, {"layer": "a"}, {"layer": "c"}])");
  // "d" has the session's matrix of "a", and "a" brings a narrower one of its own.
  std::vector<float> identity(size_t{32} * 32);
  for (size_t i = 0; i < 32; ++i) identity[33 * i] = 1;
  as_unit({{"a.weight", Gaussian({4, 32}, 1)},
           {"a.input_gram", Floats({32, 32}, identity)},
           {"d.weight", weight}},
          R"([{"layer": "d"}, {"layer": "a"}])");
}

TEST_F(StagesTest, AnEstimateCountsTheLargeRowsThatItsSampleMisses) {
  ObserveAll("a", Gaussian({200, kChannels}, 3));
  std::vector<float> values;
  for (const double value : Values(Gaussian({4096, kChannels}, 1)))
    values.push_back(static_cast<float>(value * (values.size() / kChannels % 1024 == 1 ? 100 : 1)));
  const Tensors model = {{"a.weight", Floats({4096, kChannels}, values)}};
  const std::string int8 =
      R"({"per_block": {"block_shape": [-1, -1], "quant_min": -127, "quant_max": 127}})";
  EXPECT_NEAR(
      Must(Quantize(model, int8)).layer().output().sqnr_db(),
      Must(Quantize(model, int8 + R"(, "measure_output": true)")).layer().output().sqnr_db(), 0.5);
}

TEST_F(StagesTest, ARuleThatDidNotAskMeasuresASampleOrNothing) {
  constexpr int64_t kWide = 1024;
  const Tensors model = {{"a.weight", Gaussian({600, kWide}, 1)}};
  options_.backend = "cpu";
  Restart();
  const int64_t without = Must(Quantize(model, kInt4)).report.peak_reserved_bytes();
  ObserveAll("a", InputsWithOutliers(kWide));
  const std::string asks = std::string(kInt4) + R"(, "measure_output": true)";
  const Quantized whole = Must(Quantize(model, asks));
  const Quantized sampled = Must(Quantize(model, kInt4));
  EXPECT_EQ(whole.layer().output().sampled_channels(), 0);
  EXPECT_EQ(sampled.layer().output().sampled_channels(), 256);
  EXPECT_NEAR(sampled.layer().output().noise() / whole.layer().output().noise(), 1, 0.05);
  const Quantized declined =
      Must(Quantize(model, std::string(kInt4) + R"(, "measure_output": false)"));
  EXPECT_EQ(declined.report.peak_reserved_bytes(), without);

  options_.memory_budget = without;
  Restart();
  const Quantized lean = Must(Quantize(model, kInt4));
  EXPECT_EQ(lean["a.weight"], whole["a.weight"]);
  EXPECT_FALSE(lean.layer().has_output());
  EXPECT_THAT(lean.layer().fallbacks(), Contains(HasSubstr("memory budget")));
  EXPECT_TRUE(Fails(Quantize(model, asks), absl::StatusCode::kResourceExhausted, {"\"a\""}));
}

TEST_F(StagesTest, EveryCodecTakesEveryStage) {
  constexpr int64_t kWidth = kernels::kMaxBlockValues;
  const Tensor x = InputsWithOutliers(kWidth);
  const Tensors model = {{"a.weight", Gaussian({16, kWidth}, 1)}};
  ObserveAll("a", x);
  const std::vector<double> wanted = Outputs(x, model.at("a.weight"));
  for (const kernels::BlockCodec& codec : kernels::BlockCodecs()) {
    SCOPED_TRACE(codec.name);
    const std::string start = std::string(R"({"per_block": {"codec": ")") + codec.name + '"';
    const auto sqnr = [&](const std::string& rest) {
      const Quantized result = Must(Quantize(model, start + rest));
      EXPECT_EQ(result.at("a.weight_blocks").shape,
                Shape({16, kWidth / codec.values * codec.bytes}));
      const Tensor restored = Dequantize(result).at("a.weight");
      EXPECT_NEAR(result.layer().sqnr_db(), Sqnr(Values(model.at("a.weight")), Values(restored)),
                  0.01);
      EXPECT_NEAR(result.layer().output().sqnr_db(), Sqnr(wanted, Outputs(x, restored)), 0.01);
      return result.layer().output().sqnr_db();
    };
    const double plain = sqnr("}}");
    EXPECT_GT(plain, 3.5 * 8 * codec.bytes / codec.values);  // For each bit of a weight.
    EXPECT_GE(sqnr(R"(, "scale_fit": "search"}})"), plain);
    const std::string with_awq = R"(}}, "transforms": [{"awq": {}}])";
    const double smoothed = sqnr(with_awq);
    // A float's error is in proportion to it, however it is scaled.
    EXPECT_GE(smoothed, plain + (codec.scale_type == DType::kF8E8M0 ? 0 : 3));
    EXPECT_GT(sqnr(with_awq + kWithGptq), smoothed + 1);
    EXPECT_TRUE(Fails(Quantize(alone_, start + R"(, "pack": true}})"), kInvalid, {codec.name}));
    EXPECT_TRUE(
        Fails(Quantize({{"c.weight", Gaussian({2, 33}, 1)}}, start + "}}"), kInvalid, {"[2, 33]"}));
    std::vector<float> broken(codec.values);
    broken[3] = NAN;
    EXPECT_TRUE(Fails(Quantize({{"c.weight", Floats({1, codec.values}, broken)}}, start + "}}"),
                      kInvalid, {"NaN", "[0, 3]"}));
  }
  EXPECT_TRUE(
      Fails(Quantize(alone_, R"({"per_block": {"codec": "q0"}})"), kInvalid, {"\"q0\"", "q4_0"}));
}

TEST(MeterTest, AStreamFailsOnceItHoldsMoreThanItReserved) {
  const auto backend = Metered(kernels::NewCpuBackend());
  const auto stream = Must(backend->NewStream(100));
  const std::vector<std::byte> slab(40);
  for (int step = 0; step < 3; ++step) {
    const kernels::Buffer buffer = Must(stream->Allocate(60));
    stream->In(slab);
    ASSERT_OK(stream->Finish());
  }
  const kernels::Buffer buffer = Must(stream->Allocate(61));
  stream->In(slab);
  EXPECT_TRUE(Fails(stream->Finish(), absl::StatusCode::kInternal, {"took 101", "reserved 100"}));
}

}  // namespace
}  // namespace quantd::testing
