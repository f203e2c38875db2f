// The streaming calls, apart from their transport.
#pragma once

#include "quantd/v1/observe.pb.h"
#include "quantd/v1/quantize.pb.h"
#include "server/resources.h"

namespace quantd::server {

// A call's messages, in both directions. For the call's own fiber.
class Messages {
 public:
  virtual ~Messages() = default;

  // False once the client has no more. The memory that `request` takes is counted until the next
  // Read, or until the call is idle.
  virtual bool Read(google::protobuf::Message& request) = 0;
  // As Read, for a piece of a tensor, which the call's kStreamOverheadBytes have room for.
  virtual bool ReadData(google::protobuf::Message& request) { return Read(request); }
  // Whether a read would now return at once. False at `until`, or when the call is woken for
  // another reason. A client that `is_idle` may send nothing, however many calls are waiting.
  virtual bool Await(absl::Time /*until*/, bool /*is_idle*/) { return true; }
  // False once the client has gone.
  virtual bool Write(const google::protobuf::Message& response) = 0;
  // Whether the client wants the messages of proxy.proto.
  virtual bool is_proxy_safe() const { return false; }
};

absl::Status ServeObserve(Resources& resources, const Caller& caller, Messages& stream);
absl::Status ServeQuantize(Resources& resources, const Caller& caller, Messages& stream);
absl::Status ServeDequantize(Resources& resources, const Caller& caller, Messages& stream);
absl::Status ServeClipWeights(Resources& resources, const Caller& caller, Messages& stream);

inline absl::Status Sent(bool written) {
  return written ? absl::OkStatus() : absl::CancelledError("the client has gone");
}

}  // namespace quantd::server
