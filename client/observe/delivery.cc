#include "client/observe/delivery.h"

#include <algorithm>

#include "client/model/plan/waiting.h"
#include "client/rpc/connection.h"
#include "kernels/base/status.h"
#include "proto/bounds.h"
#include "proto/statistics.h"
#include "proto/transport/payloads.h"
#include "proto/wire.h"

namespace quantd::client {
namespace {

// Short streams let a balancer move them.
constexpr absl::Duration kIdleTimeout = absl::Seconds(5);
constexpr absl::Duration kMaxStreamAge = absl::Minutes(1);
// Fewer ranges are sent sooner than their bounds are fetched.
constexpr int64_t kLeastBoundedChannels = 1 << 17;

}  // namespace

Outbox::Delivery::Delivery(Outbox& outbox, grpc::ClientContext& context,
                           const std::stop_token& stop)
    : box_(outbox),
      context_(context),
      stop_(stop),
      stream_(outbox.connection_->OpenStream<v1::ObserveResponse>(
          "/quantd.v1.QuantizationService/Observe", context)) {}

absl::Status Outbox::Delivery::Run() {
  absl::Status own = Open();
  if (own.ok() && opened_) {
    const std::jthread reader([this] { Read(); });
    own = Send();
    if (!own.ok()) context_.TryCancel();
    stream_->WritesDone();
  } else if (!own.ok()) {
    context_.TryCancel();
  }
  absl::Status status = Outcome(context_, stream_->Finish());
  if (!own.ok()) return own;
  if (!announced_.ok()) status = announced_;
  if (status.ok() && !opened_) return absl::UnavailableError("the stream ended before it opened");
  // A replica that was paused may have just opened an old stream of our own. If it
  // is another process that has the writer, opening again will say so.
  if (absl::IsAborted(status) && opened_) return absl::UnavailableError(status.message());
  return status;
}

absl::Status Outbox::Delivery::Open() {
  v1::ObserveRequest request;
  std::unique_lock lock(box_.mutex_);
  *request.mutable_open() = box_.open_;
  lock.unlock();
  v1::ObserveResponse response;
  opened_ = stream_->Write(wire::Serialized(request)) && stream_->Read(&response);
  if (!opened_) return absl::OkStatus();
  RETURN_IF_ERROR(FailureIn(response));
  gives_bounds_ = response.gives_bounds();
  lock.lock();
  sent_ = flushed_ = response.opened().committed();
  if (box_.open_.resume() && (sent_ < box_.status_.committed() || sent_ > box_.last_queued_)) {
    return Error(absl::StatusCode::kDataLoss,
                 "the store has batches up to %d, but %d were acknowledged; it may have been "
                 "restored or replaced, so start the writer again",
                 sent_, box_.status_.committed());
  }
  box_.open_.set_resume(true);
  box_.last_queued_ = std::max(box_.last_queued_, sent_);
  box_.Acknowledge(response.opened());
  return absl::OkStatus();
}

void Outbox::Delivery::Read() {
  for (v1::ObserveResponse response; stream_->Read(&response);) {
    if (response.has_failure()) {
      announced_ = FailureIn(response);
      context_.TryCancel();
      continue;
    }
    if (response.has_bounds()) TakeBounds(response.bounds());
    if (response.has_bounds() && !response.draining()) continue;
    std::vector<std::shared_ptr<Message>> delivered;
    const std::lock_guard lock(box_.mutex_);
    ending_ = ending_ || response.draining();
    consumed_ = std::max(consumed_, response.consumed().bytes());
    if (response.has_ack()) delivered = box_.Acknowledge(response.ack());
    box_.changed_.notify_all();
  }
  const std::lock_guard lock(box_.mutex_);
  ending_ = has_ended_ = true;
  box_.changed_.notify_all();
}

void Outbox::Delivery::TakeBounds(const v1::ObserveResponse::BoundsPage& page) {
  std::unique_lock lock(box_.mutex_);
  const std::shared_ptr<Search> search = search_;
  lock.unlock();
  if (search == nullptr) return;
  for (const v1::Bounds& bounds : page.bounds()) {
    const int part = search->asked.front();
    search->asked.pop_front();
    if (auto points = wire::PointsBeyond(search->message->reduced[part], bounds.data()))
      search->points[part] = Found{*std::move(points), bounds.revision()};
    if (!search->asked.empty()) continue;
    lock.lock();
    search_.reset();
    box_.changed_.notify_all();
    return;
  }
}

// Returns when the stream should end. Its own status tells why a write failed.
absl::Status Outbox::Delivery::Send() {
  const absl::Time too_old = absl::Now() + kMaxStreamAge;
  while (absl::Now() < too_old || has_turn_) {
    std::unique_lock lock(box_.mutex_);
    const auto must_flush = [&] {
      return has_turn_ || (box_.flush_through_ > flushed_ && box_.flush_through_ <= sent_) ||
             unflushed_bytes_ > box_.max_bytes_ / 2;
    };
    const auto has_work = [&] {
      return ending_ || box_.finishing_ || sent_ < box_.last_queued_ || must_flush();
    };
    const CallOptions until_idle{absl::Now() + kIdleTimeout, stop_};
    if (!WaitUntil(box_.changed_, lock, until_idle, has_work).ok() || ending_) break;

    v1::ObserveRequest request;
    if (must_flush() && (!box_.finishing_ || (has_turn_ && sent_ < box_.last_queued_))) {
      request.mutable_flush();
      flushed_ = sent_;
      unflushed_bytes_ = 0;
      has_turn_ = false;
    } else if (sent_ == box_.last_queued_) {
      request.mutable_finish();
    } else {
      const std::shared_ptr<Message> message = *std::ranges::partition_point(
          box_.queue_, [&](const auto& queued) { return queued->header.batch().last() <= sent_; });
      lock.unlock();
      ASSIGN_OR_RETURN(const bool written,
                       message->reduced.empty() ? WriteRaw(*message) : WriteReduced(message));
      if (!written) break;
      sent_ = message->header.batch().last();
      unflushed_bytes_ += message->size();
      continue;
    }
    lock.unlock();
    if (!Write(request) || request.has_finish()) break;
  }
  return absl::OkStatus();
}

bool Outbox::Delivery::Write(const v1::ObserveRequest& request) {
  return WritePaced(wire::Serialized(request));
}

bool Outbox::Delivery::WriteData(SharedBytes data) {
  return WritePaced(wire::DataMessage(wire::SliceOf(std::move(data))));
}

bool Outbox::Delivery::WritePaced(const grpc::ByteBuffer& request) {
  const auto bytes = static_cast<int64_t>(request.Length());
  std::unique_lock lock(box_.mutex_);
  const auto has_room = [&] {
    const int64_t ahead = written_ - consumed_;
    return !gives_bounds_ || has_ended_ || ahead < wire::kConsumedStepBytes ||
           ahead + bytes <= wire::kMaxUnconsumedBytes;
  };
  if (!WaitUntil(box_.changed_, lock, {.stop = stop_}, has_room).ok()) return false;
  lock.unlock();
  written_ += bytes;
  return stream_->Write(request);
}

absl::StatusOr<bool> Outbox::Delivery::WriteRaw(const Message& message) {
  if (!Write(message.header)) return false;
  for (const SharedBytes& chunk : message.chunks) {
    if (!WriteData(chunk)) return false;
  }
  for (int64_t offset = 0; message.chunks.empty() && offset < message.bytes;
       offset += wire::kChunkBytes) {
    std::unique_lock lock(box_.lending_);
    if (message.lent == nullptr) return absl::AbortedError("the batch was withdrawn");
    ASSIGN_OR_RETURN(const SharedBytes chunk,
                     box_.pool_.Read(*message.lent, offset, message.bytes));
    lock.unlock();
    if (!WriteData(chunk)) return false;
  }
  return true;
}

bool Outbox::Delivery::WriteReduced(const std::shared_ptr<Message>& message) {
  Points points(message->reduced.size());
  // If its points did not get through, they may be the cause.
  if (gives_bounds_ && !message->went_as_points && !FindPoints(message, points)) return false;
  v1::ObserveRequest& request = message->header;  // No other thread reads its parts.
  auto found = points.begin();
  for (v1::Batch::Part& part : *request.mutable_batch()->mutable_parts()) {
    part.clear_points();
    if (const std::optional<Found>& own = *found++) {
      part.mutable_points()->set_count(std::ssize(own->points) / wire::kPointBytes);
      part.mutable_points()->set_revision(own->revision);
      message->went_as_points = true;
    }
  }
  if (!Write(request)) return false;

  std::string chunk;
  const auto write_chunk = [&] { return WriteData(SharedBytes::Of(std::exchange(chunk, {}))); };
  for (size_t part = 0; part < points.size(); ++part) {
    const std::string data = points[part] ? std::move(points[part]->points)
                                          : wire::StatisticsData(message->reduced[part]);
    for (absl::string_view rest = data; !rest.empty();) {
      const absl::string_view piece = rest.substr(0, wire::kChunkBytes - chunk.size());
      chunk.append(piece.data(), piece.size());
      rest.remove_prefix(piece.size());
      if (std::ssize(chunk) < wire::kChunkBytes) continue;
      if (!write_chunk()) return false;
      chunk.reserve(wire::kChunkBytes);
    }
  }
  return chunk.empty() || write_chunk();
}

bool Outbox::Delivery::FindPoints(const std::shared_ptr<Message>& message, Points& points) {
  const v1::Batch& header = message->header.batch();
  const auto search = std::make_shared<Search>(Search{message});
  v1::ObserveRequest request;
  int64_t channels = 0;
  for (int part = 0; part < header.parts_size(); ++part) {
    const StatisticsSpec& spec = message->reduced[part].spec;
    if (!wire::CanHaveBounds(spec) || header.parts(part).reduced().row_counts().empty()) continue;
    *request.mutable_ask_bounds()->add_keys() = header.parts(part).key();
    search->asked.push_back(part);
    channels += spec.width;
  }
  if (channels < kLeastBoundedChannels) return true;
  search->points.resize(points.size());
  std::unique_lock lock(box_.mutex_);
  search_ = search;
  lock.unlock();
  if (!Write(request)) return false;
  lock.lock();
  const auto is_over = [this] { return ending_ || search_ == nullptr; };
  if (!WaitUntil(box_.changed_, lock, {.stop = stop_}, is_over).ok() || ending_) return false;
  points = std::move(search->points);
  has_turn_ = true;
  return true;
}

}  // namespace quantd::client
