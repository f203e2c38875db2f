#include "kernels/cuda/backend.h"

#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>

#include <atomic>
#include <thread>

#include "kernels/cuda/launch.h"
#include "kernels/self_check/operations.h"
#include "quantd/report.h"
#include "quantd/v1/service.grpc.pb.h"
#include "tests/cuda/simt/simt.h"
#include "tests/kernels/backend_suite.h"
#include "tests/support/service.h"

namespace quantd::testing {

const char* LinkedBackend() { return "cuda"; }

namespace {

using ::testing::ElementsAre;
using ::testing::Gt;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::MatchesRegex;

absl::StatusOr<std::unique_ptr<kernels::Backend>> NewGpu(const kernels::CudaOptions& options = {}) {
  return kernels::NewCudaBackend(options, kernels::NewCpuBackend());
}

INSTANTIATE_TEST_SUITE_P(Cuda, BackendTest,
                         ::testing::Values(Subject{"emulated", [] { return Must(NewGpu()); },
                                                   QUANTD_TEST_CYCLES}),
                         ::testing::PrintToStringParamName());

// Starts without a server, so that the machine can be changed. The emulator
// itself fails a test that leaks device memory, pinned memory or streams.
class GpuTest : public ServiceTest {
 protected:
  GpuTest() { Use({}); }
  void TearDown() override { Use({}); }

  void Use(const simt::Machine& machine) {
    server_.reset();
    simt::Install(machine);
  }

  absl::Status Start(const std::string& backend) {
    options_.backend = backend;
    ASSIGN_OR_RETURN(server_, server::Server::Start(options_));
    return absl::OkStatus();
  }

  // By the standard health service, whose reply has the layout of a Chunk.
  bool Serving() {
    v1::Chunk reply;
    grpc::ClientContext context;
    const v1::Chunk request;
    grpc::CompletionQueue queue;
    grpc::TemplatedGenericStub<v1::Chunk, v1::Chunk> stub(server_->InProcessChannel());
    const auto call =
        stub.PrepareUnaryCall(&context, "/grpc.health.v1.Health/Check", request, &queue);
    grpc::Status status;
    call->StartCall();
    call->Finish(&reply, &status, &status);
    void* tag = nullptr;
    bool finished = false;
    return queue.Next(&tag, &finished) && finished && status.ok() && reply.tensor() == 1;
  }

  // Fails each of the call's allocations in turn. Returns how many there are.
  int FailEachAllocation(const std::string& method) {
    const Quantized want = Must(Quantize(small_, method));
    for (int failures = 0;; ++failures) {
      simt::FailAllocationAfter(failures);
      const auto result = Quantize(small_, method);
      if (simt::FailAllocationAfter(-1)) {
        const char* codes =
            method.find("pack") == std::string::npos ? "a.weight" : "a.weight_packed";
        EXPECT_EQ(result.value()[codes], want[codes]);
        return failures;
      }
      EXPECT_TRUE(Fails(result, absl::StatusCode::kResourceExhausted, {"GPU 0", "out of memory"}));
      EXPECT_EQ(simt::ReadCounters().device_bytes, 0);
    }
  }

  absl::Status ObserveGram(int64_t width = 64) {
    return Observe("a", {Gaussian({4, width}, 2)}, {.role = v1::EntryKey::ROLE_GRAM});
  }

  const Tensors small_ = {{"a.weight", Gaussian({8, 64}, 1)}};
  const std::string int4_ = R"({"per_block": {"group_size": 32, "pack": true}})";
  const std::string gptq_ = int4_ + R"(, "rounding": {"gptq": {}})";
};

TEST_F(GpuTest, AutoFallsBackButCudaSaysWhyItCannot) {
  const std::pair<simt::Machine, const char*> cases[] = {
      {{.driver_version = 0}, "no NVIDIA driver"},
      {{.driver_version = 12040}, "supports CUDA 12.4, but this program needs 13"},
      {{.gpus = {}}, "shows no GPU"},
      {{.gpus = {{.miscounts = true}}, .serial = 1}, "GPU 0 (Emulated GPU) failed its check"},
      // No case of a kernel copies this much.
      {{.gpus = {{.miscounts = true, .miscounts_from = (4 << 20) - 1}}, .serial = 1},
       "failed its check: a large input"}};
  for (const auto& [machine, why] : cases) {
    Use(machine);
    EXPECT_TRUE(Fails(Start("cuda"), kUnready, {why, "--backend cpu"}));
    ASSERT_OK(Start("auto"));
    EXPECT_THAT(Must(Quantize(small_, int4_)).layer().backend(), ::testing::StartsWith("cpu"));
  }
  Use({});
  ASSERT_OK(Start("auto"));
  EXPECT_EQ(Must(Quantize(small_, int4_)).layer().backend(), "cuda (Emulated GPU)");
}

TEST_F(GpuTest, AGpuThatMiscountsIsLeftOutAndTheOthersShareTheCalls) {
  Use({.gpus = {{}, {.miscounts = true}, {}}});
  std::vector<std::string> refusals;
  const auto gpus = Must(NewGpu(
      {.on_refusal = [&](const absl::Status& why) { refusals.emplace_back(why.message()); }}));
  EXPECT_THAT(refusals, ElementsAre(HasSubstr("GPU 1")));
  EXPECT_EQ(gpus->Name(), "cuda (2 x Emulated GPU)");
  const std::vector<int64_t> before = simt::ReadCounters().launches;
  const auto cpu = kernels::NewCpuBackend();
  ASSERT_OK(kernels::CheckConformance(1, *cpu, *gpus));
  {
    const auto busy = Must(gpus->NewStream(1 << 28));
    const std::jthread one([&] { EXPECT_OK(kernels::CheckConformance(2, *cpu, *gpus)); });
    const std::jthread two([&] { EXPECT_OK(kernels::CheckConformance(3, *cpu, *gpus)); });
  }
  EXPECT_THAT(simt::ReadCounters().launches, ElementsAre(Gt(before[0]), before[1], Gt(before[2])));
}

TEST_F(GpuTest, TheStartUpCheckRunsEveryKernel) {
  Use({.serial = 2});
  ASSERT_OK(NewGpu());
  // scripts/check-cuda holds this count to nvcc's.
  EXPECT_EQ(simt::ReadCounters().kernels.size(), /*kernels=*/72);
}

TEST_F(GpuTest, RunningOutOfMemoryAnywhereFailsOnlyThatCall) {
  ASSERT_OK(Start("cuda"));
  ASSERT_OK(Observe("a", {Gaussian({2, 64}, 2)}));
  EXPECT_GE(FailEachAllocation(R"({"smoothquant": {}})"), 8);
  ASSERT_OK(ObserveGram());
  EXPECT_GE(FailEachAllocation(gptq_), 30);
  EXPECT_TRUE(Serving());
}

TEST_F(GpuTest, AReportSaysWhatTheHostDidAndWhyItDidMore) {
  using simt::Installation;
  ASSERT_OK(Start("cuda"));
  ASSERT_OK(ObserveGram());
  const Tensors model = {{"a.weight", Gaussian({8, 64}, 1)}, {"b.weight", Gaussian({8, 64}, 1)}};
  const Quantized shared = Must(Quantize(model, gptq_ + R"(, "allow_missing_gram": true)"));
  EXPECT_EQ(shared.layer(0).backend(), "cuda (Emulated GPU), with cuBLAS and cuSOLVER");
  EXPECT_THAT(shared.layer(0).fallbacks(), IsEmpty());
  EXPECT_EQ(shared.layer(1).backend(), "cuda (Emulated GPU)");
  EXPECT_THAT(ReportText(shared.report), HasSubstr("GPU); cuda (Emulated GPU), with cuBLAS"));

  for (const auto& [libraries, why] : {std::pair{Installation::kAbsent, "not installed"},
                                       {Installation::kWrongProducts, "a matrix product"},
                                       {Installation::kWrongFactors, "a Cholesky factor"}}) {
    Use({.libraries = libraries});
    ASSERT_OK(Start("cuda"));
    const Quantized alone = Must(Quantize(small_, gptq_));
    EXPECT_THAT(alone.layer().backend(), MatchesRegex(R"(cpu \([^)]*\))"));
    EXPECT_THAT(alone.layer().fallbacks(), ElementsAre(HasSubstr(why)));
    EXPECT_NEAR(alone.layer().output().noise() / shared.layer().output().noise(), 1, 0.01);
  }
}

TEST_F(GpuTest, AFitStaysOnTheDeviceAndLosesWhatTheCpusDoes) {
  // More columns than a panel, so that errors are passed on at both levels.
  constexpr int64_t kWidth = 512;
  const Tensors model = {{"a.weight", Gaussian({40, kWidth}, 1)}};
  const std::string best =
      R"({"per_block": {"group_size": 32, "pack": true, "scale_fit": "search"}},
                              "rounding": {"gptq": {}})";
  ASSERT_OK(Start("cpu"));
  ASSERT_OK(Observe("a", {Gaussian({600, kWidth}, 2)}, {.role = v1::EntryKey::ROLE_GRAM}));
  const Quantized wanted = Must(Quantize(model, best));
  Use({});
  ASSERT_OK(Start("cuda"));
  const int64_t before = simt::ReadCounters().bytes_up;
  const Quantized got = Must(Quantize(model, best));
  EXPECT_NEAR(got.layer().output().noise() / wanted.layer().output().noise(), 1, 0.01);
  // The triangle and the weight go up once. The rest is orders, ranges and the codes to measure.
  const int64_t once = 2 * kWidth * kWidth + std::ssize(model.at("a.weight").data);
  EXPECT_LT(simt::ReadCounters().bytes_up - before, once * 11 / 10);
  EXPECT_GT(Must(Quantize(model, RecipeOf(best), {.dry_run = true}))
                .report.forecast()
                .device_memory_bytes(),
            once);
}

TEST_F(GpuTest, AFitAcrossRowsLosesWhatTheCpusDoes) {
  constexpr int64_t kRows = 136;
  constexpr int64_t kWidth = 32;
  const Tensors model = {
      {"a.weight", Gaussian({kRows, kWidth}, 1)},
      {"a.output_gram", Floats({kRows, kRows}, std::vector<float>(kRows * kRows, 1))}};
  const std::string method = R"({"per_block": {"group_size": 32, "pack": true}},
                                "rounding": {"gptq": {"across_rows": true}})";
  ASSERT_OK(Start("cpu"));
  ASSERT_OK(Observe("a", {Gaussian({200, kWidth}, 2)}, {.role = v1::EntryKey::ROLE_GRAM}));
  const Quantized wanted = Must(Quantize(model, method));
  Use({});
  ASSERT_OK(Start("cuda"));
  const Quantized got = Must(Quantize(model, method));
  EXPECT_TRUE(got.layer().output().across_rows());
  EXPECT_NEAR(got.layer().output().noise() / wanted.layer().output().noise(), 1, 0.03);
}

TEST_F(GpuTest, AServiceChecksTheLibrariesAsItStartsAndKeepsTheirHandles) {
  ASSERT_OK(Start("cuda"));
  EXPECT_EQ(simt::ReadCounters().handles, 1);
  ASSERT_OK(ObserveGram());
  for (int call = 0; call < 3; ++call) ASSERT_OK(Quantize(small_, gptq_));
  EXPECT_EQ(simt::ReadCounters().handles, 1);
}

TEST_F(GpuTest, FittingReservesOnTheGpuOnlyWhatItUsesThere) {
  constexpr int64_t kWidth = 512;
  const Tensors model = {{"a.weight", Gaussian({8, kWidth}, 1)}};
  const auto fit_in = [&](int64_t room, simt::Installation libraries) {
    Use({.libraries = libraries});
    options_.device_memory_budget = kernels::cuda::kScratchBytes + room;
    EXPECT_OK(Start("cuda"));
    return Quantize(model, gptq_);
  };
  ASSERT_OK(Start("cpu"));
  ASSERT_OK(ObserveGram(kWidth));
  // The host reads the triangle in F64. The GPU holds it and its factor in F32, with scratch.
  constexpr int64_t kSquare = 4 * kWidth * kWidth;
  EXPECT_OK(fit_in(3 * kSquare, simt::Installation::kSound));
  EXPECT_TRUE(Fails(fit_in(kSquare, simt::Installation::kSound),
                    absl::StatusCode::kResourceExhausted, {"--device-memory-budget"}));
  EXPECT_OK(fit_in(kSquare / 8, simt::Installation::kAbsent));
}

TEST_F(GpuTest, AnEmbeddedServerOpensOnlyItsCallersGpuAndOnlyOnceItNeedsIt) {
  Use({.gpus = {{}, {}, {}}});
  std::atomic<int> current = 0;  // ThreadSanitizer cannot see that a call orders its uses.
  options_.listen = "";
  options_.choose_gpu = [&] { return current.load(); };
  ASSERT_OK(Start("auto"));
  client_.emplace(server_->InProcessChannel());
  ASSERT_OK(Observe("a", {Gaussian({2, 64}, 2)}, {}, /*raw=*/false));
  EXPECT_THAT(simt::ReadCounters().contexts, IsEmpty());
  current = 2;
  EXPECT_EQ(Must(Quantize(small_, int4_)).layer().backend(), "cuda (Emulated GPU)");
  EXPECT_EQ(simt::ReadCounters().handles, 0);
  session_.reset();
  client_.reset();
  server_.reset();
  EXPECT_THAT(simt::ReadCounters().contexts, ElementsAre(2));
}

TEST_F(GpuTest, AnEmbeddedServerQuantizesATensorOnItsGpuWhereItIs) {
  ASSERT_OK(Start("cuda"));
  client_.emplace(server_->InProcessChannel(), ClientOptions(), server_->direct_calls());
  const Tensors tensors = {{"a.weight", Gaussian({256, 256}, 1, DType::kBF16)}};
  const Tensor& weight = tensors.at("a.weight");
  const auto gpu = Must(NewGpu());
  const auto stream = Must(gpu->NewStream(0));
  const kernels::Buffer resident = Must(stream->Upload(weight.data));
  ASSERT_OK(stream->Finish());
  Model model = ModelOf(tensors);
  model.tensors.at("a.weight").SetLender([&](std::optional<int> device) {
    EXPECT_EQ(device, 0);
    return Loan{.data = {resident.get(), weight.data.size()}, .is_on_gpu = true};
  });
  // In slabs, and held whole.
  for (const std::string& method : {int4_, std::string(R"({"qdq": {}})")}) {
    const Quantized want = Must(Quantize(tensors, method));
    const int64_t before = simt::ReadCounters().bytes_up;
    MemorySink got;
    ASSERT_OK(client_->Quantize(model, RecipeOf(method), got));
    EXPECT_LT(simt::ReadCounters().bytes_up - before, std::ssize(weight.data) / 16);
    for (const auto& [name, tensor] : want.output->tensors())
      EXPECT_TRUE(got.tensors().at(name).data == tensor.data) << name;
  }
  session_.reset();
  client_.reset();
}

TEST_F(GpuTest, ALargeDownloadGoesThroughAFewPinnedBlocks) {
  const auto gpu = Must(NewGpu());
  const auto stream = Must(gpu->NewStream(64 << 20));
  std::vector<std::byte> read(32 << 20), output(32 << 20);
  const kernels::Buffer buffer = Must(stream->Allocate(std::ssize(read)));
  stream->Read(buffer.get(), read);
  stream->Out(output);
  ASSERT_OK(stream->Finish());
  // What the emulator fills fresh memory with.
  EXPECT_EQ(std::ranges::count(read, std::byte{0x7F}), std::ssize(read));
  EXPECT_TRUE(output == read);
  // Four each way, if this was the GPU's first use and so checked it.
  EXPECT_LE(simt::ReadCounters().pinned_allocations, 8);
}

TEST_F(GpuTest, TheDefaultBudgetFollowsWhatOthersTakeAndGiveBack) {
  simt::HoldElsewhere(800 << 20);
  const auto gpu = Must(NewGpu());
  EXPECT_TRUE(Fails(gpu->NewStream(400 << 20), absl::StatusCode::kResourceExhausted, {"others"}));
  simt::HoldElsewhere(0);
  const auto first = Must(gpu->NewStream(400 << 20));
  const kernels::Buffer held = Must(first->Allocate(1 << 20));
  EXPECT_OK(gpu->NewStream(400 << 20));
  // The second call now waits for the first, and does not run it out of memory.
  simt::HoldElsewhere(400 << 20);
  EXPECT_TRUE(Fails(gpu->NewStream(400 << 20), absl::StatusCode::kUnavailable, {"try again"}));
}

TEST_F(GpuTest, AStickyErrorFailsTheHealthCheck) {
  ASSERT_OK(Start("cuda"));
  client_ = Must(Client::Connect(server_->address(), {.retry_for = absl::ZeroDuration()}));
  EXPECT_TRUE(Serving());
  simt::FaultNextKernel();
  for (int call = 0; call < 2; ++call) {
    EXPECT_TRUE(Fails(Quantize(small_, int4_), absl::StatusCode::kUnavailable,
                      {"illegal memory access", "restarted"}));
  }
  EXPECT_TRUE(Eventually([&] { return !Serving(); }));
}

TEST_F(GpuTest, TheDeviceBudgetRefusesWhatCanNeverFitAndQueuesTheRest) {
  constexpr int64_t kRoom = 20 << 20;
  const auto gpu = Must(NewGpu({.memory_budget = kernels::cuda::kScratchBytes + kRoom}));
  EXPECT_TRUE(Fails(gpu->NewStream(kRoom + 1), absl::StatusCode::kResourceExhausted,
                    {"--device-memory-budget"}));
  auto held = Must(gpu->NewStream(kRoom));
  EXPECT_TRUE(Fails(gpu->NewStream(1), absl::StatusCode::kUnavailable, {"try again"}));
  held.reset();
  EXPECT_OK(gpu->NewStream(1));
}

TEST_F(GpuTest, LargeTensorsCrossOnceInOverlappingSlabsWithTheCpusBytes) {
  const Tensors model = {{"a.weight", Gaussian({2100, 1024}, 1)}};
  const auto bytes = std::ssize(model.at("a.weight").data);
  const auto run = [&](const std::string& method) { return Must(Quantize(model, method)); };
  ASSERT_OK(Start("cpu"));
  ASSERT_OK(Observe("a", {Gaussian({2, 1024}, 2)}));
  const std::string methods[] = {R"({"smoothquant": {}})", int4_};
  const Quantized wanted[] = {run(methods[0]), run(methods[1])};
  Use({});
  ASSERT_OK(Start("cuda"));
  for (const int i : {0, 1}) {
    const simt::Counters before = simt::ReadCounters();
    const Quantized got = run(methods[i]);
    for (const auto& [name, tensor] : wanted[i].output->tensors())
      EXPECT_TRUE(got.at(name).data == tensor.data) << name;
    const simt::Counters after = simt::ReadCounters();
    EXPECT_LT(after.bytes_up - before.bytes_up, bytes * 101 / 100);
    EXPECT_LE(after.peak_device_bytes, got.report.peak_reserved_bytes());
    if (i == 0) continue;
    EXPECT_EQ(after.pinned_allocations, before.pinned_allocations);
    if (std::getenv("SIMT_ORDER") != nullptr && std::string(std::getenv("SIMT_ORDER")) != "forward")
      continue;
    EXPECT_GE(after.overlapped_uploads - before.overlapped_uploads, 2);
  }
}

}  // namespace
}  // namespace quantd::testing
