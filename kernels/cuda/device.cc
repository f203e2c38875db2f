#include "kernels/cuda/device.h"

#include <algorithm>

#include "kernels/status.h"

namespace quantd::kernels::cuda {
namespace {

// Pinned memory is taken from the whole host, so little is kept idle.
constexpr size_t kMaxIdlePinnedBlocks = 64;
// A model may share the GPU, so what one large unit took is given back.
constexpr int64_t kMaxIdleDeviceBytes = int64_t{512} << 20;

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> Device::Open(int index, int64_t budget) {
  std::unique_ptr<Device> device(new Device(index));
  const auto check = [&](cudaError_t error) { return device->Check(error, "starting"); };
  RETURN_IF_ERROR(check(cudaGetDeviceProperties(&device->properties_, index)));
  RETURN_IF_ERROR(check(cudaSetDevice(index)));
  size_t free = 0, total = 0;
  RETURN_IF_ERROR(check(cudaMemGetInfo(&free, &total)));
  device->budget_ = budget > 0 ? budget : static_cast<int64_t>(free / 10 * 9);

  // A pool of our own, since a host process may be using the default one.
  cudaMemPoolProps wanted{};
  wanted.allocType = cudaMemAllocationTypePinned;
  wanted.location.type = cudaMemLocationTypeDevice;
  wanted.location.id = index;
  RETURN_IF_ERROR(check(cudaMemPoolCreate(&device->pool_, &wanted)));
  // By default a pool gives all its memory back at each synchronisation.
  auto threshold = static_cast<uint64_t>(std::min(device->budget_, kMaxIdleDeviceBytes));
  RETURN_IF_ERROR(
      check(cudaMemPoolSetAttribute(device->pool_, cudaMemPoolAttrReleaseThreshold, &threshold)));
  return device;
}

Device::~Device() {
  for (std::byte* block : idle_pinned_) cudaFreeHost(block);
  if (pool_ != nullptr) cudaMemPoolDestroy(pool_);
}

absl::StatusOr<PinnedBlock> Device::BorrowPinned() {
  void* memory = nullptr;
  if (const std::lock_guard lock(mutex_); !idle_pinned_.empty()) {
    memory = idle_pinned_.back();
    idle_pinned_.pop_back();
  }
  if (memory == nullptr) {
    RETURN_IF_ERROR(Check(cudaHostAlloc(&memory, kPinnedBlockBytes, cudaHostAllocDefault),
                          "pinning host memory"));
  }
  return PinnedBlock(static_cast<std::byte*>(memory), [this](std::byte* block) {
    std::unique_lock lock(mutex_);
    if (idle_pinned_.size() < kMaxIdlePinnedBlocks) return idle_pinned_.push_back(block);
    lock.unlock();
    cudaFreeHost(block);
  });
}

absl::Status Device::Check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return absl::OkStatus();
  // Otherwise the host process's next check would find our error.
  cudaGetLastError();
  const std::string what = absl::StrFormat("GPU %d (%s): %s while %s", index_, properties_.name,
                                           cudaGetErrorString(error), action);
  if (error == cudaErrorMemoryAllocation) {
    return Error(absl::StatusCode::kResourceExhausted,
                 "%s; free some, or lower --device-memory-budget so that fewer calls run at once",
                 what);
  }
  // After a fault in a kernel, every call fails until the process ends.
  if (cudaDeviceSynchronize() == cudaSuccess) return absl::InternalError(what);
  const std::lock_guard lock(mutex_);
  health_.Update(absl::UnavailableError(what + "; the server must be restarted"));
  return health_;
}

absl::Status Device::Health() const {
  const std::lock_guard lock(mutex_);
  return health_;
}

}  // namespace quantd::kernels::cuda
