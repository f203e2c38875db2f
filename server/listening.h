// How the gRPC server meets the network.
#pragma once

#include "absl/status/status.h"
#include "server/server.h"

namespace grpc {
class ServerBuilder;
}

namespace quantd::server {

// InvalidArgument for a bad address or TLS file, or if strangers could get in unasked.
absl::Status CheckListening(const ServerOptions& options);

// Returns what gives the server a connection, once it has started. Null if it does not listen.
std::function<void(int listening, int connection)> ConfigureListening(const ServerOptions& options,
                                                                      grpc::ServerBuilder& builder);

}  // namespace quantd::server
