#pragma once

#include <span>

#include "server/rpc/messages.h"

namespace quantd::server {

// One method of the service.
struct Handler {
  const char* method;
  absl::Status (*serve)(Resources&, const Caller&, CallMessages&);
  // Only for those whose client streams: sends the `Failure` of proxy.proto.
  void (*announce)(const grpc::Status&, CallMessages&) = nullptr;

  bool is_streaming() const { return announce != nullptr; }
};

std::span<const Handler> Handlers();

}  // namespace quantd::server
