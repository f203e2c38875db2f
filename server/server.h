#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <stop_token>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "proto/transport/security.h"
#include "server/log.h"

namespace grpc {
class Channel;
}

namespace quantd::kernels {
class Backend;
}

namespace quantd::wire {
class DirectCalls;
}

namespace quantd::server {

struct ServerOptions {
  // "HOST:PORT", where port 0 picks a free one, or "unix:PATH". Empty to serve
  // only this process.
  std::string listen;
  // Allows listening beyond loopback, without encryption or credentials.
  bool insecure = false;
  std::string store;  // See OpenDatabase.
  std::string backend = "auto";
  int threads = 0;                   // For the CPU's kernels; 0 for all.
  int64_t memory_budget = 0;         // 0 for half of the machine's memory.
  int64_t device_memory_budget = 0;  // For each GPU; 0 for nine tenths of what is free.
  int max_waiting_calls = 8192;
  absl::Duration commit_interval = absl::Seconds(5);
  absl::Duration stall_timeout = absl::Minutes(2);
  absl::Duration drain_timeout = absl::Seconds(20);
  LogLevel log_level = LogLevel::kOff;

  int store_connections = 16;  // For PostgreSQL.
  // The paths of PEM files. With an authority, clients need certificates from it.
  wire::TlsFiles tls = {};
  std::string tenants = {};  // The path of the tenants' file. Empty to let any caller in.
  // How long the server goes on serving once unready, for balancers to notice.
  absl::Duration drain_delay = absl::ZeroDuration();
  // How far a call may fall behind with its messages while others wait for what it holds.
  absl::Duration progress_timeout = absl::Seconds(20);
  int64_t stream_window = 64 << 10;  // What a client may send on a call before it is read.
  absl::Duration max_connection_age = absl::Minutes(10);
  std::string cuda_libraries = {};  // The folder of cuBLAS and cuSOLVER. Empty to search.
  // If set, the server uses only the GPU that this returns when a GPU is first needed.
  std::function<int()> choose_gpu = {};
  // If set, the server uses what this makes of its backend.
  std::function<std::unique_ptr<kernels::Backend>(std::unique_ptr<kernels::Backend>)> wrap_backend =
      {};

  // The path of the store, or empty if it is not a file.
  std::string StoreFile() const;
};

class Server {
 public:
  // A wait for its store ends at the `deadline`, or on `stop`.
  static absl::StatusOr<std::unique_ptr<Server>> Start(const ServerOptions& options,
                                                       absl::Time deadline = absl::InfiniteFuture(),
                                                       const std::stop_token& stop = {});

  // Drains, unless that has been done.
  ~Server();

  // Turns unready, waits for the drain delay, refuses new calls, commits what its
  // streams hold, and gives running calls the drain timeout to end.
  void Drain();

  // These are thread-safe. A server that is not live recovers only by a restart.
  enum class Readiness : uint8_t { kReady, kNoStore, kFailed, kFull, kStopping };
  bool live() const;
  Readiness readiness() const;
  std::string MetricsText() const;
  const Log& log() const;

  // Why its store may lose data; usually empty.
  std::string StoreWarning() const;
  // Where it listens, with the port that was picked.
  const std::string& address() const;
  // A channel that needs no socket. It must not be used once the server is gone.
  std::shared_ptr<grpc::Channel> InProcessChannel();
  // For a client on that channel, whose tensors then need no messages.
  std::shared_ptr<wire::DirectCalls> direct_calls() const;

 private:
  struct Parts;
  explicit Server(std::unique_ptr<Parts> parts);

  std::unique_ptr<Parts> parts_;
};

// A server inside a client's process is a Server that does not listen.
using EmbeddedServer = Server;

// Settings for the whole process that gRPC's throughput depends on. For our own
// programs, never for a host process. Each of the allocator's `arenas` keeps free memory of
// its own, up to the most that it ever needed; with fewer, threads wait more for each other.
void TuneProcess(int arenas);

// Likewise, for a program that serves others: raises its limit on descriptors as far as it may, and
// has gRPC write to our log, which cannot block.
void PrepareToServe(LogLevel log_level);

}  // namespace quantd::server
