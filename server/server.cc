#include "server/server.h"

#include <arpa/inet.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/impl/service_type.h>
#include <malloc.h>

#include <optional>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "kernels/status.h"
#include "kernels/text.h"
#include "proto/ticker.h"
#include "proto/wire.h"
#include "server/backends.h"
#include "server/rpc/service.h"

namespace quantd::server {
namespace {

constexpr const char* kServiceName = "quantd.v1.QuantizationService";

bool IsUnixSocket(const std::string& address) { return absl::StartsWith(address, "unix:"); }

bool IsLoopback(const std::string& host) {
  in_addr v4{};
  return host == "localhost" || host == "[::1]" ||
         (inet_pton(AF_INET, host.c_str(), &v4) == 1 && ntohl(v4.s_addr) >> 24 == 127);
}

absl::Status CheckListen(const ServerOptions& options) {
  const std::string& address = options.listen;
  if (address.empty() || IsUnixSocket(address)) return absl::OkStatus();
  const size_t colon = address.rfind(':');
  int port = 0;
  if (colon == std::string::npos || !absl::SimpleAtoi(address.substr(colon + 1), &port) ||
      port < 0 || port > 65535) {
    return Invalid("cannot listen on %s; give HOST:PORT, such as 127.0.0.1:50051", Quote(address));
  }
  if (options.insecure || IsLoopback(address.substr(0, colon))) return absl::OkStatus();
  return Invalid(
      "listening on %s would let other machines in, unencrypted and without credentials; listen on "
      "127.0.0.1, or pass --insecure if the network is trusted",
      Quote(address));
}

void Configure(grpc::ServerBuilder& builder) {
  builder.SetMaxReceiveMessageSize(wire::kMaxMessageBytes);
  // Otherwise a second server would silently share the port.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, wire::kStreamWindowBytes);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_FRAME_SIZE, static_cast<int>(wire::kChunkBytes));
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, wire::kKeepaliveMillis);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, wire::kKeepaliveTimeoutMillis);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             wire::kKeepaliveMillis / 2);
  // A small compressed message can inflate beyond any limit.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
}

}  // namespace

struct Server::Parts {
  explicit Parts(const ServerOptions& given)
      : options(given),
        log(given.log_level),
        memory(given.memory_budget > 0 ? given.memory_budget : DefaultMemoryBudget(),
               given.max_waiting_calls) {}

  void DeleteExpiredSessions() const {
    const absl::StatusOr<int64_t> count = store->DeleteExpiredSessions();
    if (!count.ok()) {
      log.Write(LogLevel::kWarning, "expiry failed", {{"message", count.status().message()}});
    } else if (*count > 0) {
      log.Write(LogLevel::kInfo, "sessions expired", {{"count", *count}});
    }
  }

  // A GPU that has faulted works again only in a new process.
  void CheckBackend() {
    const absl::Status health = backend->Health();
    if (health.ok() || std::exchange(failed, true)) return;
    log.Write(LogLevel::kError, "backend failed", {{"message", health.message()}});
    grpc->GetHealthCheckService()->Shutdown();
  }

  const ServerOptions options;
  const Log log;
  MemoryBudget memory;
  std::unique_ptr<Store> store;
  std::unique_ptr<kernels::Backend> backend;
  std::optional<Resources> resources;
  std::stop_source draining;
  std::unique_ptr<grpc::Service> service;
  std::unique_ptr<grpc::Server> grpc;
  std::string address;
  bool failed = false;
  std::optional<Ticker> expiry;
  std::optional<Ticker> health_check;
};

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const ServerOptions& options) {
  RETURN_IF_ERROR(CheckListen(options));
  auto parts = std::make_unique<Parts>(options);
  ASSIGN_OR_RETURN(parts->backend, OpenBackend(options, parts->log));
  ASSIGN_OR_RETURN(auto database, OpenDatabase(options.store));
  ASSIGN_OR_RETURN(parts->store, Store::Open(std::move(database)));
  Resources& resources = parts->resources.emplace(
      Resources{*parts->store, *parts->backend, parts->memory, options.commit_interval});
  parts->service =
      NewService(resources, parts->log, parts->draining.get_token(), options.stall_timeout);

  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  Configure(builder);
  builder.RegisterService(parts->service.get());
  int port = 0;
  if (!options.listen.empty()) {
    builder.AddListeningPort(options.listen, grpc::InsecureServerCredentials(), &port);
  }
  parts->grpc = builder.BuildAndStart();
  if (parts->grpc == nullptr) {
    return Error(absl::StatusCode::kUnavailable,
                 "cannot listen on %s; stop what is using it, or choose another with --listen",
                 Quote(options.listen));
  }
  parts->grpc->GetHealthCheckService()->SetServingStatus(kServiceName, true);
  parts->address =
      options.listen.empty() || IsUnixSocket(options.listen)
          ? options.listen
          : absl::StrCat(options.listen.substr(0, options.listen.rfind(':') + 1), port);
  parts->DeleteExpiredSessions();
  parts->expiry.emplace(absl::Minutes(1), [&own = *parts] { own.DeleteExpiredSessions(); });
  parts->health_check.emplace(absl::Milliseconds(250), [&own = *parts] { own.CheckBackend(); });
  parts->log.Write(LogLevel::kInfo, "serving",
                   {{"address", parts->address},
                    {"version", QUANTD_VERSION},
                    {"backend", parts->backend->Name()},
                    {"store", parts->store->Kind()},
                    {"memory_budget", parts->memory.capacity()}});
  return std::unique_ptr<Server>(new Server(std::move(parts)));
}

Server::Server(std::unique_ptr<Parts> parts) : parts_(std::move(parts)) {}

// NOLINTNEXTLINE(bugprone-exception-escape): logging throws only when memory is gone.
Server::~Server() {
  parts_->log.Write(LogLevel::kInfo, "draining");
  parts_->health_check.reset();
  parts_->grpc->GetHealthCheckService()->Shutdown();
  parts_->draining.request_stop();
  parts_->grpc->Shutdown(absl::ToChronoTime(absl::Now() + parts_->options.drain_timeout));
  parts_->grpc->Wait();
  parts_->log.Write(LogLevel::kInfo, "stopped");
}

const std::string& Server::address() const { return parts_->address; }

std::shared_ptr<grpc::Channel> Server::InProcessChannel() {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(wire::kMaxMessageBytes);
  return parts_->grpc->InProcessChannel(arguments);
}

void TuneProcess() {
  // Debian's Abseil otherwise tracks the order of every lock that gRPC takes.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
#ifdef __GLIBC__
  // Keep freed chunks in the heap, rather than unmap them and fault them in again.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 64 << 20);
  // Each arena keeps its own free memory, so many would outgrow the budget.
  mallopt(M_ARENA_MAX, 4);
#endif
}

}  // namespace quantd::server
