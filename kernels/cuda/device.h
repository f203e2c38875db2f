#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cuda/launch.h"

namespace quantd::kernels::cuda {

// Page-locked host memory, which the GPU can copy while the host works on.
using PinnedBlock = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;
inline constexpr int64_t kPinnedBlockBytes = int64_t{4} << 20;

// One GPU, with its pools of device and pinned memory. Thread-safe. Must outlive
// all that it hands out.
class Device {
 public:
  // `budget` is as in CudaOptions.
  static absl::StatusOr<std::unique_ptr<Device>> Open(int index, int64_t budget);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  int index() const { return index_; }
  const cudaDeviceProp& properties() const { return properties_; }
  cudaMemPool_t pool() const { return pool_; }
  int64_t budget() const { return budget_; }

  // Pinning is slow, so blocks come back here to be used again.
  absl::StatusOr<PinnedBlock> BorrowPinned();

  // The status for a call that met `error` while doing `action`. If the error has
  // left the GPU unusable, Health returns it from then on.
  absl::Status Check(cudaError_t error, const char* action);
  absl::Status Health() const;

 private:
  explicit Device(int index) : index_(index) {}

  const int index_;
  cudaDeviceProp properties_{};
  cudaMemPool_t pool_ = nullptr;
  int64_t budget_ = 0;

  mutable std::mutex mutex_;  // Guards the rest.
  std::vector<std::byte*> idle_pinned_;
  absl::Status health_;
};

}  // namespace quantd::kernels::cuda
