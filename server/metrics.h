#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/scheduling/budget.h"

namespace quantd::server {

// A server's Prometheus metrics. No label holds a user's text. Thread-safe.
class Metrics {
 public:
  enum class Direction : uint8_t { kIn, kOut };

  // The statuses that tell of a fault in the server, and not in the call.
  static constexpr absl::StatusCode kFaults[] = {
      absl::StatusCode::kInternal, absl::StatusCode::kDataLoss, absl::StatusCode::kUnknown};
  // What the server knows of itself as it is asked.
  struct State {
    bool is_ready = false;
    int connections = 0;
    int max_connections = 0;
  };

  // `memory` must outlive it.
  explicit Metrics(const Budget& memory);
  ~Metrics();

  // Starts its counts at 0. Otherwise the first fault would show as no rise.
  void DeclareMethod(const char* method);
  void BeginCall(const char* method);
  void EndCall(const char* method, absl::StatusCode code, absl::Duration time);
  // Calls that have begun and not ended.
  int active_calls() const { return active_calls_; }
  void CountBytes(const char* method, Direction direction, size_t bytes);
  void CountCommit(absl::Duration time);
  void CountKernels(absl::Duration time);

  // In Prometheus's text format.
  std::string Text(const State& state);

 private:
  struct Families;
  const Budget& memory_;
  std::unique_ptr<Families> families_;
  std::atomic<int> active_calls_ = 0;
};

}  // namespace quantd::server
