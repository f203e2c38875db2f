// What an error in a layer's outputs costs the model: the Gram matrix of the loss's gradients
// there.
#pragma once

#include <optional>

#include "kernels/fitting/gptq.h"
#include "server/pipeline/given_gram.h"

namespace quantd::server {

// A job works on a copy of the planned one.
class OutputGram {
 public:
  // Takes its tensors, if the call has any for that consumer.
  static absl::StatusOr<std::optional<OutputGram>> Take(const v1::Consumer& target, Plan& plan);

  // The device's memory for `Factorise`, with its result.
  int64_t DeviceBytes() const;
  absl::Status Receive(Exchange& io);
  // For the outputs as they are now. It frees what was received.
  absl::StatusOr<kernels::FactoredHessian> Factorise(double damping, kernels::Stream& stream);

 private:
  explicit OutputGram(Input gram) : gram_(std::move(gram)) {}

  Input gram_;
  std::optional<Input> output_scale_;
  ReceivedGram received_;
  std::vector<float> gradient_scales_;  // The inverses of the outputs'. Empty for ones.
};

}  // namespace quantd::server
