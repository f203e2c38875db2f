// Tensor calls whose tensors come and go as chunks.
#include <algorithm>
#include <memory>

#include "kernels/base/status.h"
#include "proto/transport/chunk_reader.h"
#include "proto/wire.h"
#include "server/rpc/calls.h"
#include "server/rpc/tensor_calls.h"

namespace quantd::server {
namespace {

// Checks that chunks bring exactly the plan's inputs, in order.
class InputOrder {
 public:
  explicit InputOrder(const Plan& plan) : plan_(plan) { Expect(0); }

  bool complete() const { return position_ == inputs().size(); }

  absl::Status Accept(int tensor, int64_t size) {
    if (size == 0) return absl::OkStatus();
    if (inputs().empty()) return Invalid("the call has no `inputs`; send it no chunks");
    if (position_ > 0 && tensor == inputs()[position_ - 1] && received_ == 0) {
      return Mismatch(position_ - 1, SizeOf(position_ - 1) + size);
    }
    if (received_ > 0 && tensor != inputs()[position_]) return Ended();
    if (complete() || tensor != inputs()[position_]) {
      return Invalid(
          "%s: a chunk of tensor %d is out of turn; send those in `inputs`, in that order",
          wire::TensorLabel(Header(complete() ? position_ - 1 : position_)), tensor);
    }
    received_ += size;
    if (received_ > expected_) return Mismatch(position_, received_);
    if (received_ == expected_) Expect(position_ + 1);
    return absl::OkStatus();
  }

  // The error for data that stops here.
  absl::Status Ended() const { return Mismatch(position_, received_); }

 private:
  const google::protobuf::RepeatedField<int32_t>& inputs() const {
    return plan_.admitted().admission().inputs();
  }
  const v1::TensorHeader& Header(int position) const { return plan_.tensors()[inputs()[position]]; }
  int64_t SizeOf(int position) const { return wire::ByteSize(Header(position)).value_or(0); }

  void Expect(int position) {
    position_ = position;
    received_ = 0;
    expected_ = complete() ? 0 : SizeOf(position);
  }

  absl::Status Mismatch(int position, int64_t sent) const {
    const v1::TensorHeader& header = Header(position);
    return Invalid("%s: %s %s takes %d bytes, but %d were sent; correct the type, shape or data",
                   wire::TensorLabel(header), DTypeName(wire::FromProto(header.dtype())),
                   ShapeString(wire::ToShape(header.shape())), SizeOf(position), sent);
  }

  const Plan& plan_;
  int position_ = 0;
  int64_t expected_ = 0;
  int64_t received_ = 0;
};

template <class Request, class Response>
class StreamedPeer final : public TensorPeer {
 public:
  explicit StreamedPeer(Messages& stream) : stream_(stream) {}

  absl::Status Reply(google::protobuf::Message& response) override {
    return Sent(stream_.Write(response));
  }

  void Begin(const Plan& plan) override { order_ = std::make_unique<InputOrder>(plan); }

  absl::StatusOr<Bytes> Next(int64_t size, MutableBytes room) override {
    return reader_.Next(size, room);
  }

  absl::Status Send(Output output, Bytes data) override {
    while (!data.empty()) {
      const Bytes piece = data.first(std::min(std::ssize(data), wire::kChunkBytes));
      RETURN_IF_ERROR(Sent(stream_.WriteChunk(output, piece)));
      data = data.subspan(piece.size());
    }
    return absl::OkStatus();
  }

  absl::Status End() override {
    while (ReadChunk()) RETURN_IF_ERROR(Accept());
    return absl::OkStatus();
  }

 private:
  bool ReadChunk() {
    return payload_.Read(stream_, request_,
                         [](const Request& read) -> auto& { return read.chunk().data(); });
  }

  absl::Status Accept() {
    if (request_.has_chunk()) return order_->Accept(request_.chunk().tensor(), payload_.size());
    return Invalid("only chunks may follow `start`; use a call for each unit");
  }

  absl::StatusOr<Bytes> NextRun() {
    if (!payload_.is_spent()) return payload_.Take();
    if (!ReadChunk()) return order_->Ended();
    RETURN_IF_ERROR(Accept());
    consumed_ += payload_.size();
    if (stream_.is_proxy_safe() &&
        consumed_ - credit_.consumed().bytes() >= wire::kConsumedStepBytes) {
      credit_.mutable_consumed()->set_bytes(consumed_);
      RETURN_IF_ERROR(Sent(stream_.Write(credit_)));
    }
    return payload_.Take();
  }

  Messages& stream_;
  std::unique_ptr<InputOrder> order_;
  Request request_;
  Payload payload_;
  wire::ChunkReader reader_{[this] { return NextRun(); }};
  int64_t consumed_ = 0;
  Response credit_;
};

template <class Request, class Response>
absl::Status Serve(Resources& resources, const Caller& caller, Messages& stream) {
  Request first;
  if (!stream.Read(first) || !first.has_start())
    return Invalid("the first message must be `start`; declare the tensors before sending them");
  StreamedPeer<Request, Response> peer(stream);
  return RunTensorCall(resources, caller, first.start(), peer);
}

}  // namespace

absl::Status ServeQuantize(Resources& resources, const Caller& caller, Messages& stream) {
  return Serve<v1::QuantizeRequest, v1::QuantizeResponse>(resources, caller, stream);
}

absl::Status ServeDequantize(Resources& resources, const Caller& caller, Messages& stream) {
  return Serve<v1::DequantizeRequest, v1::DequantizeResponse>(resources, caller, stream);
}

absl::Status ServeClipWeights(Resources& resources, const Caller& caller, Messages& stream) {
  return Serve<v1::ClipWeightsRequest, v1::ClipWeightsResponse>(resources, caller, stream);
}

}  // namespace quantd::server
