// The streaming calls, apart from their transport.
#pragma once

#include <deque>

#include "kernels/base/shared_bytes.h"
#include "quantd/v1/observe.pb.h"
#include "quantd/v1/quantize.pb.h"
#include "server/resources.h"

namespace quantd::server {

// Bytes that lie in several places.
struct Runs {
  std::deque<Bytes> runs;
  std::shared_ptr<const void> owner;
};

// A call's messages, in both directions. For the call's own fiber.
class Messages {
 public:
  virtual ~Messages() = default;

  // False once the client has no more. The memory that `request` takes is counted until the next
  // Read, or until the call is idle.
  virtual bool Read(google::protobuf::Message& request) = 0;
  // As Read, for a piece of a tensor, which the call's kStreamOverheadBytes have room for. Its
  // bytes may be left out of `request`, where they arrived. They are then the `payload`.
  virtual bool ReadData(google::protobuf::Message& request, Runs& /*payload*/) {
    return Read(request);
  }
  // Whether a read would now return at once. False at `until`, or when the call is woken for
  // another reason. A client that `is_idle` may send nothing, however many calls are waiting.
  virtual bool Await(absl::Time /*until*/, bool /*is_idle*/) { return true; }
  // False once the client has gone.
  virtual bool Write(const google::protobuf::Message& response) = 0;
  // Likewise, for a response that is serialized already, and for a tensor call's chunk.
  virtual bool WriteSerialized(SharedBytes response) = 0;
  virtual bool WriteChunk(int tensor, Bytes data) = 0;
  // Of all the messages that have been read.
  virtual int64_t bytes_read() const { return 0; }
  // Whether the client wants the messages of proxy.proto.
  virtual bool is_proxy_safe() const { return false; }
};

// The bytes of the message that was read last, which are taken a run at a time.
class Payload {
 public:
  // `bytes_of(request)` gives those that the message itself holds. False if there is no message.
  template <class Request, class BytesOf>
  bool Read(Messages& stream, Request& request, const BytesOf& bytes_of) {
    left_ = {};
    if (!stream.ReadData(request, left_)) return false;
    if (left_.runs.empty()) left_.runs.push_back(std::as_bytes(std::span(bytes_of(request))));
    size_ = 0;
    for (const Bytes run : left_.runs) size_ += std::ssize(run);
    return true;
  }

  int64_t size() const { return size_; }
  bool is_spent() const { return left_.runs.empty(); }
  Bytes Take() {
    const Bytes run = left_.runs.front();
    left_.runs.pop_front();
    return run;
  }

 private:
  Runs left_;
  int64_t size_ = 0;
};

absl::Status ServeObserve(Resources& resources, const Caller& caller, Messages& stream);
absl::Status ServeQuantize(Resources& resources, const Caller& caller, Messages& stream);
absl::Status ServeDequantize(Resources& resources, const Caller& caller, Messages& stream);
absl::Status ServeClipWeights(Resources& resources, const Caller& caller, Messages& stream);

inline absl::Status Sent(bool written) {
  return written ? absl::OkStatus() : absl::CancelledError("the client has gone");
}

}  // namespace quantd::server
