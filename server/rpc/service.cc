#include "server/rpc/service.h"

#include <grpcpp/impl/rpc_service_method.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/server_builder.h>

#include <algorithm>
#include <deque>
#include <shared_mutex>
#include <thread>

#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "proto/transport/grpc_status.h"
#include "proto/wire.h"
#include "server/rpc/guard.h"
#include "server/rpc/handlers.h"
#include "server/server.h"

namespace quantd::server {
namespace {

// They run calls, and may block in the store or in a kernel.
constexpr int kMaxCallThreads = 48;
// Calls without a good token share what a tenant would have. No real one can have this name.
constexpr const char* kStrangers = "/";
// Beyond these, they are refused with no fiber, and so with no line in the log.
constexpr int kMaxStrangers = 256;

LogLevel LevelOf(const absl::Status& status) {
  if (status.ok()) return LogLevel::kInfo;
  const bool is_fault = std::ranges::count(Metrics::kFaults, status.code()) > 0;
  return is_fault ? LogLevel::kError : LogLevel::kWarning;
}

absl::string_view Authorization(const grpc::ServerContext& context) {
  const auto header = context.client_metadata().find("authorization");
  if (header == context.client_metadata().end()) return "";
  return {header->second.data(), header->second.size()};
}

}  // namespace

// Declares every method as a stream, which on the wire it is. Otherwise gRPC would read a call's
// request before we had seen its token.
class Service::Impl final : public grpc::Service {
 public:
  Impl(const ServerOptions& options, Resources& resources, Tokens& tokens, const Log& log,
       std::stop_token draining, grpc::ServerBuilder& builder)
      : patience_{options.stall_timeout, options.progress_timeout},
        resources_(resources),
        tokens_(tokens),
        log_(log),
        draining_(std::move(draining)) {
    for (const Handler& handler : Handlers()) {
      paths_.push_back(absl::StrCat("/", kServiceName, "/", handler.method));
      AddMethod(new grpc::internal::RpcServiceMethod(
          paths_.back().c_str(), grpc::internal::RpcMethod::BIDI_STREAMING, nullptr));
      MarkMethodAsync(static_cast<int>(paths_.size()) - 1);
      resources.metrics.DeclareMethod(handler.method);
    }
    builder.RegisterService(this);
    // Their threads read the sockets, and decrypt.
    const unsigned queues =
        options.listen.empty() ? 1 : std::clamp(std::thread::hardware_concurrency() / 2, 1U, 8U);
    while (queues_.size() < queues) queues_.push_back(builder.AddCompletionQueue());
  }

  void Start() {
    scheduler_.emplace(kMaxCallThreads);
    for (const auto& queue : queues_) {
      for (int method = 0; method < std::ssize(paths_); ++method) Expect(method, *queue);
      pollers_.emplace_back([&queue] { Poll(*queue); });
    }
  }

  void Stop() {
    {
      const std::lock_guard lock(stopping_);
      if (std::exchange(has_stopped_, true)) return;
    }
    scheduler_.reset();
    for (const auto& queue : queues_) queue->Shutdown();
    pollers_.clear();
    for (const auto& queue : queues_) Poll(*queue);  // In case they never had a thread.
  }

 private:
  static void Poll(grpc::CompletionQueue& queue) {
    void* tag = nullptr;
    for (bool succeeded = false; queue.Next(&tag, &succeeded);)
      static_cast<Call::Operation*>(tag)->Complete(succeeded);
  }

  void Expect(int method, grpc::ServerCompletionQueue& queue) {
    const auto request = [&](grpc::ServerContext& context, Call::Stream& stream, void* tag) {
      RequestAsyncBidiStreaming(method, &context, &stream, &queue, &queue, tag);
    };
    Call::Expect(patience_, request, [this, method, &queue](const std::shared_ptr<Call>& call) {
      const std::shared_lock lock(stopping_);
      if (has_stopped_) return call->context().TryCancel();
      Expect(method, queue);
      const absl::Status status = Guarded([&] { return Begin(Handlers()[method], call); });
      if (!status.ok()) call->Finish(wire::ToGrpc(status));
    });
  }

  // Every call passes through here, so none is without a tenant.
  absl::Status Begin(const Handler& handler, const std::shared_ptr<Call>& call) {
    call->context().AddTrailingMetadata(wire::kVersionTrailer, QUANTD_VERSION);
    // Clients connect by asking for the one, and must not take a quota for a missing server. And
    // a writer must not lose its lease to its tenant's other calls.
    const absl::string_view method = handler.method;
    const bool is_limited = method != "GetServerInfo" && method != "RenewWriter";
    const absl::StatusOr<Tenant> tenant = tokens_.Enter(Authorization(call->context()), is_limited);
    if (!tenant.ok() && strangers_ >= kMaxStrangers) {
      resources_.metrics.BeginCall(handler.method);
      resources_.metrics.EndCall(handler.method, tenant.status().code(), absl::ZeroDuration());
      return tenant.status();
    }
    Caller& caller = call->caller();
    caller.tenant = tenant.value_or(Tenant{kStrangers});
    caller.draining = draining_;
    absl::Status status =
        scheduler_->Start(caller, [this, &handler, call, entry = tenant.status()] {
          const absl::Status escaped = Guarded([&] {
            Run(handler, *call, entry);
            return absl::OkStatus();
          });
          if (!escaped.ok()) call->context().TryCancel();
          if (!entry.ok()) --strangers_;
        });
    if (status.ok() && !tenant.ok()) ++strangers_;
    if (!status.ok() && tenant.ok()) tokens_.Leave(*tenant);
    return status;
  }

  // `entry` says whether the caller was let in.
  void Run(const Handler& handler, Call& call, const absl::Status& entry) {
    const absl::Time started = absl::Now();
    const Caller& caller = call.caller();
    const std::string peer = call.context().peer();  // A cancelled call has forgotten it.
    resources_.metrics.BeginCall(handler.method);
    const std::stop_callback on_drain(draining_, [&] { caller.signals->event.Set(); });
    CallMessages messages(call, handler.method, message_memory_, resources_.metrics);
    absl::Status status = Guarded([&] {
      if (draining_.stop_requested())
        return absl::UnavailableError("the server is stopping; try again");
      RETURN_IF_ERROR(entry);
      return handler.serve(resources_, caller, messages);
    });
    if (entry.ok()) tokens_.Leave(caller.tenant);
    // To a handler, these look like missing data.
    if (!messages.failure().ok()) status = messages.failure();
    if (!status.ok() && call.WasCancelled())
      status = absl::CancelledError("the call was cancelled");

    const absl::Duration time = absl::Now() - started;
    resources_.metrics.EndCall(handler.method, status.code(), time);
    if (call.has_stalled())
      log_.Write(LogLevel::kWarning, "stalled call cancelled", {{"peer", peer}});
    if (!status.ok() || handler.method != absl::string_view("RenewWriter")) {
      log_.Write(LevelOf(status), "call",
                 {{"method", handler.method},
                  {"peer", peer},
                  {"tenant", entry.ok() ? caller.tenant.name : ""},
                  {"code", absl::StatusCodeToString(status.code())},
                  {"ms", absl::ToInt64Milliseconds(time)},
                  {"message", status.message()}});
    }
    End(handler, call, messages, wire::ToGrpc(status));
  }

  // A proxy may lose the status of a call that ends while its client may still send.
  static void End(const Handler& handler, Call& call, CallMessages& messages,
                  const grpc::Status& status) {
    if (handler.is_streaming() && messages.is_proxy_safe()) {
      if (!status.ok()) handler.announce(status, messages);
      messages.DiscardRest();
    } else if (!handler.is_streaming() && !messages.has_read()) {
      messages.DiscardRest();
    }
    call.Finish(status);
  }

  const Patience patience_;
  Resources& resources_;
  Tokens& tokens_;
  const Log& log_;
  const std::stop_token draining_;
  MessageMemory message_memory_;
  std::atomic<int> strangers_ = 0;
  std::deque<std::string> paths_;
  std::vector<std::unique_ptr<grpc::ServerCompletionQueue>> queues_;
  std::vector<std::jthread> pollers_;
  std::optional<Scheduler> scheduler_;
  std::shared_mutex stopping_;
  bool has_stopped_ = false;
};

Service::Service(const ServerOptions& options, Resources& resources, Tokens& tokens, const Log& log,
                 std::stop_token draining, grpc::ServerBuilder& builder)
    : impl_(std::make_unique<Impl>(options, resources, tokens, log, std::move(draining), builder)) {
}

Service::~Service() { Stop(); }

void Service::Start() { impl_->Start(); }

void Service::Stop() { impl_->Stop(); }

}  // namespace quantd::server
