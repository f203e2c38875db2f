#include "kernels/cuda/backend.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <future>
#include <numeric>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "kernels/cuda/stream.h"
#include "kernels/self_check/fitting.h"
#include "kernels/self_check/operations.h"
#include "kernels/self_check/serving.h"

namespace quantd::kernels {
namespace cuda {
namespace {

// A call waits this long for device memory before it is told to try again.
constexpr std::chrono::seconds kPatience(2);

// One GPU, outside any budget. Every other stream has the smallest grids, since the
// cases are too small to make the kernels of a large GPU go round their loops.
class Trial final : public Backend {
 public:
  explicit Trial(Device& device, const Libraries* libraries = nullptr)
      : device_(device), libraries_(libraries) {}

  std::string Name() const override {
    return absl::StrFormat("GPU %d (%s)", device_.index(), device_.properties().name);
  }

  absl::StatusOr<std::unique_ptr<Stream>> NewStream(int64_t /*bytes*/) override {
    // It flips at each cycle too, so that every kind of case gets both.
    const bool small = (streams_ % kConformanceCycle + streams_ / kConformanceCycle) % 2 == 0;
    ++streams_;
    return OpenStream(device_,
                      {.multiprocessors = small ? 1 : device_.properties().multiProcessorCount,
                       .libraries = [this] { return libraries_; },
                       .on_close = [] {}});
  }

 private:
  Device& device_;
  const Libraries* libraries_;
  uint32_t streams_ = 0;
};

// Gives each call the GPU with the least work that has room for it.
class CudaBackend final : public Backend {
 public:
  CudaBackend(std::vector<std::unique_ptr<Device>> devices, std::shared_ptr<Backend> host,
              CudaOptions options)
      : host_(std::move(host)), options_(std::move(options)) {
    for (auto& device : devices) slots_.push_back({std::move(device)});
  }

  std::string Name() const override { return absl::StrCat("cuda (", GpuNames(), ")"); }
  Backend& host() override { return *host_; }

  absl::StatusOr<std::string> RunnerOf(const Op& op) override {
    if (!NeedsLibraries(op)) return Name();
    RETURN_IF_ERROR(CheckedLibraries().status());
    return absl::StrCat(Name(), ", with cuBLAS and cuSOLVER");
  }

  absl::Status Health() const override {
    for (const Slot& slot : slots_) RETURN_IF_ERROR(slot.device->Health());
    return absl::OkStatus();
  }

  absl::Status CheckFits(int64_t bytes) const override {
    int64_t largest = 0;
    for (const Slot& slot : slots_) largest = std::max(largest, slot.device->Budget());
    if (bytes + kScratchBytes <= largest) return absl::OkStatus();
    return Error(absl::StatusCode::kResourceExhausted,
                 "it needs %s of GPU memory, but the budget is %s; %s, or use --backend cpu",
                 ByteString(bytes + kScratchBytes), ByteString(largest),
                 options_.memory_budget > 0
                     ? "raise --device-memory-budget"
                     : "free what others hold (in PyTorch, with torch.cuda.empty_cache())");
  }

  absl::StatusOr<std::unique_ptr<Stream>> NewStream(int64_t bytes) override {
    RETURN_IF_ERROR(Health());
    ASSIGN_OR_RETURN(Slot* const slot, Reserve(bytes));
    return OpenStream(*slot->device,
                      {.multiprocessors = slot->device->properties().multiProcessorCount,
                       .libraries = [this] { return CheckedLibraries(); },
                       .on_close = [this, slot, bytes] { Release(*slot, bytes); }});
  }

 private:
  struct Slot {
    std::unique_ptr<Device> device;
    int64_t reserved = 0;  // Guarded by the mutex.
  };

  std::string GpuNames() const {
    std::vector<std::string> names;
    names.reserve(slots_.size());
    for (const Slot& slot : slots_) names.emplace_back(slot.device->properties().name);
    if (names.size() > 1 && std::ranges::count(names, names[0]) == std::ssize(names))
      return absl::StrCat(names.size(), " x ", names[0]);
    return absl::StrJoin(names, ", ");
  }

  absl::StatusOr<Slot*> Reserve(int64_t bytes) {
    std::unique_lock lock(mutex_);
    Slot* chosen = nullptr;
    const auto choose = [&] {
      for (Slot& slot : slots_) {
        if (chosen != nullptr && slot.reserved >= chosen->reserved) continue;
        if (slot.reserved + bytes + kScratchBytes <= slot.device->Budget()) chosen = &slot;
      }
      return chosen != nullptr;
    };
    if (!choose()) {
      RETURN_IF_ERROR(CheckFits(bytes));
      if (!freed_.wait_for(lock, kPatience, choose)) {
        return Error(absl::StatusCode::kUnavailable, "no GPU can spare %s now; try again",
                     ByteString(bytes + kScratchBytes));
      }
    }
    chosen->reserved += bytes + kScratchBytes;
    return chosen;
  }

  void Release(Slot& slot, int64_t bytes) {
    std::unique_lock lock(mutex_);
    const int64_t left = slot.reserved -= bytes + kScratchBytes;
    freed_.notify_all();
    lock.unlock();
    slot.device->Trim(left);
  }

  // Loaded when first asked for, and used only if they give the right answers on every GPU.
  absl::StatusOr<const Libraries*> CheckedLibraries() {
    const std::lock_guard lock(loading_);
    if (!loaded_) {
      libraries_ = LoadAndCheckLibraries();
      loaded_ = !absl::IsResourceExhausted(libraries_.status());  // A shortage may pass.
      if (options_.on_libraries) {
        options_.on_libraries(libraries_.ok() ? absl::StatusOr<std::string>(libraries_->files)
                                              : libraries_.status());
      }
    }
    RETURN_IF_ERROR(libraries_.status());
    return &*libraries_;
  }

  absl::StatusOr<Libraries> LoadAndCheckLibraries() {
    ASSIGN_OR_RETURN(Libraries libraries, LoadLibraries(options_.libraries));
    for (const Slot& slot : slots_) {
      Trial alone(*slot.device, &libraries);
      ASSIGN_OR_RETURN(const auto stream, alone.NewStream(0));
      RETURN_IF_ERROR(Within("cuBLAS and cuSOLVER failed their check on " + alone.Name(),
                             CheckAlgebra(*stream)));
    }
    return libraries;
  }

  const std::shared_ptr<Backend> host_;
  const CudaOptions options_;
  std::vector<Slot> slots_;
  std::mutex mutex_;
  std::condition_variable freed_;
  std::mutex loading_;  // Guards the next two, which stay as they are once loaded.
  bool loaded_ = false;
  absl::StatusOr<Libraries> libraries_;
};

absl::Status CheckAnswers(Backend& trusted, Backend& gpu) {
  for (uint32_t number = 0; number < kStartUpCases; ++number)
    RETURN_IF_ERROR(CheckConformance(number, trusted, gpu));
  RETURN_IF_ERROR(CheckFitting(trusted, gpu));
  return CheckTransfers(trusted, gpu);
}

// Each GPU is checked once in a process, however many servers that starts.
absl::StatusOr<std::unique_ptr<Device>> OpenChecked(int index, int64_t budget, Backend& trusted) {
  static std::mutex mutex;
  static auto* const passed = new std::set<std::string>;
  ASSIGN_OR_RETURN(std::unique_ptr<Device> device, Device::Open(index, budget));
  const auto& uuid = device->properties().uuid.bytes;
  const std::string identity(uuid, sizeof uuid);
  const std::lock_guard lock(mutex);
  if (passed->contains(identity)) return device;
  Trial alone(*device);
  RETURN_IF_ERROR(Within(alone.Name() + " failed its check", CheckAnswers(trusted, alone)));
  passed->insert(identity);
  return device;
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

absl::StatusOr<std::unique_ptr<Backend>> OpenGpus(const CudaOptions& options,
                                                  const std::shared_ptr<Backend>& host) {
  ASSIGN_OR_RETURN(const std::vector<int> visible, VisibleDevices());
  std::vector<std::unique_ptr<Device>> devices;
  std::vector<std::string> refusals;
  for (const int index : options.devices.empty() ? visible : options.devices) {
    auto device = OpenChecked(index, options.memory_budget, *host);
    if (device.ok()) {
      devices.push_back(*std::move(device));
      continue;
    }
    refusals.emplace_back(device.status().message());
    if (options.on_refusal) options.on_refusal(device.status());
  }
  if (devices.empty()) return Unready("%s", absl::StrJoin(refusals, "; "));
  return std::make_unique<CudaBackend>(std::move(devices), host, options);
}

}  // namespace
}  // namespace cuda

absl::StatusOr<std::unique_ptr<Backend>> NewCudaBackend(const CudaOptions& options,
                                                        const std::shared_ptr<Backend>& host) {
  // The caller's thread may be the host process's, whose current GPU must stay as it is.
  return std::async(std::launch::async, [&] { return cuda::OpenGpus(options, host); }).get();
}

}  // namespace quantd::kernels
