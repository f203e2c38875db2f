// A whole model's run: its plan, what it leaves in the session, and failures of the caller's own.
#include <atomic>
#include <set>

#include "client/model/plan/model_runs.h"
#include "client/rpc/connection.h"
#include "client/rpc/tensor_calls.h"
#include "proto/wire.h"
#include "tests/support/service.h"

namespace quantd::testing {
namespace {

class RunsTest : public ServiceTest {
 protected:
  std::string Summary() { return ToJson(Must(session().GetSummary())); }

  const Tensors tensors_ = {{"a.weight", Gaussian({4, 256}, 1, DType::kBF16)},
                            {"b.weight", Gaussian({4, 256}, 2, DType::kBF16)}};
  const v1::Recipe int8_ = Must(LoadRecipe("int8"));
  const v1::Recipe int4_ = Must(LoadRecipe("w4a16"));
};

class FailingSink final : public MemorySink {
 public:
  explicit FailingSink(std::function<absl::Status()> fail) : fail_(std::move(fail)) {}

  absl::Status Write(size_t /*tensor*/, int64_t /*offset*/, Bytes /*data*/) override {
    ++writes;
    return fail_();
  }
  absl::Status Commit() override {
    committed = true;
    return absl::OkStatus();
  }

  std::atomic<int> writes = 0;
  bool committed = false;

 private:
  std::function<absl::Status()> fail_;
};

class ReferringSink final : public MemorySink {
 public:
  absl::Status Begin(const Manifest& manifest) override {
    given_ = &manifest;
    return MemorySink::Begin(manifest);
  }
  absl::Status Commit() override {
    for (const v1::TensorHeader& header : given_->tensors) names.insert(wire::TensorName(header));
    return absl::OkStatus();
  }

  std::set<std::string> names;

 private:
  const Manifest* given_ = nullptr;
};

TEST_F(RunsTest, ASinkMayReferToItsManifestUntilItIsCommitted) {
  ReferringSink sink;
  ASSERT_OK(client_->Quantize(ModelOf(tensors_), int8_, sink));
  EXPECT_EQ(sink.names.size(), sink.tensors().size());
  for (const auto& [name, tensor] : sink.tensors()) EXPECT_TRUE(sink.names.contains(name)) << name;
}

TEST_F(RunsTest, OnlyACommittedRunReplacesTheSessionsReports) {
  ASSERT_OK(Quantize(tensors_, int8_));
  const std::string before = Summary();
  EXPECT_THAT(before, ::testing::HasSubstr("\"b\""));
  EXPECT_OK(Quantize(tensors_, int4_, {.dry_run = true, .target_bits = 5}));
  EXPECT_TRUE(Fails(Quantize(tensors_, int4_, {.min_sqnr = 99}), kUnready, {"99"}));
  Tensors broken = tensors_;
  broken["b.weight"] = Floats({1, 256}, std::vector<float>(256, NAN));
  EXPECT_TRUE(Fails(Quantize(broken, int4_, {.concurrency = 1}), kInvalid, {"NaN"}));
  EXPECT_EQ(Summary(), before);
  ASSERT_OK(Quantize(tensors_, int4_));
  EXPECT_NE(Summary(), before);
}

TEST_F(RunsTest, TheCallersOwnFailureIsReturnedAndNeverRetried) {
  for (const auto code :
       {absl::StatusCode::kCancelled, absl::StatusCode::kUnavailable, absl::StatusCode::kUnknown}) {
    FailingSink sink([&] { return absl::Status(code, "mine"); });
    EXPECT_EQ(client_->Quantize(ModelOf(tensors_), int8_, sink, {.concurrency = 1}).status(),
              absl::Status(code, "mine"));
    EXPECT_EQ(sink.writes, 1);

    Model model = ModelOf(tensors_);
    int reads = 0;
    model.tensors["a.weight"].read = [&](int64_t, MutableBytes) {
      ++reads;
      return absl::Status(code, "mine");
    };
    MemorySink output;
    EXPECT_TRUE(Fails(client_->Quantize(model, int8_, output), code, {"\"a\"", "mine"}));
    EXPECT_EQ(reads, 1);
  }
}

TEST_F(RunsTest, TheCallersExceptionReachesItWithNothingCommitted) {
  Model model = ModelOf(tensors_);
  FailingSink throwing([]() -> absl::Status { throw std::range_error("sink"); });
  EXPECT_THROW(client_->Quantize(model, int8_, throwing).IgnoreError(), std::range_error);
  FailingSink sound(absl::OkStatus);
  const auto throw_at_the_end = [](int64_t done, int64_t total) {
    if (done == total) throw std::range_error("progress");
  };
  EXPECT_THROW(client_->Quantize(model, int8_, sound, {.progress = throw_at_the_end}).IgnoreError(),
               std::range_error);
  model.tensors["b.weight"].read = [](int64_t, MutableBytes) -> absl::Status {
    throw std::range_error("source");
  };
  EXPECT_THROW(client_->Quantize(model, int8_, sound).IgnoreError(), std::range_error);
  EXPECT_FALSE(throwing.committed || sound.committed);
}

TEST_F(RunsTest, AStoredPlanRunsLaterOnTheSameModelOnly) {
  const auto prepare = [&](const Tensors& tensors, ModelSink& output) {
    return Must(client::Prepare({ModelOf(tensors), int4_, {}}, output, {}));
  };
  const client::Connection connection(Must(client::Connection::Dial(server_->address(), {})), {});
  const client::TensorCalls service(connection);
  MemorySink unused, output;
  const client::Job job = prepare(tensors_, unused);
  const std::string stored =
      Must(client::PlanModel(service, nullptr, job, job.selection, {})).SerializeAsString();
  Restart();

  v1::PackedPlan plan;
  ASSERT_TRUE(plan.ParseFromString(stored));
  ASSERT_OK(client::RunPlan(service, plan, prepare(tensors_, output), output, {}));
  const Quantized direct = Must(Quantize(tensors_, int4_));
  ASSERT_EQ(output.tensors().size(), direct.output->tensors().size());
  for (const auto& [name, tensor] : output.tensors())
    EXPECT_EQ(tensor.data, direct.at(name).data) << name;

  Tensors other = tensors_;
  other["b.weight"] = Gaussian({8, 256}, 2, DType::kBF16);
  EXPECT_TRUE(Fails(client::RunPlan(service, plan, prepare(other, unused), unused, {}), kUnready,
                    {"\"b\"", "changed"}));
}

}  // namespace
}  // namespace quantd::testing
