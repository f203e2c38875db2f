// Ranks that die and return.
#include "tests/server/store_test.h"

namespace quantd::testing {
namespace {

class LeaseTest : public StoreTest {
 protected:
  void Expect(int writers) {
    v1::SessionOptions options;
    options.set_expected_writers(writers);
    key_ = Create(wire::RandomName(), options);
  }
  v1::WriterStatus Start(const std::string& name, const std::string& rank = "",
                         const std::string& launch = "job") {
    now_ += absl::Milliseconds(10);
    return Must(
        store_->OpenWriter(key_, name, "i", false, {"node7", rank, absl::Seconds(25), launch}));
  }
  void Finish(const v1::WriterStatus& writer) {
    ASSERT_OK(store_->Commit(key_, writer, {.finish = true}));
  }
  server::WriterCensus Census() { return Must(store_->CountWriters(key_)); }

  SessionKey key_;
};

TEST_P(LeaseTest, ARestartedJobIsWaitedForRankByRank) {
  Expect(3);
  Finish(Start("first 0", "0"));
  Start("first 1", "1");
  ASSERT_OK(store_->AbandonWriter(key_, Start("first 2", "2").name()));
  now_ += absl::Seconds(5);
  Finish(Start("second 0", "0"));
  Finish(Start("second 1", "1"));
  EXPECT_EQ(Census().open.count, 1) << "the first of rank 1 may still be alive";
  now_ += absl::Seconds(25);
  EXPECT_EQ(Census().open.count, 0);
  EXPECT_EQ(Census().writers, 2);
  EXPECT_FALSE(Census().is_complete());
  Finish(Start("second 2", "2"));
  const server::WriterCensus census = Census();
  EXPECT_TRUE(census.is_complete());
  EXPECT_EQ(census.writers, 3);
  EXPECT_EQ(census.repeated, 1);
  ASSERT_EQ(census.lost.count, 1);
  EXPECT_EQ(census.lost.first[0].host(), "node7");
  EXPECT_TRUE(census.lost.first[0].lapsed() && census.lost.first[0].replaced());
}

TEST_P(LeaseTest, DeadWritersWithNoRankDoNotCountAsExpectedOnes) {
  Expect(2);
  Start("a");
  Start("b");
  now_ += absl::Seconds(26);
  Finish(Start("c"));
  EXPECT_FALSE(Census().is_complete());
  Finish(Start("d"));
  EXPECT_TRUE(Census().is_complete());
}

TEST_P(LeaseTest, ADeadWriterIsWaitedForUntilItsOwnRankReturns) {
  for (const int expected : {0, 2}) {
    Expect(expected);
    Finish(Start("first 0", "0"));
    Start("first 1", "1");
    now_ += absl::Seconds(26);
    Finish(Start("second 0", "0", "submitted anew"));
    EXPECT_TRUE(Census().open.first.at(0).lapsed());
    Finish(Start("second 1", "1", "submitted anew"));
    EXPECT_TRUE(Census().is_complete());
  }
}

TEST_P(LeaseTest, NothingStandsInForADeadWriterWithNoRankInASessionOfAnySize) {
  Expect(0);
  Start("dead");
  now_ += absl::Seconds(26);
  Finish(Start("other"));
  EXPECT_FALSE(Census().is_complete());
}

TEST_P(LeaseTest, TwoJobsRanksAreNotOne) {
  Expect(2);
  Finish(Start("a", "0", "one job"));
  Finish(Start("b", "0", "another"));
  EXPECT_TRUE(Census().is_complete());
}

TEST_P(LeaseTest, OnlyItsOwnInstanceRenewsAWriter) {
  Expect(2);
  Start("twin", "0");
  Finish(Start("other twin", "0"));
  now_ += absl::Seconds(26);
  ASSERT_OK(store_->RenewWriter(key_, "twin", "another"));
  EXPECT_EQ(Census().lost.count, 1);
  ASSERT_OK(store_->RenewWriter(key_, "twin", "i"));
  EXPECT_EQ(Census().open.count, 1);
  EXPECT_EQ(Census().writers, 2) << "both are alive, so neither was a restart";
}

TEST_P(LeaseTest, AWriterWithNoLeaseNeverLapses) {
  Expect(1);
  ASSERT_OK(store_->OpenWriter(key_, "old client", "i", false));
  now_ += absl::Hours(24);
  Finish(Start("new"));
  EXPECT_EQ(Census().open.count, 1);
}

INSTANTIATE_TEST_SUITE_P(Each, LeaseTest, ::testing::Values("sqlite", "postgresql"),
                         [](const auto& given) { return given.param; });

}  // namespace
}  // namespace quantd::testing
