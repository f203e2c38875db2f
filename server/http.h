#pragma once

#include <list>
#include <memory>
#include <string>

#include "server/acceptor.h"
#include "server/server.h"

struct MHD_Daemon;  // NOLINT(readability-identifier-naming)

namespace quantd::server {

// Serves /metrics, /livez and /readyz in plain HTTP, until destroyed. A slow client takes no
// thread, and gives way to newer ones.
class HttpPort {
 public:
  // `server` must outlive it.
  static absl::StatusOr<std::unique_ptr<HttpPort>> Open(const std::string& address,
                                                        const Server& server);
  ~HttpPort();

 private:
  // For one listening socket, with a thread of its own.
  struct Daemon {
    MHD_Daemon* daemon = nullptr;
    std::list<int> connections;  // The oldest first.
  };

  HttpPort() = default;

  std::unique_ptr<Listener> listener_;
  std::list<Daemon> daemons_;
};

}  // namespace quantd::server
