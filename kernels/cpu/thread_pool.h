#pragma once

#include <cstdint>
#include <memory>

#include "absl/functional/function_ref.h"

namespace quantd::kernels::cpu {

// oneTBB's workers, kept out of other files' headers. Thread-safe.
class ThreadPool {
 public:
  // 0 threads means all that the process may use.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const;

  // Calls `task` once for each index below `count`, and returns when all have.
  void For(int64_t count, absl::FunctionRef<void(int64_t)> task);

 private:
  struct Arena;
  std::unique_ptr<Arena> arena_;
};

}  // namespace quantd::kernels::cpu
