#include "server/sessions/writer_watch.h"

#include "kernels/base/status.h"

namespace quantd::server {
namespace {

constexpr absl::Duration kLookInterval = absl::Milliseconds(250);

}  // namespace

std::shared_ptr<WriterWatch::Watch> WriterWatch::WatchOf(const SessionKey& key) {
  return watches_.Get(SessionKey{key.tenant, key.name}.text());
}

absl::StatusOr<WriterCensus> WriterWatch::Await(Store& store, const SessionKey& key,
                                                const Caller& caller, absl::Duration patience) {
  // Stop short of the deadline, so that the answer still reaches the caller.
  const absl::Time latest =
      caller.deadline - std::min((caller.deadline - absl::Now()) / 4, absl::Seconds(1));
  const std::shared_ptr<Watch> watch = WatchOf(key);
  Budget::Reservation turn;
  absl::Time give_up;
  for (int64_t finished = -1;;) {
    ASSIGN_OR_RETURN(WriterCensus census, store.CountWriters(key));
    if (std::exchange(finished, census.finished) < census.finished)
      give_up = std::min(latest, absl::Now() + patience);
    if (census.is_complete() || absl::Now() >= give_up) return census;
    RETURN_IF_ERROR(caller.CheckWaiting());
    if (turn.amount() > 0) {
      caller.Wait(std::min(give_up, absl::Now() + kLookInterval));
    } else if (auto taken = watch->turn.Reserve(1, caller, give_up); taken.ok()) {
      turn = *std::move(taken);
      const std::lock_guard lock(watch->mutex);
      watch->watcher = caller.signals;
    }
  }
}

void WriterWatch::Notify(const SessionKey& key) {
  const std::shared_ptr<Watch> watch = WatchOf(key);
  const std::lock_guard lock(watch->mutex);
  if (watch->watcher != nullptr) watch->watcher->event.Set();
}

}  // namespace quantd::server
