#pragma once

#include <condition_variable>
#include <mutex>
#include <stop_token>

#include "proto/direct_calls.h"
#include "server/resources.h"
#include "server/tokens.h"

namespace quantd::server {

// Serves the tensor calls of the server's own process, for the tenant that needs no token.
class DirectService final : public wire::DirectCalls {
 public:
  // `resources` and `tokens` must last until Stop returns.
  DirectService(Resources& resources, Tokens& tokens, std::stop_token draining)
      : resources_(resources), tokens_(tokens), draining_(std::move(draining)) {}

  absl::Status Run(Start start, wire::DirectClient& client, absl::Time deadline,
                   const std::stop_token& stop) override;

  // Once the server is draining: waits for the calls to end, and cancels them at the `deadline`.
  void Stop(absl::Time deadline);

 private:
  Resources& resources_;
  Tokens& tokens_;
  const std::stop_token draining_;
  std::stop_source cancelling_;
  std::mutex mutex_;  // Guards `running_`.
  std::condition_variable ended_;
  int running_ = 0;
};

}  // namespace quantd::server
