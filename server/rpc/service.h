#pragma once

#include <memory>
#include <stop_token>

#include "server/log.h"
#include "server/resources.h"
#include "server/tokens.h"

namespace grpc {
class ServerBuilder;
}

namespace quantd::server {

struct ServerOptions;

inline constexpr const char* kServiceName = "quantd.v1.QuantizationService";

// The gRPC service: takes calls from completion queues, checks their tokens, and runs each on a
// fiber. `resources`, `tokens` and `log` must outlive it.
class Service {
 public:
  // Registers itself with `builder`.
  Service(const ServerOptions& options, Resources& resources, Tokens& tokens, const Log& log,
          std::stop_token draining, grpc::ServerBuilder& builder);
  ~Service();

  // After the server has been built.
  void Start();
  // After the server has been shut down, and before it is destroyed. Waits for all calls to end.
  void Stop();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace quantd::server
