// The little that the store needs of an SQL database.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/clock.h"
#include "absl/types/span.h"

namespace quantd::server {

struct Blob {
  absl::string_view bytes;
};
using Parameter = std::variant<int64_t, absl::string_view, Blob>;

// A value of a result. The field of the column's type is set; NULL sets neither.
struct Cell {
  int64_t integer = 0;
  std::string bytes;
};
using Row = std::vector<Cell>;

// What differs between the databases' SQL.
struct Dialect {
  const char* name;
  const char* id;    // The type of a key that counts up by itself.
  const char* text;  // Compared byte by byte.
  const char* blob;
  const char* for_update;  // Ends a SELECT whose rows are about to change.
};

enum class LockMode : uint8_t { kShared, kExclusive };

class Transaction {
 public:
  virtual ~Transaction() = default;

  // Runs one statement, whose parameters are $1, $2 and so on. Users' text goes
  // only in parameters.
  virtual absl::StatusOr<std::vector<Row>> Query(absl::string_view sql,
                                                 absl::Span<const Parameter> parameters) = 0;

  absl::Status Execute(absl::string_view sql, absl::Span<const Parameter> parameters = {}) {
    return Query(sql, parameters).status();
  }

  // As Execute, but it need not wait for the database. If the statement fails, then so does this
  // call, a later one or the commit.
  virtual absl::Status Defer(absl::string_view sql, absl::Span<const Parameter> parameters) {
    return Execute(sql, parameters);
  }

  // Has later statements wait for a lock, which lasts until the transaction ends. Only for writing.
  virtual absl::Status Lock(const std::string& name, LockMode mode = LockMode::kExclusive) = 0;

  virtual const Dialect& dialect() const = 0;
  // By the database's clock.
  virtual absl::Time Now() const = 0;
};

enum class Access : uint8_t { kRead, kWrite };

// Thread-safe. Tenants take turns, and a wait ends once `Caller::Current()` has gone.
class Database {
 public:
  virtual ~Database() = default;

  virtual const char* Kind() const = 0;

  // Why it may lose data, if it is somewhere that it should not be.
  virtual std::string Warning() const { return ""; }

  // Commits the `statements`. Not OK unless others could commit now, but a long queue is no fault.
  // A database that cannot tell its free space adds `large_write`, once it has met a full disk.
  // For one thread at a time.
  virtual absl::Status Check(absl::Span<const char* const> statements, const char* large_write) = 0;

  // Gives the space of deleted rows back to the disk, if the database does not by itself.
  virtual absl::Status Shrink() { return absl::OkStatus(); }

  // Runs `body` in a transaction, which commits if it returns OK, and may run it
  // again after a conflict. A reader sees one state. A writer may see others'
  // commits as it goes, so it must lock what it relies on.
  //
  // OK means that the changes are durable. Unavailable means that trying again may
  // help, and that they may have been committed all the same.
  virtual absl::Status Transact(Access access,
                                absl::FunctionRef<absl::Status(Transaction&)> body) = 0;
};

// Opens or creates the file, which other processes on the host may share.
absl::StatusOr<std::unique_ptr<Database>> OpenSqlite(const std::string& path,
                                                     std::function<absl::Time()> clock = absl::Now);

// Connects to a libpq URL, with a pool of `connections`. Without a `clock` it uses the database's.
absl::StatusOr<std::unique_ptr<Database>> OpenPostgres(const std::string& url, int connections,
                                                       std::function<absl::Time()> clock = nullptr);

// The file that OpenDatabase would use; empty if none.
std::string SqlitePathOf(const std::string& url);

// Opens "sqlite:PATH" or "postgresql://...". If `url` is empty, the file is under
// the XDG state directory.
absl::StatusOr<std::unique_ptr<Database>> OpenDatabase(const std::string& url, int connections = 1);

}  // namespace quantd::server
