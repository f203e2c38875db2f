#pragma once

#include "kernels/backend.h"
#include "server/log.h"
#include "server/metrics.h"
#include "server/server.h"

namespace quantd::server {

// The backend that `options.backend` asks for. An embedded server that may choose opens no GPU
// until a call needs the backend. Both arguments must outlive it.
absl::StatusOr<std::unique_ptr<kernels::Backend>> OpenBackend(const ServerOptions& options,
                                                              const Log& log);

// As `backend`, for calls on fibers. Counts the time that they spend running and awaiting kernels.
std::unique_ptr<kernels::Backend> ForCalls(std::unique_ptr<kernels::Backend> backend,
                                           Metrics& metrics);

}  // namespace quantd::server
