#include "client/python/native/current_gpu.h"

#include <dlfcn.h>

#include <atomic>

namespace quantd::python {
namespace {

// The driver's cuCtxGetDevice. Unlike the runtime's cudaGetDevice, it fails if the thread has
// selected no GPU, and does not initialise CUDA, which a forked child could then not use.
using GetDevice = int (*)(int*);

std::atomic<GetDevice> get_device = nullptr;
std::atomic<int> noted = 0;

}  // namespace

bool NoteCallersGpu() {
  if (get_device == nullptr) {
    // Only if the process has loaded the driver already.
    void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (driver == nullptr) return false;
    get_device = reinterpret_cast<GetDevice>(dlsym(driver, "cuCtxGetDevice"));
  }
  const GetDevice ask = get_device;
  if (int gpu = 0; ask != nullptr && ask(&gpu) == 0) noted = gpu;
  return true;
}

int CallersGpu() { return noted; }

}  // namespace quantd::python
