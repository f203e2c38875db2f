#include "kernels/cuda/backend.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <numeric>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/conformance.h"
#include "kernels/cuda/stream.h"
#include "kernels/status.h"
#include "kernels/text.h"

namespace quantd::kernels {
namespace cuda {
namespace {

// A call waits this long for device memory before it is told to try again.
constexpr std::chrono::seconds kPatience(2);

// Gives each call the GPU with the least work that has room for it.
class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(std::vector<std::shared_ptr<Device>> devices) {
    for (auto& device : devices) slots_.push_back({std::move(device)});
  }

  std::string Name() const override {
    std::vector<std::string> names;
    names.reserve(slots_.size());
    for (const Slot& slot : slots_) names.emplace_back(slot.device->properties().name);
    if (names.size() > 1 && std::ranges::count(names, names[0]) == std::ssize(names)) {
      names = {absl::StrCat(names.size(), " x ", names[0])};
    }
    return absl::StrCat("cuda (", absl::StrJoin(names, ", "), ")");
  }

  absl::Status Health() const override {
    for (const Slot& slot : slots_) RETURN_IF_ERROR(slot.device->Health());
    return absl::OkStatus();
  }

  absl::Status CheckFits(int64_t bytes) const override {
    int64_t largest = 0;
    for (const Slot& slot : slots_) largest = std::max(largest, slot.device->budget());
    if (bytes + kScratchBytes <= largest) return absl::OkStatus();
    return Error(
        absl::StatusCode::kResourceExhausted,
        "it needs %s of GPU memory, but the budget is %s; raise --device-memory-budget, or "
        "use --backend cpu",
        ByteString(bytes + kScratchBytes), ByteString(largest));
  }

  absl::StatusOr<std::unique_ptr<Stream>> NewStream(int64_t bytes) override {
    RETURN_IF_ERROR(Health());
    RETURN_IF_ERROR(CheckFits(bytes));
    bytes += kScratchBytes;
    std::unique_lock lock(mutex_);
    Slot* chosen = nullptr;
    const auto choose = [&] {
      for (Slot& slot : slots_) {
        if (slot.reserved + bytes > slot.device->budget()) continue;
        if (chosen == nullptr || slot.reserved < chosen->reserved) chosen = &slot;
      }
      return chosen != nullptr;
    };
    if (!freed_.wait_for(lock, kPatience, choose)) {
      return Error(absl::StatusCode::kUnavailable, "no GPU can spare %s now; try again",
                   ByteString(bytes));
    }
    chosen->reserved += bytes;
    lock.unlock();
    return OpenStream(*chosen->device, chosen->device->properties().multiProcessorCount,
                      [this, chosen, bytes] {
                        const std::lock_guard closing(mutex_);
                        chosen->reserved -= bytes;
                        freed_.notify_all();
                      });
  }

 private:
  struct Slot {
    std::shared_ptr<Device> device;
    int64_t reserved = 0;  // Guarded by the mutex.
  };

  std::vector<Slot> slots_;
  std::mutex mutex_;
  std::condition_variable freed_;
};

// One GPU, outside any budget. Every other stream has the smallest grids, since the
// cases are too small to make the kernels of a large GPU go round their loops.
class Trial final : public Backend {
 public:
  explicit Trial(Device& device) : device_(device) {}

  std::string Name() const override { return device_.properties().name; }
  absl::StatusOr<std::unique_ptr<Stream>> NewStream(int64_t /*bytes*/) override {
    // Cycles are even, so this flips at each, and every kind of case gets both.
    const bool small = (streams_ + streams_ / kConformanceCycle) % 2 == 0;
    ++streams_;
    return OpenStream(device_, small ? 1 : device_.properties().multiProcessorCount, [] {});
  }

 private:
  Device& device_;
  uint32_t streams_ = 0;
};

// Each GPU is checked once in a process, however many servers that starts.
absl::Status CheckAnswers(const std::shared_ptr<Device>& device, Backend& trusted) {
  static std::mutex mutex;
  static auto* const passed = new std::set<std::string>;
  const cudaDeviceProp& properties = device->properties();
  const std::string identity(properties.uuid.bytes, sizeof properties.uuid.bytes);
  const std::lock_guard lock(mutex);
  if (passed->contains(identity)) return absl::OkStatus();
  Trial alone(*device);
  for (uint32_t number = 0; number < kStartUpCases; ++number) {
    RETURN_IF_ERROR(
        Within(absl::StrFormat("GPU %d (%s) failed its check", device->index(), properties.name),
               CheckConformance(number, trusted, alone)));
  }
  passed->insert(identity);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<int>> VisibleDevices() {
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaErrorInsufficientDriver) {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    if (driver == 0) return Unready("no NVIDIA driver is installed");
    return Unready(
        "the NVIDIA driver supports CUDA %d.%d, but this program needs %d; upgrade the driver",
        driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
  }
  if (error != cudaSuccess || count == 0) {
    return Unready("CUDA shows no GPU (%s); check CUDA_VISIBLE_DEVICES", cudaGetErrorString(error));
  }
  std::vector<int> all(count);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

absl::StatusOr<std::shared_ptr<Device>> OpenChecked(int index, int64_t budget, Backend& trusted) {
  ASSIGN_OR_RETURN(std::shared_ptr<Device> device, Device::Open(index, budget));
  RETURN_IF_ERROR(CheckAnswers(device, trusted));
  return device;
}

}  // namespace
}  // namespace cuda

absl::StatusOr<std::unique_ptr<Backend>> NewCudaBackend(const CudaOptions& options,
                                                        Backend& trusted) {
  ASSIGN_OR_RETURN(const std::vector<int> visible, cuda::VisibleDevices());
  int own = 0;
  cudaGetDevice(&own);
  const absl::Cleanup restore = [own] { cudaSetDevice(own); };
  std::vector<std::shared_ptr<cuda::Device>> devices;
  std::vector<std::string> refusals;
  for (const int index : options.devices.empty() ? visible : options.devices) {
    auto device = cuda::OpenChecked(index, options.memory_budget, trusted);
    if (device.ok()) {
      devices.push_back(*std::move(device));
      continue;
    }
    refusals.emplace_back(device.status().message());
    if (options.on_refusal) options.on_refusal(device.status());
  }
  if (devices.empty()) return Unready("%s", absl::StrJoin(refusals, "; "));
  return std::make_unique<cuda::CudaBackend>(std::move(devices));
}

}  // namespace quantd::kernels
