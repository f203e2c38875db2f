#include "server/scheduling/fibers.h"

#include <algorithm>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "server/scheduling/caller.h"
#include "server/scheduling/stack.h"

namespace quantd::server {

// Sets events at their times, on one thread.
class Timers {
 public:
  using Timer = std::pair<absl::Time, Event*>;

  void Add(const Timer& timer) {
    const std::lock_guard lock(mutex_);
    due_.insert(timer);
    if (timer.first < wakes_at_) changed_.notify_one();
  }

  // Its event is not touched afterwards.
  void Remove(const Timer& timer) {
    const std::lock_guard lock(mutex_);
    due_.erase(timer);
  }

 private:
  void Run(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (!stop.stop_requested()) {
      const absl::Time now = absl::Now();
      for (; !due_.empty() && due_.begin()->first <= now; due_.erase(due_.begin()))
        due_.begin()->second->Set();
      wakes_at_ = now + absl::Hours(1);
      const auto has_earlier = [&] { return !due_.empty() && due_.begin()->first < wakes_at_; };
      if (has_earlier()) wakes_at_ = due_.begin()->first;
      changed_.wait_until(lock, stop, absl::ToChronoTime(wakes_at_), has_earlier);
    }
  }

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::set<Timer> due_;
  absl::Time wakes_at_;
  std::jthread thread_{[this](const std::stop_token& stop) { Run(stop); }};
};

namespace {

thread_local Fiber* running = nullptr;

// Not inlined, since a compiler may keep the address of a thread's variable across a switch.
[[gnu::noinline]] Fiber* RunningFiber() { return running; }

}  // namespace

class Fiber {
 public:
  // What its thread does for a fiber that has just left its stack.
  enum class Next : uint8_t { kGoOn, kGiveWay, kPark };
  using Errand = absl::FunctionRef<Next()>;

  void Leave(Errand given) {
    errand = &given;
    stack->Leave();
  }

  Scheduler::Pool& pool;
  const Caller& caller;
  const std::unique_ptr<Stack> stack;
  const Errand* errand = nullptr;
};

class Scheduler::Pool {
 public:
  explicit Pool(int max_threads)
      : max_threads_(max_threads), tenant_threads_(max_threads - max_threads / 4) {
    threads_.emplace_back([this] { Work(); });
  }

  ~Pool() {
    std::unique_lock lock(mutex_);
    emptied_.wait(lock, [this] { return fibers_ == 0; });
    is_closing_ = true;
    has_work_.notify_all();
    lock.unlock();
    threads_.clear();
  }

  // Takes it over, until it ends.
  void Add(std::unique_ptr<Fiber> fiber) {
    const std::lock_guard lock(mutex_);
    ++fibers_;
    Enqueue(*fiber.release());
  }

  void Wake(Fiber& fiber) {
    const std::lock_guard lock(mutex_);
    Enqueue(fiber);
  }

  Timers& timers() { return timers_; }

 private:
  struct Queue {
    std::deque<Fiber*> ready;
    int running = 0;
  };
  using Queues = std::map<std::string, Queue>;  // By tenant.

  void Enqueue(Fiber& fiber) {
    queues_[fiber.caller.tenant.name].ready.push_back(&fiber);
    CallThread();
  }

  // One at a time. The thread that comes calls the next, if there is still work.
  void CallThread() {
    if (is_calling_ || NextQueue() == queues_.end()) return;
    if (idle_threads_ > 0) {
      is_calling_ = true;
      has_work_.notify_one();
    } else if (std::ssize(threads_) < max_threads_) {
      try {
        threads_.emplace_back([this] { Work(); });
        is_calling_ = true;
      } catch (const std::system_error&) {  // The system allows no more, so these must do.
        return;
      }
    }
  }

  Queues::iterator NextQueue() {
    auto next = queues_.end();
    for (auto each = queues_.begin(); each != queues_.end(); ++each) {
      const Queue& queue = each->second;
      if (queue.ready.empty() || queue.running >= tenant_threads_) continue;
      if (next == queues_.end() || queue.running < next->second.running) next = each;
    }
    return next;
  }

  void Work() {
    std::unique_lock lock(mutex_);
    is_calling_ = false;
    while (!is_closing_) {
      const auto next = NextQueue();
      if (next == queues_.end()) {
        ++idle_threads_;
        has_work_.wait(lock);
        --idle_threads_;
        is_calling_ = false;
        continue;
      }
      Queue& queue = next->second;
      Fiber* const fiber = queue.ready.front();
      queue.ready.pop_front();
      ++queue.running;
      CallThread();
      lock.unlock();
      const std::optional<Fiber::Next> outcome = Run(*fiber);
      if (!outcome) delete fiber;
      lock.lock();
      if (outcome == Fiber::Next::kGiveWay) queue.ready.push_back(fiber);
      if (--queue.running == 0 && queue.ready.empty()) queues_.erase(next);
      if (!outcome && --fibers_ == 0) emptied_.notify_all();
    }
  }

  // Empty if it has ended. One that is parked may be running elsewhere by the time this returns.
  static std::optional<Fiber::Next> Run(Fiber& fiber) {
    const Caller::Scope scope(fiber.caller);
    for (;;) {
      running = &fiber;
      fiber.stack->Enter();
      running = nullptr;
      if (fiber.stack->has_ended()) return std::nullopt;
      if (const Fiber::Next next = (*fiber.errand)(); next != Fiber::Next::kGoOn) return next;
    }
  }

  const int max_threads_;
  const int tenant_threads_;
  Timers timers_;

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable has_work_;
  std::condition_variable emptied_;
  Queues queues_;
  int fibers_ = 0;
  int idle_threads_ = 0;
  bool is_calling_ = false;
  bool is_closing_ = false;
  std::vector<std::jthread> threads_;
};

Scheduler::Scheduler(int max_threads) : pool_(std::make_unique<Pool>(max_threads)) {}

Scheduler::~Scheduler() = default;

absl::Status Scheduler::Start(const Caller& caller, std::function<void()> body) {
  std::unique_ptr<Stack> stack = Stack::Create(std::move(body));
  if (stack == nullptr)
    return absl::UnavailableError("the server has no memory for another call; try again");
  pool_->Add(std::unique_ptr<Fiber>(new Fiber{*pool_, caller, std::move(stack)}));
  return absl::OkStatus();
}

void Event::Set() {
  const std::lock_guard lock(mutex_);
  is_set_ = true;
  if (Fiber* fiber = std::exchange(parked_, nullptr)) fiber->pool.Wake(*fiber);
  changed_.notify_one();
}

void Event::Wait(absl::Time deadline) {
  Fiber* const fiber = RunningFiber();
  if (fiber != nullptr) {
    const bool is_timed = deadline != absl::InfiniteFuture();
    if (is_timed) fiber->pool.timers().Add({deadline, this});
    // Only once it has left its stack may another thread enter it.
    fiber->Leave([this, fiber] {
      const std::lock_guard lock(mutex_);
      if (is_set_) return Fiber::Next::kGoOn;
      parked_ = fiber;
      return Fiber::Next::kPark;
    });
    if (is_timed) fiber->pool.timers().Remove({deadline, this});
  }
  std::unique_lock lock(mutex_);
  if (fiber == nullptr) {
    const absl::Time until = std::min(deadline, absl::Now() + absl::Hours(1));
    changed_.wait_until(lock, absl::ToChronoTime(until), [this] { return is_set_; });
  }
  is_set_ = false;
}

void OnThreadStack(absl::FunctionRef<void()> work) {
  Fiber* const fiber = RunningFiber();
  if (fiber == nullptr) return work();
  std::exception_ptr thrown;
  fiber->Leave([&] {
    try {
      work();
    } catch (...) {
      thrown = std::current_exception();
    }
    return Fiber::Next::kGiveWay;
  });
  if (thrown) std::rethrow_exception(thrown);
}

}  // namespace quantd::server
