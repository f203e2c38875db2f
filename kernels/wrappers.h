// Streams and backends that add something to another.
#pragma once

#include <chrono>
#include <functional>
#include <memory>

#include "kernels/backend.h"

namespace quantd::kernels {

// Passes every call on to `inner`, which must outlive it unless it is given to keep.
class ForwardingStream : public Stream {
 public:
  explicit ForwardingStream(Stream& inner) : inner_(inner) {}
  explicit ForwardingStream(std::unique_ptr<Stream> inner)
      : kept_(std::move(inner)), inner_(*kept_) {}

  absl::StatusOr<Buffer> Allocate(int64_t bytes) override { return inner_.Allocate(bytes); }
  absl::StatusOr<Buffer> AllocateSparse(int64_t bytes) override {
    return inner_.AllocateSparse(bytes);
  }
  absl::StatusOr<Buffer> Mirror(MutableBytes host) override { return inner_.Mirror(host); }
  void Write(Bytes host, void* device) override { inner_.Write(host, device); }
  void Read(const void* device, MutableBytes host) override { inner_.Read(device, host); }
  const void* In(Bytes host) override { return inner_.In(host); }
  void* Out(MutableBytes host) override { return inner_.Out(host); }
  MutableBytes Staging(int64_t bytes) override { return inner_.Staging(bytes); }
  std::optional<int> gpu() const override { return inner_.gpu(); }
  void Run(const Op& op) override { inner_.Run(op); }
  void Submit() override { inner_.Submit(); }
  absl::Status Await(int pending) override { return inner_.Await(pending); }

 private:
  std::unique_ptr<Stream> kept_;
  Stream& inner_;
};

// Runs no more operations once `is_cancelled` says so, and then fails with Cancelled.
class CancellableStream final : public ForwardingStream {
 public:
  CancellableStream(std::unique_ptr<Stream> inner, std::function<bool()> is_cancelled);

  void Run(const Op& op) override;
  absl::Status Await(int pending) override;

 private:
  // Asks only now and then, since that costs more than a small operation.
  bool IsCancelled();

  const std::function<bool()> ask_;
  std::chrono::steady_clock::time_point asked_;
  bool is_cancelled_ = false;
};

// Takes a new stream, and the bytes that were reserved for it.
using StreamWrapper = std::function<std::unique_ptr<Stream>(std::unique_ptr<Stream>, int64_t)>;

// `backend`, with all its streams and those of its host wrapped.
std::unique_ptr<Backend> WrapStreams(std::unique_ptr<Backend> backend, const StreamWrapper& wrap);

}  // namespace quantd::kernels
