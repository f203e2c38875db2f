#include "proto/wire.h"
#include "tests/support/service.h"

namespace quantd::testing {
namespace {

using ::testing::ElementsAre;

std::string Safetensors(const std::string& header, const std::string& data) {
  const uint64_t length = header.size();
  return std::string(wire::AsText(std::as_bytes(std::span(&length, 1)))) + header + data;
}

std::string OneByte(const std::string& name, char value) {
  return Safetensors("{\"" + name + R"(": {"dtype": "U8", "shape": [], "data_offsets": [0, 1]}})",
                     {value});
}

TEST(SafetensorsTest, DamagedFilesAreNamedForWhatTheyAre) {
  const std::string a = R"("a": {"dtype": "F16", "shape": [2], "data_offsets": [0, 4]})";
  const std::pair<std::string, const char*> cases[] = {
      {"", "it is empty"},
      {"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"},
      {std::string("PK\x03\x04") + "archive/data.pkl", "PyTorch pickle"},
      {Safetensors("{" + a + "}", "1234").substr(0, 20), "cut off"},
      {Safetensors("{" + a + "}", "123"), "cut off: its tensors take 4 bytes, but it holds 3"},
      {Safetensors("{" + a + "}", "12345"), "bytes to spare"},
      {Safetensors("{" + a + "," + a + "}", "1234"), "\"a\" is repeated"},
      {Safetensors("{" + a + R"(, "b": {"dtype": "F32", "shape": [], "data_offsets": [0, 4]}})",
                   "1234"),
       "starts at byte 0"},
      {Safetensors(R"({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}})", "1234"),
       "takes 8 bytes"},
      {Safetensors(R"({"a": {"dtype": "F32", "shape": [-1], "data_offsets": [0, 4]}})", "1234"),
       "list of sizes"},
      {Safetensors(R"({"a": {"dtype": "Q4", "shape": [], "data_offsets": [0, 4]}})", "1234"),
       "\"Q4\" is unknown"},
      {Safetensors(R"({"a": 3})", ""), "no dtype"},
      {Safetensors(R"({"__metadata__": {"k": 1}})", ""), "not text"},
  };
  const TempFolder folder;
  for (const auto& [contents, message] : cases) {
    EXPECT_TRUE(Fails(OpenModel(folder.Write("m.safetensors", contents)), kInvalid,
                      {"m.safetensors", message}));
  }
  EXPECT_TRUE(Fails(
      OpenModel(folder.Write(
          "m.safetensors", Safetensors(R"({"__metadata__": {"quantd.format_version": "2"}})", ""))),
      kUnready, {"version \"2\"", "upgrade"}));
}

TEST(CheckpointTest, ShardsAreJoinedAndChecked) {
  const TempFolder folder;
  folder.Write("one.safetensors", OneByte("a", 1));
  folder.Write("two.safetensors", OneByte("b", 2));
  folder.Write("twin.safetensors", OneByte("a", 3));
  EXPECT_TRUE(Fails(OpenModel(folder / ""), kInvalid, {"3 files", "index"}));
  const auto open = [&](const std::string& second) {
    folder.Write("model.safetensors.index.json",
                 R"({"weight_map": {"a": "one.safetensors", "b": ")" + second + "\"}}");
    return OpenModel(folder / "");
  };
  EXPECT_THAT(Values(ReadWhole(Must(open("two.safetensors")).tensors.at("b"))), ElementsAre(2));
  EXPECT_TRUE(Fails(open("gone.safetensors"), kNotFound, {"\"gone.safetensors\" is missing"}));
  EXPECT_TRUE(Fails(open("twin.safetensors"), kInvalid, {"lacks the tensor \"b\""}));
  EXPECT_TRUE(Fails(open("../two.safetensors"), kInvalid, {"outside"}));
  EXPECT_TRUE(Fails(open(folder / "two.safetensors"), kInvalid, {"outside"}));
}

using SinkTest = ServiceTest;

TEST_F(SinkTest, AFailedRunLeavesTheTargetAsItWas) {
  const TempFolder folder;
  const std::string target = folder.Write("out.safetensors", OneByte("old", 7));
  const Tensors model = {{"a.weight", Gaussian({2, 2}, 1)}, {"b.weight", Floats({1, 1}, {NAN})}};
  EXPECT_FALSE(
      client_->Quantize(ModelOf(model), Must(LoadRecipe("int8")), *Must(NewRawSink(target))).ok());
  EXPECT_THAT(folder.Names(), ElementsAre("out.safetensors"));
  EXPECT_TRUE(Must(OpenModel(target)).tensors.contains("old"));
}

TEST_F(SinkTest, OneTensorUnderTwoNamesIsQuantizedUnderOnlyTheOneTargeted) {
  const Tensor tied = Gaussian({4, 2}, 1);
  Model model;
  model.Add("embed.weight", tied.view());
  model.Add("head.weight", tied.view());
  MemorySink output;
  const v1::Report report = Must(
      client_->Quantize(model, RecipeOf(R"({"per_block": {"group_size": 2}})", "head"), output));
  EXPECT_EQ(output.tensors().at("embed.weight").data, Gaussian({4, 2}, 1).data);
  EXPECT_EQ(output.tensors().at("head.weight").dtype, DType::kI8);
  EXPECT_THAT(report.unquantized(), ElementsAre("embed.weight"));
  EXPECT_TRUE(Fails(client_->Quantize(output.model(), Must(LoadRecipe("int8")), output), kInvalid,
                    {"quantized already"}));
}

TEST_F(SinkTest, ADryRunReadsNoDataAndPredictsTheSizes) {
  const Tensors tensors = {{"a.weight", Gaussian({4, 128}, 1)}, {"a.bias", Gaussian({4}, 2)}};
  Model unreadable = ModelOf(tensors);
  for (auto& [name, source] : unreadable.tensors)
    source.read = [](int64_t, MutableBytes) { return absl::DataLossError("unreadable"); };
  const v1::Recipe recipe = Must(LoadRecipe("int4"));
  MemorySink output;
  const v1::Report predicted =
      Must(client_->Quantize(unreadable, recipe, output, {.dry_run = true}));
  EXPECT_TRUE(output.tensors().empty());
  EXPECT_EQ(predicted.model_bytes_after(), 256 + 4 * 5 + 16);
  EXPECT_EQ(predicted.totals().bytes_after(),
            Must(Quantize(tensors, recipe)).report.totals().bytes_after());
  EXPECT_TRUE(Fails(client_->Quantize(unreadable, recipe, output), absl::StatusCode::kDataLoss,
                    {"\"a\"", "unreadable"}));
}

}  // namespace
}  // namespace quantd::testing
