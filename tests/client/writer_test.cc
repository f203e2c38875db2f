#include <algorithm>
#include <random>
#include <thread>

#include "tests/support/service.h"

namespace quantd::testing {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

class WriterTest : public ServiceTest {
 protected:
  int64_t Rows(const std::string& layer = "a") {
    return Must(session().GetStatistics(layer)).MaxRows();
  }

  absl::StatusOr<Quantized> Smooth(const QuantizeOptions& options = {
                                       .writer_wait = absl::ZeroDuration()}) {
    return Quantize({{"a.weight", Gaussian({3, 2}, 1)}}, RecipeOf(R"({"smoothquant": {}})"),
                    options);
  }

  const Tensor row_ = Floats({1, 2}, {1, 2});
};

// Rows [row, row + rows) and columns [col, col + cols) of a matrix.
Tensor Piece(const Tensor& matrix, int64_t row, int64_t rows, int64_t col, int64_t cols) {
  const std::vector<double> all = Values(matrix);
  std::vector<float> values(rows * cols);
  for (int64_t i = 0; i < rows * cols; ++i) {
    values[i] = static_cast<float>(all[(row + i / cols) * matrix.shape[1] + col + i % cols]);
  }
  return Floats({rows, cols}, values, matrix.dtype);
}

TEST_F(WriterTest, WideShardsInSeveralMessagesOfOneCommitKeepTheirRows) {
  Writer writer = Must(session().OpenWriter());
  std::vector<std::string> aliases;
  for (const int64_t offset : {0, 1, 1}) {
    aliases.push_back("b" + std::to_string(aliases.size()));  // So that it starts a message.
    const auto value = static_cast<float>(aliases.size());
    ASSERT_OK(writer.Observe(
        "a", Floats({1, 2}, {value, -value}).view(),
        {.aliases = aliases, .observer = {.column_offset = offset, .full_width = 2048}}));
  }
  ASSERT_OK(writer.Finish());
  const Statistics got = Must(session().GetStatistics("a"));
  EXPECT_THAT(std::vector(got.rows.begin(), got.rows.begin() + 4), ElementsAre(1, 3, 2, 0));
  EXPECT_THAT(std::vector(got.min.begin(), got.min.begin() + 3), ElementsAre(1, -1, -3));
  EXPECT_THAT(std::vector(got.max.begin(), got.max.begin() + 3), ElementsAre(1, 3, -2));
}

TEST_F(WriterTest, AnyOrderAndSplitOfBatchesGivesTheSameState) {
  constexpr int64_t kRows = 60, kCols = 37;
  Tensor all = Gaussian({kRows, kCols}, 1, DType::kBF16);
  for (int64_t row = 0; row < kRows; ++row) {  // A channel of +0 and -0.
    all.data[2 * row * kCols] = std::byte{0};
    all.data[2 * row * kCols + 1] = row % 2 == 0 ? std::byte{0x80} : std::byte{0};
  }
  ASSERT_OK(Observe("a", {all}, {.observer = {.moments = true}}));
  const Statistics want = Must(session().GetStatistics("a"));
  const Tensors model = {{"a.weight", Gaussian({5, kCols}, 2)}};
  const Quantized artifact = Must(Quantize(model, R"({"smoothquant": {}})"));

  for (uint32_t seed = 0; seed < 8; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto up_to = [&](int64_t most) { return 1 + static_cast<int64_t>(random() % most); };
    std::vector<std::pair<Tensor, int64_t>> pieces;
    for (int64_t row = 0, rows = 0; row < kRows; row += rows) {
      rows = std::min(up_to(15), kRows - row);
      for (int64_t col = 0, cols = 0; col < kCols; col += cols) {
        cols = std::min(up_to(2 * kCols), kCols - col);
        pieces.emplace_back(Piece(all, row, rows, col, cols), col);
      }
    }
    std::ranges::shuffle(pieces, random);
    session_ = Must(client_->OpenSession());
    std::vector<Writer> writers;
    for (int64_t rank = up_to(3); rank > 0; --rank) {
      writers.push_back(Must(
          session().OpenWriter({.raw = random() % 2 == 0, .max_buffered_bytes = up_to(4000)})));
    }
    for (const auto& [piece, col] : pieces) {
      Writer& writer = writers[random() % writers.size()];
      ASSERT_OK(writer.Observe(
          "a", piece.view(),
          {.observer = {.moments = true, .column_offset = col, .full_width = kCols}}));
    }
    for (Writer& writer : writers) ASSERT_OK(writer.Finish());

    const Statistics got = Must(session().GetStatistics("a"));
    EXPECT_THAT(got.rows, Each(kRows));
    EXPECT_EQ(std::tie(got.min, got.max), std::tie(want.min, want.max));
    EXPECT_FALSE(std::signbit(got.min[0]) || std::signbit(got.max[0]));
    EXPECT_THAT(got.sum, ::testing::Pointwise(::testing::DoubleNear(1e-10), want.sum));
    EXPECT_THAT(got.sum_squares,
                ::testing::Pointwise(::testing::DoubleNear(1e-10), want.sum_squares));
    const Quantized again = Must(Quantize(model, R"({"smoothquant": {}})"));
    for (const auto& [name, tensor] : artifact.output->tensors())
      EXPECT_EQ(again.at(name).data, tensor.data) << name;
  }
}

TEST_F(WriterTest, ABadBatchIsRejectedWholeAndTheRestGoOn) {
  for (const bool raw : {true, false}) {
    session_ = Must(client_->OpenSession());
    EXPECT_TRUE(
        Fails(Observe("a", {row_, Floats({2, 2}, {900, 1, 1, NAN}), Floats({2}, {3, 1})}, {}, raw),
              kInvalid, {"1 of 3 batches", "layer \"a\"", "batch 2", "channel 1 holds NaN"}));
    EXPECT_TRUE(Fails(Observe("a", {Floats({3}, {9, 9, 9}), row_}, {}, raw), kInvalid,
                      {"\"a\"", "width 3", "had 2", "ragged"}));
    EXPECT_THAT(Must(session().GetStatistics("a")).max, ElementsAre(3, 2));
    EXPECT_EQ(Rows(), 3);
    const v1::Calibration calibration = Must(Smooth()).report.calibration();
    EXPECT_EQ(calibration.rejected_batches(), 2);
    EXPECT_THAT(calibration.warnings(), ElementsAre(HasSubstr("rejected batches (2)")));
  }
}

TEST_F(WriterTest, ARejectedBatchDoesNotFixTheLayersShape) {
  EXPECT_TRUE(
      Fails(Observe("a", {Floats({3}, {1, INFINITY, 1}), row_}), kInvalid, {"1 of 2", "infinity"}));
  EXPECT_EQ(Rows(), 1);
}

TEST_F(WriterTest, MalformedBatchesAreRefusedAtOnce) {
  Writer writer = Must(session().OpenWriter());
  EXPECT_TRUE(Fails(writer.Observe("a", TensorView{DType::kF32, {3}, row_.data}), kInvalid,
                    {"\"a\"", "12 bytes, but 8"}));
  EXPECT_TRUE(Fails(writer.Observe("a", TensorView{DType::kI32, {2}, row_.data}), kInvalid,
                    {"\"a\"", "I32"}));
  EXPECT_TRUE(Fails(writer.Observe("\xff", row_.view()), kInvalid, {"UTF-8"}));
  EXPECT_OK(writer.Finish());
  EXPECT_OK(writer.Finish());
  EXPECT_EQ(writer.status().committed(), 0);
  EXPECT_TRUE(Fails(writer.Observe("a", row_.view()), kUnready, {"finished"}));
}

TEST_F(WriterTest, EmptyBatchesAndIdleRanksAddNoFiller) {
  const BatchOptions moments{.observer = {.moments = true}};
  ASSERT_OK(Observe("e0", {Floats({0, 1}, {}), Floats({5, 0}, {})}, moments));
  ASSERT_OK(Observe("e0", {Floats({1}, {2})}, moments));
  ASSERT_OK(Observe("e1", {row_}));
  const Statistics e0 = Must(session().GetStatistics("e0"));
  EXPECT_EQ(e0.sum_squares[0] / static_cast<double>(e0.rows[0]), 4);
  EXPECT_THAT(e0.min, ElementsAre(2));
  EXPECT_EQ(Must(session().ListEntries()).size(), 2);
}

TEST_F(WriterTest, AMissingShardIsAnErrorAtQuantization) {
  ASSERT_OK(Observe("a", {Floats({1}, {1})}, {.observer = {.column_offset = 1, .full_width = 2}}));
  EXPECT_TRUE(Fails(Smooth(), kUnready, {"\"a\"", "no rows for channels 0 to 0 of 2"}));
}

TEST_F(WriterTest, ANamedWriterThatRestartsSkipsWhatItCommitted) {
  const std::vector<Tensor> batches = {row_, Floats({2}, {NAN, 1}), row_, row_};
  for (const size_t stop : {3, 4}) {
    Writer writer = Must(session().OpenWriter({.name = "rank0", .tolerate_rejections = true}));
    for (size_t i = 0; i < stop; ++i) ASSERT_OK(writer.Observe("a", batches[i].view()));
    if (stop == 3) continue;  // Closing stores the batches, but does not finish.
    EXPECT_EQ(writer.status().rejections(0).number(), 2);
    EXPECT_OK(writer.Finish());
    EXPECT_EQ(writer.skipped(), 3);
  }
  EXPECT_EQ(Rows(), 3);
}

TEST_F(WriterTest, ADisplacedWriterStops) {
  Writer first = Must(session().OpenWriter({.name = "rank0"}));
  Writer second = Must(session().OpenWriter({.name = "rank0"}));
  ASSERT_OK(first.Observe("a", row_.view()));
  EXPECT_TRUE(Fails(first.Flush(), absl::StatusCode::kAborted, {"\"rank0\""}));
  ASSERT_OK(second.Observe("a", row_.view()));
  EXPECT_OK(second.Finish());
  EXPECT_EQ(Rows(), 1);
}

TEST_F(WriterTest, ReducedStatisticsAreSentOnATimer) {
  Writer writer = Must(session().OpenWriter({.flush_interval = absl::Milliseconds(10)}));
  ASSERT_OK(writer.Observe("a", row_.view()));
  EXPECT_TRUE(Eventually([&] { return writer.status().committed() == 1; }));
}

TEST_F(WriterTest, ReducedStatisticsComeInMessagesThatTheServerCanHold) {
  options_.memory_budget = 20 << 20;
  Restart();
  const Tensor wide = Gaussian({20'000}, 1);
  Writer writer = Must(session().OpenWriter());
  for (int layer = 0; layer < 40; ++layer)
    ASSERT_OK(writer.Observe(std::to_string(layer), wide.view()));
  EXPECT_OK(writer.Finish());
  EXPECT_EQ(Must(session().ListEntries()).size(), 40);
}

TEST_F(WriterTest, LateRanksSendLittleAndTheRangesAreExact) {
  constexpr int64_t kWidth = 50'000;
  const auto received = [&] {
    const std::string text = server_->MetricsText();
    const std::string series = R"(quantd_bytes_total{direction="in",method="Observe"})";
    const size_t place = text.find(series);
    return place == std::string::npos ? 0 : std::stod(text.substr(place + series.size()));
  };
  std::vector<std::vector<Tensor>> seen(3);
  std::vector<double> sent;
  for (int rank = 0; rank < 24; ++rank) {
    const double before = received();
    Writer writer = Must(session().OpenWriter());
    for (int layer = 0; layer < 3; ++layer) {
      seen[layer].push_back(Gaussian({4, kWidth}, 3 * rank + layer));
      ASSERT_OK(writer.Observe(std::to_string(layer), seen[layer].back().view(),
                               {.aliases = {"k" + std::to_string(layer)}}));
    }
    ASSERT_OK(writer.Finish());
    sent.push_back(received() - before);
  }
  EXPECT_GT(sent.front(), 3 * kWidth * 8);
  EXPECT_LT(sent.back(), sent.front() / 4);
  for (int layer = 0; layer < 3; ++layer) {
    ASSERT_OK(Observe("raw", seen[layer]));
    const Statistics want = Must(session().GetStatistics("raw"));
    const Statistics got = Must(session().GetStatistics("k" + std::to_string(layer)));
    EXPECT_TRUE(std::tie(got.rows, got.min, got.max) == std::tie(want.rows, want.min, want.max));
    ASSERT_OK(session().DeleteStatistics("raw"));
  }

  // Only when it is sent whole can a part be rejected.
  Writer writer = Must(session().OpenWriter());
  for (int layer = 0; layer < 3; ++layer) {
    ASSERT_OK(writer.Observe(std::to_string(layer), seen[layer][0].view(), {.aliases = {"k0"}}));
  }
  EXPECT_TRUE(Fails(writer.Finish(), kInvalid, {"2 of 3", "statistics of its own"}));
  EXPECT_EQ(Rows("0"), 100);
  EXPECT_EQ(Rows("1"), 96);
}

TEST_F(WriterTest, AnOpenWriterKeepsItsSessionAlive) {
  v1::SessionOptions options;
  options.mutable_ttl()->set_seconds(2);
  session_ = Must(client_->OpenSession("short", options));
  Writer writer = Must(session().OpenWriter());
  ASSERT_OK(writer.Observe("a", row_.view()));
  absl::SleepFor(absl::Seconds(3));
  EXPECT_OK(writer.Finish());
}

TEST_F(WriterTest, BatchesSurviveGracefulRestarts) {
  Writer writer = Must(session().OpenWriter({.raw = true}));
  for (int batch = 0; batch < 30; ++batch) {
    ASSERT_OK(writer.Observe("a", row_.view()));
    if (batch % 10 == 5) Restart();
  }
  EXPECT_OK(writer.Finish());
  EXPECT_EQ(Rows(), 30);
}

TEST_F(WriterTest, QuantizingWaitsForWritersAndThenNamesThem) {
  v1::SessionOptions options;
  options.set_expected_writers(3);
  session_ = Must(client_->OpenSession("run", options));
  ASSERT_OK(Observe("a", {row_}));
  Writer slow = Must(session().OpenWriter({.name = "slow"}));
  EXPECT_TRUE(Fails(Smooth(), kUnready, {"unfinished writers (1): \"slow\"", "2 of 3", "abandon"}));
  EXPECT_THAT(Must(Smooth({.allow_partial = true})).report.calibration().warnings(),
              ElementsAre(HasSubstr("slow"), HasSubstr("2 of 3")));

  ASSERT_OK(session().AbandonWriter("never came"));
  EXPECT_TRUE(Fails(session().AbandonWriter("typo"), kNotFound, {"\"typo\""}));
  const std::jthread finisher([&] {
    absl::SleepFor(absl::Milliseconds(100));
    EXPECT_OK(slow.Observe("a", row_.view()));
    EXPECT_OK(slow.Finish());
  });
  const Quantized result = Must(Smooth({.writer_wait = absl::Minutes(1)}));
  EXPECT_EQ(result.layer().rows_observed(), 2);
  EXPECT_THAT(result.report.calibration().warnings(),
              ElementsAre(HasSubstr("abandoned writers (1)")));
}

TEST_F(WriterTest, AnAbandonedWriterKeepsItsDataAndAddsNoMore) {
  Writer writer = Must(session().OpenWriter({.name = "w"}));
  ASSERT_OK(writer.Observe("a", row_.view()));
  ASSERT_OK(writer.Flush());
  ASSERT_OK(session().AbandonWriter("w"));
  ASSERT_OK(writer.Observe("a", row_.view()));
  EXPECT_TRUE(Fails(writer.Finish(), kUnready, {"abandoned after batch 1"}));
  EXPECT_EQ(Must(Smooth()).layer().rows_observed(), 1);
}

TEST_F(WriterTest, ARunFailsIfItsStatisticsChange) {
  ASSERT_OK(Observe("a", {row_}));
  ASSERT_OK(Observe("b", {row_}));
  bool changed = false;
  const QuantizeOptions meddling{.progress =
                                     [&](int64_t, int64_t) {
                                       if (std::exchange(changed, true)) return;
                                       EXPECT_OK(Observe("b", {row_}));
                                     },
                                 .concurrency = 1};  // So that "b" is read after the change.
  EXPECT_TRUE(Fails(Quantize({{"a.weight", row_}, {"b.weight", row_}},
                             RecipeOf(R"({"smoothquant": {}})"), meddling),
                    kUnready, {"\"b\"", "changed during the run"}));
}

TEST_F(WriterTest, AHandleNeverRecreatesItsSession) {
  Writer writer = Must(session().OpenWriter());
  ASSERT_OK(session().Delete());
  ASSERT_OK(writer.Observe("a", row_.view()));
  EXPECT_TRUE(Fails(writer.Finish(), kNotFound, {"\"run\""}));
  EXPECT_TRUE(Must(client_->ListSessions()).empty());
  ASSERT_OK(client_->OpenSession("run"));
  EXPECT_TRUE(Fails(session().OpenWriter(), kNotFound, {}));
}

TEST_F(WriterTest, DeadlinesAndCancellationEndAWaitAndLoseNothing) {
  Writer writer = Must(session().OpenWriter({.raw = true, .max_buffered_bytes = 10}));
  server_.reset();
  ASSERT_OK(writer.Observe("a", row_.view()));
  const auto briefly = [] { return CallOptions::Within(absl::Milliseconds(50)); };
  EXPECT_TRUE(Fails(writer.Observe("a", row_.view(), {}, briefly()),
                    absl::StatusCode::kDeadlineExceeded, {}));
  EXPECT_TRUE(Fails(Smooth({.call = briefly()}), absl::StatusCode::kDeadlineExceeded, {}));
  const std::stop_source stop;
  const std::jthread canceller([own = stop]() mutable {
    absl::SleepFor(absl::Milliseconds(50));
    own.request_stop();
  });
  EXPECT_TRUE(Fails(writer.Flush({.stop = stop.get_token()}), absl::StatusCode::kCancelled, {}));
  Restart();
  EXPECT_OK(writer.Finish());
  EXPECT_EQ(Rows(), 1);
}

TEST_F(WriterTest, AnOutageThatLastsIsAnError) {
  const Client impatient =
      Must(Client::Connect(server_->address(), {.retry_for = absl::Milliseconds(100)}));
  Writer writer = Must(Must(impatient.OpenSession()).OpenWriter());
  server_.reset();
  ASSERT_OK(writer.Observe("a", row_.view()));
  EXPECT_TRUE(Fails(writer.Finish(), absl::StatusCode::kUnavailable, {"unavailable for 100ms"}));
  EXPECT_TRUE(Fails(Client::Connect(options_.listen, {.connect_timeout = absl::Milliseconds(100)}),
                    absl::StatusCode::kUnavailable, {options_.listen, "running"}));
}

}  // namespace
}  // namespace quantd::testing
