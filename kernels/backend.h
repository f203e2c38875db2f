// Where kernels run. The interface is shaped for a GPU; on the CPU the device's
// memory is the host's, nothing is staged, and work is done when it is issued.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/fitting/ops.h"
#include "kernels/ops.h"
#include "quantd/tensor.h"

namespace quantd::kernels {

// All arithmetic on tensors goes through one of these.
using Op = std::variant<RangeOp, MomentsOp, HistogramOp, QuantizeOp, DequantizeOp, AdjustOp, GemmOp,
                        CholeskyOp, GatherOp, DifferenceOp, DotOp, AddRowsOp, GramRowsOp, HessianOp,
                        UnitFactorOp, ScalesOp, RoundColumnsOp, SearchScalesOp, EncodeColumnsOp>;

// Device memory. Must not outlive its stream; may be dropped while work that
// uses it is still queued.
using Buffer = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// An ordered queue of work for one thread. Work is issued in steps, so that one
// step can be copied while another runs.
//
// The first failure is kept and returned by Await; later work is not run.
class Stream {
 public:
  virtual ~Stream() = default;

  // Memory that lasts across steps. Its contents start undefined.
  virtual absl::StatusOr<Buffer> Allocate(int64_t bytes) = 0;
  // Likewise, if much of it is never touched. The CPU then takes only the pages that are.
  virtual absl::StatusOr<Buffer> AllocateSparse(int64_t bytes) { return Allocate(bytes); }
  // Likewise, but it starts with the contents of `host`, and on the CPU is `host` itself. That must
  // outlive it, and shows the device's changes only once it is Read.
  virtual absl::StatusOr<Buffer> Mirror(MutableBytes host) { return Upload(host); }
  // `host` may be reused on return.
  virtual void Write(Bytes host, void* device) = 0;
  // `host` is filled by the time this step has been awaited.
  virtual void Read(const void* device, MutableBytes host) = 0;

  // The device's view of `host` for this step, or null if it is empty. `host`
  // must stay unchanged until the step is submitted.
  virtual const void* In(Bytes host) = 0;
  // Device memory for this step, or null if `host` is empty. It is in `host`
  // once the step has been awaited.
  virtual void* Out(MutableBytes host) = 0;

  // Host memory of that size, which the next In or Write takes without copying it first. Empty if
  // there is none, or no such copy to save.
  virtual MutableBytes Staging(int64_t /*bytes*/) { return {}; }
  // The CUDA device whose memory it works in. None if that is the host's.
  virtual std::optional<int> gpu() const { return std::nullopt; }

  // Fails with Unimplemented if the backend lacks the operation.
  virtual void Run(const Op& op) = 0;

  // Ends the current step.
  virtual void Submit() = 0;
  // Waits until at most `pending` submitted steps are unfinished. Host memory is
  // written only here or while work is issued, so a stream may be dropped, with
  // its outputs, at any time.
  virtual absl::Status Await(int pending) = 0;

  absl::Status Finish() {
    Submit();
    return Await(0);
  }

  template <class T>
  const T* InArray(std::span<const T> host) {
    return static_cast<const T*>(In(std::as_bytes(host)));
  }
  template <class T>
  T* OutArray(std::span<T> host) {
    return static_cast<T*>(Out(std::as_writable_bytes(host)));
  }
  absl::StatusOr<Buffer> Upload(Bytes host) {
    absl::StatusOr<Buffer> buffer = Allocate(std::ssize(host));
    if (buffer.ok()) Write(host, buffer->get());
    return buffer;
  }
  template <class T>
  absl::StatusOr<Buffer> UploadArray(const std::vector<T>& host) {
    return Upload(std::as_bytes(std::span(host)));
  }
  template <class T>
  void ReadArray(const void* device, std::vector<T>& host) {
    Read(device, std::as_writable_bytes(std::span(host)));
  }
};

template <class T>
T* As(const Buffer& buffer) {
  return reinterpret_cast<T*>(buffer.get());
}

// Thread-safe. Must outlive its streams.
class Backend {
 public:
  virtual ~Backend() = default;

  // As reports give it: "cpu (AVX2, 8 threads)".
  virtual std::string Name() const = 0;
  // Likewise, what runs operations of that kind and grid, which this loads if need be.
  // Unimplemented if the backend lacks them. Another error says why they cannot be used.
  virtual absl::StatusOr<std::string> RunnerOf(const Op& /*op*/) { return Name(); }
  // The CPU's backend, for the stages that need what this one lacks.
  virtual Backend& host() { return *this; }

  // Not OK once the device has failed for good.
  virtual absl::Status Health() const { return absl::OkStatus(); }
  // ResourceExhausted if NewStream could never grant `bytes`.
  virtual absl::Status CheckFits(int64_t /*bytes*/) const { return absl::OkStatus(); }

  // `bytes` is the most that the caller will hold on the device at once.
  virtual absl::StatusOr<std::unique_ptr<Stream>> NewStream(int64_t bytes) = 0;
};

// Uses `threads` threads at most; 0 for all that the process may use.
std::unique_ptr<Backend> NewCpuBackend(int threads = 0);

}  // namespace quantd::kernels
