#include "server/rpc/messages.h"

#include <grpcpp/support/proto_buffer_reader.h>

#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/transport/payloads.h"
#include "proto/wire.h"
#include "server/rpc/parsed_size.h"

namespace quantd::server {
namespace {

using google::protobuf::Message;

// How long room is kept for a call's first message, which an idle client may never send.
constexpr absl::Duration kFirstMessageWait = absl::Milliseconds(100);
// A later message may wait while its call holds other memory, and so not for ever.
constexpr absl::Duration kLaterMessageWait = absl::Minutes(1);
constexpr absl::Duration kCloseTimeout = absl::Seconds(5);

int64_t Charged(int64_t bytes) { return bytes > kUncountedBytes ? bytes : 0; }

absl::StatusOr<int64_t> CheckedParsedSize(grpc::ByteBuffer& bytes, const Message& prototype,
                                          int64_t limit) {
  grpc::ProtoBufferReader reader(&bytes);
  const int64_t size = ParsedSize(reader, prototype, limit);
  if (size <= limit) return size;
  return Invalid("a message of %s would take over %s once parsed; put fewer items in each",
                 ByteString(static_cast<int64_t>(bytes.Length())), ByteString(limit));
}

absl::Status Parse(grpc::ByteBuffer& bytes, Message& message) {
  grpc::ProtoBufferReader reader(&bytes);
  if (message.ParseFromZeroCopyStream(&reader)) return absl::OkStatus();
  return Invalid("the message is not a %s, or has text that is not UTF-8; correct the client",
                 message.GetTypeName());
}

}  // namespace

CallMessages::CallMessages(Call& call, const char* method, MessageMemory& memory, Metrics& metrics)
    : call_(call), method_(method), memory_(memory), metrics_(metrics) {}

bool CallMessages::Read(Message& request) { return Succeeded(ReadWithinBudget(request)); }

absl::StatusOr<bool> CallMessages::ReadWithinBudget(Message& request) {
  const Caller caller = call_.caller().Finishing();
  const bool is_first = std::exchange(is_first_, false);
  parsed_ = {};
  if (is_first) {
    ASSIGN_OR_RETURN(received_, memory_.received.Reserve(wire::kMaxMessageBytes, call_.caller()));
    const absl::Time until = absl::Now() + kFirstMessageWait;
    while (received_.amount() > 0 && !call_.AwaitMessage(until)) {
      if (absl::Now() >= until) received_ = {};
    }
  }
  grpc::ByteBuffer bytes;
  if (!Receive(bytes)) return false;
  const int64_t length = Charged(static_cast<int64_t>(bytes.Length()));
  if (received_.amount() == 0) {
    // It is in memory already, so it cannot wait for room.
    ASSIGN_OR_RETURN(received_, memory_.unforeseen.Reserve(length, caller, absl::InfinitePast()));
  }
  if (!keeps_room_) received_.ShrinkTo(length);

  ASSIGN_OR_RETURN(const int64_t size, CheckedParsedSize(bytes, request, wire::kMaxParsedBytes));
  const absl::Time give_up = is_first ? absl::InfiniteFuture() : absl::Now() + kLaterMessageWait;
  Budget& budget = is_first ? memory_.parsed_first : memory_.parsed_later;
  // Twice, since most handlers make a copy.
  ASSIGN_OR_RETURN(parsed_,
                   budget.Reserve(std::min(Charged(2 * size), budget.capacity()), caller, give_up));
  RETURN_IF_ERROR(Parse(bytes, request));
  if (!keeps_room_) received_ = {};
  return true;
}

bool CallMessages::ReadData(Message& request, Runs& payload) {
  grpc::ByteBuffer bytes;
  if (!Receive(bytes)) return false;
  call_.ReadAhead();  // The window is small, so the client can send only what is asked for.
  const auto slices = std::make_shared<std::vector<grpc::Slice>>();
  if (wire::ParseAroundPayload(bytes, request, *slices)) {
    for (const grpc::Slice& slice : *slices)
      payload.runs.push_back(std::as_bytes(std::span(slice.begin(), slice.size())));
    payload.owner = slices;
    return true;
  }
  absl::Status status =
      CheckedParsedSize(bytes, request, wire::kMaxMessageBytes + kUncountedBytes).status();
  if (status.ok()) status = Parse(bytes, request);
  return Succeeded(status.ok() ? absl::StatusOr<bool>(true) : status);
}

bool CallMessages::Await(absl::Time until, bool is_idle) {
  if (is_idle) parsed_ = {};
  return call_.AwaitMessage(until, is_idle);
}

bool CallMessages::Write(const Message& response) { return Send(wire::Serialized(response)); }

bool CallMessages::WriteSerialized(SharedBytes response) {
  const grpc::Slice slice = wire::SliceOf(std::move(response));
  return Send({&slice, 1});
}

bool CallMessages::WriteChunk(int tensor, Bytes data) {
  return Send(wire::ChunkMessage(tensor, grpc::Slice(data.data(), data.size())));
}

bool CallMessages::WriteLast(std::unique_ptr<Message> response) {
  const grpc::ByteBuffer bytes = wire::Serialized(*response);
  response.reset();
  received_.ShrinkTo(Charged(static_cast<int64_t>(bytes.Length())));
  return Send(bytes);
}

bool CallMessages::is_proxy_safe() const {
  return call_.context().client_metadata().contains(wire::kProxySafeHeader);
}

void CallMessages::DiscardRest() {
  parsed_ = {};
  received_ = {};
  if (call_.is_exhausted()) return;
  const absl::Time give_up = absl::Now() + kCloseTimeout;
  const auto room =
      memory_.discarded.Reserve(wire::kMaxMessageBytes, call_.caller().Finishing(), give_up);
  for (grpc::ByteBuffer rest; room.ok() && absl::Now() < give_up;) {
    if (call_.AwaitMessage(give_up) && !call_.Read(rest)) return;
  }
}

bool CallMessages::Receive(grpc::ByteBuffer& bytes) {
  if (!failure_.ok() || !call_.Read(bytes)) return false;
  wire::AnnotateArrival(bytes);
  bytes_read_ += static_cast<int64_t>(bytes.Length());
  metrics_.CountBytes(method_, Metrics::Direction::kIn, bytes.Length());
  return true;
}

bool CallMessages::Send(const grpc::ByteBuffer& bytes) {
  if (!call_.Write(bytes)) return false;
  metrics_.CountBytes(method_, Metrics::Direction::kOut, bytes.Length());
  return true;
}

bool CallMessages::Succeeded(const absl::StatusOr<bool>& result) {
  failure_.Update(result.status());
  return result.value_or(false);
}

}  // namespace quantd::server
