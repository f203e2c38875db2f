#include "server/scheduling/stack.h"

#include <sys/mman.h>

#include <bit>
#include <cstdint>

#include "kernels/base/sanitizers.h"

namespace quantd::server {
namespace {

constexpr size_t kStackBytes = 1 << 20;
constexpr size_t kGuardBytes = 64 << 10;

}  // namespace

std::unique_ptr<Stack> Stack::Create(std::function<void()> body) {
  void* memory = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
  std::unique_ptr<Stack> stack(new Stack(static_cast<std::byte*>(memory), std::move(body)));
  if (mprotect(memory, kGuardBytes, PROT_NONE) != 0) return nullptr;
  return stack;
}

Stack::Stack(std::byte* memory, std::function<void()> body)
    : memory_(memory), body_(std::move(body)) {
  getcontext(&inside_);
  inside_.uc_stack = {.ss_sp = memory_ + kGuardBytes, .ss_size = kStackBytes};
  // Its arguments can only be as wide as an int.
  const auto self = std::bit_cast<uint64_t>(this);
  makecontext(&inside_, reinterpret_cast<void (*)()>(Main), 2, static_cast<unsigned>(self >> 32),
              static_cast<unsigned>(self));
  // AddressSanitizer would forget what it knows of this stack at every switch.
  inside_.uc_stack = {};
  QUANTD_WITH_TSAN(inner_fiber_ = __tsan_create_fiber(0));
}

Stack::~Stack() {
  QUANTD_WITH_TSAN(__tsan_destroy_fiber(inner_fiber_));
  QUANTD_WITH_ASAN(__asan_unpoison_memory_region(memory_ + kGuardBytes, kStackBytes));
  munmap(memory_, kGuardBytes + kStackBytes);
}

void Stack::Main(unsigned high, unsigned low) {
  Stack& self = *std::bit_cast<Stack*>(uint64_t{high} << 32 | low);
  QUANTD_WITH_ASAN(
      __sanitizer_finish_switch_fiber(nullptr, &self.outer_bottom_, &self.outer_bytes_));
  self.body_();
  self.has_ended_ = true;
  self.Leave();
}

void Stack::Enter() {
  QUANTD_WITH_ASAN(void* frames = nullptr);
  QUANTD_WITH_ASAN(__sanitizer_start_switch_fiber(&frames, memory_ + kGuardBytes, kStackBytes));
  QUANTD_WITH_TSAN(outer_fiber_ = __tsan_get_current_fiber());
  QUANTD_WITH_TSAN(__tsan_switch_to_fiber(inner_fiber_, 0));
  swapcontext(&outside_, &inside_);
  QUANTD_WITH_ASAN(__sanitizer_finish_switch_fiber(frames, nullptr, nullptr));
}

void Stack::Leave() {
  QUANTD_WITH_ASAN(void* frames = nullptr);
  QUANTD_WITH_ASAN(
      __sanitizer_start_switch_fiber(has_ended_ ? nullptr : &frames, outer_bottom_, outer_bytes_));
  QUANTD_WITH_TSAN(__tsan_switch_to_fiber(outer_fiber_, 0));
  swapcontext(&inside_, &outside_);
  QUANTD_WITH_ASAN(__sanitizer_finish_switch_fiber(frames, &outer_bottom_, &outer_bytes_));
}

}  // namespace quantd::server
