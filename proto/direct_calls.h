// Tensor calls to a server in the same process. They run on the caller's thread, as the protocol
// describes them, but with no messages for the tensors: the server takes what it needs from their
// sources, and hands its outputs over where they lie.
#pragma once

#include <optional>
#include <stop_token>
#include <variant>

#include "absl/time/time.h"
#include "quantd/tensor.h"
#include "quantd/v1/quantize.pb.h"

namespace quantd::wire {

// The client's side of one call. An error from any of these ends the call.
class DirectClient {
 public:
  virtual ~DirectClient() = default;

  // A response of the call's type, with `admitted` or `result`, which it may take.
  virtual absl::Status Reply(google::protobuf::Message& response) = 0;
  // For a declared tensor. None if its source has no lender.
  virtual absl::StatusOr<std::optional<Loan>> Lend(int tensor, std::optional<int> gpu) = 0;
  virtual absl::Status Read(int tensor, int64_t offset, MutableBytes out) = 0;
  // So many more bytes of the inputs have been used, in either way.
  virtual absl::Status Advance(int64_t bytes) = 0;
  virtual absl::Status Write(int output, Bytes data) = 0;
};

// Thread-safe. It may outlive its server, and then gives Unavailable.
class DirectCalls {
 public:
  using Start = std::variant<const v1::QuantizeRequest::Start*, const v1::DequantizeRequest::Start*,
                             const v1::ClipWeightsRequest::Start*>;

  virtual ~DirectCalls() = default;

  // If it uses a GPU, that becomes the thread's current one.
  virtual absl::Status Run(Start start, DirectClient& client, absl::Time deadline,
                           const std::stop_token& stop) = 0;
};

}  // namespace quantd::wire
