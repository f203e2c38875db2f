#pragma once

#include "server/metrics.h"
#include "server/rpc/call.h"
#include "server/rpc/calls.h"
#include "server/scheduling/budget.h"

namespace quantd::server {

// Memory for the messages that come before a call knows what it needs. It is apart from the
// budget for calls, so that a full budget does not keep the server from answering.
struct MessageMemory {
  static Budget OfMiB(int64_t size) {
    return Budget({.capacity = size << 20, .spare = size << 17});
  }

  Budget received = OfMiB(64);    // Room to read a call's first message into.
  Budget unforeseen = OfMiB(64);  // For messages that came later, with no room made.
  Budget discarded = OfMiB(32);   // For reading those of calls that have ended.
  Budget parsed_first = OfMiB(128);
  // Apart, since a first message may be held while its call waits for writers to send these.
  Budget parsed_later = OfMiB(64);
};

// A call's messages. Each is parsed only once there is memory for it.
class CallMessages final : public Messages {
 public:
  CallMessages(Call& call, const char* method, MessageMemory& memory, Metrics& metrics);

  bool Read(google::protobuf::Message& request) override;
  bool ReadData(google::protobuf::Message& request, Runs& payload) override;
  bool Await(absl::Time until, bool is_idle) override;
  bool Write(const google::protobuf::Message& response) override;
  bool WriteSerialized(SharedBytes response) override;
  bool WriteChunk(int tensor, Bytes data) override;
  int64_t bytes_read() const override { return bytes_read_; }
  bool is_proxy_safe() const override;

  // As Write, but frees the response before waiting for the client to take it.
  bool WriteLast(std::unique_ptr<google::protobuf::Message> response);
  // Keeps the room that the first message was read into, for a response that may be as large.
  void KeepRoom() { keeps_room_ = true; }
  // Reads until the client has closed its side, for a few seconds and if there is room.
  void DiscardRest();

  bool has_read() const { return !is_first_; }
  // Why a read failed, if the message had come.
  const absl::Status& failure() const { return failure_; }

 private:
  absl::StatusOr<bool> ReadWithinBudget(google::protobuf::Message& request);
  bool Receive(grpc::ByteBuffer& bytes);
  bool Send(const grpc::ByteBuffer& bytes);
  bool Succeeded(const absl::StatusOr<bool>& result);

  Call& call_;
  const char* const method_;
  MessageMemory& memory_;
  Metrics& metrics_;
  bool is_first_ = true;
  bool keeps_room_ = false;
  Budget::Reservation received_;
  Budget::Reservation parsed_;
  int64_t bytes_read_ = 0;
  absl::Status failure_;
};

}  // namespace quantd::server
