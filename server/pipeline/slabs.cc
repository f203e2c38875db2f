#include "server/pipeline/slabs.h"

#include <algorithm>
#include <cmath>

#include "kernels/base/status.h"
#include "kernels/codecs/elements.h"
#include "proto/wire.h"

namespace quantd::server {
namespace {

std::string Position(const Shape& shape, int64_t element) {
  Shape position(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; element /= shape[axis]) {
    position[axis] = element % shape[axis];
  }
  return ShapeString(position);
}

absl::Status NotFinite(const Input& input, int64_t element) {
  return Invalid("%s holds NaN or infinity at %s; find where it arose, and send finite values",
                 input.Label(), Position(input.shape, element));
}

// Finds the element at fault by a pass that changes nothing.
absl::Status ExplainBadRange(Exchange& io, const Input& input, const kernels::Source& source) {
  kernels::ErrorSums sums;
  io.stream.Run(kernels::QuantizeOp{
      .source = {source.data, source.dtype, kernels::Blocking::Whole(input.elements).layout()},
      .grid = kernels::FixedPointGrid(DType::kI32, 1),
      .sums = io.stream.OutArray(std::span(&sums, 1))});
  RETURN_IF_ERROR(io.stream.Finish());
  RETURN_IF_ERROR(CheckFinite(input, sums));
  return Invalid("%s overflows F32 when smoothed; lower alpha", input.Label());
}

}  // namespace

absl::StatusOr<kernels::Buffer> Receive(Exchange& io, const Input& input) {
  ASSIGN_OR_RETURN(kernels::Buffer buffer, io.inputs.Borrow(io.stream, input.bytes));
  if (buffer != nullptr) return buffer;
  ASSIGN_OR_RETURN(buffer, io.stream.Allocate(input.bytes));
  for (int64_t offset = 0; offset < input.bytes; offset += wire::kChunkBytes) {
    const int64_t size = std::min(wire::kChunkBytes, input.bytes - offset);
    std::byte* place = buffer.get() + offset;
    if (io.stream.gpu()) {
      ASSIGN_OR_RETURN(const Bytes piece, io.inputs.Next(size, io.stream.Staging(size)));
      io.stream.Write(piece, place);
    } else {
      RETURN_IF_ERROR(io.inputs.Next(size, MutableBytes(place, size)).status());
    }
  }
  return buffer;
}

absl::StatusOr<std::vector<float>> ReceiveFloats(Exchange& io, const Input& input) {
  ASSIGN_OR_RETURN(const Bytes data, io.inputs.Next(input.bytes, {}));
  std::vector<float> values(input.elements);
  for (int64_t i = 0; i < input.elements; ++i) {
    values[i] = kernels::LoadFloat(data.data(), input.dtype, i);
    if (!std::isfinite(values[i])) return NotFinite(input, i);
  }
  return values;
}

absl::Status SendFromDevice(Exchange& io, Output output, const kernels::Buffer& data,
                            int64_t bytes) {
  std::vector<std::byte> host;
  for (int64_t offset = 0; offset < bytes; offset += wire::kChunkBytes) {
    host.resize(std::min(wire::kChunkBytes, bytes - offset));
    io.stream.Read(data.get() + offset, host);
    RETURN_IF_ERROR(io.stream.Finish());
    RETURN_IF_ERROR(io.send(output, host));
  }
  return absl::OkStatus();
}

absl::Status SendFloats(Exchange& io, Output output, std::span<const float> values) {
  return io.send(output, std::as_bytes(values));
}

float Ranges::Magnitude() const {
  float largest = 0;
  for (size_t i = 0; i < min.size(); ++i) largest = std::max(largest, Magnitude(i));
  return largest;
}

absl::StatusOr<Ranges> Measure(Exchange& io, const Input& input, const kernels::Source& source) {
  const int64_t blocks = source.layout.blocks();
  Ranges ranges{std::vector<float>(blocks, INFINITY), std::vector<float>(blocks, -INFINITY)};
  ASSIGN_OR_RETURN(const kernels::Buffer min, io.stream.UploadArray(ranges.min));
  ASSIGN_OR_RETURN(const kernels::Buffer max, io.stream.UploadArray(ranges.max));
  io.stream.Run(kernels::RangeOp{source, kernels::As<float>(min), kernels::As<float>(max)});
  io.stream.Read(min.get(), std::as_writable_bytes(std::span(ranges.min)));
  io.stream.Read(max.get(), std::as_writable_bytes(std::span(ranges.max)));
  RETURN_IF_ERROR(io.stream.Finish());
  const auto finite = [](float value) { return std::isfinite(value); };
  if (std::ranges::all_of(ranges.min, finite) && std::ranges::all_of(ranges.max, finite)) {
    return ranges;
  }
  return ExplainBadRange(io, input, source);
}

absl::Status CheckFinite(const Input& input, const kernels::ErrorSums& sums) {
  if (sums.first_bad_input != kernels::ErrorSums::kNone)
    return NotFinite(input, sums.first_bad_input);
  if (sums.first_bad_output == kernels::ErrorSums::kNone) return absl::OkStatus();
  return Invalid(
      "%s: the value at %s decodes to NaN or infinity, so it or its scale does not fit its type; "
      "ask for a wider one (scale_type, the tensor in F32, or --dtype f32 when dequantizing)",
      input.Label(), Position(input.shape, sums.first_bad_output));
}

absl::StatusOr<const void*> SlabPump::In(int64_t bytes) {
  ASSIGN_OR_RETURN(borrowed_, io_.inputs.Borrow(io_.stream, bytes));
  if (borrowed_ != nullptr) return borrowed_.get();
  ASSIGN_OR_RETURN(const Bytes data, io_.inputs.Next(bytes, io_.stream.Staging(bytes)));
  return io_.stream.In(data);
}

void* SlabPump::Out(Output output, int64_t bytes) {
  if (output == kNoOutput) return nullptr;
  Step& step = steps_[current_];
  Piece& piece = step.pieces.at(step.used++);
  piece.output = output;
  piece.data.resize(bytes);
  return io_.stream.Out(piece.data);
}

kernels::ErrorSums* SlabPump::Sums(const kernels::Slab& slab) {
  Step& step = steps_[current_];
  step.first_element = slab.first_element;
  return io_.stream.OutArray(std::span(&step.sums, 1));
}

absl::Status SlabPump::EndSlab() {
  io_.stream.Submit();
  steps_[current_].pending = true;
  current_ ^= 1;
  RETURN_IF_ERROR(io_.stream.Await(1));
  return Deliver(steps_[current_]);
}

absl::StatusOr<kernels::ErrorSums> SlabPump::Finish() {
  RETURN_IF_ERROR(io_.stream.Finish());
  RETURN_IF_ERROR(Deliver(steps_[current_ ^ 1]));
  return total_;
}

absl::Status SlabPump::Deliver(Step& step) {
  if (!std::exchange(step.pending, false)) return absl::OkStatus();
  total_.Add(step.sums, step.first_element);
  RETURN_IF_ERROR(CheckFinite(input_, total_));
  for (const Piece& piece : std::span(step.pieces).first(std::exchange(step.used, 0))) {
    RETURN_IF_ERROR(io_.send(piece.output, piece.data));
  }
  return absl::OkStatus();
}

}  // namespace quantd::server
