#include "server/store/writer_queue.h"

#include <algorithm>
#include <vector>

#include "absl/cleanup/cleanup.h"

namespace quantd::server {

void WriterQueue::Submit(const std::string& session, WriterChange& own, Run run) {
  std::vector<WriterChange*> group;
  group.reserve(kMaxGroup);
  std::unique_lock lock(mutex_);
  std::deque<WriterChange*>& queue = queues_[session];
  queue.push_back(&own);
  const auto awaits_company = [&] {
    return queue.size() < kMaxGroup && queue.front()->company.is_coming();
  };
  if (queue.size() > 1 && !awaits_company()) queue.front()->caller.signals->event.Set();
  const auto wait = [&](absl::Time until) {
    lock.unlock();
    own.caller.signals->event.Wait(until);
    lock.lock();
  };
  const absl::Time go_alone = absl::Now() + own.company.wait;
  while (!own.is_done && queue.front() != &own) wait(absl::InfiniteFuture());
  if (own.is_done) return;
  while (awaits_company() && absl::Now() < go_alone) wait(go_alone);

  std::copy_n(queue.begin(), std::min(queue.size(), kMaxGroup), std::back_inserter(group));
  lock.unlock();
  absl::Status status = absl::InternalError("the commit was cut short");
  const absl::Cleanup release = [&] {
    // The others did not give up, so the next of them tries again.
    if (absl::IsCancelled(status) || absl::IsDeadlineExceeded(status)) group = {&own};
    lock.lock();
    for (WriterChange* change : group) {
      if (!status.ok()) change->result = status;
      change->is_done = true;
      change->caller.signals->event.Set();
      queue.pop_front();
    }
    if (queue.empty()) {
      queues_.erase(session);
    } else {
      queue.front()->caller.signals->event.Set();
    }
  };
  status = run(group);
}

}  // namespace quantd::server
