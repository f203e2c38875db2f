// Which of a session's writers are still to come.
#include "absl/strings/str_cat.h"
#include "server/store/writer_row.h"

namespace quantd::server {
namespace {

using v1::WriterStatus;

// The states, and beside them that of an open writer which is not waited for.
constexpr int64_t kLost = -1;

// A writer whose lease has run out is lost only if another stands in for it, as its data would
// otherwise be missed. That is a later one of its rank. If it has none, it is whichever makes up
// the number that the session expects ($3).
std::string Standing() {
  return absl::StrCat(
      "CASE WHEN state = ", WriterStatus::STATE_OPEN,
      " AND lease > 0 AND active + lease < $2 AND (replaced = 1 OR (job_rank = '' AND $3 > 0) OR "
      "(job_rank <> '' AND EXISTS (SELECT 1 FROM writers later WHERE later.session = $1 AND "
      "later.job_rank = writers.job_rank AND later.started > writers.active))) THEN ",
      kLost, " ELSE state END");
}

}  // namespace

// Every Quantize call takes one, so it fetches no row for a writer that has finished well.
absl::StatusOr<WriterCensus> TakeCensus(SessionScope& scope) {
  WriterCensus census{.expected = scope.session.options().expected_writers()};
  const auto query = [&](const std::string& sql) {
    return scope.sql.Query(sql, {scope.id, absl::ToUnixMillis(scope.sql.Now()), census.expected});
  };
  ASSIGN_OR_RETURN(
      const auto counts,
      query(absl::StrCat("SELECT ", Standing(),
                         ", COUNT(*), CAST(SUM(replaced) AS BIGINT), CAST(SUM(rejected) AS "
                         "BIGINT) FROM writers WHERE session = $1 GROUP BY 1")));
  for (const Row& row : counts) {
    const int64_t standing = row[0].integer;
    const int64_t replaced = row[2].integer;
    if (standing != kLost) census.writers += row[1].integer - replaced;
    census.rejected_batches += row[3].integer;
    if (standing == WriterStatus::STATE_FINISHED) {
      census.finished = row[1].integer;
      census.repeated = replaced;
      continue;
    }
    WriterCensus::Group& group = standing == kLost                      ? census.lost
                                 : standing == WriterStatus::STATE_OPEN ? census.open
                                                                        : census.abandoned;
    group.count = row[1].integer;
    ASSIGN_OR_RETURN(
        const auto first,
        query(absl::StrCat("SELECT ", WriterRow::kColumns, " FROM writers WHERE session = $1 AND ",
                           Standing(), " = ", standing, " ORDER BY name LIMIT ",
                           WriterCensus::kMaxNames)));
    for (const Row& each : first)
      group.first.push_back(WriterRow::From(each).Listed(scope.sql.Now()));
  }
  if (census.rejected_batches == 0) return census;
  ASSIGN_OR_RETURN(
      const auto rejecting,
      scope.sql.Query("SELECT rejections FROM writers WHERE session = $1 AND rejected > 0 "
                      "ORDER BY name LIMIT $2",
                      {scope.id, int64_t{WriterCensus::kMaxNames}}));
  for (const Row& row : rejecting) {
    ASSIGN_OR_RETURN(const auto kept, ParseStored<WriterStatus>(row[0]));
    if (kept.rejections_size() > 0) census.rejections.push_back(kept.rejections(0));
  }
  return census;
}

absl::StatusOr<WriterCensus> Store::CountWriters(const SessionKey& key) {
  return FromSession<WriterCensus>(*database_, key, Access::kRead, TakeCensus);
}

}  // namespace quantd::server
