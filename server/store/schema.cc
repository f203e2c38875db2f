#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "kernels/base/status.h"
#include "server/store/entry_row.h"
#include "server/store/pieces.h"

namespace quantd::server {
namespace {

// Migration i takes the schema from version i to i + 1. Once released, a
// migration never changes. Times are milliseconds since 1970; blobs other than
// `data` are protobuf messages. That holds floats, which PostgreSQL is told not to try
// to compress. `entries.bytes` is what an entry's will take, its pieces' included.
constexpr std::array kMigrations = {R"sql(
  CREATE TABLE sessions (
    id {id} PRIMARY KEY,
    tenant {text} NOT NULL,
    name {text} NOT NULL,
    incarnation {text} NOT NULL,
    options {blob} NOT NULL,
    created BIGINT NOT NULL,
    expires BIGINT NOT NULL,
    UNIQUE (tenant, name));
  CREATE TABLE writers (
    session BIGINT NOT NULL REFERENCES sessions ON DELETE CASCADE,
    name {text} NOT NULL,
    instance {text} NOT NULL,
    state BIGINT NOT NULL,
    epoch BIGINT NOT NULL,
    committed BIGINT NOT NULL,
    rejected BIGINT NOT NULL,
    rejections {blob} NOT NULL,
    PRIMARY KEY (session, name));
  CREATE TABLE entries (
    id {id} PRIMARY KEY,
    session BIGINT NOT NULL REFERENCES sessions ON DELETE CASCADE,
    name {text} NOT NULL,
    revision BIGINT NOT NULL,
    header {blob} NOT NULL,
    data {blob} NOT NULL,
    UNIQUE (session, name));
  CREATE TABLE entry_names (
    session BIGINT NOT NULL,
    name {text} NOT NULL,
    entry BIGINT NOT NULL REFERENCES entries ON DELETE CASCADE,
    PRIMARY KEY (session, name));
  CREATE INDEX entry_names_by_entry ON entry_names (entry);
  CREATE TABLE units (
    session BIGINT NOT NULL REFERENCES sessions ON DELETE CASCADE,
    name {text} NOT NULL,
    message {blob} NOT NULL,
    PRIMARY KEY (session, name));
  CREATE TABLE reports (
    session BIGINT NOT NULL REFERENCES sessions ON DELETE CASCADE,
    name {text} NOT NULL,
    message {blob} NOT NULL,
    PRIMARY KEY (session, name))
)sql",
                                    R"sql(
  ALTER TABLE entries ADD COLUMN bytes BIGINT NOT NULL DEFAULT 0;
  UPDATE entries SET bytes = length(data);
  {postgresql} ALTER TABLE entries ALTER COLUMN data SET STORAGE EXTERNAL
)sql",
                                    R"sql(
  CREATE TABLE gram_pieces (
    entry BIGINT NOT NULL REFERENCES entries ON DELETE CASCADE,
    number BIGINT NOT NULL,
    data {blob} NOT NULL,
    PRIMARY KEY (entry, number));
  {postgresql} ALTER TABLE gram_pieces ALTER COLUMN data SET STORAGE EXTERNAL
)sql",
                                    R"sql(
  CREATE TABLE pieces (
    entry BIGINT NOT NULL REFERENCES entries ON DELETE CASCADE,
    kind BIGINT NOT NULL,
    number BIGINT NOT NULL,
    checksum BIGINT NOT NULL,
    data {blob} NOT NULL,
    PRIMARY KEY (entry, kind, number));
  {postgresql} ALTER TABLE pieces ALTER COLUMN data SET STORAGE EXTERNAL;
  ALTER TABLE entries ADD COLUMN origin BIGINT NOT NULL DEFAULT 0;
  ALTER TABLE entries ADD COLUMN point_pieces BIGINT NOT NULL DEFAULT 0;
  ALTER TABLE entries ADD COLUMN point_bytes BIGINT NOT NULL DEFAULT 0;
  ALTER TABLE entries ADD COLUMN checksum BIGINT NOT NULL DEFAULT 0;
  {move values to pieces};
  ALTER TABLE entries DROP COLUMN data;
  DROP TABLE gram_pieces;
  ALTER TABLE writers ADD COLUMN host {text} NOT NULL DEFAULT '';
  ALTER TABLE writers ADD COLUMN job_rank {text} NOT NULL DEFAULT '';
  ALTER TABLE writers ADD COLUMN launch {text} NOT NULL DEFAULT '';
  ALTER TABLE writers ADD COLUMN lease BIGINT NOT NULL DEFAULT 0;
  ALTER TABLE writers ADD COLUMN started BIGINT NOT NULL DEFAULT 0;
  ALTER TABLE writers ADD COLUMN active BIGINT NOT NULL DEFAULT 0;
  ALTER TABLE writers ADD COLUMN replaced BIGINT NOT NULL DEFAULT 0;
  CREATE INDEX writers_by_rank ON writers (session, job_rank);
  CREATE INDEX writers_by_state ON writers (session, state);
  CREATE TABLE tallies (
    session BIGINT NOT NULL,
    name {text} NOT NULL,
    total BIGINT NOT NULL,
    PRIMARY KEY (session, name))
)sql"};

// SQL cannot take the checksums. Each value is freed as it moves, for the next to take its space.
absl::Status MoveValuesToPieces(Transaction& sql) {
  for (int64_t id = 0;;) {
    ASSIGN_OR_RETURN(const auto rows,
                     sql.Query("SELECT id, name, revision, header, data FROM entries "
                               "WHERE id > $1 ORDER BY id LIMIT 1",
                               {id}));
    if (rows.empty()) return absl::OkStatus();
    const Row& row = rows[0];
    id = row[0].integer;
    const int64_t revision = row[2].integer;
    RETURN_IF_ERROR(sql.Execute(
        "UPDATE entries SET data = $1, origin = revision, checksum = $2 WHERE id = $3",
        {Blob{}, EntryChecksum(row[1].bytes, revision, row[3].bytes, revision, 0), id}));
    if (revision != 0) RETURN_IF_ERROR(WritePiece(sql, {id, PieceKind::kArrays}, row[4].bytes));
    ASSIGN_OR_RETURN(const auto numbers,
                     sql.Query("SELECT number FROM gram_pieces WHERE entry = $1", {id}));
    for (const Row& each : numbers) {
      const int64_t number = each[0].integer;
      ASSIGN_OR_RETURN(const auto piece,
                       sql.Query("DELETE FROM gram_pieces WHERE entry = $1 AND number = $2 "
                                 "RETURNING data",
                                 {id, number}));
      RETURN_IF_ERROR(WritePiece(sql, {id, PieceKind::kGram, number}, piece[0][0].bytes));
    }
  }
}

// A statement may start with the one {dialect} that it is for.
absl::Status Apply(absl::string_view statement, Transaction& sql) {
  const Dialect& dialect = sql.dialect();
  const std::string own = absl::StrReplaceAll(absl::StripAsciiWhitespace(statement),
                                              {{absl::StrCat("{", dialect.name, "}"), ""},
                                               {"{id}", dialect.id},
                                               {"{text}", dialect.text},
                                               {"{blob}", dialect.blob}});
  if (own == "{move values to pieces}") return MoveValuesToPieces(sql);
  return own.starts_with('{') ? absl::OkStatus() : sql.Execute(own);
}

absl::StatusOr<int64_t> KnownVersion(Transaction& sql) {
  ASSIGN_OR_RETURN(const auto rows, sql.Query("SELECT MAX(version) FROM quantd_schema", {}));
  const int64_t found = rows[0][0].integer;
  if (found < 0 || found > std::ssize(kMigrations)) {
    return Unready(
        "the store has schema version %d, but this quantd knows only up to %d; upgrade quantd, or "
        "use another store",
        found, kMigrations.size());
  }
  return found;
}

absl::Status Migrate(Transaction& sql) {
  RETURN_IF_ERROR(sql.Lock("schema"));
  RETURN_IF_ERROR(
      sql.Execute("CREATE TABLE IF NOT EXISTS quantd_schema (version BIGINT NOT NULL)"));
  ASSIGN_OR_RETURN(const int64_t found, KnownVersion(sql));
  for (int64_t version = found; version < std::ssize(kMigrations); ++version) {
    for (const absl::string_view statement : absl::StrSplit(kMigrations[version], ';')) {
      RETURN_IF_ERROR(Apply(statement, sql));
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

absl::Status Store::Check() {
  // A real write, which no other transaction sees or waits for. It fails if a newer server has
  // migrated the store since this one started.
  const std::string insert =
      absl::StrCat("INSERT INTO quantd_schema SELECT CASE WHEN MAX(version) = ", kMigrations.size(),
                   " THEN 0 END FROM quantd_schema");
  // On PostgreSQL's full disk small writes still find room in the tables' pages. This one takes
  // 1 MiB, and from where statistics would.
  constexpr const char* kLargeWrite =
      "INSERT INTO pieces SELECT id, -1, pg_backend_pid(), 0, "
      "convert_to(repeat('x', 1048576), 'UTF8') FROM entries ORDER BY id LIMIT 1; "
      "DELETE FROM pieces WHERE entry = (SELECT MIN(id) FROM entries) AND kind = -1";
  absl::Status status = database_->Check(
      {insert.c_str(), "DELETE FROM quantd_schema WHERE version = 0"}, kLargeWrite);
  if (absl::IsInternal(status)) {
    RETURN_IF_ERROR(database_->Transact(
        Access::kRead, [](Transaction& sql) { return KnownVersion(sql).status(); }));
  }
  return status;
}

}  // namespace quantd::server
