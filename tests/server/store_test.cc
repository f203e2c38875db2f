// The store's contract, on each database.
#include "tests/server/store_test.h"

#include <fstream>
#include <sstream>

#include "absl/strings/str_split.h"
#include "proto/bounds.h"

namespace quantd::testing {
namespace {

TEST_P(StoreTest, CreatingIsIdempotentUnlessOptionsConflict) {
  v1::SessionOptions options;
  options.set_ragged(true);
  const SessionKey first = Create("s", options);
  EXPECT_EQ(Create("s").incarnation, first.incarnation);
  options.set_ragged(false);
  EXPECT_TRUE(Fails(store_->CreateSession({}, "s", options), absl::StatusCode::kAlreadyExists,
                    {"ragged true, not false"}));
}

TEST_P(StoreTest, ADeletedSessionLeavesNoRowsAndGivesItsSpaceBack) {
  const SessionKey other = Create("other");
  ASSERT_OK(store_->Commit(other, Must(store_->OpenWriter(other, "w", "i", false)), OneRow(1)));
  const SessionKey key = Create("s");
  std::vector<std::string> layers(600);
  for (size_t i = 0; i < layers.size(); ++i) layers[i] = std::to_string(i);
  Delta delta = OneRow(1, layers);
  layers.resize(40);
  for (auto& [name, part] : OneRow(1, layers, 30'000).parts) delta.parts[name] = part;
  ASSERT_OK(store_->Commit(key, Must(store_->OpenWriter(key, "w", "i", false)), delta));
  EXPECT_TRUE(IsPostgres() || std::filesystem::file_size(place_) > 10'000'000);
  ASSERT_OK(store_->DeleteSession(key));
  for (const char* table : {"sessions", "writers", "entries", "entry_names", "pieces"})
    EXPECT_EQ(Count(table), 1) << table;
  EXPECT_EQ(Rows(other), 1);
  EXPECT_TRUE(IsPostgres() || std::filesystem::file_size(place_) < 2'000'000);
}

TEST_P(StoreTest, WhatWasDeletedCountsForNoQuota) {
  const server::Tenant tenant{"t", /*max_sessions=*/2, /*max_statistics_bytes=*/100};
  for (int round = 0; round < 5; ++round) {
    const SessionKey key = Create("s", {}, tenant);
    EXPECT_OK(store_->Register(key, {{Key("a"), {}, {.width = 10}}}).status());
    ASSERT_OK(store_->DeleteSession(key));
  }
}

TEST_P(StoreTest, TenantsAndOddNamesStayApart) {
  const std::string name = "x'); DROP TABLE sessions; --";
  const SessionKey own = Create(name, {}, {"one"});
  EXPECT_OK(store_->GetSession(own));
  EXPECT_TRUE(Fails(store_->GetSession({{"two"}, name, own.incarnation}), kNotFound, {}));
  EXPECT_TRUE(Must(store_->ListSessions("two", {})).items.empty());
}

TEST_P(StoreTest, TheTtlRunsFromTheLastUse) {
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

TEST_P(StoreTest, AnOldHandleCannotWriteIntoANewSessionOfTheSameName) {
  const SessionKey old = Create("s");
  const v1::WriterStatus writer = Must(store_->OpenWriter(old, "w", "i", false));
  ASSERT_OK(store_->DeleteSession(old));
  const SessionKey fresh = Create("s");
  ASSERT_OK(store_->OpenWriter(fresh, "w", "i", false));
  EXPECT_TRUE(
      Fails(store_->Commit(old, writer, OneRow(1)), kNotFound, {"another now has its name"}));
  EXPECT_EQ(Rows(fresh), 0);
}

TEST_P(StoreTest, OnlyTheNewestStreamCommitsAndOnlyOnce) {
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

TEST_P(StoreTest, ACommitThatFailsHalfWayChangesNothing) {
  const SessionKey key = Create("s");
  v1::WriterStatus writer = Must(store_->OpenWriter(key, "w", "i", false));
  ASSERT_OK(Execute({IsPostgres() ? "ALTER TABLE writers ADD CONSTRAINT fault CHECK (committed = 0)"
                                  : "CREATE TRIGGER fault BEFORE UPDATE ON writers BEGIN SELECT "
                                    "RAISE(FAIL, 'fault'); END"}));
  EXPECT_FALSE(store_->Commit(key, writer, OneRow(1)).ok());
  EXPECT_EQ(Rows(key), 0);
  ASSERT_OK(
      Execute({IsPostgres() ? "ALTER TABLE writers DROP CONSTRAINT fault" : "DROP TRIGGER fault"}));
  EXPECT_OK(store_->Commit(key, writer, OneRow(1)));
  EXPECT_EQ(Rows(key), 1);
}

TEST_P(StoreTest, ReplicasThatStartTogetherLoseNoCommit) {
  place_ = NewDatabase();
  std::atomic<int> created = 0;
  Together(8, [&](int rank) {
    const auto own = Open();
    created += Must(own->CreateSession({}, "s", {})).is_new ? 1 : 0;
    const SessionKey key{.name = "s"};
    v1::WriterStatus writer = Must(own->OpenWriter(key, std::to_string(rank), "i", false));
    for (int batch = 1; batch <= 10; ++batch) {
      // Half of the ranks know the shared input by its other name.
      Delta delta = OneRow(batch, {"a", "b", rank % 2 == 0 ? "q" : "k"});
      delta.parts.rbegin()->second.aliases = {rank % 2 == 0 ? "k" : "q"};
      writer = Must(own->Commit(key, writer, delta));
    }
  });
  store_ = Open();
  EXPECT_EQ(created, 1);
  for (const char* layer : {"a", "b", "q", "k"}) EXPECT_EQ(Rows({.name = "s"}, layer), 80) << layer;
}

TEST_P(StoreTest, WritersThatCommitTogetherEachGetTheirOwnAnswer) {
  const SessionKey key = Create("s");
  std::vector<v1::WriterStatus> writers(60);
  for (int i = 0; i < 60; ++i) {
    writers[i] = Must(store_->OpenWriter(key, std::to_string(i), "i", false));
    if (i % 10 == 0) Must(store_->AbandonWriter(key, writers[i].name()));
  }
  Together(60, [&](int i) {
    const auto result =
        store_->Commit(key, writers[i], OneRow(i + 1, {"a", std::to_string(i % 2)}));
    if (i % 10 == 0) {
      EXPECT_TRUE(Fails(result, kUnready, {"abandoned"}));
    } else {
      EXPECT_EQ(Must(result).committed(), i + 1);
    }
  });
  EXPECT_EQ(Rows(key), 54);
  EXPECT_EQ(Rows(key, "0"), 24);
}

TEST_P(StoreTest, ReplicasWidenARaggedSessionTogether) {
  v1::SessionOptions ragged;
  ragged.set_ragged(true);
  const SessionKey key = Create("s", ragged);
  const std::vector<std::string> layers = {"d", "a", "c", "b"};
  for (const std::string& layer : layers)
    Must(store_->Register(key, {{Key(layer), {}, {.width = 1}}}));
  Together(6, [&](int rank) {
    const auto own = Open();
    v1::WriterStatus writer = Must(own->OpenWriter(key, std::to_string(rank), "i", false));
    for (int batch = 1; batch <= 5; ++batch)
      writer = Must(own->Commit(key, writer, OneRow(batch, layers, 10 * batch + rank)));
  });
  EXPECT_EQ(Rows(key, "d"), 30);
  EXPECT_EQ(Must(store_->ReadEntry(key, Key("d"), false)).value().entry.header().width(), 55);
}

TEST_P(StoreTest, OfStreamsThatRaceOneCommits) {
  const SessionKey key = Create("s");
  std::vector<v1::WriterStatus> streams(8);
  Together(8, [&](int i) { streams[i] = Must(store_->OpenWriter(key, "w", "i", false)); });
  std::atomic<int> committed = 0;
  Together(
      16, [&](int i) { committed += store_->Commit(key, streams[i / 2], OneRow(1)).ok() ? 1 : 0; });
  EXPECT_EQ(committed, 1);
  EXPECT_EQ(Rows(key), 1);
}

TEST_P(StoreTest, QuotasHoldWhenCallersRace) {
  const server::Tenant tenant{"t", /*max_sessions=*/3, /*max_statistics_bytes=*/200};
  Create("of another", {}, {"u"});
  Together(8, [&](int i) { store_->CreateSession(tenant, std::to_string(i), {}).IgnoreError(); });
  const std::vector<v1::Session> sessions = Must(store_->ListSessions("t", {})).items;
  ASSERT_EQ(sessions.size(), 3);
  EXPECT_TRUE(Fails(store_->CreateSession(tenant, "more", {}), absl::StatusCode::kResourceExhausted,
                    {"\"t\"", "4 sessions", "quota is 3"}));
  EXPECT_OK(store_->CreateSession(tenant, sessions[0].name(), {}));

  std::atomic<int> registered = 0;
  Together(9, [&](int i) {
    const SessionKey key{tenant, sessions[i % 3].name()};
    registered += store_->Register(key, {{Key(std::to_string(i)), {}, {.width = 10}}}).ok() ? 1 : 0;
  });
  EXPECT_EQ(registered, 2) << "each takes 80 bytes";

  now_ += absl::Hours(8 * 24);
  v1::SessionOptions ragged;
  ragged.set_ragged(true);
  const SessionKey key = Create("later", ragged, tenant);
  const v1::WriterStatus writer = Must(store_->OpenWriter(key, "w", "i", false));
  const v1::WriterStatus next = Must(store_->Commit(key, writer, OneRow(1, {"a"}, 25)));
  EXPECT_TRUE(Fails(store_->Commit(key, next, OneRow(2, {"a"}, 26)),
                    absl::StatusCode::kResourceExhausted, {"208 bytes"}));
  EXPECT_EQ(Rows(key), 1);
}

TEST_P(StoreTest, DatabasesOfEverySchemaOpenWhole) {
  int opened = 0;
  for (const auto& file : std::filesystem::directory_iterator("tests/fixtures")) {
    if (!file.path().string().ends_with(GetParam() + ".sql")) continue;
    SCOPED_TRACE(file.path());
    place_ = NewDatabase();
    std::stringstream dump;
    dump << std::ifstream(file.path()).rdbuf();
    ASSERT_OK(Execute(absl::StrSplit(dump.str(), ";\n", absl::SkipWhitespace())));
    store_ = Open();
    ++opened;

    const SessionKey key{.name = "stored"};
    const auto stored = Must(store_->ReadEntry(key, Key("k"), true)).value();
    const Statistics statistics =
        Must(wire::ReadStatistics(stored.entry.header(), wire::AsBytes(stored.data)));
    EXPECT_THAT(statistics.min, ::testing::ElementsAre(0, -2));
    EXPECT_THAT(statistics.sum_squares, ::testing::ElementsAre(10, 20.25));
    EXPECT_EQ(Must(store_->CountWriters(key)).rejections.at(0).layer(), "q");
    EXPECT_EQ(Must(store_->ListUnits(key, {})).items.at(0).consumers_size(), 2);
    EXPECT_EQ(Must(store_->ListReports(key, {})).items.at(1).rows_observed(), 3);

    if (file.path().filename() > "store-3") {
      const auto gram =
          Must(store_->ReadEntry(key, wire::MakeKey("q", v1::EntryKey::ROLE_GRAM), true)).value();
      EXPECT_THAT(Must(wire::ReadStatistics(gram.entry.header(), wire::AsBytes(gram.data))).gram,
                  ::testing::ElementsAre(10, -0.5, 20.25));
      ASSERT_OK(store_->DeleteEntries(key, {gram.entry.key()}));
    }

    if (file.path().filename() > "store-4") {
      const SessionKey wide{{"modest"}, "wide"};
      const auto entry = Must(store_->ReadEntry(wide, Key("a"), true)).value();
      const Statistics ranges =
          Must(wire::ReadStatistics(entry.entry.header(), wire::AsBytes(entry.data)));
      EXPECT_EQ(std::tuple(ranges.rows[0], ranges.max[4], ranges.max[5], ranges.min[1023]),
                std::tuple(2, 1, 7, -3));
      const v1::Bounds bounds = Must(store_->ReadBounds(wide, std::array{Key("a")}))[0];
      EXPECT_EQ(wire::PointsBeyond(ranges, bounds.data()).value().size(), 2 * wire::kPointBytes);
    }

    // It takes more, and what it held counts towards a quota.
    Delta more = OneRow(1, {"new"});
    more.parts[{1, "q"}] = {Key("q"), {}, statistics};
    const v1::WriterStatus writer = Must(store_->OpenWriter(key, "w", "i", false));
    EXPECT_TRUE(Fails(store_->Commit({{.max_statistics_bytes = 0}, "stored"}, writer, more),
                      absl::StatusCode::kResourceExhausted, {"56 bytes"}));
    EXPECT_OK(store_->Commit(key, writer, more));
    EXPECT_EQ(Rows(key, "k"), 6);
  }
  EXPECT_GT(opened, 0);
}

TEST_P(StoreTest, RegistrationFixesShapeAndAliases) {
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

TEST_P(StoreTest, ListsComeInPages) {
  const SessionKey key = Create("s");
  ASSERT_OK(store_->Commit(key, Must(store_->OpenWriter(key, "w", "i", false)),
                           OneRow(5, {"é", "d", "c", "a", "B"})));
  std::vector<std::string> pages;
  server::PageRequest request{.size = 2};
  do {
    const auto page = Must(store_->ListEntries(key, request));
    pages.emplace_back();
    for (const v1::Entry& entry : page.items) pages.back() += entry.key().layer();
    request.after = page.next;
  } while (!request.after.empty());
  EXPECT_THAT(pages, ::testing::ElementsAre("Ba", "cd", "é"));
}

TEST_P(StoreTest, ANewerSchemaIsRefused) {
  ASSERT_OK(Execute({"INSERT INTO quantd_schema VALUES (99)"}));
  EXPECT_TRUE(Fails(Store::Open(Connect()), kUnready, {"version 99", "upgrade"}));
  EXPECT_TRUE(Fails(store_->Check(), kUnready, {"version 99"})) << "it was opened before";
}

INSTANTIATE_TEST_SUITE_P(Each, StoreTest, ::testing::Values("sqlite", "postgresql"),
                         [](const auto& given) { return given.param; });

TEST(DatabaseTest, PostgresIsAnErrorWhileDownAndServesOnceBack) {
  PostgresServer& postgres = PostgresServer::Shared();
  const auto store = Must(Store::Open(Must(server::OpenDatabase(postgres.NewDatabase()))));
  const v1::Session session = Must(store->CreateSession({}, "s", {})).session;
  EXPECT_NEAR(session.create_time().seconds(), absl::ToUnixSeconds(absl::Now()), 600);
  postgres.Stop();
  postgres.Start();
  EXPECT_OK(store->GetSession({.name = "s"})) << "a connection that died while idle is replaced";
  postgres.Stop();
  EXPECT_TRUE(
      Fails(store->GetSession({.name = "s"}), absl::StatusCode::kUnavailable, {"PostgreSQL"}));
  EXPECT_FALSE(store->Check().ok());
  postgres.Start();
  EXPECT_OK(store->Check());
  EXPECT_OK(store->GetSession({.name = "s"}));
}

TEST(DatabaseTest, PostgresFailsItsCheckWhileItCanOnlyRead) {
  const std::string url = PostgresServer::Shared().NewDatabase();
  const auto store = Must(Store::Open(Must(server::OpenDatabase(url))));
  EXPECT_OK(store->Check());
  const auto set = [&](const char* value) {
    const std::string command =
        std::string("ALTER SYSTEM SET default_transaction_read_only = ") + value;
    const TempFolder folder;
    Process({"psql", url, "-c", "SET default_transaction_read_only = off", "-c", command, "-c",
             "SELECT pg_reload_conf()"},
            folder / "log")
        .Stop(0);
  };
  set("on");
  EXPECT_TRUE(Eventually([&] { return !store->Check().ok(); }));
  set("off");
  EXPECT_TRUE(Eventually([&] { return store->Check().ok(); }));
}

TEST(DatabaseTest, OtherFilesAndUrlsAreRefusedWithoutShowingAPassword) {
  const TempFolder folder;
  EXPECT_TRUE(Fails(server::OpenSqlite(folder.Write("notes", std::string(200, 'x'))),
                    absl::StatusCode::kDataLoss, {"notes"}));
  const std::string nowhere = "/db?host=" + folder / "";
  for (const std::string start :
       {"mysql://user:secret@", "password=secret ", "postgresql://user:secret@",
        "postgresql://user:secret%@", "postgres://user:a@secret@", "postgres://user:secret/a@"}) {
    const absl::Status status = server::OpenDatabase(start + nowhere).status();
    EXPECT_FALSE(status.ok());
    EXPECT_THAT(std::string(status.message()), ::testing::Not(::testing::HasSubstr("secret")));
  }
}

}  // namespace
}  // namespace quantd::testing
