#include "client/model/plan/calls.h"
#include "tests/support/service.h"

namespace quantd::testing {
namespace {

using ::testing::ElementsAre;

// "layer:method" for each call that the recipe makes of these layers.
absl::StatusOr<std::vector<std::string>> Calls(const v1::Recipe& recipe,
                                               const std::map<std::string, Shape>& shapes) {
  Model model;
  for (const auto& [name, shape] : shapes) model.tensors[name] = {DType::kF32, shape, {}};
  const client::Layers layers = Must(client::LayersOf(model));
  ASSIGN_OR_RETURN(const Selection selection, client::Match(recipe, layers));
  const std::vector<v1::Unit> no_units;
  ASSIGN_OR_RETURN(const auto starts, client::Calls::Of(selection, layers, no_units));
  std::vector<std::string> calls;
  for (size_t i = 0; i < starts.size(); ++i) {
    const v1::QuantizeRequest::Start start = starts[i];
    calls.push_back(start.unit().consumers(0).layer() +
                    (start.rule().method().has_qdq() ? ":qdq" : ":other"));
  }
  return calls;
}

TEST(RecipeTest, TheFirstRuleThatMatchesTheWholeNameWins) {
  const v1::Recipe recipe = Must(ParseRecipe(R"({"rules": [
      {"match": "l\\.1", "method": {"qdq": {}}},  // Not l.10.
      {"match": "l\\.3", "method": {"keep": {}}},
      {"match": "none", "optional": true, "method": {"qdq": {}}},
      {"match": "l\\..*", "method": {"smoothquant": {}}}]})"));
  EXPECT_THAT(Must(Calls(recipe, {{"l.1.weight", {}},
                                  {"l.10.weight", {}},
                                  {"l.2.weight", {}},
                                  {"l.3.weight", {}},
                                  {"x.weight", {}}})),
              ElementsAre("l.1:qdq", "l.2:other", "l.10:other"));
}

TEST(RecipeTest, ARuleThatMatchesNothingIsAnError) {
  const std::map<std::string, Shape> model = {{"a.b.weight", {2, 2}}};
  EXPECT_TRUE(Fails(Calls(RecipeOf(R"({"qdq": {}})", "a.b.weight"), model), kInvalid,
                    {"rule 1", "such as \"a.b\"", "optional"}));
  EXPECT_TRUE(Fails(Calls(RecipeOf(R"({"qdq": {}})", "*"), model), kInvalid, {"RE2"}));
  EXPECT_TRUE(Fails(Calls(RecipeOf("{}"), model), kInvalid, {"no method"}));
}

TEST(RecipeTest, PresetsLeaveNormsEmbeddingsHeadsAndRouters) {
  for (const Preset& preset : Presets()) {
    if (preset.name == "nnue") continue;  // It names the layers of one architecture.
    const auto calls =
        Must(Calls(Must(ParseRecipe(ToJson(preset.recipe))), {{"model.embed_tokens.weight", {4, 4}},
                                                              {"lm_head.weight", {4, 4}},
                                                              {"model.norm.weight", {4}},
                                                              {"mlp.gate.weight", {4, 4}},
                                                              {"mlp.gate_proj.weight", {4, 4}},
                                                              {"empty.weight", {0, 4}},
                                                              {"step", {}}}));
    EXPECT_THAT(calls, ElementsAre(::testing::StartsWith("mlp.gate_proj:"))) << preset.name;
  }
}

TEST(RecipeTest, NamesMayBeShortAndInAnyCase) {
  const std::string want =
      ToJson(RecipeOf(R"({"per_block": {"scale_type": "SCALE_TYPE_FP8_E4M3"}})"));
  EXPECT_THAT(want, ::testing::HasSubstr("SCALE_TYPE_FP8_E4M3"));
  for (const char* method : {R"({"per_block": {"scale_type": "fp8_e4m3"}})",
                             R"({"perBlock": {"Scale-Type": "FP8-E4M3"}})"}) {
    EXPECT_EQ(ToJson(RecipeOf(method)), want);
  }
}

TEST(RecipeTest, MistakesAreExplained) {
  const std::pair<const char*, std::vector<std::string>> cases[] = {
      {R"({"smoothquant": {"alhpa": 1}})",
       {"\"alhpa\" in rules[0].method.smoothquant", "did you mean \"alpha\""}},
      {R"({"smoothquant": {"formula": "rato"}})", {"did you mean \"ratio\""}},
      {R"({"smoothquant": {"alpha": 1, "alpha": 0}})", {"\"alpha\" is repeated"}},
      {R"({"smoothquant": {"weight_bits": 8.5}})", {"8.5"}},
      {R"({"smoothquant": {}, "qdq": {}})", {"exclude each other"}},
      {R"({"per_block": {"block_shape": 16}})", {"block_shape is 16", "a list"}},
      {"\n\n{,}", {"line 3"}},
  };
  for (const auto& [method, parts] : cases) {
    EXPECT_TRUE(Fails(ParseRecipe(std::string(R"({"rules": [{"method": )") + method + "}]}"),
                      kInvalid, parts));
  }
  EXPECT_TRUE(Fails(ParseRecipe(std::string(100'000, '[')), kInvalid, {"nests deeper"}));
  EXPECT_TRUE(Fails(LoadRecipe("smoothqaunt"), kNotFound, {"did you mean \"smoothquant\""}));
}

TEST(RecipeTest, FilesMayHaveAByteOrderMarkOrBeUtf16) {
  const std::string text = "{\"rules\":\r\n[{\"match\": \"a\"}]}";
  std::string little = "\xFF\xFE", big;
  for (const char c : text) {
    little += {c, '\0'};
    big += {'\0', c};
  }
  const TempFolder folder;
  for (const std::string& contents : {"\xEF\xBB\xBF" + text, little, big}) {
    EXPECT_EQ(Must(LoadRecipe(folder.Write("recipe.json", contents))).rules(0).match(), "a");
  }
}

}  // namespace
}  // namespace quantd::testing
