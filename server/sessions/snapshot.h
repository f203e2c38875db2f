#pragma once

#include <map>
#include <optional>
#include <vector>

#include "quantd/v1/quantize.pb.h"
#include "server/sessions/writer_watch.h"
#include "server/store/store.h"

namespace quantd::server {

v1::Calibration DescribeCalibration(const WriterCensus& census);

// One Quantize call's view of its session, in which statistics cannot change
// unnoticed. Without a session it is empty.
class Snapshot {
 public:
  // Waits for the session's writers as `start` asks.
  static absl::StatusOr<Snapshot> Take(Store& store, WriterWatch& watch, const Caller& caller,
                                       const v1::QuantizeRequest::Start& start);

  const std::optional<SessionKey>& session() const { return session_; }
  bool ragged() const { return ragged_; }
  const v1::Calibration& calibration() const { return calibration_; }
  // Of every entry that was looked for.
  const std::vector<v1::PinnedRevision>& revisions() const { return revisions_; }

  struct Found {
    v1::Entry entry;
    StatisticsSpec spec;
    int64_t rows = 0;
    // Set if some channels saw fewer rows than others.
    std::optional<std::string> unevenness;
  };
  // Describes the entry, without its values. FailedPrecondition if it differs
  // from its pinned revision, or if some of its channels have no rows.
  absl::StatusOr<std::optional<Found>> Find(const std::string& layer, v1::EntryKey::Role role);

  // FailedPrecondition if the entry has changed since it was found.
  absl::StatusOr<Statistics> Load(const Found& found) const;

 private:
  explicit Snapshot(Store& store) : store_(&store) {}

  Store* store_;
  std::optional<SessionKey> session_;
  bool ragged_ = false;
  v1::Calibration calibration_;
  std::map<std::pair<int, std::string>, int64_t> pinned_;  // By role and layer.
  std::vector<v1::PinnedRevision> revisions_;
};

}  // namespace quantd::server
