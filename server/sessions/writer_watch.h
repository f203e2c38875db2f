#pragma once

#include "server/scheduling/budget.h"
#include "server/scheduling/shared_by_key.h"
#include "server/store/store.h"

namespace quantd::server {

// Lets calls wait for a session's writers. Only one of those that wait for the same session looks
// at the store: when a writer ends on this replica, and now and then for what happens on others.
// Thread-safe.
class WriterWatch {
 public:
  // Returns once no writer is to come, or none has finished for as long as `patience`, or the
  // caller's deadline is near. The key must have its incarnation.
  absl::StatusOr<WriterCensus> Await(Store& store, const SessionKey& key, const Caller& caller,
                                     absl::Duration patience);
  // A writer has finished, or was abandoned.
  void Notify(const SessionKey& key);

 private:
  struct Watch {
    Budget turn{{.capacity = 1}};
    std::mutex mutex;
    std::shared_ptr<Caller::Signals> watcher;  // Guarded by the mutex.
  };
  std::shared_ptr<Watch> WatchOf(const SessionKey& key);

  SharedByKey<Watch> watches_;
};

}  // namespace quantd::server
