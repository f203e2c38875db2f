#include <nlohmann/json.hpp>

#include "absl/strings/strip.h"
#include "tests/support/service.h"

namespace quantd::testing {
namespace {

class VectorTest : public ServiceTest, public ::testing::WithParamInterface<std::string> {
 protected:
  Tensors Under(const std::string& prefix) const {
    Tensors found;
    for (const auto& [name, source] : file_.tensors) {
      if (name.starts_with(prefix)) found[name.substr(prefix.size())] = ReadWhole(source);
    }
    return found;
  }

  std::vector<Tensor> Batches(const std::string& prefix) const {
    std::vector<Tensor> batches;
    for (auto& [name, tensor] : Under(prefix)) batches.push_back(std::move(tensor));
    return batches;
  }

  // Observes what the method needs, checks the statistics, and returns the layer.
  Tensors Prepare(const v1::Method& method, Tensors& wanted) {
    const auto take = [&](const char* name) { return Values(wanted.extract(name).mapped()); };
    if (method.has_smoothquant()) {
      v1::SessionOptions options;
      options.set_ragged(file_.metadata.at("ragged") == "true");
      session_ = Must(client_->OpenSession("run", options));
      EXPECT_OK(Observe("layer", Batches("in.activation.")));
      EXPECT_THAT(Must(session().GetStatistics("layer")).Magnitudes(),
                  ::testing::ElementsAreArray(take("max_abs")));
      return {{"layer.weight", Under("in.").at("weight")}};
    }
    if (method.has_per_block()) {
      const auto& block = method.per_block().block_shape();
      EXPECT_OK(Observe("layer", Batches("in.weight."),
                        {.role = v1::EntryKey::ROLE_WEIGHT,
                         .observer = {.block_shape = {block.begin(), block.end()}}}));
      const Statistics statistics =
          Must(session().GetStatistics("layer", v1::EntryKey::ROLE_WEIGHT));
      EXPECT_THAT(statistics.block_min, ::testing::ElementsAreArray(take("min")));
      EXPECT_THAT(statistics.block_max, ::testing::ElementsAreArray(take("max")));
      return {{"layer.weight", Under("in.").at("weight.0")}};
    }
    Tensors layer;
    for (auto& [role, tensor] : Under("in.")) layer["layer." + role] = std::move(tensor);
    return layer;
  }

  const Model file_ = Must(OpenModel(QUANTD_VECTORS "/" + GetParam() + ".safetensors"));
};

TEST_P(VectorTest, GivesTheKnownAnswer) {
  const v1::Recipe recipe = RecipeOf(file_.metadata.at("method"));
  const v1::Method& method = recipe.rules(0).method();
  Tensors wanted = Under("out.");
  const Quantized quantized = Must(Quantize(Prepare(method, wanted), recipe));
  const Quantized restored = Dequantize(quantized, std::nullopt);
  for (const auto& [name, want] : wanted) {
    SCOPED_TRACE(name);
    absl::string_view role = name;
    const Quantized& from = absl::ConsumePrefix(&role, "dequantized.") ? restored : quantized;
    const Tensor& got = from.at("layer." + std::string(role));
    EXPECT_EQ(got.dtype, name == "zero_points" ? DType::kI8 : want.dtype);
    ASSERT_EQ(got.shape, want.shape);
    // pow differs in its last bits between maths libraries; all else is exact.
    const double slack = method.has_smoothquant() && name != "weight" ? 1e-6 : 0;
    const std::vector<double> values = Values(got), answers = Values(want);
    for (size_t i = 0; i < values.size(); ++i)
      ASSERT_NEAR(values[i], answers[i], slack * answers[i]) << i;
  }
  if (!file_.metadata.contains("summary")) return;
  const auto figures =
      nlohmann::json::parse(ToJson(quantized.layer(), true)).at(quantized.layer().method());
  const auto summary = nlohmann::json::parse(file_.metadata.at("summary"));
  for (const auto& [key, want] : summary.items()) {
    const auto& got = figures.at(key);
    EXPECT_NEAR(got.is_string() ? std::stod(got.get<std::string>()) : got.get<double>(), want,
                1e-5 * want.get<double>())
        << key;
  }
}

std::vector<std::string> VectorNames() {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(QUANTD_VECTORS)) {
    if (entry.path().extension() == ".safetensors") names.push_back(entry.path().stem().string());
  }
  std::ranges::sort(names);
  return names;
}

INSTANTIATE_TEST_SUITE_P(All, VectorTest, ::testing::ValuesIn(VectorNames()),
                         [](const auto& named) { return named.param; });

}  // namespace
}  // namespace quantd::testing
