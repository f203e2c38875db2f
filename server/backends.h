#pragma once

#include "kernels/backend.h"
#include "server/log.h"
#include "server/server.h"

namespace quantd::server {

// The backend that `options.backend` asks for.
absl::StatusOr<std::unique_ptr<kernels::Backend>> OpenBackend(const ServerOptions& options,
                                                              const Log& log);

}  // namespace quantd::server
