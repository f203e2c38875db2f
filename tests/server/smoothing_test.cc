#include <cmath>

#include "tests/support/service.h"

namespace quantd::testing {
namespace {

using ::testing::DoubleNear;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Pointwise;

constexpr const char* kSmoothQuant = R"({"smoothquant": {}})";
// So fine that what remains of an error is a fault in the smoothing.
constexpr const char* kFineSmoothQuant = R"({"smoothquant": {"weight_bits": 16}})";

class SmoothingTest : public ServiceTest {
 protected:
  absl::StatusOr<Quantized> Fold(const Tensors& model, const std::string& match,
                                 const std::string& units) {
    return Quantize(model, RecipeOf(kFineSmoothQuant, match), {.units = UnitsOf(units)});
  }
};

// W x, for a weight stored [out, in].
std::vector<double> Product(const std::vector<double>& weight, const std::vector<double>& x) {
  std::vector<double> y(weight.size() / x.size());
  for (size_t i = 0; i < weight.size(); ++i) y[i / x.size()] += weight[i] * x[i % x.size()];
  return y;
}

TEST_F(SmoothingTest, ThePapersFormulaIsTheDefault) {
  ASSERT_OK(Observe("a", {Floats({2}, {100, 16})}));
  const Tensors model = {{"a.weight", Floats({1, 2}, {0.01F, 16})}};
  EXPECT_THAT(Must(Quantize(model, R"({"smoothquant": {"alpha": 0.75}})"))["a.input_scale"],
              Pointwise(DoubleNear(1e-8), {0.01, 0.25}));
  EXPECT_THAT(
      Must(Quantize(model,
                    R"({"smoothquant": {"alpha": 0.75, "formula": "ratio"}})"))["a.input_scale"],
      Pointwise(DoubleNear(1e-8), {0.001, 1.0}));
  // 0 is a value, not the default.
  EXPECT_THAT(Must(Quantize(model, R"({"smoothquant": {"alpha": 0}})"))["a.input_scale"],
              Pointwise(DoubleNear(1e-8), {0.01, 16.0}));
}

TEST_F(SmoothingTest, ActivationScalesArePerTokenTensorOrChannel) {
  ASSERT_OK(Observe("a", {Floats({2}, {4, 16})}));
  const Tensors model = {{"a.weight", Floats({1, 2}, {1, 1})}};
  const Quantized token = Must(Quantize(model, kSmoothQuant));
  EXPECT_FALSE(token.output->tensors().contains("a.activation_scale"));
  EXPECT_FALSE(token.layer().smoothquant().has_activation_scale_mean());
  EXPECT_THAT(
      Must(Quantize(model,
                    R"({"smoothquant": {"activation_scales": "tensor"}})"))["a.activation_scale"],
      ElementsAre(4.0F / 127));
  EXPECT_THAT(
      Must(Quantize(model,
                    R"({"smoothquant": {"activation_scales": "channel", "activation_bits": 4}})"))
          ["a.activation_scale"],
      ElementsAre(2.0F / 7, 4.0F / 7));
}

TEST_F(SmoothingTest, ADeadChannelGetsFactorOneAndIsListed) {
  ASSERT_OK(Observe("a", {Floats({2, 2}, {0, 1, 0, 2})}));
  const Quantized result = Must(Quantize({{"a.weight", Floats({1, 2}, {5, 8})}}, kSmoothQuant));
  EXPECT_THAT(result["a.input_scale"], ElementsAre(1, 2));
  EXPECT_THAT(result.layer().smoothing().dead_channel_indices(), ElementsAre(0));
  EXPECT_EQ(result.layer().rows_observed(), 2);
}

TEST_F(SmoothingTest, AZeroWeightColumnLeavesTheOutputUnchanged) {
  ASSERT_OK(Observe("a", {Floats({1, 2}, {3, 1})}));
  const Quantized result =
      Must(Quantize({{"a.weight", Floats({2, 2}, {0, 1, 0, 2})}}, kSmoothQuant));
  EXPECT_GT(result["a.input_scale"][0], 0);
  EXPECT_THAT(Dequantize(result)["a.weight"], Pointwise(DoubleNear(1e-6), {0, 1, 0, 2}));
}

TEST_F(SmoothingTest, WeightsStoredInOutUseTheirRows) {
  ASSERT_OK(Observe("a", {Floats({2}, {1, 3})}));
  const Quantized result = Must(Fold({{"a.weight", Floats({2, 2}, {1, 100, 2, 3})}}, "a",
                                     R"([{"consumers": [{"layer": "a", "input_axis": 0}]}])"));
  EXPECT_THAT(result["a.input_scale"], Pointwise(DoubleNear(1e-6), {10, 1}));
  EXPECT_THAT(result.at("a.weight_scales").shape, ElementsAre(1, 2));
  EXPECT_THAT(Dequantize(result)["a.weight"], Pointwise(DoubleNear(1e-3), {1, 100, 2, 3}));
}

TEST_F(SmoothingTest, ConvolutionsAreSmoothedByInputChannel) {
  ASSERT_OK(Observe("c", {Floats({1, 2, 2}, {1, -4, 9, 2})}, {.observer = {.channel_axis = 1}}));
  const Tensor weight = Floats({1, 2, 3}, {1, 16, 2, -1, 0.5F, 0});
  const Quantized result = Must(Quantize({{"c.weight", weight}}, kFineSmoothQuant));
  EXPECT_THAT(result["c.input_scale"], Pointwise(DoubleNear(1e-6), {2.0, 1.0 / 3}));
  EXPECT_THAT(Dequantize(result)["c.weight"], Pointwise(DoubleNear(1e-3), Values(weight)));
}

TEST_F(SmoothingTest, FoldingKeepsEveryConsumersOutputRoutersIncluded) {
  ASSERT_OK(Observe("e0", {Gaussian({9, 8}, 1)}));
  const Tensors model = {{"norm.weight", Gaussian({8}, 2)},
                         {"norm.bias", Gaussian({8}, 3)},
                         {"e0.weight", Gaussian({5, 8}, 4)},
                         {"e1.weight", Gaussian({6, 8}, 5)},
                         {"router.weight", Gaussian({2, 8}, 6)}};
  const Quantized result = Must(Fold(model, "e.", R"([{"producer": {"layer": "norm"},
      "consumers": [{"layer": "e0"}, {"layer": "e1"}, {"layer": "router"}]}])"));
  EXPECT_THAT(result["e0.input_scale"], Each(1));
  EXPECT_EQ(result.layer(1).smoothing().folded_into(), "norm");
  EXPECT_EQ(result.at("router.weight").dtype, DType::kF32);
  EXPECT_NE(result["norm.weight"], Values(model.at("norm.weight")));
  const Quantized after = Dequantize(result);
  for (const char* consumer : {"e0.weight", "e1.weight", "router.weight"}) {
    for (const char* input : {"norm.weight", "norm.bias"}) {
      EXPECT_THAT(Product(after[consumer], after[input]),
                  Pointwise(DoubleNear(1e-3),
                            Product(Values(model.at(consumer)), Values(model.at(input)))));
    }
  }
}

TEST_F(SmoothingTest, AGainOfOnePlusWIsFoldedAsSuchUnlessItWouldVanish) {
  const std::string unit =
      R"([{"producer": {"layer": "n", "form": "one_plus_w"}, "consumers": [{"layer": "a"}]}])";
  const Tensors model = {{"n.weight", Floats({1}, {0}, DType::kBF16)},
                         {"a.weight", Floats({1, 1}, {1})}};
  ASSERT_OK(Observe("a", {Floats({1}, {4})}));
  EXPECT_THAT(Must(Fold(model, "a", unit))["n.weight"], ElementsAre(-0.5));

  ASSERT_OK(Observe("a", {Floats({1}, {1e6})}));
  const Quantized unfolded = Must(Fold(model, "a", unit));
  EXPECT_THAT(unfolded["n.weight"], ElementsAre(0));
  EXPECT_THAT(unfolded["a.input_scale"], ElementsAre(0.001F));
  EXPECT_THAT(unfolded.layer().fallbacks(), ElementsAre(HasSubstr("not folded")));
}

TEST_F(SmoothingTest, TiedChannelsShareFactorsAndAProducerCanBeQuantizedToo) {
  // Rows 2 and 3 of a fused projection are one value head, read by two query heads.
  ASSERT_OK(Observe("o", {Floats({4}, {1, 4, 16, 1})}));
  ASSERT_OK(Observe("kv", {Gaussian({4, 3}, 1)}));
  const Tensors model = {{"kv.weight", Gaussian({4, 3}, 2)},
                         {"kv.bias", Floats({4}, {8, 8, 8, 8})},
                         {"o.weight", Floats({1, 4}, {1, 1, 1, 1})}};
  const Quantized after =
      Dequantize(Must(Fold(model, ".*", R"([{"consumers": [{"layer": "o"}], "producer":
      {"layer": "kv", "rows": {"offset": 2, "count": 2}, "tied": {"head_size": 2, "repeats": 2}}}])")));
  EXPECT_THAT(after["o.weight"], Pointwise(DoubleNear(1e-3), {4, 2, 4, 2}));
  EXPECT_THAT(after["kv.bias"], ElementsAre(8, 8, 2, 4));
  std::vector<double> want = Values(model.at("kv.weight"));
  for (int i = 6; i < 12; ++i) want[i] /= i < 9 ? 4 : 2;
  EXPECT_THAT(after["kv.weight"], Pointwise(DoubleNear(1e-3), want));
}

TEST_F(SmoothingTest, RangesFromBeforeAFoldAreNotUsedAfterIt) {
  const Tensors model = {{"up.weight", Floats({1, 2}, {1, -1})},
                         {"down.weight", Floats({1, 1}, {1})}};
  ASSERT_OK(Observe("down", {Floats({1}, {1e-4F})}));
  ASSERT_OK(Observe("up", {model.at("up.weight")},
                    {.role = v1::EntryKey::ROLE_WEIGHT, .observer = {.block_shape = {1, 2}}}));
  for (const char* method : {R"({"per_block": {"group_size": 2}})", R"({"qdq": {}})"}) {
    v1::Recipe recipe = RecipeOf(kSmoothQuant, "down");
    recipe.MergeFrom(RecipeOf(method, "up"));
    const Quantized result = Must(Quantize(
        model, recipe,
        {.units =
             UnitsOf(R"([{"consumers": [{"layer": "down"}], "producer": {"layer": "up"}}])")}));
    EXPECT_THAT(Dequantize(result)["up.weight"], Pointwise(DoubleNear(1e-3), {100, -100}));
    EXPECT_THAT(result.layer(1).fallbacks(), ElementsAre(HasSubstr("from the weight")));
  }
}

TEST_F(SmoothingTest, BadUnitsAreRefused) {
  ASSERT_OK(Observe("a", {Gaussian({2, 4}, 1)}, {.aliases = {"b"}}));
  const Tensors model = {{"a.weight", Gaussian({4, 4}, 1)},
                         {"b.weight", Gaussian({4, 4}, 2)},
                         {"n.weight", Gaussian({2}, 3)},
                         {"w.weight", Gaussian({4, 6}, 4)}};
  const std::pair<const char*, const char*> cases[] = {
      {R"([{"consumers": [{"layer": "model.a"}]}])", "which the model lacks"},
      {R"([{"consumers": [{"layer": "a"}], "producer": {"layer": "n"}}])",
       "must produce the 4 channels"},
      {R"([{"consumers": [{"layer": "a"}], "producer": {"layer": "gone"}}])",
       "\"gone\", which the model lacks"},
      {R"([{"consumers": [{"layer": "a"}, {"layer": "w"}], "producer": {"layer": "b"}}])",
       "input has 4 channels"},
      {R"([{"consumers": [{"layer": "a"}]}, {"consumers": [{"layer": "a"}]}])", "consumer twice"},
      {R"([{"consumers": [{"layer": "a"}], "producer": {"layer": "n"}},
           {"consumers": [{"layer": "b"}], "producer": {"layer": "n"}}])",
       "feeds two units"},
      {R"([{"consumers": [{"layer": "a"}], "producer": {"layer": "b"}},
           {"consumers": [{"layer": "b"}], "producer": {"layer": "a"}}])",
       "circle"},
  };
  for (const auto& [units, message] : cases)
    EXPECT_TRUE(Fails(Fold(model, "a|b", units), kInvalid, {message}));
}

TEST_F(SmoothingTest, AnIdleExpertIsNamedOrLeftUnsmoothedOnRequest) {
  ASSERT_OK(Observe("e0", {Gaussian({3, 4}, 1)}));
  ASSERT_OK(Observe("e1", {Floats({0, 4}, {})}));
  const Tensors model = {{"e0.weight", Gaussian({2, 4}, 2)}, {"e1.weight", Gaussian({2, 4}, 3)}};
  EXPECT_TRUE(Fails(Quantize(model, kSmoothQuant), kUnready,
                    {"layer \"e1\"", "no statistics", "unsmoothed"}));
  const Quantized result =
      Must(Quantize(model, R"({"smoothquant": {"missing_statistics": "unsmoothed"}})"));
  EXPECT_THAT(result["e1.input_scale"], Each(1));
  EXPECT_THAT(result.layer(1).fallbacks(), ElementsAre(HasSubstr("never observed")));
  EXPECT_EQ(result.report.totals().layers_with_fallbacks(), 1);
}

TEST_F(SmoothingTest, OnlyARaggedSessionPadsAndItSaysSo) {
  const Tensors model = {{"a.weight", Gaussian({2, 4}, 2)}};
  ASSERT_OK(Observe("a", {Gaussian({3}, 1)}));
  EXPECT_TRUE(Fails(Quantize(model, kSmoothQuant), kUnready,
                    {"\"a\" has 4 input channels", "have 3", "ragged"}));
  v1::SessionOptions ragged;
  ragged.set_ragged(true);
  session_ = Must(client_->OpenSession("ragged", ragged));
  ASSERT_OK(Observe("a", {Gaussian({3}, 1)}));
  EXPECT_THAT(Must(Quantize(model, kSmoothQuant)).layer().fallbacks(),
              ElementsAre(HasSubstr("padded with 1")));
}

TEST_F(SmoothingTest, SmoothingIsATransformForOtherFormats) {
  ASSERT_OK(Observe("a", {Floats({4}, {4, 4, 16, 1})}));
  const Quantized result = Must(Quantize(
      {{"a.weight", Floats({1, 4}, {1, -1, 1, 1})}},
      R"({"per_block": {"group_size": 2, "format": "fp4_e2m1"}}, "transforms": [{"smooth": {}}])"));
  EXPECT_THAT(result["a.input_scale"], ElementsAre(0.5, 0.5, 0.25, 1));
  EXPECT_THAT(result["a.weight"], ElementsAre(7, 15, 7, 3));
  EXPECT_THAT(Dequantize(result)["a.weight"], Pointwise(DoubleNear(1e-6), {1, -1, 1, 1}));
}

}  // namespace
}  // namespace quantd::testing
