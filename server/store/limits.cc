// Limits and quotas. Counting rows for every one that is added would take quadratic time, so each
// count has a tally that only grows. Rows are counted only once that has passed the limit.
#include <limits>

#include "absl/strings/str_cat.h"
#include "kernels/base/text.h"
#include "server/store/tables.h"

namespace quantd::server {
namespace {

struct Tally {
  int64_t session;  // 0 for a tenant's.
  std::string name;
  int64_t limit;
  // A query for the true total, which includes what was just added.
  std::string count;
  std::vector<Parameter> parameters;
};

// Returns no less than the true total, and exactly that if it is beyond the limit.
absl::StatusOr<int64_t> Raise(Transaction& sql, const Tally& tally, int64_t added) {
  RETURN_IF_ERROR(sql.Lock(absl::StrCat("tally:", tally.session, ":", tally.name)));
  ASSIGN_OR_RETURN(auto rows, sql.Query("UPDATE tallies SET total = total + $3 WHERE session = $1 "
                                        "AND name = $2 RETURNING total",
                                        {tally.session, tally.name, added}));
  if (!rows.empty() && rows[0][0].integer <= tally.limit) return rows[0][0].integer;
  ASSIGN_OR_RETURN(rows, sql.Query(tally.count, tally.parameters));
  RETURN_IF_ERROR(
      sql.Execute("INSERT INTO tallies (session, name, total) VALUES ($1, $2, $3) "
                  "ON CONFLICT (session, name) DO UPDATE SET total = $3",
                  {tally.session, tally.name, rows[0][0].integer}));
  return rows[0][0].integer;
}

// `count` is a query over the tenant ($1) and the time ($2).
absl::Status CheckQuota(Transaction& sql, const Tenant& tenant, const char* what, int64_t quota,
                        const char* count, int64_t added) {
  const Tally tally{0,
                    absl::StrCat(tenant.name, ":", what),
                    quota,
                    count,
                    {tenant.name, absl::ToUnixMillis(sql.Now())}};
  ASSIGN_OR_RETURN(const int64_t total, Raise(sql, tally, added));
  if (total <= quota) return absl::OkStatus();
  return OverQuota(tenant, what, total, quota);
}

}  // namespace

absl::Status OverQuota(const Tenant& tenant, const char* what, int64_t total, int64_t quota) {
  return Error(
      absl::StatusCode::kResourceExhausted,
      "tenant %s would have %d %s, but its quota is %d; delete sessions, or have it raised",
      Quote(tenant.name), total, what, quota);
}

absl::Status SessionScope::CheckRows(const char* table, const char* what, int64_t added,
                                     int64_t limit) {
  if (added == 0) return absl::OkStatus();
  const Tally tally{
      id, table, limit, absl::StrCat("SELECT COUNT(*) FROM ", table, " WHERE session = $1"), {id}};
  ASSIGN_OR_RETURN(const int64_t total, Raise(sql, tally, added));
  if (total <= limit) return absl::OkStatus();
  return Error(absl::StatusCode::kResourceExhausted,
               "session %s would have %d %s, beyond the limit of %d; use another session",
               Quote(session.name()), total, what, limit);
}

absl::Status CheckSessionQuota(Transaction& sql, const Tenant& tenant) {
  return CheckQuota(sql, tenant, "sessions", tenant.max_sessions.value_or(wire::kMaxSessions),
                    "SELECT COUNT(*) FROM sessions WHERE tenant = $1 AND expires > $2", 1);
}

absl::Status CheckStatisticsQuota(Transaction& sql, const Tenant& tenant, int64_t added) {
  // Even without a quota, the tally must not be left to overflow.
  const int64_t quota =
      tenant.max_statistics_bytes.value_or(std::numeric_limits<int64_t>::max() / 2);
  return CheckQuota(sql, tenant, "bytes of statistics", quota,
                    "SELECT CAST(SUM(e.bytes) AS BIGINT) FROM entries e JOIN sessions s "
                    "ON s.id = e.session WHERE s.tenant = $1 AND s.expires > $2",
                    added);
}

}  // namespace quantd::server
