#include "server/backends.h"

#include "kernels/cuda/backend.h"
#include "kernels/status.h"
#include "kernels/text.h"

namespace quantd::server {

absl::StatusOr<std::unique_ptr<kernels::Backend>> OpenBackend(const ServerOptions& options,
                                                              const Log& log) {
  std::unique_ptr<kernels::Backend> cpu = kernels::NewCpuBackend(options.threads);
  if (options.backend == "cpu") return cpu;
  if (options.backend != "auto" && options.backend != "cuda") {
    return Invalid("there is no backend %s; use auto, cpu or cuda", Quote(options.backend));
  }
  const auto refused = [&](const absl::Status& why) {
    log.Write(LogLevel::kError, "GPU refused", {{"message", why.message()}});
  };
  auto gpu = kernels::NewCudaBackend(
      {.memory_budget = options.device_memory_budget, .on_refusal = refused}, *cpu);
  if (gpu.ok()) return gpu;
  if (options.backend == "cuda") {
    return Unready("--backend cuda needs a working GPU, but %s; use --backend cpu to go without",
                   gpu.status().message());
  }
  log.Write(LogLevel::kInfo, "using the CPU", {{"message", gpu.status().message()}});
  return cpu;
}

}  // namespace quantd::server
