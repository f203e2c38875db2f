#include "server/store/postgres_connection.h"

#include <endian.h>
#include <libpq-fe.h>
#include <poll.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "server/scheduling/caller.h"

namespace quantd::server {
namespace {

constexpr Oid kByteaType = 17;
constexpr Oid kBigintType = 20;
constexpr Oid kTextType = 25;
constexpr absl::Duration kPatience = absl::Seconds(5);
// Of deferred statements, which libpq keeps until the socket takes them.
constexpr int64_t kMaxDeferredBytes = 2 << 20;
constexpr int kMaxDeferred = 1024;

std::string FirstLine(const char* message) {
  const absl::string_view text = message != nullptr ? message : "";
  return Printable(text.substr(0, text.find('\n')));
}

// libpq's messages quote the URL, or parts of a password that it took for something else.
absl::Status CheckUrl(const std::string& url) {
  const std::unique_ptr<PQconninfoOption, void (*)(PQconninfoOption*)> options(
      PQconninfoParse(url.c_str(), nullptr), PQconninfoFree);
  bool sound = options != nullptr;
  for (const PQconninfoOption* option = options.get(); sound && option->keyword != nullptr;
       ++option) {
    const absl::string_view key = option->keyword;
    if (option->val == nullptr || (key != "host" && key != "port" && key != "dbname")) continue;
    sound = !absl::StrContains(option->val, '@');
  }
  if (sound) return absl::OkStatus();
  return Invalid(
      "the store's URL is malformed; write postgresql://USER@HOST:PORT/DATABASE, with any password "
      "in PGPASSFILE or PGPASSWORD, or percent-encoded");
}

std::vector<Row> RowsOf(const PGresult* result) {
  std::vector<Row> rows(PQntuples(result), Row(PQnfields(result)));
  for (int row = 0; row < PQntuples(result); ++row) {
    for (int column = 0; column < PQnfields(result); ++column) {
      const absl::string_view value(PQgetvalue(result, row, column),
                                    PQgetlength(result, row, column));
      Cell& cell = rows[row][column];
      if (PQftype(result, column) != kBigintType) {
        cell.bytes = std::string(value);
      } else if (PQfformat(result, column) == 0) {
        if (!absl::SimpleAtoi(value, &cell.integer)) cell.integer = 0;  // NULL.
      } else if (uint64_t bits = 0; value.size() == sizeof bits) {
        std::memcpy(&bits, value.data(), sizeof bits);
        cell.integer = static_cast<int64_t>(be64toh(bits));
      }
    }
  }
  return rows;
}

}  // namespace

PostgresConnection::PostgresConnection(PGconn* connection, const std::atomic<bool>& lost)
    : connection_(connection, PQfinish), lost_(lost) {}

absl::StatusOr<std::unique_ptr<PostgresConnection>> PostgresConnection::Open(
    const std::string& url, const std::atomic<bool>& lost) {
  RETURN_IF_ERROR(CheckUrl(url));
  // The URL overrides those before it.
  const std::pair<const char*, const char*> options[] = {{"connect_timeout", "5"},
                                                         {"keepalives_idle", "10"},
                                                         {"keepalives_interval", "5"},
                                                         {"keepalives_count", "3"},
                                                         {"tcp_user_timeout", "30000"},
                                                         {"fallback_application_name", "quantd"},
                                                         {"target_session_attrs", "read-write"},
                                                         {"dbname", url.c_str()},
                                                         {"client_encoding", "UTF8"},
                                                         {nullptr, nullptr}};
  std::vector<const char*> keywords, values;
  for (const auto& [keyword, value] : options) {
    keywords.push_back(keyword);
    values.push_back(value);
  }
  PGconn* raw = PQconnectdbParams(keywords.data(), values.data(), /*expand_dbname=*/1);
  std::unique_ptr<PostgresConnection> connection(new PostgresConnection(raw, lost));
  if (PQstatus(raw) != CONNECTION_OK || PQsetnonblocking(raw, 1) != 0) {
    return connection->Broken(FirstLine(PQerrorMessage(raw)));
  }
  PQsetNoticeProcessor(raw, [](void* /*unused*/, const char* /*notice*/) {}, nullptr);
  return connection;
}

absl::StatusOr<std::vector<Row>> PostgresConnection::Run(const char* sql, absl::Duration timeout) {
  return Results(PQsendQuery(connection_.get(), sql) != 0, timeout);
}

absl::StatusOr<std::vector<Row>> PostgresConnection::Query(absl::string_view sql,
                                                           absl::Span<const Parameter> parameters) {
  RETURN_IF_ERROR(Send(sql, parameters));
  return Settle();
}

absl::Status PostgresConnection::Defer(absl::string_view sql,
                                       absl::Span<const Parameter> parameters) {
  RETURN_IF_ERROR(Send(sql, parameters));
  if (deferred_ < kMaxDeferred && deferred_bytes_ < kMaxDeferredBytes) return absl::OkStatus();
  return Settle().status();
}

absl::StatusOr<std::vector<Row>> PostgresConnection::Settle() {
  absl::StatusOr<std::vector<Row>> last = std::vector<Row>();
  if (deferred_ == 0) return last;
  PGconn* connection = connection_.get();
  for (deferred_bytes_ = 0; deferred_ > 0; --deferred_) {
    absl::StatusOr<std::vector<Row>> rows = Results(/*sent=*/true, kStatementTimeout);
    if (last.ok()) last = std::move(rows);
    if (broken_) return last.ok() ? Broken("it was cut off") : last.status();
    RETURN_IF_ERROR(AwaitResult(absl::Now(), kStatementTimeout));
    PQclear(PQgetResult(connection));  // Of its sync.
  }
  if (PQexitPipelineMode(connection) == 0) return Broken(FirstLine(PQerrorMessage(connection)));
  return last;
}

absl::Status PostgresConnection::Send(absl::string_view sql,
                                      absl::Span<const Parameter> parameters) {
  const int count = static_cast<int>(parameters.size());
  std::vector<uint64_t> integers(count);
  std::vector<Oid> types;
  std::vector<const char*> values;
  std::vector<int> lengths;
  for (const Parameter& parameter : parameters) {
    absl::string_view bytes;
    if (const auto* integer = std::get_if<int64_t>(&parameter)) {
      const uint64_t& bits = integers[types.size()] = htobe64(*integer);
      bytes = {reinterpret_cast<const char*>(&bits), sizeof bits};
      types.push_back(kBigintType);
    } else if (const auto* text = std::get_if<absl::string_view>(&parameter)) {
      bytes = *text;
      types.push_back(kTextType);
    } else {
      bytes = std::get<Blob>(parameter).bytes;
      types.push_back(kByteaType);
    }
    values.push_back(bytes.empty() ? "" : bytes.data());  // A null pointer would be NULL.
    lengths.push_back(static_cast<int>(bytes.size()));
  }
  PGconn* connection = connection_.get();
  const std::string text(sql);
  if (!prepared_.contains(text)) {
    RETURN_IF_ERROR(Settle().status());
    const std::string name = absl::StrCat("s", prepared_.size());
    const int sent = PQsendPrepare(connection, name.c_str(), text.c_str(), count, types.data());
    RETURN_IF_ERROR(Results(sent != 0, kStatementTimeout).status());
    prepared_[text] = name;
  }
  const std::vector<int> binary(count, 1);
  // Only after a sync does the server time a transaction that is idle, and holds its locks.
  if (PQenterPipelineMode(connection) == 0 ||
      PQsendQueryPrepared(connection, prepared_[text].c_str(), count, values.data(), lengths.data(),
                          binary.data(), /*resultFormat=*/1) == 0 ||
      PQpipelineSync(connection) == 0) {
    return Broken(FirstLine(PQerrorMessage(connection)));
  }
  ++deferred_;
  deferred_bytes_ = std::accumulate(lengths.begin(), lengths.end(), deferred_bytes_);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Row>> PostgresConnection::Results(bool sent, absl::Duration timeout) {
  if (!sent) return Broken(FirstLine(PQerrorMessage(connection_.get())));
  const absl::Time started = absl::Now();
  absl::Status status;
  std::vector<Row> rows;
  for (;;) {
    status.Update(AwaitResult(started, timeout));
    if (broken_) return status;
    const std::unique_ptr<PGresult, void (*)(PGresult*)> result(PQgetResult(connection_.get()),
                                                                PQclear);
    if (result == nullptr) break;
    const ExecStatusType outcome = PQresultStatus(result.get());
    if (outcome != PGRES_TUPLES_OK && outcome != PGRES_COMMAND_OK) {
      status.Update(Failure(result.get()));
    } else if (absl::string_view(PQcmdStatus(result.get())) == "ROLLBACK" && status.ok()) {
      // Also the answer to COMMIT, if the transaction had failed.
      status = absl::AbortedError("the store rolled back");
    }
    rows = RowsOf(result.get());
  }
  RETURN_IF_ERROR(status);
  return rows;
}

absl::Status PostgresConnection::AwaitResult(absl::Time started, absl::Duration timeout) {
  PGconn* connection = connection_.get();
  while (!broken_) {
    const int unsent = PQflush(connection);
    if (unsent == 0 && PQisBusy(connection) == 0) break;
    const absl::Duration waited = absl::Now() - started;
    if (waited > timeout + kPatience || (lost_ && waited > kPatience)) {
      return Broken(absl::StrCat("no answer in ", absl::ToInt64Seconds(waited), " seconds"));
    }
    // A short statement is cheaper to see through than a connection is to replace.
    if (waited > absl::Seconds(1) && Caller::Current().is_cancelled()) {
      broken_ = true;
      return Caller::Current().Finishing().CheckWaiting();
    }
    pollfd socket{PQsocket(connection), static_cast<int16_t>(POLLIN | (unsent > 0 ? POLLOUT : 0)),
                  0};
    if (unsent >= 0) poll(&socket, 1, /*timeout=*/500);
    if (unsent < 0 || PQconsumeInput(connection) == 0)
      return Broken(FirstLine(PQerrorMessage(connection)));
  }
  return absl::OkStatus();
}

absl::Status PostgresConnection::Failure(const PGresult* result) {
  const char* field = PQresultErrorField(result, PG_DIAG_SQLSTATE);
  if (field == nullptr) return Broken(FirstLine(PQresultErrorMessage(result)));
  const std::string cause = FirstLine(PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY));
  const auto is = [&](std::initializer_list<const char*> starts) {
    return std::ranges::any_of(starts,
                               [&](const char* start) { return absl::StartsWith(field, start); });
  };
  const auto failure = [&](absl::StatusCode code, const char* way_out) {
    return Error(code, "the PostgreSQL store: %s (%s); %s", cause, field, way_out);
  };
  // Its connection, a shutdown, or a primary that has become a standby.
  if (is({"08", "57P", "25P03", "25006"})) return Broken(cause);
  // A deadlock, a long wait for a lock, or a row that was just added or removed.
  const bool is_conflict = is({"40", "55P03", "23505", "23503"});
  conflict_ |= is_conflict;  // The statements that were deferred after it fail too.
  if (is_conflict || is({"57"})) return failure(absl::StatusCode::kUnavailable, "try again");
  disk_full_ |= is({"53100"});
  if (is({"53", "58"}))
    return failure(absl::StatusCode::kUnavailable, "check its disk and memory, and try again");
  if (is({"22", "54"})) return failure(absl::StatusCode::kInvalidArgument, "correct the request");
  if (is({"42501", "3F"}))
    return failure(absl::StatusCode::kFailedPrecondition, "let quantd's user own a schema in it");
  if (is({"42703", "42P01"}))
    return failure(absl::StatusCode::kUnavailable,
                   "a newer quantd may have migrated it; try again");
  if (is({"26000", "42P05"})) {
    return failure(absl::StatusCode::kFailedPrecondition,
                   "have its pooler pool sessions, or keep prepared statements");
  }
  if (is({"XX001", "XX002"})) return failure(absl::StatusCode::kDataLoss, "restore it");
  return failure(absl::StatusCode::kInternal, "check that it is a quantd store");
}

absl::Status PostgresConnection::Broken(const std::string& cause) {
  broken_ = true;
  return Error(absl::StatusCode::kUnavailable,
               "the PostgreSQL store cannot be used: %s; check that it runs and lets quantd in",
               cause);
}

}  // namespace quantd::server
