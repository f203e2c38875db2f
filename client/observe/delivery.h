#pragma once

#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/sync_stream.h>

#include <optional>

#include "client/observe/outbox.h"

namespace quantd::client {

// One stream's share of an outbox's delivery.
class Outbox::Delivery {
 public:
  Delivery(Outbox& outbox, grpc::ClientContext& context, const std::stop_token& stop);

  absl::Status Run();

 private:
  struct Found {
    std::string points;
    int64_t revision;
  };
  // For each part of a batch: its points, unless it goes whole.
  using Points = std::vector<std::optional<Found>>;
  // The reader holds each page of bounds against the message as it comes, so none is kept.
  struct Search {
    std::shared_ptr<const Message> message;
    std::deque<int> asked = {};  // The parts whose bounds are yet to come.
    Points points = {};
  };

  absl::Status Open();
  void Read();
  void TakeBounds(const v1::ObserveResponse::BoundsPage& page);
  absl::Status Send();
  // These return false once the stream has ended.
  bool Write(const v1::ObserveRequest& request);
  bool WriteData(SharedBytes data);
  bool WritePaced(const grpc::ByteBuffer& request);
  absl::StatusOr<bool> WriteRaw(const Message& message);
  bool WriteReduced(const std::shared_ptr<Message>& message);
  bool FindPoints(const std::shared_ptr<Message>& message, Points& points);

  Outbox& box_;
  grpc::ClientContext& context_;
  const std::stop_token& stop_;
  const std::unique_ptr<grpc::ClientReaderWriter<grpc::ByteBuffer, v1::ObserveResponse>> stream_;
  bool opened_ = false;
  bool gives_bounds_ = false;
  absl::Status announced_;  // The reader's, until it has ended.
  // The last numbers that were written, and that a flush followed.
  int64_t sent_ = 0;
  int64_t flushed_ = 0;
  int64_t unflushed_bytes_ = 0;
  int64_t written_ = 0;
  bool has_turn_ = false;  // The server gave it bounds, and other writers wait until it flushes.

  // Guarded by the outbox's mutex.
  bool ending_ = false;  // The server has asked for that, or has ended the stream itself.
  bool has_ended_ = false;
  int64_t consumed_ = 0;            // Of the bytes written.
  std::shared_ptr<Search> search_;  // Its content is the reader's, which resets this at its end.
};

}  // namespace quantd::client
