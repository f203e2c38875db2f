// Runs that stop early, and outputs that are awkward to write. tests/e2e/test_resume.py kills some.
#include <filesystem>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "client/io/work_folder.h"
#include "client/model/plan/rewrite.h"
#include "proto/wire.h"
#include "tests/support/service.h"

namespace quantd::testing {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::UnorderedElementsAre;

std::string Contents(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

class ResumeTest : public ServiceTest {
 protected:
  static constexpr int kLayers = 6;

  void SaveModel(uint32_t seed) {
    Tensors tensors;
    for (int i = 0; i < kLayers; ++i)
      tensors[absl::StrCat("layer", i, ".weight")] = Gaussian({16, 128}, seed + i, DType::kBF16);
    tensors["norm.bias"] = Gaussian({128}, seed);
    const auto sink = Must(NewRawSink(input_));
    ModelSink::Manifest manifest;
    for (const auto& [name, tensor] : tensors)
      manifest.tensors.push_back(wire::HeaderNamed(name, tensor.dtype, tensor.shape));
    ASSERT_OK(sink->Begin(manifest));
    size_t index = 0;
    for (const auto& [name, tensor] : tensors) ASSERT_OK(sink->Write(index++, 0, tensor.data));
    ASSERT_OK(sink->Commit());
    // Two saves may fall within one tick of the file system's clock.
    std::filesystem::last_write_time(
        input_, std::filesystem::file_time_type::clock::now() + std::chrono::hours(seed));
  }

  // `on_read` sees each layer as it is read, and may fail the run.
  absl::StatusOr<v1::Report> Run(
      const std::string& recipe, QuantizeOptions options,
      const std::function<absl::Status(const std::string&)>& on_read = nullptr) {
    Model model = Must(OpenModel(input_));
    read_.clear();
    for (auto& entry : model.tensors) {
      entry.second.read = [&, name = entry.first, read = entry.second.read](int64_t offset,
                                                                            MutableBytes out) {
        read_.push_back(name);
        if (on_read) RETURN_IF_ERROR(on_read(name));
        return read(offset, out);
      };
    }
    options.resume = true;
    options.concurrency = 1;
    return client_->Quantize(model, Must(LoadRecipe(recipe)), *Must(NewRawSink(output_)), options);
  }

  absl::Status StopAtLayer4(const std::string& recipe, absl::StatusCode code) {
    const auto stop = [&](const std::string& name) {
      return absl::Status(name == "layer4.weight" ? code : absl::StatusCode::kOk, "stopped");
    };
    return Run(recipe, {}, stop).status();
  }

  const TempFolder folder_;
  std::string input_ = folder_ / "in.safetensors";
  const std::string output_ = folder_ / "out.safetensors";
  std::vector<std::string> read_;
};

TEST_F(ResumeTest, AModelOfAnotherNameIsNotMixedIn) {
  SaveModel(1);
  EXPECT_FALSE(StopAtLayer4("w4a16", absl::StatusCode::kCancelled).ok());
  input_ = folder_ / "other.safetensors";
  SaveModel(2);
  EXPECT_TRUE(Fails(Run("w4a16", {}), kUnready, {"the names of the model's files"}));
}

TEST_F(ResumeTest, ARunGoesOnWithWhatIsLeftAndGivesTheSameBytesAndReport) {
  SaveModel(1);
  const std::string report = ToJson(Must(Run("w4a16", {})));
  const std::string bytes = Contents(output_);
  std::filesystem::remove(output_);

  EXPECT_TRUE(Fails(StopAtLayer4("w4a16", absl::StatusCode::kCancelled),
                    absl::StatusCode::kCancelled,
                    {"stopped", "kept in", "out.safetensors.quantd-partial"}));
  EXPECT_FALSE(std::filesystem::exists(output_));
  std::vector<int64_t> progress;
  const auto note = [&](int64_t done, int64_t /*total*/) { progress.push_back(done); };
  EXPECT_EQ(ToJson(Must(Run("w4a16", {.progress = note}))), report);
  EXPECT_THAT(read_, ElementsAre("layer4.weight", "layer5.weight", "norm.bias"));
  EXPECT_EQ(progress.front(), 4 * 16 * 128 * 2);
  EXPECT_TRUE(Contents(output_) == bytes);
  EXPECT_THAT(folder_.Names(), UnorderedElementsAre("in.safetensors", "out.safetensors"));
}

TEST_F(ResumeTest, AChangeIsNamedAndCostsNoWorkUnlessTheRunRestarts) {
  SaveModel(1);
  ASSERT_FALSE(StopAtLayer4("w4a16", absl::StatusCode::kUnavailable).ok());
  EXPECT_TRUE(Fails(Run("fp8", {}), kUnready, {"the recipe", "--restart"}));
  EXPECT_TRUE(Fails(Run("w4a16", {.ignore = {"layer5"}}), kUnready, {"ignore"}));
  EXPECT_TRUE(Fails(Run("w4a16", {.target_bits = 5}), kUnready, {"bits"}));
  ASSERT_FALSE(StopAtLayer4("w4a16", absl::StatusCode::kUnavailable).ok());
  EXPECT_THAT(read_, ElementsAre("layer4.weight"));

  SaveModel(2);
  EXPECT_TRUE(Fails(Run("w4a16", {}), kUnready, {"the file \"in.safetensors\""}));
  ASSERT_OK(Run("w4a16", {.restart = true}));
  EXPECT_EQ(read_.size(), kLayers + 1);
}

TEST_F(ResumeTest, FormatsThatWereChosenAreNotTriedAgain) {
  SaveModel(1);
  const auto stop = [](const std::string& name) {
    return name == "norm.bias" ? absl::CancelledError("") : absl::OkStatus();
  };
  const std::string report = ToJson(Must(Run("w4a16", {.target_bits = 6})));
  const int64_t copies = std::ranges::count(read_, "norm.bias");
  int64_t copied = 0;
  ASSERT_FALSE(Run("w4a16", {.target_bits = 6}, [&](const std::string& name) {
                 copied += name == "norm.bias" ? 1 : 0;
                 return copied == copies ? stop(name) : absl::OkStatus();
               }).ok());
  EXPECT_EQ(ToJson(Must(Run("w4a16", {.target_bits = 6}))), report);
  EXPECT_THAT(read_, ElementsAre("norm.bias"));
}

TEST_F(ResumeTest, WorkThatNoRunCouldGoOnFromIsRemoved) {
  SaveModel(1);
  EXPECT_FALSE(StopAtLayer4("w4a16", kInvalid).ok());
  EXPECT_THAT(folder_.Names(), ElementsAre("in.safetensors"));
  EXPECT_FALSE(Run("w4a16", {.min_sqnr = 99}).ok());
  EXPECT_THAT(folder_.Names(), ElementsAre("in.safetensors"));
  const auto overwrite = [&](const std::string& name) {
    if (name == "layer3.weight") SaveModel(2);
    return absl::OkStatus();
  };
  EXPECT_TRUE(Fails(Run("w4a16", {}, overwrite), absl::StatusCode::kDataLoss,
                    {"in.safetensors", "changed while"}));
  EXPECT_THAT(folder_.Names(), ElementsAre("in.safetensors"));
}

TEST_F(ResumeTest, WorkWhoseFilesAreGoneIsDoneAgain) {
  SaveModel(1);
  ASSERT_FALSE(StopAtLayer4("w4a16", absl::StatusCode::kCancelled).ok());
  ASSERT_GT(std::filesystem::remove_all(output_ + ".quantd-partial/output"), 0);
  ASSERT_OK(Run("w4a16", {}));
  EXPECT_THAT(read_, Contains("layer0.weight"));
}

TEST_F(ResumeTest, TwoRunsCannotShareAnOutput) {
  SaveModel(1);
  const auto other = Must(formats::WorkFolder::Open(output_, /*restart=*/false));
  EXPECT_TRUE(Fails(Run("w4a16", {.restart = true}), kUnready, {"another run"}));
  EXPECT_TRUE(std::filesystem::exists(other->staging()));
}

TEST_F(ResumeTest, AnOutputThatTheDiskCannotHoldIsRefusedBeforeAnyWork) {
  Model model;
  for (int i = 0; i < 1024; ++i) {
    model.tensors[absl::StrCat("table", i, ".values")] = {
        DType::kF32, {int64_t{1} << 39}, [](int64_t, MutableBytes) {
          return absl::DataLossError("read");
        }};
  }
  const Tensor weight = Gaussian({4, 128}, 1);
  model.Add("a.weight", weight.view());
  const v1::Recipe recipe = Must(LoadRecipe("int8"));
  EXPECT_TRUE(Fails(client_->Quantize(model, recipe, *Must(NewRawSink(output_))),
                    absl::StatusCode::kResourceExhausted, {"out.safetensors", "free"}));
  const v1::Report dry =
      Must(client_->Quantize(model, recipe, *Must(NewRawSink(output_)), {.dry_run = true}));
  EXPECT_GT(dry.forecast().disk_bytes(), int64_t{1} << 51);
  EXPECT_GT(dry.forecast().free_disk_bytes(), 0);
  EXPECT_EQ(dry.forecast().memory_bytes(), dry.peak_reserved_bytes());
  EXPECT_THAT(dry.warnings(), Contains(::testing::HasSubstr("make room")));
}

TEST(RewriteTest, AFinishedCallIsMadeAgainIfAnUnfinishedOneReadsItsOutput) {
  const Tensor values = Gaussian({2}, 1);
  Model model;
  model.Add("a.weight", values.view());
  model.Add("b.weight", values.view());
  const auto made = [&](const std::set<size_t>& finished) {
    client::Rewrite rewrite(model);
    for (const char* layer : {"a", "b", "a"}) {
      v1::Admission admission;
      admission.add_inputs(0);
      *admission.add_outputs() = wire::MakeHeader(layer, "weight", values.dtype, values.shape);
      EXPECT_OK(rewrite.Declare(admission.outputs(), admission));
    }
    std::vector<bool> is_finished(3);
    for (const size_t number : finished) is_finished[number] = true;
    rewrite.Skip(is_finished);
    std::vector<size_t> calls;
    const auto run = [&](size_t number, const client::TensorTraffic&, const CallOptions&) {
      calls.push_back(number);
      return absl::OkStatus();
    };
    MemorySink output;
    EXPECT_OK(rewrite.Run(output, rewrite.Settle({}), run, 1, nullptr, {}));
    return calls;
  };
  EXPECT_THAT(made({0, 1}), ElementsAre(0, 2));
  EXPECT_THAT(made({0, 2}), ElementsAre(1));
}

}  // namespace
}  // namespace quantd::testing
