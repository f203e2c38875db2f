// A Stream is three CUDA streams: one copies a step's inputs up, one runs
// kernels, and one copies outputs down. So while step n runs, step n + 1 can be
// arriving and step n - 1 leaving. All copies go through pinned blocks.
#include "kernels/cuda/stream.h"

#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <deque>

#include "kernels/base/status.h"

namespace quantd::kernels::cuda {
namespace {

// In each direction. Bounds a stream's pinned memory, however large a tensor is.
constexpr size_t kMaxStagingBlocks = 4;

using Event = std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)>;

// Selects the GPU, and names the span for profilers.
class Scope {
 public:
  Scope(int device, const char* name) {
    nvtxRangePushA(name);
    cudaSetDevice(device);
  }
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope() { nvtxRangePop(); }
};

// A pinned block that is filled from the front.
struct PinnedRoom {
  PinnedBlock block;
  int64_t used = 0;

  MutableBytes Take(int64_t wanted) {
    const MutableBytes piece(block.get() + used, std::min(wanted, kPinnedBlockBytes - used));
    used += std::ssize(piece);
    return piece;
  }
  bool full() const { return block == nullptr || used == kPinnedBlockBytes; }
};

class CudaStream final : public Stream {
 public:
  CudaStream(Device& device, StreamOptions options)
      : device_(device),
        options_(std::move(options)),
        queue_{.multiprocessors = options_.multiprocessors,
               .max_shared_bytes = static_cast<int>(device.properties().sharedMemPerBlockOptin),
               .scratch = [this](int64_t bytes) { return ForStep(bytes, queue_.stream); }} {
    const Scope scope = Enter("quantd open");
    for (cudaStream_t* stream : {&upload_, &queue_.stream, &download_}) {
      Check(cudaStreamCreateWithFlags(stream, cudaStreamNonBlocking), "opening a stream");
    }
  }

  ~CudaStream() override {
    const Scope scope = Enter("quantd close");
    // Pinned blocks must not be lent again while copies still use them.
    for (cudaStream_t stream : {upload_, download_}) {
      if (stream != nullptr) cudaStreamSynchronize(stream);
    }
    for (void* memory : step_memory_) cudaFreeAsync(memory, queue_.stream);
    for (const auto& [memory, host] : outputs_) cudaFreeAsync(memory, queue_.stream);
    if (queue_.stream != nullptr) Check(cudaStreamSynchronize(queue_.stream), "closing a stream");
    handles_.reset();
    for (cudaStream_t stream : {upload_, queue_.stream, download_}) {
      if (stream != nullptr) cudaStreamDestroy(stream);
    }
    options_.on_close();
  }

  const absl::Status& status() const { return status_; }

  absl::StatusOr<Buffer> Allocate(int64_t bytes) override {
    const Scope scope = Enter("quantd allocate");
    void* memory = NewMemory(bytes, queue_.stream);
    RETURN_IF_ERROR(status_);
    return Buffer(static_cast<std::byte*>(memory), [this](std::byte* data) {
      const Scope freeing = Enter("quantd free");
      cudaFreeAsync(data, queue_.stream);
    });
  }

  void Write(Bytes host, void* device) override {
    const Scope scope = Enter("quantd write");
    CopyUp(host, device, queue_.stream);
  }

  void Read(const void* device, MutableBytes host) override {
    const Scope scope = Enter("quantd read");
    CopyDown(device, host, queue_.stream);
  }

  const void* In(Bytes host) override {
    if (host.empty()) return nullptr;
    const Scope scope = Enter("quantd upload");
    void* memory = ForStep(std::ssize(host), upload_);
    CopyUp(host, memory, upload_);
    Follow(queue_.stream, upload_);
    return memory;
  }

  void* Out(MutableBytes host) override {
    const Scope scope = Enter("quantd allocate");
    void* memory = NewMemory(std::ssize(host), queue_.stream);
    if (memory != nullptr) outputs_.emplace_back(memory, host);
    return memory;
  }

  MutableBytes Staging(int64_t bytes) override {
    if (bytes == 0 || bytes > kPinnedBlockBytes || !status_.ok()) return {};
    const Scope scope = Enter("quantd stage");
    const bool fits = !uploading_.full() && uploading_.used + bytes <= kPinnedBlockBytes;
    if (!fits && !NextUploadBlock()) return {};
    return {uploading_.block.get() + uploading_.used, static_cast<size_t>(bytes)};
  }

  std::optional<int> gpu() const override { return device_.index(); }

  void Run(const Op& op) override {
    if (status_.ok()) std::visit([this](const auto& each) { Start(each); }, op);
  }

  void Submit() override {
    const Scope scope = Enter("quantd download");
    Follow(download_, queue_.stream);
    if (!status_.ok()) return;
    for (const auto& [memory, host] : std::exchange(outputs_, {})) {
      CopyDown(memory, host, download_);
      cudaFreeAsync(memory, download_);
    }
    for (void* memory : std::exchange(step_memory_, {})) cudaFreeAsync(memory, queue_.stream);
    downloading_.ends_step = true;
    ++submitted_;
    SetDownloadAside();
  }

  absl::Status Await(int pending) override {
    const Scope scope = Enter("quantd wait");
    while (status_.ok() && submitted_ > pending) DeliverOldestDownload();
    return status_;
  }

 private:
  // What comes down through one pinned block.
  struct Download {
    PinnedRoom staging;
    std::vector<std::pair<Bytes, std::byte*>> pieces;  // From pinned memory to the caller's.
    bool ends_step = false;
    Event done{nullptr, cudaEventDestroy};
  };
  struct Departed {
    PinnedBlock block;
    Event done;
  };

  Scope Enter(const char* name) const { return {device_.index(), name}; }

  // Returns whether the stream is still good.
  bool Check(cudaError_t error, const char* action) {
    status_.Update(device_.Check(error, action));
    return status_.ok();
  }

  void Start(const RangeOp& op) { LaunchKernels(op, "quantd range"); }
  void Start(const MomentsOp& op) { LaunchKernels(op, "quantd moments"); }
  void Start(const HistogramOp& op) { LaunchKernels(op, "quantd histogram"); }
  void Start(const QuantizeOp& op) { LaunchKernels(op, "quantd quantize"); }
  void Start(const DequantizeOp& op) { LaunchKernels(op, "quantd dequantize"); }
  void Start(const AdjustOp& op) { LaunchKernels(op, "quantd adjust"); }
  void Start(const GemmOp& op) { status_.Update(EnqueueProduct(op)); }
  void Start(const CholeskyOp& op) { status_.Update(EnqueueCholesky(op)); }
  void Start(const auto& op) { LaunchKernels(op, "quantd fit"); }

  void LaunchKernels(const auto& op, const char* name) {
    const Scope scope = Enter(name);
    Check(Launch(op, queue_), "launching a kernel");
  }

  absl::Status NeedHandles() {
    if (handles_ != nullptr) return absl::OkStatus();
    ASSIGN_OR_RETURN(const Libraries* libraries, options_.libraries());
    cudaSetDevice(device_.index());  // Loading them checks every GPU.
    ASSIGN_OR_RETURN(handles_, device_.BorrowHandles(*libraries));
    return handles_->SetStream(queue_.stream);
  }

  // A row-major matrix is its transpose in column-major order, so the operands swap.
  absl::Status EnqueueProduct(const GemmOp& op) {
    const Scope scope = Enter("quantd multiply");
    RETURN_IF_ERROR(NeedHandles());
    return handles_->Sgemm({op.n, op.m, op.k, op.b, op.a, op.c, op.c_stride, op.accumulate});
  }

  absl::Status EnqueueCholesky(const CholeskyOp& op) {
    const Scope scope = Enter("quantd factorise");
    RETURN_IF_ERROR(NeedHandles());
    ASSIGN_OR_RETURN(const int64_t bytes, handles_->SpotrfBytes(op.n, op.a));
    void* workspace = ForStep(bytes, queue_.stream);
    // Given no workspace, cuSOLVER would fault, and so end the context for the whole process.
    RETURN_IF_ERROR(status_);
    return handles_->Spotrf(op.n, op.a, op.failure, workspace);
  }

  void* NewMemory(int64_t bytes, cudaStream_t stream) {
    void* memory = nullptr;
    if (bytes == 0 || !status_.ok()) return nullptr;
    return Check(cudaMallocFromPoolAsync(&memory, bytes, device_.pool(), stream), "allocating")
               ? memory
               : nullptr;
  }

  void* ForStep(int64_t bytes, cudaStream_t stream) {
    void* memory = NewMemory(bytes, stream);
    if (memory != nullptr) step_memory_.push_back(memory);
    return memory;
  }

  // An event for the work that `stream` has so far.
  Event Mark(cudaStream_t stream) {
    cudaEvent_t event = nullptr;
    // A blocking wait leaves the core to other calls.
    if (status_.ok() &&
        Check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming | cudaEventBlockingSync),
              "making an event")) {
      Check(cudaEventRecord(event, stream), "recording an event");
    }
    return {event, cudaEventDestroy};
  }

  void Follow(cudaStream_t follower, cudaStream_t leader) {
    const Event event = Mark(leader);
    if (status_.ok()) Check(cudaStreamWaitEvent(follower, event.get(), 0), "ordering streams");
  }

  bool Borrow(PinnedRoom& staging) {
    absl::StatusOr<PinnedBlock> block = device_.BorrowPinned();
    status_.Update(block.status());
    if (block.ok()) staging = {*std::move(block)};
    return status_.ok();
  }

  // Sets the full upload block aside until its copies are done, and takes another.
  bool NextUploadBlock() {
    if (uploading_.block != nullptr) {
      Follow(queue_.stream, upload_);
      departed_.push_back({std::move(uploading_.block), Mark(queue_.stream)});
    }
    if (status_.ok() && departed_.size() >= kMaxStagingBlocks &&
        Check(cudaEventSynchronize(departed_.front().done.get()), "copying")) {
      departed_.pop_front();
    }
    return status_.ok() && Borrow(uploading_);
  }

  void CopyUp(Bytes host, void* device, cudaStream_t stream) {
    auto* to = static_cast<std::byte*>(device);
    while (!host.empty() && status_.ok() && (!uploading_.full() || NextUploadBlock())) {
      const MutableBytes pinned = uploading_.Take(std::ssize(host));
      if (host.data() != pinned.data()) std::copy_n(host.begin(), pinned.size(), pinned.begin());
      Check(cudaMemcpyAsync(to, pinned.data(), pinned.size(), cudaMemcpyHostToDevice, stream),
            "copying");
      host = host.subspan(pinned.size());
      to += pinned.size();
    }
  }

  // The download stream must be following the kernels' stream, which `Read` copies on.
  void SetDownloadAside() {
    downloading_.done = Mark(download_);
    arriving_.push_back(std::exchange(downloading_, {}));
  }

  void DeliverOldestDownload() {
    const Download& oldest = arriving_.front();
    if (!Check(cudaEventSynchronize(oldest.done.get()), "running kernels")) return;
    for (const auto& [pinned, host] : oldest.pieces) std::copy(pinned.begin(), pinned.end(), host);
    if (oldest.ends_step) --submitted_;
    arriving_.pop_front();
  }

  // Sets the full download block aside until its copies are done, and takes another.
  bool NextDownloadBlock() {
    if (downloading_.staging.block != nullptr) {
      Follow(download_, queue_.stream);
      SetDownloadAside();
    }
    while (status_.ok() && arriving_.size() >= kMaxStagingBlocks) DeliverOldestDownload();
    return status_.ok() && Borrow(downloading_.staging);
  }

  void CopyDown(const void* device, MutableBytes host, cudaStream_t stream) {
    const auto* from = static_cast<const std::byte*>(device);
    while (!host.empty() && status_.ok() && (!downloading_.staging.full() || NextDownloadBlock())) {
      const MutableBytes pinned = downloading_.staging.Take(std::ssize(host));
      Check(cudaMemcpyAsync(pinned.data(), from, pinned.size(), cudaMemcpyDeviceToHost, stream),
            "copying");
      downloading_.pieces.emplace_back(pinned, host.data());
      host = host.subspan(pinned.size());
      from += pinned.size();
    }
  }

  Device& device_;
  const StreamOptions options_;
  absl::Status status_;
  cudaStream_t upload_ = nullptr;
  Queue queue_;
  cudaStream_t download_ = nullptr;
  Borrowed<Handles> handles_;

  PinnedRoom uploading_;
  std::deque<Departed> departed_;
  Download downloading_;
  std::deque<Download> arriving_;
  int submitted_ = 0;  // Steps whose outputs are not all delivered.
  // Of the current step:
  std::vector<void*> step_memory_;
  std::vector<std::pair<void*, MutableBytes>> outputs_;
};

}  // namespace

bool NeedsLibraries(const Op& op) {
  return std::holds_alternative<GemmOp>(op) || std::holds_alternative<CholeskyOp>(op);
}

absl::StatusOr<std::unique_ptr<Stream>> OpenStream(Device& device, StreamOptions options) {
  auto stream = std::make_unique<CudaStream>(device, std::move(options));
  RETURN_IF_ERROR(stream->status());
  return stream;
}

}  // namespace quantd::kernels::cuda
