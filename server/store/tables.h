// What the parts of the store share.
#pragma once

#include <utility>

#include "kernels/base/status.h"
#include "proto/limits.h"
#include "server/store/store.h"

namespace quantd::server {

// A live session, inside a transaction.
struct SessionScope {
  Transaction& sql;
  int64_t id;
  v1::Session session;
  // What follows is stored or checked last, so that rows are locked in order.
  std::vector<const Delta*> deltas = {};
  std::map<int64_t, int64_t> grown = {};  // The new sizes of added or widened entries, by id.
  int64_t added_names = 0;                // To `entry_names`.
  int64_t added_writers = 0;

  // Takes the lock on some part of the session.
  absl::Status Lock(const std::string& part) { return sql.Lock(std::to_string(id) + ":" + part); }
  // ResourceExhausted if the session has more than `limit` rows in `table`, which are `what`.
  // At most `added` of them are new.
  absl::Status CheckRows(const char* table, const char* what, int64_t added, int64_t limit);
};

// ResourceExhausted if a new session, or up to `added` new bytes, took the tenant beyond its quota.
absl::Status CheckSessionQuota(Transaction& sql, const Tenant& tenant);
absl::Status CheckStatisticsQuota(Transaction& sql, const Tenant& tenant, int64_t added);

// Frees the names of the sessions that meet the SQL `condition`, and returns their ids.
absl::StatusOr<std::vector<Row>> RetireSessions(Transaction& sql, absl::string_view condition,
                                                absl::Span<const Parameter> parameters);

inline constexpr size_t kQueriedAtOnce = 24;
// Runs a query that has "IN ()" for each few of `values`, which fill that in after the `fixed`
// parameters, and joins the results. There is one statement to prepare, and few round trips.
absl::StatusOr<std::vector<Row>> QueryEach(Transaction& sql, absl::string_view query,
                                           absl::Span<const Parameter> fixed,
                                           absl::Span<const Parameter> values);

inline void SetMillis(int64_t millis, google::protobuf::Timestamp& time) {
  time.set_seconds(millis / 1000);
  time.set_nanos(static_cast<int32_t>(millis % 1000 * 1'000'000));
}

// Runs `body` in a transaction on the session, and renews its TTL. A writer
// holds the session's lock in that `mode`.
absl::Status InSession(Database& database, const SessionKey& key, Access access,
                       absl::FunctionRef<absl::Status(SessionScope&)> body,
                       LockMode mode = LockMode::kShared);

// As InSession, for a `body` that returns a value.
template <class T>
absl::StatusOr<T> FromSession(Database& database, const SessionKey& key, Access access,
                              absl::FunctionRef<absl::StatusOr<T>(SessionScope&)> body) {
  absl::StatusOr<T> result;
  RETURN_IF_ERROR(InSession(database, key, access, [&](SessionScope& scope) {
    result = body(scope);
    return result.status();
  }));
  return result;
}

// Merges the parts of the deltas into their entries, each of which is written once.
absl::Status MergeEntries(SessionScope& scope, const std::vector<const Delta*>& deltas);

template <class Message>
absl::StatusOr<Message> ParseStored(const Cell& cell) {
  Message message;
  if (message.ParseFromString(cell.bytes)) return message;
  return absl::DataLossError("the store holds a record that cannot be read; delete the session");
}

// Makes a page from a query that asked for one row more than the page's size.
// Each row starts with its token. A page ends early rather than outgrow a message.
template <class T>
absl::StatusOr<Page<T>> MakePage(const absl::StatusOr<std::vector<Row>>& rows,
                                 const PageRequest& request,
                                 absl::FunctionRef<absl::StatusOr<T>(const Row&)> convert) {
  RETURN_IF_ERROR(rows.status());
  Page<T> page;
  size_t bytes = 0;
  for (const Row& row : *rows) {
    if (std::ssize(page.items) == request.size || bytes > wire::kPageBytes) {
      page.next = (*rows)[page.items.size() - 1][0].bytes;
      break;
    }
    ASSIGN_OR_RETURN(page.items.emplace_back(), convert(row));
    bytes += page.items.back().ByteSizeLong();
  }
  return page;
}

}  // namespace quantd::server
