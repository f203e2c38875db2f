// Tensor calls to a server in the same process, which may use the caller's memory in place.
#include <sys/mman.h>

#include <atomic>

#include "tests/support/service.h"

namespace quantd::testing {
namespace {

// A copy that any write to ends the program.
std::shared_ptr<const std::byte> ReadOnlyCopy(Bytes data, size_t offset) {
  const size_t size = offset + data.size();
  auto* pages = static_cast<std::byte*>(
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  std::ranges::copy(data, pages + offset);
  EXPECT_EQ(mprotect(pages, size, PROT_READ), 0);
  return {pages + offset, [pages, size](const std::byte* /*copy*/) { munmap(pages, size); }};
}

class DirectTest : public ServiceTest {
 protected:
  absl::StatusOr<v1::Report> Run(const TensorSource& weight, const QuantizeOptions& options = {}) {
    Model model;
    model.tensors["a.weight"] = weight;
    MemorySink output;
    return direct_.Quantize(model, Must(LoadRecipe("int8")), output, options);
  }

  const Client direct_{
      server_->InProcessChannel(), {.retry_for = absl::ZeroDuration()}, server_->direct_calls()};
  const Tensor weight_ = Gaussian({8, 64}, 1);
};

TEST_F(DirectTest, EverySourceGivesTheSocketsBytesAndIsLeftAsItWas) {
  const Tensor batch = Gaussian({64, 128}, 9);
  ASSERT_OK(Observe("a", {batch}, {.aliases = {"b"}}));
  ASSERT_OK(Observe("a", {batch}, {.role = v1::EntryKey::ROLE_GRAM, .aliases = {"b"}}));
  const Tensors tensors = {{"a.weight", Gaussian({8, 128}, 1)},
                           {"b.weight", Gaussian({8, 128}, 2, DType::kBF16)},
                           {"norm.weight", Gaussian({128}, 3)}};
  const QuantizeOptions options{
      .units = UnitsOf(
          R"([{"consumers": [{"layer": "a"}, {"layer": "b"}], "producer": {"layer": "norm"}}])")};
  const Session session = Must(direct_.FindSession("run"));
  const std::string int4 = R"({"per_block": {"group_size": 32, "pack": true}})";
  for (const std::string& method :
       {int4, int4 + R"(, "rounding": {"gptq": {}}, "measure_output": true)",
        int4 + R"(, "transforms": [{"awq": {}}])", std::string(R"({"smoothquant": {}})"),
        std::string(R"({"qdq": {}})"),
        std::string(R"({"per_block": {"block_shape": [-1, -1]}})")}) {
    const v1::Recipe recipe = RecipeOf(method, "a|b");
    const Quantized want = Must(Quantize(tensors, recipe, options));
    // Read, lent where it is aligned, and lent where it is not.
    for (const int offset : {-1, 0, 1}) {
      SCOPED_TRACE(method + " at " + std::to_string(offset));
      std::atomic<int> loans = 0;
      Model model;
      for (const auto& [name, tensor] : tensors) {
        TensorSource& source = model.tensors[name] = TensorSource::Of(tensor.view());
        source.read = [read = source.read](int64_t at, MutableBytes out) { return read(at, out); };
        if (offset < 0) continue;
        source.SetLender([&, data = Bytes(tensor.data)](std::optional<int> /*gpu*/) {
          ++loans;
          const auto copy = ReadOnlyCopy(data, offset);
          return Loan{.data = {copy.get(), data.size()}, .owner = copy};
        });
      }
      MemorySink got;
      ASSERT_OK(session.Quantize(model, recipe, got, options));
      EXPECT_EQ(loans >= 2, offset >= 0);
      ASSERT_EQ(got.tensors().size(), want.output->tensors().size());
      for (const auto& [name, tensor] : got.tensors())
        EXPECT_TRUE(tensor.data == want.at(name).data) << name;
    }
  }
}

// Its messages reach the server as the very memory that the client wrote.
TEST_F(DirectTest, ObservingInTheProcessGivesTheSocketsResult) {
  const Tensor batch = Gaussian({4096, 64}, 9);
  ASSERT_OK(Observe("a", {batch}));
  session_.reset();
  client_.emplace(direct_);
  ASSERT_OK(Observe("b", {batch}));
  ASSERT_OK(Observe("c", {batch}, {}, /*raw=*/false));
  const Quantized got =
      Must(Quantize({{"a.weight", weight_}, {"b.weight", weight_}, {"c.weight", weight_}},
                    RecipeOf(R"({"smoothquant": {}})", "a|b|c")));
  EXPECT_TRUE(got.at("b.weight").data == got.at("a.weight").data);
  EXPECT_TRUE(got.at("c.weight").data == got.at("a.weight").data);
}

TEST_F(DirectTest, ASourceWhoseReadIsReplacedLendsNothing) {
  TensorSource source = TensorSource::Of(weight_.view());
  EXPECT_NE(source.lender(), nullptr);
  source.read = [](int64_t, MutableBytes) { return absl::UnavailableError("the disk is gone"); };
  EXPECT_TRUE(Fails(Run(source), absl::StatusCode::kUnavailable, {"\"a\"", "the disk is gone"}));
}

TEST_F(DirectTest, ALendersFaultsReachItsCaller) {
  TensorSource source = TensorSource::Of(weight_.view());
  source.SetLender([&](std::optional<int>) { return Loan{Bytes(weight_.data).first(12)}; });
  EXPECT_TRUE(Fails(Run(source), kInvalid, {"\"a\"", "takes 2048 bytes, but 12 were lent"}));
  source.SetLender([](std::optional<int>) -> Loan { throw std::range_error("of the lender"); });
  EXPECT_THROW(Run(source).IgnoreError(), std::range_error);
  EXPECT_OK(Run(TensorSource::Of(weight_.view())));
}

TEST_F(DirectTest, ACallEndsAtTheSlabAfterItsStop) {
  std::stop_source stop;
  int reads = 0;
  const auto read = [&](int64_t /*offset*/, MutableBytes out) {
    ++reads;
    stop.request_stop();
    std::ranges::fill(out, std::byte{0});
    return absl::OkStatus();
  };
  const auto result = Run({DType::kBF16, {4096, 4096}, read}, {.call = {.stop = stop.get_token()}});
  EXPECT_TRUE(Fails(result, absl::StatusCode::kCancelled, {}));
  EXPECT_EQ(reads, 1);
}

TEST_F(DirectTest, AClientMayOutliveItsServer) {
  server_.reset();
  EXPECT_TRUE(
      Fails(Run(TensorSource::Of(weight_.view())), absl::StatusCode::kUnavailable, {"stopping"}));
}

}  // namespace
}  // namespace quantd::testing
