#include "server/backends.h"

#include "kernels/status.h"
#include "kernels/text.h"

namespace quantd::server {

absl::StatusOr<std::unique_ptr<kernels::Backend>> OpenBackend(const ServerOptions& options,
                                                              const Log& /*log*/) {
  if (options.backend == "auto" || options.backend == "cpu") {
    return kernels::NewCpuBackend(options.threads);
  }
  return Invalid("this build has no backend %s; use auto or cpu", Quote(options.backend));
}

}  // namespace quantd::server
