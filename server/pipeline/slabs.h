// Moves tensors between the caller and the device.
#pragma once

#include <array>
#include <vector>

#include "kernels/blocking.h"
#include "server/pipeline/plan.h"

namespace quantd::server {

// The next input on the device, where it stays. It may be the caller's own memory, so never write
// to it.
absl::StatusOr<kernels::Buffer> Receive(Exchange& io, const Input& input);
// Reads the next input, which is small, as finite f32 values.
absl::StatusOr<std::vector<float>> ReceiveFloats(Exchange& io, const Input& input);
// Sends an output that is on the device.
absl::Status SendFromDevice(Exchange& io, Output output, const kernels::Buffer& data,
                            int64_t bytes);
absl::Status SendFloats(Exchange& io, Output output, std::span<const float> values);

struct Ranges {
  std::vector<float> min;
  std::vector<float> max;

  // max |x| of block `index`, and of all of them.
  float Magnitude(size_t index) const { return std::max({0.0F, -min[index], max[index]}); }
  float Magnitude() const;
};

// The range of each block of a source on the device. InvalidArgument if the
// source holds NaN or infinity.
absl::StatusOr<Ranges> Measure(Exchange& io, const Input& input, const kernels::Source& source);

// InvalidArgument, with the element's place, if `sums` met NaN or infinity.
absl::Status CheckFinite(const Input& input, const kernels::ErrorSums& sums);

// Runs one tensor through the device a slab at a time, and sends the outputs of
// each slab while the next is at work.
class SlabPump {
 public:
  // `input` names the tensor in errors.
  SlabPump(Exchange& io, const Input& input) : io_(io), input_(input) {}

  // The next `bytes` of the caller's data, on the device.
  absl::StatusOr<const void*> In(int64_t bytes);
  // Device memory for this slab's part of `output`; null for kNoOutput.
  void* Out(Output output, int64_t bytes);
  // Where this slab's operation puts its sums.
  kernels::ErrorSums* Sums(const kernels::Slab& slab);

  absl::Status EndSlab();
  // Sends what is left, and returns the sums of all slabs.
  absl::StatusOr<kernels::ErrorSums> Finish();

 private:
  static constexpr int kMaxOutputs = 6;

  struct Piece {
    Output output = kNoOutput;
    std::vector<std::byte> data;
  };
  struct Step {
    bool pending = false;
    int64_t first_element = 0;
    kernels::ErrorSums sums;
    int used = 0;
    std::array<Piece, kMaxOutputs> pieces;
  };

  absl::Status Deliver(Step& step);

  Exchange& io_;
  const Input& input_;
  kernels::Buffer borrowed_;
  std::array<Step, 2> steps_;
  int current_ = 0;
  kernels::ErrorSums total_;
};

// The memory that a SlabPump takes, given the bytes of one slab.
inline int64_t PumpBytes(int64_t in, int64_t out) {
  return 2 * (in + out + int64_t{sizeof(kernels::ErrorSums)});
}

}  // namespace quantd::server
