#include <array>

#include "absl/strings/str_split.h"
#include "kernels/status.h"
#include "server/store/store.h"

namespace quantd::server {
namespace {

// Migration i takes the schema from version i to i + 1. Once released, a
// migration never changes. Times are milliseconds since 1970; BLOBs other than
// `entries.data` are protobuf messages.
constexpr std::array kMigrations = {R"sql(
  CREATE TABLE sessions (
    id INTEGER PRIMARY KEY,
    tenant TEXT NOT NULL,
    name TEXT NOT NULL,
    incarnation TEXT NOT NULL,
    options BLOB NOT NULL,
    created BIGINT NOT NULL,
    expires BIGINT NOT NULL,
    UNIQUE (tenant, name));
  CREATE TABLE writers (
    session BIGINT NOT NULL REFERENCES sessions ON DELETE CASCADE,
    name TEXT NOT NULL,
    instance TEXT NOT NULL,
    state BIGINT NOT NULL,
    epoch BIGINT NOT NULL,
    committed BIGINT NOT NULL,
    rejected BIGINT NOT NULL,
    rejections BLOB NOT NULL,
    PRIMARY KEY (session, name));
  CREATE TABLE entries (
    id INTEGER PRIMARY KEY,
    session BIGINT NOT NULL REFERENCES sessions ON DELETE CASCADE,
    name TEXT NOT NULL,
    revision BIGINT NOT NULL,
    header BLOB NOT NULL,
    data BLOB NOT NULL,
    UNIQUE (session, name));
  CREATE TABLE entry_names (
    session BIGINT NOT NULL,
    name TEXT NOT NULL,
    entry BIGINT NOT NULL REFERENCES entries ON DELETE CASCADE,
    PRIMARY KEY (session, name));
  CREATE INDEX entry_names_by_entry ON entry_names (entry);
  CREATE TABLE units (
    session BIGINT NOT NULL REFERENCES sessions ON DELETE CASCADE,
    name TEXT NOT NULL,
    message BLOB NOT NULL,
    PRIMARY KEY (session, name));
  CREATE TABLE reports (
    session BIGINT NOT NULL REFERENCES sessions ON DELETE CASCADE,
    name TEXT NOT NULL,
    message BLOB NOT NULL,
    PRIMARY KEY (session, name))
)sql"};

absl::Status Migrate(Transaction& sql) {
  RETURN_IF_ERROR(
      sql.Execute("CREATE TABLE IF NOT EXISTS quantd_schema (version BIGINT NOT NULL)"));
  ASSIGN_OR_RETURN(const auto rows, sql.Query("SELECT MAX(version) FROM quantd_schema", {}));
  const int64_t found = rows[0][0].integer;
  if (found < 0 || found > std::ssize(kMigrations)) {
    return Unready(
        "the store has schema version %d, but this quantd knows only up to %d; upgrade quantd, or "
        "use another store",
        found, kMigrations.size());
  }
  for (int64_t version = found; version < std::ssize(kMigrations); ++version) {
    for (const absl::string_view statement : absl::StrSplit(kMigrations[version], ';')) {
      RETURN_IF_ERROR(sql.Execute(statement));
    }
    RETURN_IF_ERROR(sql.Execute("INSERT INTO quantd_schema VALUES ($1)", {version + 1}));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Store>> Store::Open(std::unique_ptr<Database> database) {
  RETURN_IF_ERROR(database->Transact(Access::kWrite, Migrate));
  return std::unique_ptr<Store>(new Store(std::move(database)));
}

}  // namespace quantd::server
