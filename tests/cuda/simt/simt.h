// An emulated machine with GPUs, on which the unchanged CUDA sources run in tests.
//
// Each CUDA thread is a fiber, and thread blocks run one at a time. Work on
// streams is put off for as long as it can be, or run early at random, so that
// missing synchronisation gives wrong results. Fresh memory holds junk. Breaking
// a rule that hardware might let pass aborts the process.
//
// SIMT_ORDER is "forward" (the default), "reverse" or a seed. It orders thread
// blocks, warps, lanes and streams.
#pragma once

#include <cstdint>
#include <set>
#include <vector>

namespace simt {

struct Gpu {
  int64_t memory = int64_t{1} << 30;
  bool miscounts = false;  // Flips a bit in what is copied to the host.
};

struct Machine {
  int driver_version = 13000;  // 0 for none.
  std::vector<Gpu> gpus = {Gpu()};
  // GPUs with the same serial and position are the same ones to the program.
  int serial = 0;
};

// Replaces the machine, on which nothing may be allocated.
void Install(const Machine& machine);

// The next kernel faults, and after it every call on its GPU fails.
void FaultNextKernel();
// After `successes` more allocations, of device or pinned memory, one fails.
// Negative to call that off. Returns whether the one before was still to come.
bool FailAllocationAfter(int successes);

// Since the machine was installed.
struct Counters {
  std::set<const void*> kernels;
  std::vector<int64_t> launches;  // On each GPU.
  int64_t device_bytes = 0;       // Allocated now.
  int64_t peak_device_bytes = 0;
  int64_t pinned_allocations = 0;
  int64_t bytes_up = 0;
  // Uploads issued while a kernel on another stream had yet to run.
  int64_t overlapped_uploads = 0;
};
Counters ReadCounters();

}  // namespace simt
