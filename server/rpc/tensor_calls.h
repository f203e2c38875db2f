// Quantize, Dequantize and ClipWeights, apart from how their tensors travel.
#pragma once

#include "quantd/v1/quantize.pb.h"
#include "server/pipeline/plan.h"
#include "server/resources.h"

namespace quantd::server {

// The client's side of one call.
class TensorPeer : public Inputs {
 public:
  // Takes `admitted` and `result`, and may leave the response empty.
  virtual absl::Status Reply(google::protobuf::Message& response) = 0;
  // These two enclose the job. The `plan` lasts as long.
  virtual void Begin(const Plan& plan) = 0;
  virtual absl::Status End() = 0;
  virtual absl::Status Send(Output output, Bytes data) = 0;
};

absl::Status RunTensorCall(Resources& resources, const Caller& caller,
                           const v1::QuantizeRequest::Start& start, TensorPeer& peer);
absl::Status RunTensorCall(Resources& resources, const Caller& caller,
                           const v1::DequantizeRequest::Start& start, TensorPeer& peer);
absl::Status RunTensorCall(Resources& resources, const Caller& caller,
                           const v1::ClipWeightsRequest::Start& start, TensorPeer& peer);

}  // namespace quantd::server
