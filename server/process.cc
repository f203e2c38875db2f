// Settings for the whole process.
#include <grpc/support/log.h>
#include <grpcpp/grpcpp.h>
#include <malloc.h>
#include <sys/resource.h>

#include "absl/synchronization/mutex.h"
#include "server/server.h"

namespace quantd::server {

void TuneProcess([[maybe_unused]] int arenas) {
  // Debian's Abseil otherwise tracks the order of every lock that gRPC takes.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
#ifdef __GLIBC__
  // Keep freed chunks in the heap, rather than unmap them and fault them in again.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 64 << 20);
  mallopt(M_ARENA_MAX, arenas);
#endif
}

void PrepareToServe([[maybe_unused]] LogLevel log_level) {
  rlimit descriptors{};
  getrlimit(RLIMIT_NOFILE, &descriptors);
  descriptors.rlim_cur = descriptors.rlim_max;
  setrlimit(RLIMIT_NOFILE, &descriptors);
  // Releases that define this log through Abseil, and say nothing of a client's failed handshake.
#ifndef GRPC_CPP_VERSION_MAJOR
  static const Log log(log_level);
  gpr_set_log_function([](gpr_log_func_args* line) {
    log.Write(LogLevel::kWarning, "grpc", {{"message", line->message}});
  });
#endif
}

}  // namespace quantd::server
