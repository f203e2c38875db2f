// A user of what release 0.2.0 added to the C++ library. Later releases must build and run it as it
// is.
//
//   program ADDRESS
//
// ../test_releases.py says what it finds in its folder.
#include <quantd/client.h>
#include <quantd/model.h>
#include <quantd/recipe.h>
#include <quantd/report.h>
#include <quantd/run_options.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <source_location>
#include <sstream>

namespace {

namespace v1 = quantd::v1;
using Location = std::source_location;

constexpr int64_t kRows = 32;
constexpr int64_t kWidth = 256;

void Expect(bool holds, Location where = Location::current()) {
  if (holds) return;
  std::cerr << where.file_name() << ":" << where.line() << ": this does not hold\n";
  std::exit(1);
}

void Must(const absl::Status& status, Location where = Location::current()) {
  if (!status.ok()) std::cerr << status << "\n";
  Expect(status.ok(), where);
}

template <class T>
T Must(absl::StatusOr<T> result, Location where = Location::current()) {
  Must(result.status(), where);
  return *std::move(result);
}

std::string Contents(const std::string& path) {
  return (std::ostringstream() << std::ifstream(path).rdbuf()).str();
}

// Values from -1 to 1.
const std::vector<float>& Weight() {
  static const std::vector<float> weight = [] {
    std::vector<float> values(kRows * kWidth);
    for (size_t i = 0; i < values.size(); ++i) values[i] = std::sin(static_cast<float>(i));
    return values;
  }();
  return weight;
}

quantd::Model ModelOf(std::initializer_list<std::string> layers) {
  quantd::Model model;
  for (const std::string& layer : layers)
    model.Add(layer + ".weight", quantd::TensorView::Of(Weight(), {kRows, kWidth}));
  return model;
}

float LargestError(const quantd::TensorSource& restored) {
  std::vector<float> values(Weight().size());
  Expect(restored.dtype == quantd::DType::kF32);
  Must(restored.read(0, std::as_writable_bytes(std::span(values))));
  float largest = 0;
  for (size_t i = 0; i < values.size(); ++i)
    largest = std::max(largest, std::abs(values[i] - Weight()[i]));
  return largest;
}

// Overrides the new hooks, and discards the output.
class ChoosingSink : public quantd::ModelSink {
 public:
  absl::Status Arrange(quantd::Model& model) override {
    model.tensors.erase("dropped.weight");
    return absl::OkStatus();
  }
  absl::Status Select(quantd::Model&, quantd::Selection& selection) override {
    selection.rules.erase("spared");
    selection.reasons["spared"] = "my reason";
    return absl::OkStatus();
  }
  std::vector<v1::Runtime> Runtimes() const override {
    v1::Runtime runtime;
    runtime.set_name("my runtime");
    return {runtime};
  }
  std::optional<Destination> destination() const override { return std::nullopt; }
  void StageIn(const std::string&) override {}
  absl::Status Begin(const Manifest&) override { return absl::OkStatus(); }
  absl::Status Write(size_t, int64_t, quantd::Bytes) override { return absl::OkStatus(); }
  absl::Status Commit() override { return absl::OkStatus(); }
};

void SinksAndReports(const quantd::Client& client) {
  ChoosingSink sink;
  const v1::Report report = Must(client.Quantize(
      ModelOf({"a", "dropped", "ignored", "spared"}), Must(quantd::LoadRecipe("w5a16")), sink,
      {.ignore = {"ign.*"}, .model_name = "my model", .recipe_name = "my recipe"}));
  Expect(report.layers_size() == 1 && report.left_in_float_size() == 2);
  Expect(std::ranges::count(report.left_in_float(), "my reason", &v1::FloatTensor::reason) == 1);
  Expect(report.runtimes_size() == 1 && report.runtimes(0).name() == "my runtime");
  Expect(report.model() == "my model" && report.recipe_name() == "my recipe");
  const std::string summary = quantd::ReportSummary(report);
  Expect(!summary.empty() && summary.size() < quantd::ReportText(report).size());
  v1::Evaluation evaluation;
  evaluation.mutable_kl()->set_value(0.25);
  Expect(quantd::EvaluationText(evaluation).find("0.25") != std::string::npos);

  const quantd::Session empty = Must(client.OpenSession());
  const v1::Recipe w8a8 = Must(quantd::LoadRecipe("w8a8-static"));
  Expect(!empty.Quantize(ModelOf({"a"}), w8a8, sink, {.dry_run = true}).ok());
  const v1::Report planned =
      Must(empty.Quantize(ModelOf({"a"}), w8a8, sink, {.dry_run = true, .assume_ranges = true}));
  Expect(planned.forecast().memory_bytes() > 0);
}

void Checkpoints(const quantd::Client& client) {
  std::filesystem::create_directory("assets");
  std::ofstream("assets/config.json") << "{}";
  Must(client.Quantize(ModelOf({"a", "b", "c"}), Must(quantd::LoadRecipe("w8a16")),
                       *Must(quantd::NewCompressedTensorsSink("int8", {.assets = "assets"}))));
  quantd::Dequantized done;
  Must(client.Dequantize(Must(quantd::OpenModel("int8")),
                         *Must(quantd::NewFloatFolderSink("floats", {.assets = "int8"})),
                         {.dtype = quantd::DType::kF32,
                          .on_done = [&](const quantd::Dequantized& what) { done = what; }}));
  Expect(done.tensors == 3);
  Expect(LargestError(Must(quantd::OpenModel("floats")).tensors.at("a.weight")) < 0.51 / 127);
}

// Reads the folder that Checkpoints has restored.
void Resuming(const quantd::Client& client) {
  const auto run = [&](const char* output, const char* preset, const std::string& unreadable,
                       bool restart = false) {
    quantd::Model model = Must(quantd::OpenModel("floats"));
    if (!unreadable.empty()) {
      model.tensors.at(unreadable).read = [](int64_t, quantd::MutableBytes) {
        return absl::CancelledError("unreadable");
      };
    }
    return client
        .Quantize(std::move(model), Must(quantd::LoadRecipe(preset)),
                  *Must(quantd::NewRawSink(output)),
                  {.concurrency = 1, .resume = true, .restart = restart})
        .status();
  };
  for (const char* output : {"resumed", "restarted"})
    Expect(absl::IsCancelled(run(output, "int8", "c.weight")) && !std::filesystem::exists(output));
  Expect(absl::IsFailedPrecondition(run("restarted", "int4", "")));
  Must(run("restarted", "int4", "", /*restart=*/true));
  Must(run("resumed", "int8", "a.weight"));  // Finished work is not read again.
  Must(run("whole", "int8", ""));
  Expect(Contents("resumed") == Contents("whole"));
}

// A GGUF file of version 3, with one key and one F32 matrix.
void WriteGguf(const std::string& path, const std::string& name) {
  std::ofstream file(path, std::ios::binary);
  const auto put = [&](auto... numbers) {
    (file.write(reinterpret_cast<const char*>(&numbers), sizeof(numbers)), ...);
  };
  const auto put_text = [&](const std::string& text) {
    put(uint64_t{text.size()});
    file << text;
  };
  file << "GGUF";
  put(uint32_t{3}, uint64_t{1}, uint64_t{1});
  put_text("general.architecture");
  put(uint32_t{8});
  put_text("llama");
  put_text(name);
  put(uint32_t{2}, kWidth, kRows, uint32_t{0}, uint64_t{0});
  while (file.tellp() % 32 != 0) put('\0');
  for (const float value : Weight()) put(value);
}

void GgufFiles(const quantd::Client& client) {
  const std::string name = "blk.0.attn_q.weight";
  WriteGguf("float.gguf", name);
  const auto preset = std::ranges::find(quantd::GgufPresets(), "q8_0", &quantd::Preset::name);
  Expect(preset != quantd::GgufPresets().end());
  const v1::Report report =
      Must(client.Quantize(Must(quantd::OpenModel("float.gguf")), preset->recipe,
                           *Must(quantd::NewGgufSink("q8.gguf"))));
  Expect(report.totals().bytes_after() == kRows * kWidth / 32 * 34);
  Must(client.Dequantize(Must(quantd::OpenModel("q8.gguf")),
                         *Must(quantd::NewGgufSink("back.gguf"))));
  // Half a step, and the rounding of the scale to F16.
  Expect(LargestError(Must(quantd::OpenModel("back.gguf")).tensors.at(name)) < 0.6 / 127);
}

}  // namespace

int main(int argc, char** argv) {
  Expect(argc == 2);
  const quantd::Credentials credentials{.tls = true,
                                        .tls_ca = "tls.crt",
                                        .tls_cert = "tls.crt",
                                        .tls_key = "tls.key",
                                        .tls_server_name = "quantd.test",
                                        .token = Contents("token")};
  const quantd::Client client =
      Must(quantd::Client::Connect(argv[1], {.credentials = credentials}));
  SinksAndReports(client);
  Checkpoints(client);
  Resuming(client);
  GgufFiles(client);
}
