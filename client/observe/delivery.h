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
  // For each part of a batch: its points, unless it goes whole.
  using Points = std::vector<std::optional<std::string>>;

  absl::Status Open();
  void Read();
  absl::Status Send();
  // These return false once the stream has ended.
  bool Write(const v1::ObserveRequest& request);
  bool WriteData(SharedBytes data);
  bool WritePaced(const grpc::ByteBuffer& request);
  absl::StatusOr<bool> WriteRaw(const Message& message);
  bool WriteReduced(Message& message);
  bool FindPoints(const Message& message, v1::Batch& header, Points& points);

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
  int64_t consumed_ = 0;  // Of the bytes written.
  std::deque<v1::Bounds> bounds_;
};

}  // namespace quantd::client
