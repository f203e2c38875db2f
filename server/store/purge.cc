// A session is deleted in two steps: it is retired at once, and its rows then go a few at a time.
// So a large one neither holds others up, nor needs the disk that it is meant to free.
#include "absl/strings/str_cat.h"
#include "server/store/tables.h"

namespace quantd::server {
namespace {

// Whose retired sessions are. No real tenant can have this name.
constexpr const char* kRetired = "/";

struct Table {
  const char* name;
  const char* key;
  const char* rows;  // Selects the keys of a session's ($1).
  int64_t step;
};
constexpr Table kTables[] = {
    {"pieces", "entry, kind, number",
     "p.entry, p.kind, p.number FROM pieces p JOIN entries e ON e.id = p.entry WHERE e.session = "
     "$1 "
     "AND e.bytes > 65536",
     32},
    {"entries", "id", "id FROM entries WHERE session = $1", 512},
    {"units", "session, name", "session, name FROM units WHERE session = $1", 512},
    {"reports", "session, name", "session, name FROM reports WHERE session = $1", 512},
    {"writers", "session, name", "session, name FROM writers WHERE session = $1", 512},
};

// Goes on from `table`, and leaves that at the one that may have more.
absl::Status PurgeSome(Transaction& sql, int64_t session, const Table*& table) {
  // SQLite may have given the id to a new session, if another process was purging this one too.
  ASSIGN_OR_RETURN(
      const auto retired,
      sql.Query("SELECT id FROM sessions WHERE id = $1 AND tenant = $2", {session, kRetired}));
  if (retired.empty()) {
    table = std::end(kTables);
    return absl::OkStatus();
  }
  for (; table != std::end(kTables); ++table) {
    ASSIGN_OR_RETURN(const auto deleted,
                     sql.Query(absl::StrCat("DELETE FROM ", table->name, " WHERE (", table->key,
                                            ") IN (SELECT ", table->rows, " LIMIT $2) RETURNING 1"),
                               {session, table->step}));
    if (std::ssize(deleted) == table->step) return absl::OkStatus();
  }
  RETURN_IF_ERROR(sql.Execute("DELETE FROM tallies WHERE session = $1", {session}));
  return sql.Execute("DELETE FROM sessions WHERE id = $1", {session});
}

absl::Status Purge(Database& database, int64_t session) {
  for (const Table* table = kTables; table != std::end(kTables);) {
    RETURN_IF_ERROR(Caller::Current().CheckWaiting());
    const Table* const first = table;
    RETURN_IF_ERROR(database.Transact(
        Access::kWrite, [&](Transaction& sql) { return PurgeSome(sql, session, table = first); }));
  }
  return database.Shrink();
}

}  // namespace

absl::StatusOr<std::vector<Row>> RetireSessions(Transaction& sql, absl::string_view condition,
                                                absl::Span<const Parameter> parameters) {
  return sql.Query(absl::StrCat("UPDATE sessions SET tenant = '", kRetired,
                                "', name = incarnation, expires = 0 WHERE tenant <> '", kRetired,
                                "' AND ", condition, " RETURNING id"),
                   parameters);
}

absl::Status Store::DeleteSession(const SessionKey& key) {
  int64_t id = 0;
  const auto retire = [&](SessionScope& scope) {
    id = scope.id;
    return RetireSessions(scope.sql, "id = $1", {id}).status();
  };
  RETURN_IF_ERROR(InSession(*database_, key, Access::kWrite, retire, LockMode::kExclusive));
  Purge(*database_, id).IgnoreError();  // It is gone already, and expiry frees what is left.
  return absl::OkStatus();
}

absl::StatusOr<int64_t> Store::DeleteExpiredSessions() {
  int64_t count = 0;
  std::vector<Row> retired;
  RETURN_IF_ERROR(database_->Transact(Access::kWrite, [&](Transaction& sql) {
    ASSIGN_OR_RETURN(const auto expired,
                     RetireSessions(sql, "expires <= $1", {absl::ToUnixMillis(sql.Now())}));
    count = std::ssize(expired);
    ASSIGN_OR_RETURN(retired, sql.Query("SELECT id FROM sessions WHERE tenant = $1", {kRetired}));
    return absl::OkStatus();
  }));
  for (const Row& row : retired) RETURN_IF_ERROR(Purge(*database_, row[0].integer));
  return count;
}

}  // namespace quantd::server
