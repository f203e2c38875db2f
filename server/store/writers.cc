// The store's writers: what makes each batch count once.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kernels/base/text.h"
#include "server/store/writer_row.h"

namespace quantd::server {
namespace {

using v1::WriterStatus;

constexpr int kMaxKeptRejections = 100;

absl::StatusOr<WriterRow> LockWriter(SessionScope& scope, const std::string& name) {
  RETURN_IF_ERROR(scope.Lock("writer:" + name));
  ASSIGN_OR_RETURN(
      const auto rows,
      scope.sql.Query(absl::StrCat("SELECT ", WriterRow::kColumns,
                                   ", rejections FROM writers WHERE session = $1 AND name = $2",
                                   scope.sql.dialect().for_update),
                      {scope.id, name}));
  WriterRow writer = rows.empty() ? WriterRow() : WriterRow::From(rows[0]);
  writer.status.set_name(name);
  if (rows.empty()) return writer;
  ASSIGN_OR_RETURN(const auto rejections, ParseStored<WriterStatus>(rows[0].back()));
  writer.status.MergeFrom(rejections);
  return writer;
}

absl::StatusOr<WriterStatus> SaveWriter(SessionScope& scope, const WriterRow& writer) {
  const WriterStatus& status = writer.status;
  WriterStatus rejections;
  *rejections.mutable_rejections() = status.rejections();
  RETURN_IF_ERROR(scope.sql.Defer(
      "INSERT INTO writers (session, name, instance, state, epoch, committed, rejected, "
      "rejections, "
      "host, job_rank, lease, active, replaced, started, launch) "
      "VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15) "
      "ON CONFLICT (session, name) DO UPDATE SET instance = $3, state = $4, epoch = $5, "
      "committed = $6, rejected = $7, rejections = $8, host = $9, lease = $11, active = $12, "
      "replaced = $13",
      {scope.id, status.name(), writer.instance, int64_t{status.state()}, status.epoch(),
       status.committed(), status.rejected_batches(), Blob{rejections.SerializeAsString()},
       writer.lease.host, writer.lease.rank, absl::ToInt64Milliseconds(writer.lease.duration),
       writer.active, int64_t{writer.is_replaced}, absl::ToUnixMillis(scope.sql.Now()),
       writer.lease.launch}));
  return status;
}

// For a writer that has shown itself to be alive, and so was only mistaken for a restarted one.
absl::StatusOr<WriterStatus> SaveLiveWriter(SessionScope& scope, WriterRow& writer) {
  writer.active = absl::ToUnixMillis(scope.sql.Now());
  writer.is_replaced = false;
  return SaveWriter(scope, writer);
}

absl::Status ReplaceEarlierWriters(SessionScope& scope, const Lease& lease) {
  if (lease.rank.empty() || lease.launch.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(
      const auto replaced,
      scope.sql.Query("UPDATE writers SET replaced = 1 WHERE session = $1 AND job_rank = $2 "
                      "AND launch = $3 AND replaced = 0 RETURNING 1",
                      {scope.id, lease.rank, lease.launch}));
  if (replaced.empty()) return absl::OkStatus();
  // The job has started again, so its ranks that gave up are to be waited for once more.
  return scope.sql.Execute(
      "UPDATE writers SET replaced = 1 WHERE session = $1 AND state = $2 AND launch = $3",
      {scope.id, int64_t{WriterStatus::STATE_ABANDONED}, lease.launch});
}

absl::Status Displaced(const std::string& writer) {
  return Error(absl::StatusCode::kAborted,
               "writer %s has been taken over by another stream; give each rank its own name",
               Quote(writer));
}

// A change that its writer's state refuses does not hold the others back.
absl::Status Refuse(const absl::Status& why, WriterChange::Result& result) {
  result = why;
  return absl::OkStatus();
}

absl::Status CheckNotAbandoned(const WriterStatus& status) {
  if (status.state() != WriterStatus::STATE_ABANDONED) return absl::OkStatus();
  return Unready("writer %s was abandoned after batch %d; send the rest under another name",
                 Quote(status.name()), status.committed());
}

}  // namespace

WriterRow WriterRow::From(const Row& row) {
  WriterRow writer{.instance = row[5].bytes,
                   .lease = {row[6].bytes, row[7].bytes, absl::Milliseconds(row[8].integer)},
                   .active = row[9].integer,
                   .is_replaced = row[10].integer != 0};
  writer.status.set_name(row[0].bytes);
  writer.status.set_state(static_cast<WriterStatus::State>(row[1].integer));
  writer.status.set_epoch(row[2].integer);
  writer.status.set_committed(row[3].integer);
  writer.status.set_rejected_batches(row[4].integer);
  return writer;
}

WriterStatus WriterRow::Listed(absl::Time now) const {
  WriterStatus listed = status;
  listed.set_host(lease.host);
  if (active != 0) SetMillis(active, *listed.mutable_active_time());
  listed.set_lapsed(status.state() == WriterStatus::STATE_OPEN &&
                    lease.duration > absl::ZeroDuration() &&
                    absl::FromUnixMillis(active) + lease.duration < now);
  listed.set_replaced(is_replaced);
  return listed;
}

WriterChange::Result Store::Change(WriterQueue& queue, const SessionKey& key, WriterChange own) {
  queue.Submit(key.text(), own, [&](std::span<WriterChange*> group) {
    std::ranges::stable_sort(group, {}, [](const WriterChange* each) { return each->writer; });
    return InSession(*database_, key, Access::kWrite, [&](SessionScope& scope) {
      for (WriterChange* change : group) RETURN_IF_ERROR(change->apply(scope, change->result));
      return absl::OkStatus();
    });
  });
  return std::move(own.result);
}

absl::StatusOr<WriterStatus> Store::OpenWriter(const SessionKey& key, const std::string& name,
                                               const std::string& instance, bool resume,
                                               const Lease& lease) {
  const Caller& caller = Caller::Current();
  const auto open = [&](SessionScope& scope, WriterChange::Result& result) {
    ASSIGN_OR_RETURN(WriterRow writer, LockWriter(scope, name));
    absl::Status refusal = CheckNotAbandoned(writer.status);
    if (resume && writer.instance != instance) refusal.Update(Displaced(name));
    // A caller that has given up may be writing elsewhere by now, and must not be displaced.
    refusal.Update(caller.Finishing().CheckWaiting());
    if (!refusal.ok()) return Refuse(refusal, result);
    if (writer.status.state() == WriterStatus::STATE_UNSPECIFIED) {
      writer.status.set_state(WriterStatus::STATE_OPEN);
      ++scope.added_writers;
      RETURN_IF_ERROR(ReplaceEarlierWriters(scope, lease));
    }
    writer.status.set_epoch(writer.status.epoch() + 1);
    writer.instance = instance;
    writer.lease = lease;
    result = SaveLiveWriter(scope, writer);
    return result.status();
  };
  return Change(leases_, key, {name, open});
}

absl::Status Store::RenewWriter(const SessionKey& key, const std::string& name,
                                const std::string& instance) {
  const auto renew = [&](SessionScope& scope, WriterChange::Result& result) {
    result = WriterStatus();
    return scope.sql.Execute(
        "UPDATE writers SET active = $1, replaced = 0 WHERE session = $2 AND name = $3 AND "
        "instance = $4 AND state = $5",
        {absl::ToUnixMillis(scope.sql.Now()), scope.id, name, instance,
         int64_t{WriterStatus::STATE_OPEN}});
  };
  return Change(leases_, key, {name, renew}).status();
}

absl::StatusOr<WriterStatus> Store::Commit(const SessionKey& key, const WriterStatus& known,
                                           const Delta& delta, const Company& company) {
  const auto commit = [&](SessionScope& scope, WriterChange::Result& result) {
    ASSIGN_OR_RETURN(WriterRow writer, LockWriter(scope, known.name()));
    WriterStatus& status = writer.status;
    absl::Status refusal = CheckNotAbandoned(status);
    if (status.epoch() != known.epoch() || status.committed() != known.committed())
      refusal.Update(Displaced(known.name()));
    if (!refusal.ok()) return Refuse(refusal, result);
    scope.deltas.push_back(&delta);
    for (const v1::Rejection& rejection : delta.rejections) {
      status.set_rejected_batches(status.rejected_batches() + rejection.batches());
      if (status.rejections_size() < kMaxKeptRejections) *status.add_rejections() = rejection;
    }
    status.set_committed(delta.last);
    if (delta.finish) status.set_state(WriterStatus::STATE_FINISHED);
    result = SaveLiveWriter(scope, writer);
    return result.status();
  };
  return Change(commits_, key, {known.name(), commit, company});
}

absl::StatusOr<WriterStatus> Store::AbandonWriter(const SessionKey& key,
                                                  const std::string& writer) {
  return FromSession<WriterStatus>(
      *database_, key, Access::kWrite, [&](SessionScope& scope) -> absl::StatusOr<WriterStatus> {
        ASSIGN_OR_RETURN(WriterRow record, LockWriter(scope, writer));
        if (record.status.state() == WriterStatus::STATE_FINISHED) return record.status;
        if (record.status.state() == WriterStatus::STATE_UNSPECIFIED) {
          ASSIGN_OR_RETURN(const WriterCensus census, TakeCensus(scope));
          if (census.writers >= census.expected) {
            return Error(absl::StatusCode::kNotFound,
                         "session %s has no writer %s, and expects no more; list its writers",
                         Quote(key.name), Quote(writer));
          }
          ++scope.added_writers;
        }
        record.status.set_state(WriterStatus::STATE_ABANDONED);
        return SaveWriter(scope, record);
      });
}

absl::StatusOr<Page<WriterStatus>> Store::ListWriters(const SessionKey& key,
                                                      const PageRequest& page) {
  return FromSession<Page<WriterStatus>>(*database_, key, Access::kRead, [&](SessionScope& scope) {
    return MakePage<WriterStatus>(
        scope.sql.Query(
            absl::StrCat("SELECT ", WriterRow::kColumns,
                         " FROM writers WHERE session = $1 AND name > $2 ORDER BY name LIMIT $3"),
            {scope.id, page.after, page.size + 1}),
        page, [&](const Row& row) { return WriterRow::From(row).Listed(scope.sql.Now()); });
  });
}

}  // namespace quantd::server
