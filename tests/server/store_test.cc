#include "server/store/store.h"

#include <thread>

#include "proto/statistics.h"
#include "proto/wire.h"
#include "tests/support/checks.h"

namespace quantd::testing {
namespace {

using server::Delta;
using server::SessionKey;
using server::Store;

class StoreTest : public ::testing::Test {
 protected:
  std::unique_ptr<server::Database> Connect() {
    return Must(server::OpenSqlite(folder_ / "store.db", [this] { return now_; }));
  }
  std::unique_ptr<Store> Open() { return Must(Store::Open(Connect())); }

  SessionKey Create(const std::string& name, const v1::SessionOptions& options = {},
                    const std::string& tenant = "") {
    return {tenant, name, Must(store_->CreateSession(tenant, name, options)).session.incarnation()};
  }

  // Batches up to `last`, which gave each of the layers one row.
  static Delta OneRow(int64_t last, const std::vector<std::string>& layers = {"a"},
                      int64_t width = 1) {
    Delta delta{.last = last};
    for (const std::string& layer : layers) {
      Statistics statistics = Statistics::Empty({.width = width});
      statistics.rows.assign(width, 1);
      statistics.min = statistics.max = std::vector<float>(width, 2);
      delta.parts[{1, layer}] = {Key(layer), {}, statistics};
    }
    return delta;
  }
  static v1::EntryKey Key(const std::string& layer) {
    return wire::MakeKey(layer, v1::EntryKey::ROLE_INPUT);
  }

  int64_t Rows(const SessionKey& key, const std::string& layer = "a") {
    const auto stored = Must(store_->ReadEntry(key, Key(layer), false));
    return stored ? wire::MaxRows(stored->entry.header()) : 0;
  }

  TempFolder folder_;
  absl::Time now_ = absl::FromUnixSeconds(1'800'000'000);
  std::unique_ptr<Store> store_ = Open();
};

TEST_F(StoreTest, CreatingIsIdempotentUnlessOptionsConflict) {
  v1::SessionOptions options;
  options.set_ragged(true);
  const SessionKey first = Create("s", options);
  EXPECT_EQ(Create("s").incarnation, first.incarnation);
  options.set_ragged(false);
  EXPECT_TRUE(Fails(store_->CreateSession("", "s", options), absl::StatusCode::kAlreadyExists,
                    {"ragged true, not false"}));
}

TEST_F(StoreTest, TenantsAndOddNamesStayApart) {
  const std::string name = "x'); DROP TABLE sessions; --";
  const SessionKey own = Create(name, {}, "one");
  EXPECT_OK(store_->GetSession(own));
  EXPECT_TRUE(Fails(store_->GetSession({"two", name, own.incarnation}), kNotFound, {}));
  EXPECT_TRUE(Must(store_->ListSessions("two", {})).items.empty());
}

TEST_F(StoreTest, TheTtlRunsFromTheLastUse) {
  const SessionKey key = Create("s");
  ASSERT_OK(store_->Commit(key, Must(store_->OpenWriter(key, "w", "i", false)), OneRow(1)));
  for (int week = 0; week < 3; ++week) {
    now_ += absl::Hours(7 * 24) - absl::Seconds(1);
    EXPECT_EQ(Rows(key), 1);
  }
  now_ += absl::Hours(7 * 24 + 1);
  EXPECT_TRUE(Fails(store_->GetSession(key), kNotFound, {"\"s\"", "expired"}));
  EXPECT_TRUE(Must(store_->ListSessions("", {})).items.empty());
  EXPECT_EQ(Must(store_->DeleteExpiredSessions()), 1);
  EXPECT_EQ(Rows(Create("s")), 0);
}

TEST_F(StoreTest, AnOldHandleCannotWriteIntoANewSessionOfTheSameName) {
  const SessionKey old = Create("s");
  const v1::WriterStatus writer = Must(store_->OpenWriter(old, "w", "i", false));
  ASSERT_OK(store_->DeleteSession(old));
  const SessionKey fresh = Create("s");
  ASSERT_OK(store_->OpenWriter(fresh, "w", "i", false));
  EXPECT_TRUE(
      Fails(store_->Commit(old, writer, OneRow(1)), kNotFound, {"another now has its name"}));
  EXPECT_EQ(Rows(fresh), 0);
}

TEST_F(StoreTest, OnlyTheNewestStreamCommitsAndOnlyOnce) {
  const SessionKey key = Create("s");
  const v1::WriterStatus older = Must(store_->OpenWriter(key, "w", "i", false));
  const v1::WriterStatus newer = Must(store_->OpenWriter(key, "w", "i", true));
  EXPECT_TRUE(Fails(store_->Commit(key, older, OneRow(1)), absl::StatusCode::kAborted, {"\"w\""}));
  EXPECT_OK(store_->Commit(key, newer, OneRow(1)));
  EXPECT_TRUE(Fails(store_->Commit(key, newer, OneRow(1)), absl::StatusCode::kAborted, {}));
  EXPECT_EQ(Rows(key), 1);
  EXPECT_EQ(Must(store_->OpenWriter(key, "w", "other", false)).committed(), 1);
  EXPECT_TRUE(
      Fails(store_->OpenWriter(key, "w", "i", true), absl::StatusCode::kAborted, {"taken over"}));
}

TEST_F(StoreTest, ACommitThatFailsHalfWayChangesNothing) {
  const SessionKey key = Create("s");
  v1::WriterStatus writer = Must(store_->OpenWriter(key, "w", "i", false));
  const auto execute = [&](const char* statement) {
    return Connect()->Transact(server::Access::kWrite,
                               [&](server::Transaction& sql) { return sql.Execute(statement); });
  };
  ASSERT_OK(execute(
      "CREATE TRIGGER fault BEFORE UPDATE ON writers BEGIN SELECT RAISE(FAIL, 'fault'); END"));
  EXPECT_FALSE(store_->Commit(key, writer, OneRow(1)).ok());
  EXPECT_EQ(Rows(key), 0);
  ASSERT_OK(execute("DROP TRIGGER fault"));
  EXPECT_OK(store_->Commit(key, writer, OneRow(1)));
  EXPECT_EQ(Rows(key), 1);
}

TEST_F(StoreTest, ConnectionsThatShareAFileLoseNoCommit) {
  const SessionKey key = Create("s");
  {
    std::vector<std::jthread> ranks;
    for (const char* name : {"0", "1", "2", "3"}) {
      ranks.emplace_back([&, name] {
        const auto own = Open();
        v1::WriterStatus writer = Must(own->OpenWriter(key, name, "i", false));
        for (int batch = 1; batch <= 10; ++batch)
          writer = Must(own->Commit(key, writer, OneRow(batch)));
      });
    }
  }
  EXPECT_EQ(Rows(key), 40);
}

TEST_F(StoreTest, RegistrationFixesShapeAndAliases) {
  const SessionKey key = Create("s");
  const auto verdicts = Must(store_->Register(key, {{Key("q"), {"k"}, {.width = 1}},
                                                    {Key("k"), {"v"}, {.width = 2}},
                                                    {Key("z"), {}, {.width = 1}},
                                                    {Key("z"), {"q"}, {.width = 1}}}));
  EXPECT_OK(verdicts[0]);
  EXPECT_TRUE(Fails(verdicts[1], kInvalid, {"width 2", "had 1"}));
  EXPECT_TRUE(Fails(verdicts[3], kInvalid, {"\"q\" has statistics of its own"}));
  ASSERT_OK(
      store_->Commit(key, Must(store_->OpenWriter(key, "w", "i", false)), OneRow(2, {"q", "k"})));
  EXPECT_EQ(Rows(key, "k"), 2);
  EXPECT_EQ(Rows(key, "v"), 0);
  ASSERT_OK(store_->DeleteEntries(key, {Key("k")}));
  EXPECT_EQ(Rows(key, "q"), 0);
}

TEST_F(StoreTest, ListsComeInPages) {
  const SessionKey key = Create("s");
  ASSERT_OK(store_->Commit(key, Must(store_->OpenWriter(key, "w", "i", false)),
                           OneRow(5, {"e", "d", "c", "b", "a"})));
  std::vector<std::string> pages;
  server::PageRequest request{.size = 2};
  do {
    const auto page = Must(store_->ListEntries(key, request));
    pages.emplace_back();
    for (const v1::Entry& entry : page.items) pages.back() += entry.key().layer();
    request.after = page.next;
  } while (!request.after.empty());
  EXPECT_THAT(pages, ::testing::ElementsAre("ab", "cd", "e"));
}

TEST_F(StoreTest, ANewerSchemaOrAnotherKindOfFileIsRefused) {
  ASSERT_OK(Connect()->Transact(server::Access::kWrite, [](server::Transaction& sql) {
    return sql.Execute("INSERT INTO quantd_schema VALUES (99)");
  }));
  EXPECT_TRUE(Fails(Store::Open(Connect()), kUnready, {"version 99", "upgrade"}));
  EXPECT_TRUE(Fails(server::OpenSqlite(folder_.Write("notes", std::string(200, 'x'))),
                    absl::StatusCode::kDataLoss, {"notes"}));
  EXPECT_EQ(server::OpenDatabase("mysql://user:secret@host").status().message().find("secret"),
            std::string::npos);
}

}  // namespace
}  // namespace quantd::testing
