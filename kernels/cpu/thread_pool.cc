#include "kernels/cpu/thread_pool.h"

#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/task_arena.h>

#include "kernels/base/sanitizers.h"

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
  // ThreadSanitizer cannot see into libtbb, so its builds leave this file uninstrumented.
  QUANTD_WITH_TSAN(char fork = 0; char join = 0);
  QUANTD_WITH_TSAN(__tsan_release(&fork));
  arena_->execute([&] {
    tbb::parallel_for(int64_t{0}, count, [&](int64_t index) {
      QUANTD_WITH_TSAN(__tsan_acquire(&fork));
      task(index);
      QUANTD_WITH_TSAN(__tsan_release(&join));
    });
  });
  QUANTD_WITH_TSAN(__tsan_acquire(&join));
}

}  // namespace quantd::kernels::cpu
