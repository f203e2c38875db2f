#include "kernels/cpu/thread_pool.h"

#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/task_arena.h>

// ThreadSanitizer cannot see into libtbb. In its builds this file is left
// uninstrumented, and tells it of the fork and the join.
#ifdef QUANTD_TSAN
#include <sanitizer/tsan_interface.h>
#define QUANTD_RELEASE(tag) __tsan_release(tag)
#define QUANTD_ACQUIRE(tag) __tsan_acquire(tag)
#else
#define QUANTD_RELEASE(tag) static_cast<void>(tag)
#define QUANTD_ACQUIRE(tag) static_cast<void>(tag)
#endif

namespace quantd::kernels::cpu {

struct ThreadPool::Arena : tbb::task_arena {
  using task_arena::task_arena;
};

ThreadPool::ThreadPool(int threads)
    : arena_(std::make_unique<Arena>(threads > 0 ? threads : int{tbb::task_arena::automatic})) {}

ThreadPool::~ThreadPool() = default;

int ThreadPool::threads() const { return arena_->max_concurrency(); }

void ThreadPool::For(int64_t count, absl::FunctionRef<void(int64_t)> task) {
  if (count == 1) return task(0);
  char fork = 0;
  char join = 0;
  QUANTD_RELEASE(&fork);
  arena_->execute([&] {
    tbb::parallel_for(int64_t{0}, count, [&](int64_t index) {
      QUANTD_ACQUIRE(&fork);
      task(index);
      QUANTD_RELEASE(&join);
    });
  });
  QUANTD_ACQUIRE(&join);
}

}  // namespace quantd::kernels::cpu
