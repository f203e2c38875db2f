#include "client/model/plan/jobs.h"

#include <algorithm>
#include <thread>

#include "client/model/plan/waiting.h"
#include "kernels/base/status.h"

namespace quantd::client {

absl::Status CheckConcurrency(int concurrency) {
  constexpr int kMaxConcurrency = 256;
  if (concurrency >= 1 && concurrency <= kMaxConcurrency) return absl::OkStatus();
  return Invalid("concurrency is %d; choose from 1 to %d", concurrency, kMaxConcurrency);
}

absl::Status RunJobs(const std::vector<std::vector<size_t>>& needs, int concurrency,
                     const CallOptions& call,
                     absl::FunctionRef<absl::Status(size_t, const CallOptions&)> job) {
  RETURN_IF_ERROR(CheckConcurrency(concurrency));
  std::stop_source stop;
  const std::stop_callback on_stop(call.stop, [&] { stop.request_stop(); });
  const CallOptions each{call.deadline, stop.get_token()};

  std::mutex mutex;  // Guards what follows.
  std::condition_variable_any changed;
  std::vector<bool> done(needs.size());
  size_t next = 0;
  absl::Status failure;
  std::exception_ptr thrown;
  const auto work = [&] {
    std::unique_lock lock(mutex);
    while (failure.ok() && next < needs.size()) {
      const size_t number = next++;
      absl::Status status = WaitUntil(changed, lock, each, [&] {
        return std::ranges::all_of(needs[number], [&](size_t earlier) { return done[earlier]; });
      });
      lock.unlock();
      std::exception_ptr error;
      try {
        if (status.ok()) status = job(number, each);
      } catch (...) {
        // A caller's source or sink may throw, which belongs on the caller's thread.
        error = std::current_exception();
        status = absl::AbortedError("an exception was thrown");
      }
      lock.lock();
      if (failure.ok()) thrown = error;
      failure.Update(status);
      done[number] = status.ok();
      changed.notify_all();
    }
    if (failure.ok()) return;
    lock.unlock();
    stop.request_stop();
  };
  {
    std::vector<std::jthread> helpers;
    while (std::ssize(helpers) + 1 < std::min<int64_t>(concurrency, std::ssize(needs)))
      helpers.emplace_back(work);
    work();
  }
  if (thrown) std::rethrow_exception(thrown);
  return failure;
}

}  // namespace quantd::client
