#include "server/listening.h"

#include <grpcpp/grpcpp.h>
#include <grpcpp/security/tls_credentials_options.h>

#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/wire.h"

namespace quantd::server {
namespace {

std::shared_ptr<grpc::ServerCredentials> CredentialsOf(const wire::TlsFiles& files) {
  if (files.certificate.empty()) return grpc::InsecureServerCredentials();
  grpc::experimental::TlsServerCredentialsOptions options(
      std::make_shared<grpc::experimental::FileWatcherCertificateProvider>(
          files.key, files.certificate, files.authority, wire::kTlsReloadSeconds));
  options.watch_identity_key_cert_pairs();
  if (!files.authority.empty()) {
    options.watch_root_certs();
    options.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return grpc::experimental::TlsServerCredentials(options);
}

}  // namespace

absl::Status CheckListening(const ServerOptions& options) {
  const std::string& address = options.listen;
  if (address.empty()) return absl::OkStatus();
  if (!address.starts_with("unix:") && !wire::ParseAddress(address)) {
    return Invalid("cannot listen on %s; give HOST:PORT, such as 127.0.0.1:50051", Quote(address));
  }
  RETURN_IF_ERROR(wire::CheckTlsFiles(options.tls));
  const bool encrypts = !options.tls.certificate.empty();
  if (!encrypts && !options.tls.authority.empty()) {
    return Invalid("--tls-client-ca needs TLS; give --tls-cert and --tls-key too");
  }
  const bool authenticates = !options.tenants.empty() || !options.tls.authority.empty();
  if (options.insecure || wire::IsLocal(address) || (encrypts && authenticates))
    return absl::OkStatus();
  return Invalid(
      "listening on %s would let other machines in %s; give --tls-cert and --tls-key with "
      "--tenants "
      "or --tls-client-ca, or pass --insecure if the network is trusted",
      Quote(address), encrypts ? "without credentials" : "unencrypted");
}

std::function<void(int, int)> ConfigureListening(const ServerOptions& options,
                                                 grpc::ServerBuilder& builder) {
  builder.SetMaxReceiveMessageSize(wire::kMaxMessageBytes);
  // Left to itself, gRPC lets the window grow. It opens further for a message that is being read.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES,
                             static_cast<int>(options.stream_window));
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_FRAME_SIZE, static_cast<int>(wire::kChunkBytes));
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, wire::kKeepaliveMillis);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, wire::kKeepaliveTimeoutMillis);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             wire::kKeepaliveMillis / 2);
  // A small compressed message can inflate beyond any limit.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  // Clients then look the replicas up again. Calls that are running may take their time.
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_MS,
                             static_cast<int>(absl::ToInt64Milliseconds(
                                 std::min(options.max_connection_age, absl::Hours(24 * 20)))));
  if (options.listen.empty()) return nullptr;
  using grpc::experimental::ExternalConnectionAcceptor;
  const std::shared_ptr<ExternalConnectionAcceptor> acceptor =
      builder.experimental().AddExternalConnectionAcceptor(
          grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
          CredentialsOf(options.tls));
  return [acceptor](int listening, int connection) {
    ExternalConnectionAcceptor::NewConnectionParameters parameters{listening, connection};
    acceptor->HandleNewConnection(&parameters);
  };
}

}  // namespace quantd::server
