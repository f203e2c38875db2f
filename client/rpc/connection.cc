#include "client/rpc/connection.h"

#include <grpcpp/create_channel.h>

#include <algorithm>
#include <cstdlib>
#include <random>

#include "absl/strings/match.h"
#include "client/model/plan/waiting.h"
#include "kernels/base/status.h"
#include "proto/transport/grpc_status.h"
#include "proto/wire.h"

namespace quantd::client {
namespace {

// How much of a stream may arrive unread. Left to itself, gRPC lets it grow.
constexpr int kStreamWindowBytes = 4 << 20;
constexpr absl::Duration kFirstPause = absl::Milliseconds(20);
constexpr absl::Duration kLongestPause = absl::Seconds(1);

// The server itself never answers UNKNOWN or CANCELLED: a broken connection, a
// proxy and a server that is stopping do.
bool MayPass(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsUnknown(status) || absl::IsCancelled(status);
}

// For a random part of `longest`, so that ranks do not come back in step.
void Pause(absl::Duration longest, const CallOptions& call) {
  std::random_device random;
  const absl::Duration pause = longest * std::uniform_real_distribution<double>(0.5, 1)(random);
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any never;
  WaitUntil(never, lock, {std::min(call.deadline, absl::Now() + pause), call.stop}, [] {
    return false;
  }).IgnoreError();
}

}  // namespace

absl::Status Outcome(const grpc::ClientContext& context, const grpc::Status& status) {
  // gRPC reports a stream that was reset as INTERNAL, or if its buffers were full as
  // RESOURCE_EXHAUSTED.
  const bool was_shed = status.error_code() == grpc::StatusCode::RESOURCE_EXHAUSTED &&
                        absl::StrContains(status.error_message(), "RST_STREAM");
  if ((status.error_code() == grpc::StatusCode::INTERNAL || was_shed) &&
      !context.GetServerTrailingMetadata().contains(wire::kVersionTrailer)) {
    return absl::UnavailableError(status.error_message());
  }
  return wire::FromGrpc(status);
}

absl::StatusOr<std::shared_ptr<grpc::Channel>> Connection::Dial(const std::string& address,
                                                                const Credentials& credentials) {
  ASSIGN_OR_RETURN(const auto protection, ChannelCredentialsOf(credentials));
  grpc::ChannelArguments arguments;
  if (!credentials.tls_server_name.empty())
    arguments.SetSslTargetNameOverride(credentials.tls_server_name);
  arguments.SetLoadBalancingPolicyName("round_robin");
  // Let go of unused connections, and look for new replicas soon after one is lost.
  arguments.SetInt(GRPC_ARG_CLIENT_IDLE_TIMEOUT_MS, 300'000);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 2000);
  arguments.SetMaxReceiveMessageSize(wire::kMaxMessageBytes);
  arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  arguments.SetInt(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, kStreamWindowBytes);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_FRAME_SIZE, static_cast<int>(wire::kChunkBytes));
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, wire::kKeepaliveMillis);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, wire::kKeepaliveTimeoutMillis);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 2000);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // We replay streams ourselves, so gRPC need not keep copies.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // A cluster's https_proxy is for the way out, and weights should not take it.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, std::getenv("grpc_proxy") != nullptr ? 1 : 0);
  return grpc::CreateCustomChannel(address, protection, arguments);
}

Connection::Connection(std::shared_ptr<grpc::Channel> channel, const ClientOptions& options,
                       std::shared_ptr<wire::DirectCalls> direct)
    : channel_(std::move(channel)),
      stub_(v1::QuantizationService::NewStub(channel_)),
      direct_(std::move(direct)),
      retry_for_(options.retry_for),
      token_(options.credentials) {}

absl::Status Connection::Retry(
    const CallOptions& call,
    absl::FunctionRef<absl::Status(grpc::ClientContext&, bool&)> attempt) const {
  absl::Status status;
  absl::Time failing_since = absl::InfiniteFuture();
  absl::Duration pause = kFirstPause;
  for (;;) {
    if (const absl::Status ended = CheckCall(call); !ended.ok()) {
      return status.ok() ? ended
                         : Error(ended.code(), "%s, after: %s", ended.message(), status.message());
    }
    bool progressed = false;
    {
      grpc::ClientContext context;
      ASSIGN_OR_RETURN(const std::string token, token_.Get());
      context.AddMetadata(wire::kProxySafeHeader, "1");
      if (!token.empty()) context.AddMetadata("authorization", "Bearer " + token);
      if (call.deadline != absl::InfiniteFuture())
        context.set_deadline(absl::ToChronoTime(call.deadline));
      const std::stop_callback on_stop(call.stop, [&] { context.TryCancel(); });
      status = attempt(context, progressed);
    }
    if (!MayPass(status)) return status;
    if (call.stop.stop_requested()) return CheckCall(call);
    if (progressed || failing_since == absl::InfiniteFuture()) {
      failing_since = absl::Now();
      pause = kFirstPause;
    }
    if (absl::Now() - failing_since >= retry_for_) {
      return Error(absl::StatusCode::kUnavailable, "the service was unavailable for %s: %s",
                   absl::FormatDuration(retry_for_), status.message());
    }
    Pause(pause, call);
    pause = std::min(2 * pause, kLongestPause);
    // A blocking client's channel reconnects only while something polls it.
    if (absl::IsUnavailable(status) &&
        channel_->GetState(/*try_to_connect=*/true) != GRPC_CHANNEL_READY) {
      channel_->WaitForConnected(
          absl::ToChronoTime(std::min(call.deadline, absl::Now() + absl::Milliseconds(100))));
    }
  }
}

}  // namespace quantd::client
