// Each call runs on a fiber: a stack of its own, which has a thread only while it has work. So a
// call is written as if it blocked, and yet its waits cost no thread.
//
// A fiber may wake on another thread. It must not wait while it holds a std::mutex, or inside a
// `catch`. Any other blocking is allowed, and keeps the thread.
#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"

namespace quantd::server {

struct Caller;
class Fiber;

// Wakes one waiter, which may be a fiber or a plain thread. Any thread may set it.
class Event {
 public:
  void Set();
  // Returns once it has been set since the last return, or at `deadline`. It may also return
  // early, so check what you are waiting for.
  void Wait(absl::Time deadline = absl::InfiniteFuture());

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool is_set_ = false;
  Fiber* parked_ = nullptr;
};

// Runs fibers on up to `max_threads` threads, which it starts as they are needed. The tenant with
// the fewest running goes first, and none may take the last few threads. Thread-safe.
class Scheduler {
 public:
  explicit Scheduler(int max_threads);
  // Waits for all fibers to end.
  ~Scheduler();

  // `caller` is `Caller::Current()` inside `body`, which must keep it alive and must not throw.
  // Unavailable if there is no memory for a stack.
  absl::Status Start(const Caller& caller, std::function<void()> body);

  class Pool;

 private:
  std::unique_ptr<Pool> pool_;
};

// Runs `work` on the stack of the fiber's thread, for libraries that need a deep one or check
// where it lies, as oneTBB and Python do. Afterwards, fibers that lack a thread get their turn.
void OnThreadStack(absl::FunctionRef<void()> work);

}  // namespace quantd::server
