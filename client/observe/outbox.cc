#include "client/observe/outbox.h"

#include <algorithm>

#include "client/model/plan/waiting.h"
#include "client/observe/delivery.h"
#include "client/observe/identity.h"
#include "client/rpc/connection.h"
#include "kernels/base/status.h"
#include "proto/wire.h"

namespace quantd::client {
namespace {

// A rank that is restarted must find its forerunner's lease run out within the usual wait for
// writers.
constexpr absl::Duration kLease = absl::Seconds(25);

}  // namespace

Outbox::Outbox(std::shared_ptr<Connection> connection, v1::ObserveRequest::Open open,
               int64_t max_bytes)
    : connection_(std::move(connection)),
      max_bytes_(max_bytes),
      open_(std::move(open)),
      thread_([this](const std::stop_token& stop) { Run(stop); }) {}

absl::StatusOr<std::unique_ptr<Outbox>> Outbox::Open(std::shared_ptr<Connection> connection,
                                                     const v1::Session& session,
                                                     const std::string& writer, int64_t max_bytes,
                                                     const CallOptions& call) {
  v1::ObserveRequest::Open open;
  open.mutable_session()->set_name(session.name());
  open.mutable_session()->set_incarnation(session.incarnation());
  Identify(writer, open);
  open.set_paced(true);
  open.set_instance(wire::RandomName());
  *open.mutable_lease() = wire::ToProto(kLease);
  std::unique_ptr<Outbox> box(new Outbox(std::move(connection), std::move(open), max_bytes));
  RETURN_IF_ERROR(box->Flush(/*finish=*/false, call));
  // Renewing the lease renews the session too.
  box->renewer_.emplace(std::min(kLease, wire::FromProto(session.options().ttl())) / 3,
                        [&own = *box] { own.Renew(); });
  return box;
}

Outbox::~Outbox() { closing_.request_stop(); }

void Outbox::Renew() {
  v1::RenewWriterRequest request;
  {
    const std::lock_guard lock(mutex_);
    if (!failure_.ok() || status_.state() != v1::WriterStatus::STATE_OPEN) return;
    *request.mutable_session() = open_.session();
    request.set_writer(open_.writer());
    request.set_instance(open_.instance());
  }
  // If the cause lasts, the next stream will meet it.
  connection_
      ->Call(&Connection::Stub::RenewWriter, request, {absl::Now() + kLease, closing_.get_token()})
      .IgnoreError();
}

bool Outbox::HasWork() const {
  return !open_.resume() || !queue_.empty() ||
         (finishing_ && status_.state() != v1::WriterStatus::STATE_FINISHED);
}

void Outbox::Run(const std::stop_token& stop) {
  const CallOptions call{.stop = stop};
  std::unique_lock lock(mutex_);
  while (failure_.ok() && WaitUntil(changed_, lock, call, [this] { return HasWork(); }).ok()) {
    lock.unlock();
    const absl::Status result =
        connection_->Retry(call, [&](grpc::ClientContext& context, bool& progressed) {
          const int64_t before = status().committed();
          absl::Status ended = Delivery(*this, context, stop).Run();
          const std::lock_guard inner(mutex_);
          progressed = status_.committed() > before;
          // With nothing to deliver, an outage does not matter yet.
          return HasWork() || absl::IsAborted(ended) ? ended : absl::OkStatus();
        });
    pool_.Trim();
    lock.lock();
    failure_.Update(result);
    changed_.notify_all();
  }
}

std::vector<std::shared_ptr<Outbox::Message>> Outbox::Acknowledge(const v1::WriterStatus& status) {
  std::vector<std::shared_ptr<Message>> delivered;
  status_ = status;
  while (!queue_.empty() && queue_.front()->header.batch().last() <= status.committed()) {
    queued_bytes_ -= queue_.front()->size();
    delivered.push_back(std::move(queue_.front()));
    queue_.pop_front();
  }
  changed_.notify_all();
  return delivered;
}

void Outbox::Enqueue(std::shared_ptr<Message> message) {
  queued_bytes_ += message->size();
  last_queued_ = message->header.batch().last();
  queue_.push_back(std::move(message));
  changed_.notify_all();
}

absl::Status Outbox::AwaitRoom(int64_t bytes, const CallOptions& call) {
  std::unique_lock lock(mutex_);
  const auto has_room = [&] {
    return !failure_.ok() || queue_.empty() || queued_bytes_ + bytes <= max_bytes_;
  };
  if (!has_room()) {
    flush_through_ = last_queued_;
    changed_.notify_all();
    RETURN_IF_ERROR(WaitUntil(changed_, lock, call, has_room));
  }
  return failure_;
}

absl::Status Outbox::Push(v1::Batch batch, std::span<Statistics* const> parts,
                          const CallOptions& call) {
  auto message = std::make_shared<Message>();
  for (const Statistics* part : parts) message->bytes += part->spec.bytes();
  RETURN_IF_ERROR(AwaitRoom(message->bytes, call));
  *message->header.mutable_batch() = std::move(batch);
  for (Statistics* part : parts) message->reduced.push_back(std::move(*part));
  const std::lock_guard lock(mutex_);
  Enqueue(std::move(message));
  return absl::OkStatus();
}

absl::Status Outbox::Push(v1::Batch batch, const TensorSource& data, int64_t bytes,
                          const CallOptions& call) {
  RETURN_IF_ERROR(AwaitRoom(bytes, call));
  auto message = std::make_shared<Message>();
  *message->header.mutable_batch() = std::move(batch);
  message->bytes = bytes;
  for (int64_t offset = 0; offset < bytes; offset += wire::kChunkBytes) {
    ASSIGN_OR_RETURN(message->chunks.emplace_back(), pool_.Read(data, offset, bytes));
  }
  const std::lock_guard lock(mutex_);
  Enqueue(std::move(message));
  return absl::OkStatus();
}

absl::Status Outbox::Lend(v1::Batch batch, const TensorSource& data, int64_t bytes,
                          const CallOptions& call) {
  const auto message = std::make_shared<Message>();
  *message->header.mutable_batch() = std::move(batch);
  message->bytes = bytes;
  message->lent = &data;
  std::unique_lock lock(mutex_);
  RETURN_IF_ERROR(failure_);
  Enqueue(message);
  lock.unlock();
  absl::Status status = Flush(/*finish=*/false, call);
  if (!status.ok()) {
    lock.lock();
    failure_.Update(Within("a large batch was left half sent; open the writer again", status));
    thread_.request_stop();
    lock.unlock();
  }
  const std::lock_guard withdraw(lending_);
  message->lent = nullptr;
  return status;
}

absl::Status Outbox::Flush(bool finish, const CallOptions& call) {
  std::unique_lock lock(mutex_);
  flush_through_ = last_queued_;
  finishing_ = finishing_ || finish;
  changed_.notify_all();
  RETURN_IF_ERROR(WaitUntil(changed_, lock, call, [this] { return !failure_.ok() || !HasWork(); }));
  return HasWork() ? failure_ : absl::OkStatus();
}

v1::WriterStatus Outbox::status() const {
  const std::lock_guard lock(mutex_);
  return status_;
}

absl::Status Outbox::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

bool Outbox::empty() const {
  const std::lock_guard lock(mutex_);
  return queue_.empty();
}

}  // namespace quantd::client
