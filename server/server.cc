#include "server/server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>
#include <unistd.h>

#include <atomic>
#include <fstream>
#include <list>
#include <optional>

#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/transport/ticker.h"
#include "proto/wire.h"
#include "server/acceptor.h"
#include "server/backends.h"
#include "server/listening.h"
#include "server/rpc/direct_service.h"
#include "server/rpc/service.h"

namespace quantd::server {
namespace {

constexpr absl::Duration kLinger = absl::Milliseconds(500);
constexpr int64_t kSpareMemoryBytes = int64_t{64} << 20;
constexpr int64_t kArrivingBytes = int64_t{128} << 20;
constexpr int64_t kConnectionBytes = 128 << 10;
// For the HTTP port, files, GPUs and gRPC itself. The store's connections come on top.
constexpr int kKeptDescriptors = 192;

// Half of the memory of the machine, or of the container's limit.
int64_t DefaultMemoryBudget() {
  int64_t memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const char* file :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    int64_t limit = 0;
    if (std::ifstream(file) >> limit) memory = std::min(memory, limit);
  }
  return memory / 2;
}

}  // namespace

std::string ServerOptions::StoreFile() const { return SqlitePathOf(store); }

struct Server::Parts {
  explicit Parts(const ServerOptions& given)
      : options(given),
        log(given.log_level),
        memory({.capacity = given.memory_budget > 0 ? given.memory_budget : DefaultMemoryBudget(),
                .spare = kSpareMemoryBytes,
                .max_waiting = given.max_waiting_calls}) {}

  // Each has its own thread, since the store may keep one waiting. It takes its turns there as a
  // tenant would, under a name that none can have.
  void AddChore(absl::Duration interval, std::function<void()> chore) {
    const Caller& caller = chore_callers.emplace_back(Caller{.tenant = {"/chores"}});
    chores.emplace_back(interval, [&caller, chore = std::move(chore)] {
      const Caller::Scope scope(caller);
      chore();
    });
  }

  void StopChores() {
    for (const Caller& caller : chore_callers) caller.signals->Cancel();
    chores.clear();
  }

  void DeleteExpiredSessions() const {
    const absl::StatusOr<int64_t> count = store->DeleteExpiredSessions();
    if (stopping) return;
    if (!count.ok()) {
      log.Write(LogLevel::kWarning, "expiry failed", {{"message", count.status().message()}});
    } else if (*count > 0) {
      log.Write(LogLevel::kInfo, "sessions expired", {{"count", *count}});
    }
  }

  // A GPU that has faulted works again only in a new process.
  void CheckBackend() {
    const absl::Status health = backend->Health();
    if (health.ok() || failed.exchange(true)) return;
    log.Write(LogLevel::kError, "backend failed", {{"message", health.message()}});
    grpc->GetHealthCheckService()->Shutdown();
  }

  void CheckStore() {
    const absl::Status health = store->Check();
    if (stopping) return;
    if (has_store.exchange(health.ok()) != health.ok()) {
      log.Write(health.ok() ? LogLevel::kInfo : LogLevel::kError,
                health.ok() ? "store regained" : "store lost", {{"message", health.message()}});
    }
    // The empty name stays healthy, since a restart would not help.
    grpc->GetHealthCheckService()->SetServingStatus(kServiceName,
                                                    health.ok() && !acceptor->is_full());
  }

  // No budget sees a message while it arrives. gRPC cuts streams off once those pass its quota.
  void SizeQuota() {
    grpc_quota.Resize(kArrivingBytes + memory.capacity() +
                      kConnectionBytes * acceptor->connections() +
                      options.stream_window * metrics.active_calls());
  }

  void CheckConnections() {
    if (!acceptor->is_full()) {
      connections_fault = absl::OkStatus();
      return;
    }
    LogOnce(
        "connections refused",
        Error(
            absl::StatusCode::kResourceExhausted,
            "there are descriptors for only %d; raise the hard limit (ulimit -Hn), or add replicas",
            acceptor->max_connections()),
        connections_fault);
  }

  // gRPC reloads the TLS files by itself, but would not say what is wrong with them.
  void ReloadSecrets() {
    const absl::StatusOr<bool> changed = tokens->Reload();
    if (changed.value_or(false)) log.Write(LogLevel::kInfo, "tokens reloaded");
    LogOnce("tokens not reloaded", changed.status(), tokens_fault);
    LogOnce("tls files broken", wire::CheckTlsFiles(options.tls), tls_fault);
  }

  void LogOnce(const char* event, const absl::Status& status, absl::Status& last) const {
    if (std::exchange(last, status) == status || status.ok()) return;
    log.Write(LogLevel::kError, event, {{"message", status.message()}});
  }

  const ServerOptions options;
  const Log log;
  Budget memory;
  Metrics metrics{memory};
  std::unique_ptr<Tokens> tokens;
  absl::Status tokens_fault;
  absl::Status tls_fault;
  absl::Status connections_fault;
  std::unique_ptr<Store> store;
  std::unique_ptr<kernels::Backend> backend;
  std::unique_ptr<Resources> resources;
  std::stop_source draining;
  grpc::ResourceQuota grpc_quota;
  std::unique_ptr<Service> service;
  std::shared_ptr<DirectService> direct;
  std::unique_ptr<grpc::Server> grpc;
  std::unique_ptr<Listener> listener;
  std::unique_ptr<Acceptor> acceptor;
  std::string address;
  std::atomic<bool> failed = false;
  std::atomic<bool> has_store = true;
  std::atomic<bool> stopping = false;
  std::list<Caller> chore_callers;
  std::list<Ticker> chores;
};

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const ServerOptions& options,
                                                      absl::Time deadline,
                                                      const std::stop_token& stop) {
  const Caller starter{.deadline = deadline};
  const Caller::Scope scope(starter);
  const std::stop_callback on_stop(stop, [&] { starter.signals->Cancel(); });
  RETURN_IF_ERROR(CheckListening(options));
  auto parts = std::make_unique<Parts>(options);
  ASSIGN_OR_RETURN(parts->tokens, Tokens::Open(options.tenants));
  ASSIGN_OR_RETURN(auto backend, OpenBackend(parts->options, parts->log));
  if (options.wrap_backend) backend = options.wrap_backend(std::move(backend));
  parts->backend = ForCalls(std::move(backend), parts->metrics);
  ASSIGN_OR_RETURN(auto database, OpenDatabase(options.store, options.store_connections));
  ASSIGN_OR_RETURN(parts->store, Store::Open(std::move(database)));
  parts->resources.reset(new Resources{*parts->store, *parts->backend, parts->memory,
                                       parts->metrics, options.commit_interval});
  Parts& own = *parts;
  if (!options.listen.empty()) {
    auto listener = Listener::Open(options.listen);
    if (!listener.ok()) {
      return Error(
          absl::StatusCode::kUnavailable,
          "cannot listen on %s (%s); stop what is using it, or choose another with --listen",
          Quote(options.listen), listener.status().message());
    }
    own.listener = *std::move(listener);
    own.address = own.listener->address();
  }

  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  // The threads serve reflection, which needs no token.
  builder.SetResourceQuota(own.grpc_quota.SetMaxThreads(4));
  auto serve = ConfigureListening(options, builder);
  own.service = std::make_unique<Service>(options, *own.resources, *own.tokens, own.log,
                                          own.draining.get_token(), builder);
  own.direct =
      std::make_shared<DirectService>(*own.resources, *own.tokens, own.draining.get_token());
  own.grpc = builder.BuildAndStart();
  if (own.grpc == nullptr)
    return absl::InternalError("gRPC would not start; see what it has logged");
  own.grpc->GetHealthCheckService()->SetServingStatus(kServiceName, true);
  own.service->Start();
  own.DeleteExpiredSessions();
  own.AddChore(absl::Minutes(1), [&own] { own.DeleteExpiredSessions(); });
  own.AddChore(absl::Milliseconds(250), [&own] { own.CheckBackend(); });
  if (!options.listen.empty()) {
    own.acceptor = std::make_unique<Acceptor>(
        *own.listener, MaxConnections(kKeptDescriptors + options.store_connections),
        std::move(serve));
    own.SizeQuota();
    own.AddChore(absl::Milliseconds(250), [&own] { own.SizeQuota(); });
    own.AddChore(absl::Milliseconds(500), [&own] { own.CheckStore(); });
    own.AddChore(absl::Seconds(1), [&own] {
      own.ReloadSecrets();
      own.CheckConnections();
      Log::CatchUp();
    });
    if (const std::string warning = own.store->Warning(); !warning.empty())
      own.log.Write(LogLevel::kWarning, "store at risk", {{"message", warning}});
    own.log.Write(LogLevel::kInfo, "serving",
                  {{"address", own.address},
                   {"version", QUANTD_VERSION},
                   {"backend", own.backend->Name()},
                   {"store", own.store->Kind()},
                   {"memory_budget", own.memory.capacity()}});
  }
  return std::unique_ptr<Server>(new Server(std::move(parts)));
}

Server::Server(std::unique_ptr<Parts> parts) : parts_(std::move(parts)) {}

// NOLINTNEXTLINE(bugprone-exception-escape): logging throws only when memory is gone.
Server::~Server() { Drain(); }

void Server::Drain() {
  if (parts_->stopping.exchange(true)) return;
  parts_->log.Write(LogLevel::kInfo, "draining");
  parts_->grpc->GetHealthCheckService()->Shutdown();
  absl::SleepFor(parts_->options.drain_delay);
  const bool busy = parts_->metrics.active_calls() > 0 && !parts_->options.listen.empty();
  parts_->draining.request_stop();
  const absl::Time deadline = absl::Now() + parts_->options.drain_timeout;
  if (busy) {
    // Shutdown closes a socket as soon as its last call has been written. Whatever the peer
    // then sends resets the connection, and the reset discards what it has not yet read.
    while (parts_->metrics.active_calls() > 0 && absl::Now() < deadline)
      absl::SleepFor(absl::Milliseconds(50));
    absl::SleepFor(std::min(kLinger, deadline - absl::Now()));
  }
  if (parts_->acceptor != nullptr) parts_->acceptor->Stop();
  parts_->grpc->Shutdown(absl::ToChronoTime(deadline));
  parts_->service->Stop();
  parts_->direct->Stop(deadline);
  parts_->StopChores();
  parts_->log.Write(LogLevel::kInfo, "stopped");
}

bool Server::live() const { return !parts_->failed; }

Server::Readiness Server::readiness() const {
  if (parts_->failed) return Readiness::kFailed;
  if (parts_->stopping) return Readiness::kStopping;
  if (!parts_->has_store) return Readiness::kNoStore;
  return parts_->acceptor != nullptr && parts_->acceptor->is_full() ? Readiness::kFull
                                                                    : Readiness::kReady;
}

std::string Server::MetricsText() const {
  Metrics::State state{.is_ready = readiness() == Readiness::kReady};
  if (parts_->acceptor != nullptr) {
    state.connections = parts_->acceptor->connections();
    state.max_connections = parts_->acceptor->max_connections();
  }
  return parts_->metrics.Text(state);
}

std::string Server::StoreWarning() const { return parts_->store->Warning(); }

const Log& Server::log() const { return parts_->log; }

const std::string& Server::address() const { return parts_->address; }

std::shared_ptr<grpc::Channel> Server::InProcessChannel() {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(wire::kMaxMessageBytes);
  return parts_->grpc->InProcessChannel(arguments);
}

std::shared_ptr<wire::DirectCalls> Server::direct_calls() const { return parts_->direct; }

}  // namespace quantd::server
