#pragma once

#include <algorithm>
#include <atomic>
#include <deque>
#include <memory>
#include <span>

#include "kernels/base/shared_bytes.h"
#include "server/scheduling/budget.h"
#include "server/scheduling/shared_by_key.h"
#include "server/store/store.h"

namespace quantd::server {

// Gives a session's writers its bounds in turns, each of which lasts until that writer has
// committed. If all ranks got them at once, none would gain from what the others send. So few go at
// first, when each sends everything, and many once there are bounds. Thread-safe.
class BoundsTurns {
 public:
  struct Turn {
    Budget::Reservation place;
    Budget::Reservation on_its_way;  // To be given up as its commit reaches the store.
  };

  absl::StatusOr<Turn> Take(const Caller& caller);
  // Whose holder has been given bounds, and so will send little.
  void Lighten(Turn& turn);
  // A writer has committed, and sent that share of its ranges' bytes.
  void Count(double share);
  // For a commit to wait for. The more that they send, the more a shared transaction saves.
  Company company() const;
  // Bounds that were read before this are much weaker than the store's.
  absl::Time outdated_until() const { return absl::FromUnixNanos(outdated_until_); }

 private:
  static constexpr int64_t kMostAtOnce = WriterQueue::kMaxGroup;
  static constexpr int64_t kFirstAtOnce = 6;

  int64_t Weight() const;

  Budget front_{{.capacity = 1}};
  Budget turns_{{.capacity = kMostAtOnce}};
  Budget on_their_way_{{.capacity = kMostAtOnce}};
  std::atomic<bool> has_bounds_ = false;
  std::atomic<double> share_ = 1;
  std::atomic<int64_t> outdated_until_ = absl::GetCurrentTimeNanos();
};

// What writers get their bounds from. A job's ranks ask for the same ones, so these are kept for a
// moment. Old ones do no harm: ranges only widen, and a commit fails if its entry is not the same.
// Thread-safe.
class BoundsDesk {
 public:
  struct Page {
    SharedBytes message;  // An ObserveResponse, which all its readers share.
    bool has_bounds = false;
  };

  std::shared_ptr<BoundsTurns> TurnsOf(const SessionKey& session) {
    return turns_.Get(session.text());
  }
  // For up to wire::kBoundsPerMessage keys.
  absl::StatusOr<Page> Read(Store& store, const SessionKey& session,
                            std::span<const v1::EntryKey> keys, absl::Time read_after);

 private:
  struct Kept {
    std::string name;
    absl::Time read;
    Page page;
    size_t bytes;
  };

  SharedByKey<BoundsTurns> turns_;
  struct Reading {
    Budget turn{{.capacity = 1}};
  };
  SharedByKey<Reading> readings_;
  std::mutex mutex_;       // Guards the rest.
  std::deque<Kept> kept_;  // The oldest first.
  size_t kept_bytes_ = 0;
};

}  // namespace quantd::server
