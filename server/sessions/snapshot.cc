#include "server/sessions/snapshot.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/statistics.h"
#include "proto/wire.h"
#include "server/sessions/sessions.h"

namespace quantd::server {
namespace {

constexpr absl::Duration kDefaultWriterWait = absl::Seconds(30);

void Describe(std::string* out, const v1::WriterStatus& writer) {
  *out += Quote(writer.name());
  if (writer.state() != v1::WriterStatus::STATE_OPEN || writer.host().empty()) return;
  const absl::Time active = absl::FromUnixSeconds(writer.active_time().seconds());
  absl::StrAppend(out, " on ", Quote(writer.host()));
  if (writer.lapsed())
    absl::StrAppend(
        out, absl::FormatTime(", silent since %Y-%m-%d %H:%M:%S UTC", active, absl::UTCTimeZone()));
}

// Adds a line, unless there are none.
void List(const char* what, const WriterCensus::Group& group, std::vector<std::string>& lines) {
  if (group.count == 0) return;
  lines.push_back(absl::StrCat(what, " (", group.count,
                               "): ", absl::StrJoin(group.first, ", ", Describe),
                               group.count > std::ssize(group.first) ? ", ..." : ""));
}

// What is still to come, and what will not.
std::vector<std::string> Missing(const WriterCensus& census) {
  std::vector<std::string> lines;
  List("unfinished writers", census.open, lines);
  if (census.writers < census.expected) {
    lines.push_back(absl::StrCat("only ", census.writers, " of ", census.expected,
                                 " expected writers have started"));
  }
  List("writers that died unfinished", census.lost, lines);
  return lines;
}

absl::StatusOr<WriterCensus> AwaitWriters(Store& store, WriterWatch& watch, const SessionKey& key,
                                          const Caller& caller,
                                          const v1::QuantizeRequest::Start& start) {
  if (start.allow_partial()) return store.CountWriters(key);
  const absl::Duration patience =
      start.has_writer_wait() ? wire::FromProto(start.writer_wait()) : kDefaultWriterWait;
  ASSIGN_OR_RETURN(WriterCensus census, watch.Await(store, key, caller, patience));
  if (census.is_complete()) return census;
  // The way out must not be cut off with the end of a long list.
  return Unready(
      "session %s is incomplete: %s; let them finish, abandon them (quantctl sessions "
      "abandon), or allow partial state (--allow-partial)",
      Quote(key.name), Abridge(absl::StrJoin(Missing(census), "; "), 1500));
}

absl::Status Changed(const v1::EntryKey& key) {
  return Unready(
      "the statistics of %s changed during the run; let all writers finish, and quantize again",
      wire::KeyLabel(key));
}

absl::Status CheckNoGap(const v1::EntryKey& key, const v1::StatisticsHeader& header) {
  int64_t covered = 0;
  int64_t resumes = header.width();
  for (const auto& count : header.row_counts()) {
    if (count.begin() > covered) {
      resumes = count.begin();
      break;
    }
    covered = count.end();
  }
  if (covered == header.width()) return absl::OkStatus();
  return Unready("%s has no rows for channels %d to %d of %d; observe the shard that holds them",
                 wire::KeyLabel(key), covered, resumes - 1, header.width());
}

}  // namespace

v1::Calibration DescribeCalibration(const WriterCensus& census) {
  v1::Calibration calibration;
  calibration.set_writers(census.writers);
  calibration.set_rejected_batches(census.rejected_batches);
  std::vector<std::string> lines = Missing(census);
  List("abandoned writers", census.abandoned, lines);
  calibration.mutable_warnings()->Add(lines.begin(), lines.end());
  if (census.repeated > 0) {
    calibration.add_warnings(absl::StrCat("ranks that had finished, and started again (",
                                          census.repeated,
                                          "): their batches count each time that they were sent"));
  }
  if (!census.rejections.empty()) {
    calibration.add_warnings(absl::StrCat("rejected batches (", census.rejected_batches,
                                          "), such as ", census.rejections[0].message()));
  }
  return calibration;
}

absl::StatusOr<Snapshot> Snapshot::Take(Store& store, WriterWatch& watch, const Caller& caller,
                                        const v1::QuantizeRequest::Start& start) {
  Snapshot snapshot(store);
  if (!start.has_session()) return snapshot;
  ASSIGN_OR_RETURN(SessionKey key, CheckedSession(caller, start.session()));
  ASSIGN_OR_RETURN(const v1::Session session, store.GetSession(key));
  key.incarnation = session.incarnation();
  ASSIGN_OR_RETURN(const WriterCensus census, AwaitWriters(store, watch, key, caller, start));
  snapshot.session_ = std::move(key);
  snapshot.ragged_ = session.options().ragged();
  snapshot.calibration_ = DescribeCalibration(census);
  for (const v1::PinnedRevision& pin : start.pinned()) {
    ASSIGN_OR_RETURN(const v1::EntryKey entry, wire::CheckedKey(pin.key()));
    const auto [place, is_new] =
        snapshot.pinned_.try_emplace({entry.role(), entry.layer()}, pin.revision());
    if (place->second != pin.revision()) return Changed(entry);
  }
  return snapshot;
}

absl::StatusOr<std::optional<Snapshot::Found>> Snapshot::Find(const std::string& layer,
                                                              v1::EntryKey::Role role) {
  if (!session_) return std::nullopt;
  const v1::EntryKey key = wire::MakeKey(layer, role);
  ASSIGN_OR_RETURN(auto stored, store_->ReadEntry(*session_, key, /*with_data=*/false));
  v1::PinnedRevision& read = revisions_.emplace_back();
  *read.mutable_key() = key;
  read.set_revision(stored ? stored->entry.revision() : 0);
  const auto pin = pinned_.find({role, layer});
  if (pin != pinned_.end() && pin->second != read.revision()) return Changed(key);
  if (!stored) return std::nullopt;

  Found found{.entry = std::move(stored->entry)};
  const v1::StatisticsHeader& header = found.entry.header();
  RETURN_IF_ERROR(CheckNoGap(key, header));
  ASSIGN_OR_RETURN(found.spec, wire::SpecOf(header));
  found.rows = wire::MaxRows(header);
  const auto fewest =
      std::ranges::min(header.row_counts(), {}, &v1::StatisticsHeader::RowCount::rows);
  if (fewest.rows() != found.rows) {
    found.unevenness = absl::StrFormat("channels %d to %d saw only %d of the %d rows",
                                       fewest.begin(), fewest.end() - 1, fewest.rows(), found.rows);
  }
  return found;
}

absl::StatusOr<Statistics> Snapshot::Load(const Found& found) const {
  const v1::Entry& entry = found.entry;
  ASSIGN_OR_RETURN(const auto stored,
                   store_->ReadEntry(session_.value(), entry.key(), /*with_data=*/true));
  if (!stored || stored->entry.revision() != entry.revision()) return Changed(entry.key());
  return wire::ReadStatistics(entry.header(), wire::AsBytes(stored->data));
}

}  // namespace quantd::server
