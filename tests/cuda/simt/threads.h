// The half of the emulator that runs a grid. Used only under the runtime's lock.
#pragma once

#include <cuda_runtime.h>

#include <vector>

namespace simt {

inline constexpr size_t kMaxSharedBytes = 64 << 10;

[[noreturn]] void Die(const char* what, int line = 0);

// The numbers below `count`, in the order that SIMT_ORDER asks for.
std::vector<unsigned> Order(unsigned count);

void RunGrid(const cudaLaunchConfig_t& config, const std::function<void()>& thread);

}  // namespace simt
