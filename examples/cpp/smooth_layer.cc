// Calibrates one linear layer on a server, and quantizes it with SmoothQuant.
//
//   smooth_layer 127.0.0.1:50051
#include <quantd/client.h>

#include <iostream>
#include <random>
#include <vector>

namespace {

constexpr int64_t kInputs = 256;
constexpr int64_t kOutputs = 64;
constexpr int64_t kTokens = 128;

std::vector<float> Gaussian(int64_t count, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

absl::Status Calibrate(const quantd::Session& session) {
  absl::StatusOr<quantd::Writer> writer = session.OpenWriter();
  if (!writer.ok()) return writer.status();
  for (unsigned step = 0; step < 8; ++step) {
    const std::vector<float> input = Gaussian(kTokens * kInputs, step);
    absl::Status status =
        writer->Observe("proj", quantd::TensorView::Of(input, {kTokens, kInputs}));
    if (!status.ok()) return status;
  }
  return writer->Finish(quantd::CallOptions::Within(absl::Seconds(30)));
}

absl::Status Run(const std::string& address) {
  const absl::StatusOr<quantd::Client> client = quantd::Client::Connect(address);
  if (!client.ok()) return client.status();
  const absl::StatusOr<quantd::Session> session = client->OpenSession();
  if (!session.ok()) return session.status();
  if (absl::Status status = Calibrate(*session); !status.ok()) return status;

  const std::vector<float> weight = Gaussian(kOutputs * kInputs, 100);
  quantd::Model model;
  model.Add("proj.weight", quantd::TensorView::Of(weight, {kOutputs, kInputs}));
  const absl::StatusOr<quantd::v1::Recipe> recipe = quantd::LoadRecipe("smoothquant");
  if (!recipe.ok()) return recipe.status();
  quantd::MemorySink output;
  const absl::StatusOr<quantd::v1::Report> report = session->Quantize(model, *recipe, output);
  if (!report.ok()) return report.status();

  for (const auto& [name, tensor] : output.tensors()) {
    std::cout << name << ": " << quantd::DTypeName(tensor.dtype) << " "
              << quantd::ShapeString(tensor.shape) << "\n";
  }
  std::cout << report->layers(0).rows_observed() << " rows observed, SQNR "
            << report->layers(0).sqnr_db() << " dB\n";
  return session->Delete();
}

}  // namespace

int main(int argc, char** argv) {
  const absl::Status status = Run(argc > 1 ? argv[1] : "127.0.0.1:50051");
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}
