// The store on each database, with a clock that tests move.
#pragma once

#include <csignal>
#include <latch>
#include <thread>

#include "proto/statistics.h"
#include "proto/wire.h"
#include "server/store/store.h"
#include "tests/support/checks.h"
#include "tests/support/process.h"

namespace quantd::testing {

using server::Delta;
using server::SessionKey;
using server::Store;

// One for all the tests, which each get a database in it.
class PostgresServer {
 public:
  static PostgresServer& Shared() {
    static PostgresServer shared;
    return shared;
  }
  ~PostgresServer() { Stop(); }

  void Start() {
    process_.emplace(std::vector<std::string>{"tests/support/postgres", folder_ / "", "-F"},
                     folder_ / "log");
    if (!Eventually([&] { return server::OpenPostgres(Url("postgres"), 1).ok(); }))
      throw std::runtime_error("PostgreSQL did not start");
  }
  void Stop() { process_->Stop(SIGINT); }

  std::string NewDatabase() {
    const std::string name = "test" + std::to_string(++databases_);
    Process({"createdb", "--host", folder_ / "", "--username", "postgres", name},
            folder_ / "createdb")
        .Stop(0);
    return Url(name);
  }

 private:
  PostgresServer() { Start(); }
  std::string Url(const std::string& name) const {
    return "postgresql://postgres@/" + name + "?host=" + folder_ / "";
  }

  TempFolder folder_;
  std::optional<Process> process_;
  int databases_ = 0;
};

// Runs `body(i)` for each i on a thread of its own, all starting together.
inline void Together(int count, const std::function<void(int)>& body) {
  std::latch start(count);
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int i = 0; i < count; ++i) {
    threads.emplace_back([&, i] {
      start.arrive_and_wait();
      body(i);
    });
  }
}

class StoreTest : public ::testing::TestWithParam<std::string> {
 protected:
  static bool IsPostgres() { return GetParam() == "postgresql"; }
  std::string NewDatabase() {
    return IsPostgres() ? PostgresServer::Shared().NewDatabase() : folder_ / wire::RandomName();
  }
  std::unique_ptr<server::Database> Connect() {
    const auto clock = [this] { return now_; };
    return Must(IsPostgres() ? server::OpenPostgres(place_, 4, clock)
                             : server::OpenSqlite(place_, clock));
  }
  absl::Status Execute(const std::vector<std::string>& statements) {
    return Connect()->Transact(server::Access::kWrite, [&](server::Transaction& sql) {
      for (const std::string& statement : statements) RETURN_IF_ERROR(sql.Execute(statement));
      return absl::OkStatus();
    });
  }
  int64_t Count(const std::string& rows) {
    int64_t count = -1;
    EXPECT_OK(Connect()->Transact(server::Access::kRead, [&](server::Transaction& sql) {
      count = Must(sql.Query("SELECT COUNT(*) FROM " + rows, {}))[0][0].integer;
      return absl::OkStatus();
    }));
    return count;
  }
  std::unique_ptr<Store> Open() { return Must(Store::Open(Connect())); }

  SessionKey Create(const std::string& name, const v1::SessionOptions& options = {},
                    const server::Tenant& tenant = {}) {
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
  std::string place_ = NewDatabase();
  std::unique_ptr<Store> store_ = Open();
};

}  // namespace quantd::testing
