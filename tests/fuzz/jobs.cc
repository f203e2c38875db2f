// Whole models, of any tensors and encodings, through the client and an embedded server.
#include <filesystem>

#include "proto/wire.h"
#include "quantd/client.h"
#include "quantd/report.h"
#include "script.pb.h"
#include "server/server.h"
#include "tests/fuzz/fuzz.h"

namespace quantd::fuzz {
namespace {

const Client& Embedded() {
  // Stopped at exit, or LeakSanitizer takes gRPC's running threads for leaks.
  static const auto server =
      server::Server::Start(
          {.store = "sqlite::memory:", .backend = "cpu", .threads = 1, .memory_budget = 64 << 20})
          .value();
  static const Client client(server->InProcessChannel());
  return client;
}

void QuantizeAndRestore(const Job& job, const Model& model) {
  const std::string path = Scratch(job.compressed_tensors() ? "out" : "out.safetensors");
  WriteScratch("config.json", "{}");
  const auto sink =
      (job.compressed_tensors() ? NewCompressedTensorsSink(path, {.assets = Scratch("")})
                                : NewRawSink(path))
          .value();
  QuantizeOptions options{.units = {{job.units().begin(), job.units().end()}}, .concurrency = 1};
  if (job.has_target_bits()) options.target_bits = job.target_bits();
  const absl::StatusOr<v1::Report> report =
      Embedded().Quantize(model, job.recipe(), *sink, options);
  if (!Accepted(report)) return;
  Require(!ReportHtml(*report).empty() && !ReportText(*report).empty(), "a report can be shown");
  const absl::StatusOr<Model> written = OpenModel(path);
  Require(written.ok(), "an output opens: " + written.status().ToString());
  if (!written->encodings.empty()) {
    MemorySink restored;
    const absl::Status status = Embedded().Dequantize(*written, restored, {.concurrency = 1});
    Require(status.ok(), "an output can be dequantized: " + status.ToString());
  }
  std::filesystem::remove_all(path);
}

}  // namespace

void FuzzJobs(const std::string& input) {
  Job job;
  if (!ParseText(input, job)) return;
  Model model{.encodings = {job.encodings().begin(), job.encodings().end()}};
  std::vector<std::string> data(job.tensors_size());
  for (int i = 0; i < job.tensors_size(); ++i) {
    const v1::TensorHeader& tensor = job.tensors(i);
    const int64_t bytes = wire::ByteSize(tensor).value_or(0);
    if (bytes > kMaxDataBytes) return;
    const DType dtype = wire::FromProto(tensor.dtype());
    data[i] = Filling(dtype, bytes, {job.values().data(), static_cast<size_t>(job.values_size())});
    model.Add(wire::TensorName(tensor),
              {dtype, wire::ToShape(tensor.shape()), wire::AsBytes(data[i])});
  }
  if (model.encodings.empty()) return QuantizeAndRestore(job, model);
  MemorySink restored;
  Accepted(Embedded().Dequantize(model, restored, {.concurrency = 1}));
}

}  // namespace quantd::fuzz
