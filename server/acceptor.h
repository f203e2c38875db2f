// The server takes connections itself. gRPC 1.51 stops taking any, for good, once it has run out
// of descriptors, and it would leave none for the store.
#pragma once

#include <sys/types.h>

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace quantd::server {

// The listening sockets of an address: one for each that its host has.
class Listener {
 public:
  // Takes "HOST:PORT" or "unix:PATH". An error has only the system's words.
  static absl::StatusOr<std::unique_ptr<Listener>> Open(const std::string& address);
  ~Listener();

  const std::vector<int>& sockets() const { return sockets_; }
  // With the port that was picked.
  const std::string& address() const { return address_; }

 private:
  Listener() = default;
  absl::Status OpenUnix(std::string path);
  absl::Status OpenTcp(std::string host, int port);

  std::vector<int> sockets_;
  std::string address_;
  std::string path_;  // Of a socket file to remove.
};

// Accepts connections on a thread of its own, until destroyed. Beyond `max_connections` it closes
// them at once, and clients come back later or go to another replica.
class Acceptor {
 public:
  // `serve` takes a connection over, and closes it some time.
  Acceptor(const Listener& listener, int max_connections,
           std::function<void(int listening, int connection)> serve);
  ~Acceptor() { Stop(); }

  void Stop();

  // These are thread-safe.
  int connections();
  bool is_full();
  int max_connections() const { return max_connections_; }

 private:
  void Run(const std::stop_token& stop);
  void Accept(int listening);
  void ForgetClosed();

  const Listener& listener_;
  const int max_connections_;
  const std::function<void(int, int)> serve_;
  std::mutex mutex_;
  std::map<int, ino_t> open_;  // By descriptor. Some may have been closed since `counted_`.
  absl::Time counted_;
  std::jthread thread_;
};

// The process's limit on descriptors, less `kept` for other uses, but at least half of it.
int MaxConnections(int kept);

}  // namespace quantd::server
