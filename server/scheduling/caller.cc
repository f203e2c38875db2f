#include "server/scheduling/caller.h"

#include <utility>

namespace quantd::server {
namespace {

thread_local const Caller* current_caller = nullptr;

}  // namespace

Caller::Scope::Scope(const Caller& caller) : outer_(std::exchange(current_caller, &caller)) {}

Caller::Scope::~Scope() { current_caller = outer_; }

// Not inlined, since a fiber may change threads between two calls.
[[gnu::noinline]] const Caller& Caller::Current() {
  if (current_caller != nullptr) return *current_caller;
  thread_local const Caller nameless;
  return nameless;
}

absl::Status Caller::CheckWaiting() const {
  if (draining.stop_requested()) return absl::UnavailableError("the server is stopping; try again");
  if (absl::Now() >= deadline) return absl::DeadlineExceededError("the deadline passed");
  if (is_cancelled()) return absl::CancelledError("the call was cancelled");
  return absl::OkStatus();
}

}  // namespace quantd::server
