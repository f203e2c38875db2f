// In ThreadSanitizer builds this file is not instrumented. It tells the
// sanitizer only of the order that CUDA promises: launches and barriers.
#include "tests/cuda/simt/threads.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <boost/context/detail/fcontext.hpp>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <span>
#include <string>
#include <utility>

#include "kernels/base/sanitizers.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;
// The one name that `extern __shared__` may have.
thread_local uint4 dynamic_shared[simt::kMaxSharedBytes / sizeof(uint4)];

namespace simt {
namespace {

namespace context = boost::context::detail;

constexpr unsigned kLanes = 32;
constexpr size_t kStackBytes = 256 << 10;
constexpr size_t kGuardBytes = 64 << 10;

enum class State : uint8_t { kReady, kAtShuffle, kAtBarrier, kDone };

struct Fiber {
  context::fcontext_t context = nullptr;
  const void* stack = nullptr;
  size_t stack_bytes = 0;
  void* sanitizer = nullptr;
  State state = State::kReady;
  int line = 0;  // Where it waits.
  unsigned distance = 0;
  uint64_t given = 0;
  uint64_t taken = 0;
};

Fiber fibers[1024];
Fiber scheduler;
Fiber* running = &scheduler;
Fiber* left = nullptr;
const std::function<void()>* kernel_thread = nullptr;
unsigned barriers_passed = 0;
// Their addresses name the edges that ThreadSanitizer is told of.
[[maybe_unused]] char block_start, block_end, barrier_edges[2];

void SwitchTo(Fiber& next) {
  left = std::exchange(running, &next);
  QUANTD_WITH_ASAN(void* fake_stack = nullptr);
  QUANTD_WITH_ASAN(__sanitizer_start_switch_fiber(&fake_stack, next.stack, next.stack_bytes));
  QUANTD_WITH_TSAN(__tsan_switch_to_fiber(next.sanitizer, __tsan_switch_to_fiber_no_sync));
  const context::fcontext_t from = context::jump_fcontext(next.context, nullptr).fctx;
  left->context = from;
  QUANTD_WITH_ASAN(__sanitizer_finish_switch_fiber(fake_stack, &left->stack, &left->stack_bytes));
}

void Wait(State state, int line) {
  running->state = state;
  running->line = line;
  SwitchTo(scheduler);
}

// Never returns: fibers are used again.
void FiberMain(context::transfer_t from) {
  scheduler.context = from.fctx;
  QUANTD_WITH_ASAN(
      __sanitizer_finish_switch_fiber(nullptr, &scheduler.stack, &scheduler.stack_bytes));
  for (;;) {
    QUANTD_WITH_TSAN(__tsan_acquire(&block_start));
    (*kernel_thread)();
    QUANTD_WITH_TSAN(__tsan_release(&block_end));
    Wait(State::kDone, 0);
  }
}

void Create(Fiber& fiber) {
  void* memory = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED || mprotect(memory, kGuardBytes, PROT_NONE) != 0)
    Die("no memory for a stack");
  char* stack = static_cast<char*>(memory) + kGuardBytes;
  fiber.stack = stack;
  fiber.stack_bytes = kStackBytes;
  fiber.context = context::make_fcontext(stack + kStackBytes, kStackBytes, FiberMain);
  QUANTD_WITH_TSAN(fiber.sanitizer = __tsan_create_fiber(0));
}

// Runs a warp as far as it can go alone, so that warps drift apart as much as possible.
void RunWarp(std::span<Fiber> warp) {
  const std::vector<unsigned> order = Order(kLanes);
  for (;;) {
    for (const unsigned lane : order) {
      threadIdx = static_cast<unsigned>(&warp[lane] - fibers);
      SwitchTo(warp[lane]);
    }
    const auto shuffling = std::ranges::find(warp, State::kAtShuffle, &Fiber::state);
    if (shuffling == warp.end()) return;
    for (unsigned lane = 0; lane < kLanes; ++lane) {
      Fiber& own = warp[lane];
      if (own.state != State::kAtShuffle || own.line != shuffling->line)
        Die("divergent shuffle", shuffling->line);
      own.taken = warp[(lane ^ own.distance) % kLanes].given;
    }
  }
}

void RunBlock(std::span<Fiber> block) {
  QUANTD_WITH_TSAN(__tsan_release(&block_start));
  do {
    for (const unsigned warp : Order(block.size() / kLanes))
      RunWarp(block.subspan(warp * kLanes, kLanes));
    for (const Fiber& fiber : block) {
      if (fiber.line != block[0].line)
        Die("divergent __syncthreads", std::max(fiber.line, block[0].line));
    }
    ++barriers_passed;
  } while (block[0].state != State::kDone);
  QUANTD_WITH_TSAN(__tsan_acquire(&block_end));
}

}  // namespace

void Die(const char* what, int line) {
  std::fprintf(stderr, "simt: %s (line %d, block %u)\n", what, line, blockIdx.x);
  std::abort();
}

std::vector<unsigned> Order(unsigned count) {
  static const std::string mode =
      std::getenv("SIMT_ORDER") != nullptr ? std::getenv("SIMT_ORDER") : "forward";
  static std::mt19937 random(std::strtoul(mode.c_str(), nullptr, 10));
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (mode == "reverse") {
    std::ranges::reverse(order);
  } else if (mode != "forward") {
    std::ranges::shuffle(order, random);
  }
  return order;
}

void RunGrid(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  kernel_thread = &thread;
  QUANTD_WITH_TSAN(scheduler.sanitizer = __tsan_get_current_fiber());
  const std::span block(fibers, blockDim.x);
  for (Fiber& fiber : block) {
    if (fiber.stack == nullptr) Create(fiber);
  }
  char* shared = reinterpret_cast<char*>(dynamic_shared);
  ASAN_POISON_MEMORY_REGION(shared + config.dynamicSmemBytes,
                            kMaxSharedBytes - config.dynamicSmemBytes);
  for (const unsigned index : Order(gridDim.x)) {
    blockIdx = index;
    std::memset(shared, 0x7F, config.dynamicSmemBytes);
    RunBlock(block);
  }
  ASAN_UNPOISON_MEMORY_REGION(shared, kMaxSharedBytes);
}

void Barrier(int line) {
  QUANTD_WITH_TSAN(char* edge = &barrier_edges[barriers_passed % 2]; __tsan_release(edge));
  Wait(State::kAtBarrier, line);
  QUANTD_WITH_TSAN(__tsan_acquire(edge));
}

uint64_t Exchange(unsigned mask, uint64_t value, unsigned distance, int line) {
  if (mask != ~0U) Die("only whole warps shuffle here", line);
  running->given = value;
  running->distance = distance;
  Wait(State::kAtShuffle, line);
  return running->taken;
}

}  // namespace simt
