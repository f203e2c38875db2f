// Stored statistics: their bounds, the points beyond those, and their checksums.
#include <cmath>
#include <random>

#include "proto/bounds.h"
#include "tests/server/store_test.h"

namespace quantd::testing {
namespace {

constexpr int64_t kWidth = 1024;

// Channels of every size and sign, some always zero. `begin` is the first that has rows.
Statistics RandomRanges(uint32_t seed, int64_t begin = 0) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  Statistics ranges = Statistics::Empty({.width = kWidth});
  for (int64_t i = begin; i < kWidth; ++i) {
    const float scale = i % 97 == 0 ? std::ldexp(1.0F, static_cast<int>(i / 97) * 24 - 140) : 1;
    const float centre = i % 5 == 0 ? 9 : i % 7 == 0 ? -9 : 0;
    const float a = i % 11 == 0 ? 0 : scale * (centre + normal(random));
    const float b = i % 22 == 0 ? 0 : scale * (centre + normal(random));
    ranges.rows[i] = 1 + seed;
    ranges.min[i] = std::min(a, b);
    ranges.max[i] = std::max(a, b);
  }
  return ranges;
}

class ValuesTest : public StoreTest {
 protected:
  // As a client would send them: as points, if the bounds allow.
  Delta DeltaOf(const Statistics& ranges) { return DeltaOf(ranges, writer_); }
  Delta DeltaOf(const Statistics& ranges, const v1::WriterStatus& writer) {
    const v1::Bounds bounds = Must(store_->ReadBounds(key_, std::array{Key("none"), Key("a")}))[1];
    Delta delta{.last = writer.committed() + 1};
    if (const auto points = wire::PointsBeyond(ranges, bounds.data())) {
      delta.widenings.push_back(
          {{Key("a"), {}, ranges.spec}, wire::ToHeader(ranges), bounds.revision(), *points});
    } else {
      delta.parts[{1, "a"}] = {Key("a"), {}, ranges};
    }
    return delta;
  }
  void Commit(const Delta& delta) { writer_ = Must(store_->Commit(key_, writer_, delta)); }

  absl::StatusOr<Statistics> Read(const v1::EntryKey& entry = Key("a")) {
    ASSIGN_OR_RETURN(const auto stored, store_->ReadEntry(key_, entry, true));
    return wire::ReadStatistics(stored.value().entry.header(), wire::AsBytes(stored.value().data));
  }

  const SessionKey key_ = Create("s");
  v1::WriterStatus writer_ = Must(store_->OpenWriter(key_, "w", "i", false));
};

TEST_P(ValuesTest, PointsGiveWhatWholeRangesWould) {
  Statistics want = Statistics::Empty({.width = kWidth});
  int as_points = 0;
  for (uint32_t rank = 0; rank < 40; ++rank) {
    const Statistics ranges = RandomRanges(rank, rank % 3 == 0 ? 100 + rank : 0);
    const Delta delta = DeltaOf(ranges);
    for (const Delta::Widening& each : delta.widenings)
      ASSERT_OK(wire::CheckPoints(each.points, kWidth));
    as_points += static_cast<int>(delta.widenings.size());
    Commit(delta);
    want.Merge(ranges);
    const Statistics got = Must(Read());
    ASSERT_TRUE(std::tie(got.rows, got.min, got.max) == std::tie(want.rows, want.min, want.max))
        << rank;
  }
  EXPECT_GT(as_points, 30);
  EXPECT_LT(Count("pieces"), 12) << "points are folded into the arrays as they pile up";
}

TEST_P(ValuesTest, ReplicasAppendAndRewriteSideBySide) {
  constexpr uint32_t kReplicas = 4;
  constexpr uint32_t kRanks = 160;
  Together(kReplicas, [&](int replica) {
    const auto own = Open();
    v1::WriterStatus writer = Must(own->OpenWriter(key_, std::to_string(replica), "i", false));
    for (uint32_t rank = replica; rank < kRanks; rank += kReplicas)
      writer = Must(own->Commit(key_, writer, DeltaOf(RandomRanges(rank), writer)));
  });
  Statistics want = Statistics::Empty({.width = kWidth});
  for (uint32_t rank = 0; rank < kRanks; ++rank) want.Merge(RandomRanges(rank));
  const Statistics got = Must(Read());
  EXPECT_TRUE(std::tie(got.rows, got.min, got.max) == std::tie(want.rows, want.min, want.max));
}

TEST(Bounds, AreJustWithinTheRangesDespiteOutliers) {
  std::mt19937 random(1);
  std::lognormal_distribution<float> reach(0, 0.5);
  Statistics stored = Statistics::Empty({.width = 8 * kWidth + 5});
  for (int64_t i = 0; i < stored.spec.width; ++i) {
    stored.rows[i] = 1;
    stored.min[i] = -reach(random);
    stored.max[i] = reach(random) * (i % 500 == 0 ? 50.0F : 1);
  }
  const std::string bounds = wire::BoundsOf(stored);
  // Of the maxima, once those are multiplied by `factor`.
  const auto share_sent = [&](float factor) {
    Statistics ranges = stored;
    std::ranges::fill(ranges.min, 0);
    for (float& each : ranges.max) each *= factor;
    const auto bytes = static_cast<double>(wire::PointsBeyond(ranges, bounds).value().size());
    return bytes / static_cast<double>(wire::kPointBytes * stored.spec.width);
  };
  EXPECT_EQ(share_sent(1.000001F), 1);
  EXPECT_LT(share_sent(0.98F), 0.03);
  EXPECT_EQ(share_sent(0.85F), 0);
}

TEST_P(ValuesTest, PointsBeyondBoundsThatAreGoneAreRefused) {
  for (uint32_t rank = 0; rank < 8; ++rank) Commit(DeltaOf(RandomRanges(rank)));
  Delta late = DeltaOf(RandomRanges(9));
  ASSERT_EQ(late.widenings.size(), 1);
  ASSERT_OK(store_->DeleteEntries(key_, {Key("a")}));
  EXPECT_TRUE(Fails(store_->Commit(key_, writer_, late), absl::StatusCode::kUnavailable,
                    {"\"a\"", "again"}));
  Commit(DeltaOf(RandomRanges(10)));
  ++late.last;
  EXPECT_TRUE(Fails(store_->Commit(key_, writer_, late), absl::StatusCode::kUnavailable,
                    {"\"a\"", "again"}));
  EXPECT_EQ(Rows(key_), 11);
}

TEST_P(ValuesTest, DamageAnywhereIsFoundAndCanBeDeleted) {
  const auto flip = [](const std::string& table, const std::string& column,
                       const std::string& where) {
    // The third byte, whatever it was.
    const std::string flipped =
        IsPostgres() ? absl::StrFormat("set_bit(%1$s, 16, 1 - get_bit(%1$s, 16))", column)
                     : absl::StrFormat(
                           "CAST(substr(%1$s, 1, 2) || iif(substr(%1$s, 3, 1) = x'01', x'02', "
                           "x'01') || substr(%1$s, 4) AS BLOB)",
                           column);
    return absl::StrFormat("UPDATE %s SET %s = %s WHERE %s", table, column, flipped, where);
  };
  for (const std::string& damage :
       {flip("pieces", "data", "kind = 0"), flip("pieces", "data", "kind = 2"),
        flip("entries", "header", "1 = 1"), std::string("DELETE FROM pieces WHERE kind = 2"),
        std::string("UPDATE entries SET point_pieces = 0")}) {
    SCOPED_TRACE(damage);
    for (uint32_t rank = 0; rank < 20 && Count("pieces WHERE kind = 2") == 0; ++rank)
      Commit(DeltaOf(RandomRanges(rank)));
    ASSERT_OK(Execute({damage}));
    EXPECT_TRUE(Fails(Read(), absl::StatusCode::kDataLoss, {"\"a\"", "checksum", "delete"}));
    EXPECT_TRUE(Fails(store_->Commit(key_, writer_, OneRow(writer_.committed() + 1, {"a"}, kWidth)),
                      absl::StatusCode::kDataLoss, {"\"a\""}));
    ASSERT_OK(store_->DeleteEntries(key_, {Key("a")}));
  }

  Delta delta = OneRow(writer_.committed() + 1);
  Delta::Part& gram = delta.parts.begin()->second;
  gram.key.set_role(v1::EntryKey::ROLE_GRAM);
  gram.statistics.spec.gram = true;
  gram.statistics.gram = {4};
  Commit(delta);
  Commit(DeltaOf(RandomRanges(0)));
  ASSERT_OK(Execute({flip("pieces", "data", "kind IN (1, 3)")}));
  EXPECT_TRUE(Fails(Read(gram.key), absl::StatusCode::kDataLoss, {"(gram)"}));
  EXPECT_TRUE(Fails(store_->ReadBounds(key_, std::array{Key("a")}), absl::StatusCode::kDataLoss,
                    {"\"a\""}));
}

TEST_P(ValuesTest, ADeferredStatementThatFailsUndoesItsTransaction) {
  ASSERT_OK(Execute({"CREATE TABLE numbers (n BIGINT CHECK (n >= 0))"}));
  const auto database = Connect();
  const auto insert = [&](int64_t count, int64_t bad) {
    return database->Transact(server::Access::kWrite, [&](server::Transaction& sql) {
      for (int64_t n = 0; n < count; ++n)
        RETURN_IF_ERROR(sql.Defer("INSERT INTO numbers VALUES ($1)", {n == bad ? -1 : n}));
      return absl::OkStatus();
    });
  };
  for (const int64_t bad : {0, 1500, 2999}) EXPECT_FALSE(insert(3000, bad).ok()) << bad;
  EXPECT_FALSE(database
                   ->Transact(server::Access::kWrite,
                              [](server::Transaction& sql) {
                                RETURN_IF_ERROR(sql.Defer("INSERT INTO numbers VALUES (1)", {}));
                                return absl::AbortedError("thought better of it");
                              })
                   .ok());
  EXPECT_EQ(Count("numbers"), 0);
  EXPECT_OK(insert(3000, -1));
  EXPECT_EQ(Count("numbers"), 3000);
}

TEST_P(ValuesTest, AReplicaThatHangsAmidDeferredStatementsLosesItsLocks) {
  if (!IsPostgres()) GTEST_SKIP() << "SQLite defers nothing";
  const std::string large(1 << 17, 'x');  // libpq sends so much unasked.
  const absl::Status hung =
      Connect()->Transact(server::Access::kWrite, [&](server::Transaction& sql) {
        RETURN_IF_ERROR(sql.Lock("wanted"));
        for (int i = 0; i < 2; ++i) RETURN_IF_ERROR(sql.Defer("SELECT length($1)", {large}));
        EXPECT_OK(Connect()->Transact(server::Access::kWrite, [](server::Transaction& other) {
          return other.Lock("wanted");
        }));
        return absl::OkStatus();
      });
  EXPECT_TRUE(Fails(hung, absl::StatusCode::kUnavailable, {}));
}

INSTANTIATE_TEST_SUITE_P(Each, ValuesTest, ::testing::Values("sqlite", "postgresql"),
                         [](const auto& given) { return given.param; });

}  // namespace
}  // namespace quantd::testing
