// The store's sessions and their TTLs.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kernels/base/text.h"
#include "proto/wire.h"
#include "server/store/tables.h"

namespace quantd::server {
namespace {

constexpr absl::Duration kDefaultTtl = absl::Hours(7 * 24);

// Each renewal gives this much more than the TTL, so that most uses need no
// write, and a session's row is not hot.
absl::Duration Slack(absl::Duration ttl) { return std::min(ttl / 100, absl::Minutes(1)); }

int64_t Expiry(const Transaction& sql, const v1::SessionOptions& options) {
  const absl::Duration ttl = wire::FromProto(options.ttl());
  return absl::ToUnixMillis(sql.Now() + ttl + Slack(ttl));
}

// From the columns name, incarnation, options, created and expires.
absl::StatusOr<v1::Session> ToSession(const Row& row) {
  v1::Session session;
  session.set_name(row[0].bytes);
  session.set_incarnation(row[1].bytes);
  ASSIGN_OR_RETURN(*session.mutable_options(), ParseStored<v1::SessionOptions>(row[2]));
  SetMillis(row[3].integer, *session.mutable_create_time());
  SetMillis(row[4].integer, *session.mutable_expire_time());
  return session;
}

struct LiveSession {
  int64_t id;
  v1::Session session;
  bool needs_renewal;
  int64_t expires;
};

absl::StatusOr<LiveSession> FindSession(Transaction& sql, const SessionKey& key) {
  ASSIGN_OR_RETURN(
      const auto rows,
      sql.Query("SELECT name, incarnation, options, created, expires, id FROM sessions "
                "WHERE tenant = $1 AND name = $2 AND expires > $3",
                {key.tenant.name, key.name, absl::ToUnixMillis(sql.Now())}));
  if (rows.empty()) {
    return Error(absl::StatusCode::kNotFound,
                 "there is no session %s: it was never created, was deleted, or has expired; check "
                 "the name, or create it and observe again",
                 Quote(key.name));
  }
  ASSIGN_OR_RETURN(v1::Session session, ToSession(rows[0]));
  if (!key.incarnation.empty() && key.incarnation != session.incarnation()) {
    return Error(absl::StatusCode::kNotFound,
                 "session %s was deleted or has expired, and another now has its name; open it "
                 "again if that is the one you mean",
                 Quote(key.name));
  }
  const absl::Duration ttl = wire::FromProto(session.options().ttl());
  const bool needs_renewal = absl::FromUnixMillis(rows[0][4].integer) < sql.Now() + ttl;
  return LiveSession{rows[0][5].integer, std::move(session), needs_renewal, rows[0][4].integer};
}

absl::Status Renew(Transaction& sql, LiveSession& live) {
  if (!live.needs_renewal) return absl::OkStatus();
  const int64_t expires = Expiry(sql, live.session.options());
  SetMillis(expires, *live.session.mutable_expire_time());
  // Of those who saw the same expiry, only the first changes the row and keeps it locked.
  return sql.Execute("UPDATE sessions SET expires = $1 WHERE id = $2 AND expires = $3",
                     {expires, live.id, live.expires});
}

absl::Status LockSession(Transaction& sql, const SessionKey& key, LockMode mode) {
  return sql.Lock(absl::StrCat("session:", key.tenant.name, ":", key.name), mode);
}

absl::Status Conclude(SessionScope& scope, const Tenant& tenant) {
  if (!scope.deltas.empty()) RETURN_IF_ERROR(MergeEntries(scope, scope.deltas));
  int64_t added_bytes = 0;
  for (const auto& [id, bytes] : scope.grown) {
    added_bytes += bytes;
    RETURN_IF_ERROR(
        scope.sql.Defer("UPDATE entries SET bytes = $1 WHERE id = $2 AND bytes < $1", {bytes, id}));
  }
  RETURN_IF_ERROR(scope.CheckRows("writers", "writers", scope.added_writers, wire::kMaxWriters));
  RETURN_IF_ERROR(
      scope.CheckRows("entry_names", "observed layers", scope.added_names, wire::kMaxLayers));
  return added_bytes > 0 ? CheckStatisticsQuota(scope.sql, tenant, added_bytes) : absl::OkStatus();
}

absl::Status CheckSameOptions(const v1::Session& session, const v1::SessionOptions& wanted) {
  const v1::SessionOptions& own = session.options();
  const auto conflict = [&](const char* option, const std::string& has, const std::string& asked) {
    return Error(absl::StatusCode::kAlreadyExists,
                 "session %s exists with %s %s, not %s; ask for the same, or use another name",
                 Quote(session.name()), option, has, asked);
  };
  if (wanted.has_ragged() && wanted.ragged() != own.ragged()) {
    return conflict("ragged", own.ragged() ? "true" : "false", wanted.ragged() ? "true" : "false");
  }
  if (wanted.has_expected_writers() && wanted.expected_writers() != own.expected_writers()) {
    return conflict("expected_writers", std::to_string(own.expected_writers()),
                    std::to_string(wanted.expected_writers()));
  }
  const absl::Duration ttl = wire::FromProto(own.ttl());
  if (wanted.has_ttl() && wire::FromProto(wanted.ttl()) != ttl) {
    return conflict("ttl", absl::FormatDuration(ttl),
                    absl::FormatDuration(wire::FromProto(wanted.ttl())));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status InSession(Database& database, const SessionKey& key, Access access,
                       absl::FunctionRef<absl::Status(SessionScope&)> body, LockMode mode) {
  bool must_write = false;
  RETURN_IF_ERROR(database.Transact(access, [&](Transaction& sql) {
    if (access == Access::kWrite) RETURN_IF_ERROR(LockSession(sql, key, mode));
    ASSIGN_OR_RETURN(LiveSession live, FindSession(sql, key));
    must_write = live.needs_renewal && access == Access::kRead;
    if (must_write) return absl::OkStatus();
    RETURN_IF_ERROR(Renew(sql, live));
    SessionScope scope{sql, live.id, std::move(live.session)};
    RETURN_IF_ERROR(body(scope));
    return Conclude(scope, key.tenant);
  }));
  if (!must_write) return absl::OkStatus();
  // Renew first, and then read in a transaction that sees one state.
  RETURN_IF_ERROR(
      InSession(database, key, Access::kWrite, [](SessionScope&) { return absl::OkStatus(); }));
  return database.Transact(Access::kRead, [&](Transaction& sql) {
    ASSIGN_OR_RETURN(LiveSession live, FindSession(sql, key));
    SessionScope scope{sql, live.id, std::move(live.session)};
    return body(scope);
  });
}

absl::StatusOr<Store::Created> Store::CreateSession(const Tenant& tenant, const std::string& name,
                                                    const v1::SessionOptions& options) {
  const SessionKey key{tenant, name, ""};
  // Most callers join, which need not wait for commits as creating does.
  if (absl::StatusOr<v1::Session> found = GetSession(key); !absl::IsNotFound(found.status())) {
    RETURN_IF_ERROR(found.status());
    RETURN_IF_ERROR(CheckSameOptions(*found, options));
    return Created{*std::move(found)};
  }
  v1::SessionOptions full;
  full.set_ragged(options.ragged());
  full.set_expected_writers(options.expected_writers());
  *full.mutable_ttl() =
      wire::ToProto(options.has_ttl() ? wire::FromProto(options.ttl()) : kDefaultTtl);
  Created created;
  RETURN_IF_ERROR(database_->Transact(Access::kWrite, [&](Transaction& sql) {
    RETURN_IF_ERROR(LockSession(sql, key, LockMode::kExclusive));
    const int64_t now = absl::ToUnixMillis(sql.Now());
    const std::string incarnation = wire::RandomName();
    RETURN_IF_ERROR(
        RetireSessions(sql, "tenant = $1 AND name = $2 AND expires <= $3", {tenant.name, name, now})
            .status());
    RETURN_IF_ERROR(sql.Execute(
        "INSERT INTO sessions (tenant, name, incarnation, options, created, expires) "
        "VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT DO NOTHING",
        {tenant.name, name, incarnation, Blob{full.SerializeAsString()}, now, Expiry(sql, full)}));
    ASSIGN_OR_RETURN(const LiveSession live, FindSession(sql, key));
    created = {live.session, live.session.incarnation() == incarnation};
    if (!created.is_new) return CheckSameOptions(live.session, options);
    return CheckSessionQuota(sql, tenant);
  }));
  return created;
}

absl::StatusOr<v1::Session> Store::GetSession(const SessionKey& key) {
  return FromSession<v1::Session>(*database_, key, Access::kRead,
                                  [](SessionScope& scope) { return scope.session; });
}

absl::StatusOr<Page<v1::Session>> Store::ListSessions(const std::string& tenant,
                                                      const PageRequest& page) {
  absl::StatusOr<std::vector<Row>> rows;
  RETURN_IF_ERROR(database_->Transact(Access::kRead, [&](Transaction& sql) {
    rows = sql.Query(
        "SELECT name, incarnation, options, created, expires FROM sessions "
        "WHERE tenant = $1 AND name > $2 AND expires > $3 ORDER BY name LIMIT $4",
        {tenant, page.after, absl::ToUnixMillis(sql.Now()), page.size + 1});
    return rows.status();
  }));
  return MakePage<v1::Session>(rows, page, ToSession);
}

}  // namespace quantd::server
