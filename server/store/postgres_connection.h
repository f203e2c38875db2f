#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <string>

#include "server/store/database.h"

struct pg_conn;    // NOLINT(readability-identifier-naming)
struct pg_result;  // NOLINT(readability-identifier-naming)

namespace quantd::server {

// One libpq connection, for one thread at a time. No wait on it is endless.
class PostgresConnection {
 public:
  // The longest that a statement may run.
  static constexpr absl::Duration kStatementTimeout = absl::Minutes(2);

  // Statements that have waited for a few seconds give up once `lost` is set.
  static absl::StatusOr<std::unique_ptr<PostgresConnection>> Open(const std::string& url,
                                                                  const std::atomic<bool>& lost);

  // Runs statements without parameters, and returns the last one's rows. None may be deferred.
  absl::StatusOr<std::vector<Row>> Run(const char* sql, absl::Duration timeout = kStatementTimeout);
  // Runs one statement, which is prepared on first use. Values travel in binary.
  absl::StatusOr<std::vector<Row>> Query(absl::string_view sql,
                                         absl::Span<const Parameter> parameters);

  // Sends one down libpq's pipeline, and does not wait for it. A failure may show only in a
  // later Defer, Query or Settle.
  absl::Status Defer(absl::string_view sql, absl::Span<const Parameter> parameters);
  // Waits for the deferred statements, and returns the last one's rows.
  absl::StatusOr<std::vector<Row>> Settle();

  // Whether it is of no more use.
  bool broken() const { return broken_; }
  // Whether an error since the last asking came of a race with another transaction.
  bool TakeConflict() { return std::exchange(conflict_, false); }
  // Likewise of a full disk.
  bool TakeDiskFull() { return std::exchange(disk_full_, false); }

 private:
  explicit PostgresConnection(pg_conn* connection, const std::atomic<bool>& lost);

  absl::Status Send(absl::string_view sql, absl::Span<const Parameter> parameters);
  absl::StatusOr<std::vector<Row>> Results(bool sent, absl::Duration timeout);
  absl::Status AwaitResult(absl::Time started, absl::Duration timeout);
  absl::Status Failure(const pg_result* result);
  absl::Status Broken(const std::string& cause);

  std::unique_ptr<pg_conn, void (*)(pg_conn*)> connection_;
  const std::atomic<bool>& lost_;
  std::map<std::string, std::string> prepared_;  // Names, by SQL.
  int deferred_ = 0;
  int64_t deferred_bytes_ = 0;
  bool broken_ = false;
  bool conflict_ = false;
  bool disk_full_ = false;
};

}  // namespace quantd::server
