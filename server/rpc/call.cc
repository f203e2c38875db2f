#include "server/rpc/call.h"

#include <algorithm>

namespace quantd::server {
namespace {

// A call that keeps others waiting falls into arrears below this rate.
constexpr double kLeastBytesPerSecond = 256 << 10;

}  // namespace

void Call::Operation::Complete(bool succeeded) {
  // gRPC orders this after Begin. The load shows that to ThreadSanitizer too.
  static_cast<void>(is_pending_.load());
  const std::shared_ptr<Call> call = std::move(call_);
  if (on_complete_) on_complete_(succeeded);
  succeeded_ = succeeded;
  completed_ = absl::Now();
  is_pending_ = false;
  call->caller_.signals->event.Set();
}

void* Call::Begin(Operation& operation) {
  operation.call_ = shared_from_this();
  operation.is_pending_ = true;
  return &operation;
}

void Call::Expect(const Patience& patience,
                  absl::FunctionRef<void(grpc::ServerContext&, Stream&, void* tag)> request,
                  std::function<void(const std::shared_ptr<Call>&)> on_arrival) {
  const std::shared_ptr<Call> shared(new Call(patience));
  Call& call = *shared;
  call.arrival_.on_complete_ = [&call, on_arrival = std::move(on_arrival)](bool has_arrived) {
    if (!has_arrived) return;
    call.Begin(call.end_);  // gRPC gives this tag back only for a call that has arrived.
    call.caller_.deadline = absl::FromChrono(call.context_.deadline());
    on_arrival(call.shared_from_this());
  };
  call.end_.on_complete_ = [&call](bool /*succeeded*/) {
    if (call.context_.IsCancelled()) call.caller_.signals->Cancel();
  };
  call.context_.AsyncNotifyWhenDone(&call.end_);
  request(call.context_, call.stream_, call.Begin(call.arrival_));
}

bool Call::Await(const Operation& operation, absl::Time until) {
  if (!operation.is_pending_) return true;
  absl::Duration left = patience_.stall - silence_;
  const bool is_in_the_way = caller_.keeps_others_waiting();
  if (is_in_the_way) left = std::min(left, patience_.progress - arrears_);
  if (left <= absl::ZeroDuration() && !std::exchange(has_stalled_, true)) {
    caller_.signals->Cancel();
    context_.TryCancel();
  }
  const absl::Time started = absl::Now();
  caller_.signals->event.Wait(has_stalled_ ? until : std::min(until, started + left));
  // The time that it then waited for a thread is not the client's fault.
  const bool is_complete = !operation.is_pending_;
  const absl::Duration waited =
      std::max(started, is_complete ? operation.completed_ : absl::Now()) - started;
  silence_ += waited;
  if (is_in_the_way) arrears_ += waited;
  return is_complete;
}

void Call::Credit(size_t bytes) {
  silence_ = absl::ZeroDuration();
  arrears_ -= std::min(arrears_, absl::Seconds(static_cast<double>(bytes) / kLeastBytesPerSecond));
}

void Call::ReadAhead() {
  if (!is_exhausted_ && !std::exchange(is_reading_, true)) stream_.Read(&incoming_, Begin(read_));
}

bool Call::AwaitMessage(absl::Time until, bool is_idle) {
  ReadAhead();
  const bool has_come = Await(read_, until);
  if (is_idle) arrears_ = absl::ZeroDuration();
  return has_come;
}

bool Call::Read(grpc::ByteBuffer& message) {
  while (!AwaitMessage(absl::InfiniteFuture())) continue;
  is_reading_ = false;
  is_exhausted_ = !read_.succeeded_;
  if (is_exhausted_) return false;
  message.Swap(&incoming_);
  incoming_.Clear();
  Credit(message.Length());
  return true;
}

bool Call::AwaitWrite() {
  while (!Await(write_, absl::InfiniteFuture())) continue;
  Credit(std::exchange(writing_bytes_, 0));
  return write_.succeeded_;
}

bool Call::Write(const grpc::ByteBuffer& message) {
  if (writing_bytes_ > 0 && !AwaitWrite()) return false;
  writing_bytes_ = std::max<size_t>(message.Length(), 1);
  stream_.Write(message, Begin(write_));
  return writing_bytes_ <= kUncountedBytes || AwaitWrite();
}

bool Call::WasCancelled() {
  // A cancelled read fails just before gRPC tells why.
  const absl::Time until = absl::Now() + absl::Milliseconds(10);
  while (is_exhausted_ && end_.is_pending_ && absl::Now() < until)
    caller_.signals->event.Wait(until);
  return caller_.is_cancelled();
}

void Call::Finish(const grpc::Status& status) {
  if (writing_bytes_ > 0) AwaitWrite();
  stream_.Finish(status, Begin(finish_));
}

}  // namespace quantd::server
