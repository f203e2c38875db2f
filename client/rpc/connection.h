#pragma once

#include <grpcpp/channel.h>

#include <memory>

#include "absl/functional/function_ref.h"
#include "client/rpc/credentials.h"
#include "quantd/client.h"
#include "quantd/v1/service.grpc.pb.h"

namespace quantd::client {

// How a call ended. Where a proxy or the network ended it in words that mean
// something else from the server, that is Unavailable.
absl::Status Outcome(const grpc::ClientContext& context, const grpc::Status& status);

// The status that a response announces; OK for any other response.
template <class Response>
absl::Status FailureIn(const Response& response) {
  return {static_cast<absl::StatusCode>(response.failure().code()), response.failure().message()};
}

// A channel to the service, and the policy for its outages.
class Connection {
 public:
  using Stub = v1::QuantizationService::Stub;
  template <class Response>
  using Stream = grpc::ClientReaderWriter<grpc::ByteBuffer, Response>;

  static absl::StatusOr<std::shared_ptr<grpc::Channel>> Dial(const std::string& address,
                                                             const Credentials& credentials);

  Connection(std::shared_ptr<grpc::Channel> channel, const ClientOptions& options,
             std::shared_ptr<wire::DirectCalls> direct = nullptr);

  Stub& stub() const { return *stub_; }
  // Null unless the server is in this process.
  wire::DirectCalls* direct() const { return direct_.get(); }

  // Opens a stream of the method at `path`, whose requests the caller serializes.
  template <class Response>
  std::unique_ptr<Stream<Response>> OpenStream(const char* path,
                                               grpc::ClientContext& context) const {
    using Factory = grpc::internal::ClientReaderWriterFactory<grpc::ByteBuffer, Response>;
    return std::unique_ptr<Stream<Response>>(Factory::Create(
        channel_.get(), {path, grpc::internal::RpcMethod::BIDI_STREAMING}, &context));
  }

  // Runs `attempt`, each time with a new context that `call` bounds, until it
  // succeeds, fails for good, or the outage has lasted too long. An attempt that
  // fails after getting some work done sets `progressed`, which restarts that clock.
  absl::Status Retry(const CallOptions& call,
                     absl::FunctionRef<absl::Status(grpc::ClientContext& context, bool& progressed)>
                         attempt) const;

  template <class Request, class Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const Request& request, const CallOptions& call) const {
    Response response;
    absl::Status status = Retry(call, [&](grpc::ClientContext& context, bool& /*progressed*/) {
      return Outcome(context, (stub().*method)(&context, request, &response));
    });
    if (!status.ok()) return status;
    return response;
  }

 private:
  std::shared_ptr<grpc::Channel> channel_;
  std::unique_ptr<Stub> stub_;
  std::shared_ptr<wire::DirectCalls> direct_;
  absl::Duration retry_for_;
  CurrentToken token_;
};

}  // namespace quantd::client
