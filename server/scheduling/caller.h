#pragma once

#include <atomic>
#include <memory>
#include <stop_token>

#include "absl/status/status.h"
#include "absl/time/clock.h"
#include "server/scheduling/fibers.h"
#include "server/tenant.h"

namespace quantd::server {

// Who is calling, and how long they are willing to wait.
struct Caller {
  // What other threads tell a call. They set the event after any change that it may be waiting for.
  struct Signals {
    void Cancel() {
      is_cancelled = true;
      event.Set();
    }

    Event event;
    std::atomic<bool> is_cancelled = false;
    std::atomic<int> wanted_holdings = 0;  // Of budgets that others are waiting for.
  };

  // Makes a caller the current one of this thread, while it lasts.
  class Scope {
   public:
    explicit Scope(const Caller& caller);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    const Caller* const outer_;
  };
  // For whom this code runs. By default a nameless caller who waits for ever.
  static const Caller& Current();

  // OK while it is worth waiting for something on the caller's behalf.
  absl::Status CheckWaiting() const;
  // The same caller, for work that goes on while the server drains.
  Caller Finishing() const { return {tenant, deadline, {}, signals}; }
  // Waits for the event, but not beyond `until` or the deadline.
  void Wait(absl::Time until = absl::InfiniteFuture()) const {
    signals->event.Wait(std::min(until, deadline));
  }

  bool is_cancelled() const { return signals->is_cancelled; }
  // Whether others wait for something that this call holds.
  bool keeps_others_waiting() const { return signals->wanted_holdings > 0; }

  Tenant tenant;
  absl::Time deadline = absl::InfiniteFuture();
  std::stop_token draining;
  std::shared_ptr<Signals> signals = std::make_shared<Signals>();
};

}  // namespace quantd::server
