#include "server/rpc/direct_service.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "kernels/base/status.h"
#include "proto/wire.h"
#include "server/rpc/guard.h"
#include "server/rpc/tensor_calls.h"

namespace quantd::server {
namespace {

// Stages take a tensor that they hold for an array of its type.
constexpr uintptr_t kLeastAlignment = 4;

class DirectPeer final : public TensorPeer {
 public:
  explicit DirectPeer(wire::DirectClient& client) : client_(client) {}

  absl::Status Reply(google::protobuf::Message& response) override {
    return client_.Reply(response);
  }
  void Begin(const Plan& plan) override { plan_ = &plan; }
  absl::Status End() override { return absl::OkStatus(); }
  absl::Status Send(Output output, Bytes data) override { return client_.Write(output, data); }

  absl::StatusOr<Bytes> Next(int64_t size, MutableBytes room) override {
    if (size == 0) return Bytes();
    RETURN_IF_ERROR(Open(std::nullopt, size));
    if (loan_ && loan_->is_on_gpu)
      return absl::InternalError("a stage wants on the host what was lent on the GPU");
    const int64_t offset = offset_;
    RETURN_IF_ERROR(Advance(size));
    if (loan_) {
      const Bytes lent = loan_->data.subspan(offset, size);
      if (room.empty()) return lent;
      std::ranges::copy(lent, room.begin());
      return room;
    }
    if (room.empty()) {
      if (std::ssize(slab_) < size) slab_.resize(size);
      room = std::span(slab_).first(size);
    }
    RETURN_IF_ERROR(client_.Read(tensor_, offset, room));
    return room;
  }

  absl::StatusOr<kernels::Buffer> Borrow(const kernels::Stream& stream, int64_t size) override {
    RETURN_IF_ERROR(Open(stream.gpu(), size));
    if (!loan_ || loan_->is_on_gpu != stream.gpu().has_value() ||
        reinterpret_cast<uintptr_t>(loan_->data.data()) % kLeastAlignment != 0)
      return kernels::Buffer();
    auto* data = const_cast<std::byte*>(loan_->data.data()) + offset_;
    RETURN_IF_ERROR(Advance(size));
    return kernels::Buffer(data, [owner = loan_->owner](std::byte* /*lent*/) {});
  }

 private:
  // Moves on to the next input, if the last is spent.
  absl::Status Open(std::optional<int> gpu, int64_t wanted) {
    const auto& inputs = plan_->admitted().admission().inputs();
    if (offset_ == size_ && opened_ < inputs.size()) {
      tensor_ = inputs[opened_++];
      ASSIGN_OR_RETURN(size_, wire::ByteSize(plan_->tensors()[tensor_]));
      offset_ = 0;
      loan_.reset();
      ASSIGN_OR_RETURN(loan_, client_.Lend(tensor_, gpu));
      if (loan_ && loan_->is_on_gpu) on_gpu_.push_back(loan_->owner);
    }
    if (offset_ + wanted <= size_) return absl::OkStatus();
    return absl::InternalError("a stage read beyond its input");
  }

  absl::Status Advance(int64_t bytes) {
    offset_ += bytes;
    return client_.Advance(bytes);
  }

  wire::DirectClient& client_;
  const Plan* plan_ = nullptr;
  int opened_ = 0;
  // Of the input at hand.
  int tensor_ = 0;
  int64_t size_ = 0;
  int64_t offset_ = 0;
  std::optional<Loan> loan_;
  std::vector<std::byte> slab_;
  // Kernels may still be queued when a buffer is dropped, so these outlast the call's streams.
  std::vector<std::shared_ptr<const void>> on_gpu_;
};

}  // namespace

absl::Status DirectService::Run(Start start, wire::DirectClient& client, absl::Time deadline,
                                const std::stop_token& stop) {
  {
    const std::lock_guard lock(mutex_);
    if (draining_.stop_requested()) return absl::UnavailableError("the server is stopping");
    ++running_;
  }
  const absl::Cleanup end = [this] {
    const std::lock_guard lock(mutex_);
    --running_;
    ended_.notify_all();
  };
  Caller caller{.deadline = deadline, .draining = draining_};
  ASSIGN_OR_RETURN(caller.tenant, tokens_.Enter("", /*limited=*/true));
  const absl::Cleanup leave = [&] { tokens_.Leave(caller.tenant); };
  const Caller::Scope scope(caller);
  const auto cancel = [&] { caller.signals->Cancel(); };
  const std::stop_callback on_stop(stop, cancel);
  const std::stop_callback on_shutdown(cancelling_.get_token(), cancel);
  const std::stop_callback on_drain(draining_, [&] { caller.signals->event.Set(); });
  DirectPeer peer(client);
  return Guarded([&] {
    return std::visit([&](auto* each) { return RunTensorCall(resources_, caller, *each, peer); },
                      start);
  });
}

void DirectService::Stop(absl::Time deadline) {
  std::unique_lock lock(mutex_);
  const auto is_idle = [this] { return running_ == 0; };
  if (ended_.wait_until(lock, absl::ToChronoTime(deadline), is_idle)) return;
  cancelling_.request_stop();
  ended_.wait(lock, is_idle);
}

}  // namespace quantd::server
