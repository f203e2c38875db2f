#include "proto/transport/payloads.h"

#include <algorithm>
#include <optional>

#include "google/protobuf/io/coded_stream.h"
#include "kernels/base/sanitizers.h"
#include "quantd/v1/observe.pb.h"
#include "quantd/v1/quantize.pb.h"

namespace quantd::wire {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// The wire types, which are a tag's low three bits.
constexpr uint32_t kVarint = 0;
constexpr uint32_t kDelimited = 2;
// The tags and varints before a chunk's data take no more.
constexpr size_t kMaxHeadBytes = 32;

constexpr int kChunkField = v1::QuantizeRequest::kChunkFieldNumber;
template <class... Messages>
constexpr bool kHaveChunkField = ((int{Messages::kChunkFieldNumber} == kChunkField) && ...);
static_assert(kHaveChunkField<v1::QuantizeResponse, v1::DequantizeRequest, v1::DequantizeResponse,
                              v1::ClipWeightsRequest, v1::ClipWeightsResponse>);

void AnnotateDeparture([[maybe_unused]] const void* slice_start) {
  QUANTD_WITH_TSAN(if (slice_start != nullptr) __tsan_release(const_cast<void*>(slice_start)));
}

// A field's tag, and its value or length.
std::string FieldHead(uint32_t number, uint32_t type, uint64_t value) {
  using google::protobuf::io::CodedOutputStream;
  uint8_t head[kMaxHeadBytes];
  uint8_t* end = CodedOutputStream::WriteTagToArray(number << 3 | type, head);
  return {head, CodedOutputStream::WriteVarint64ToArray(value, end)};
}

grpc::ByteBuffer Joined(const std::string& head, grpc::Slice data) {
  const grpc::Slice slices[] = {grpc::Slice(head), std::move(data)};
  return {slices, std::size(slices)};
}

// Goes down through the fields that reach the end of a message of `size` bytes, which starts with
// `head`. Returns where the payload starts.
std::optional<size_t> ParseHead(const std::string& head, size_t size, Message& outermost) {
  google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(head.data()),
                                               static_cast<int>(head.size()));
  for (Message* message = &outermost;;) {
    const uint32_t tag = input.ReadTag();
    const FieldDescriptor* field =
        message->GetDescriptor()->FindFieldByNumber(static_cast<int>(tag >> 3));
    uint64_t value = 0;
    if (field == nullptr || field->is_repeated() || !input.ReadVarint64(&value))
      return std::nullopt;
    const google::protobuf::Reflection& reflection = *message->GetReflection();
    const size_t position = input.CurrentPosition();
    const bool reaches_end = (tag & 7) == kDelimited && value == size - position;
    if (field->type() == FieldDescriptor::TYPE_INT32 && (tag & 7) == kVarint) {
      reflection.SetInt32(message, field, static_cast<int32_t>(value));
    } else if (field->type() == FieldDescriptor::TYPE_MESSAGE && reaches_end) {
      message = reflection.MutableMessage(message, field);
    } else if (field->type() == FieldDescriptor::TYPE_BYTES && reaches_end) {
      reflection.SetString(message, field, "");
      return position;
    } else {
      return std::nullopt;
    }
  }
}

}  // namespace

grpc::Slice SliceOf(SharedBytes data) {
  auto* kept = new SharedBytes(std::move(data));
  AnnotateDeparture(kept->bytes.data());
  return {const_cast<std::byte*>(kept->bytes.data()), kept->bytes.size(),
          [](void* doomed) { delete static_cast<SharedBytes*>(doomed); }, kept};
}

grpc::ByteBuffer Serialized(const Message& message) {
  const grpc::Slice slice(message.ByteSizeLong());
  message.SerializeWithCachedSizesToArray(const_cast<uint8_t*>(slice.begin()));
  AnnotateDeparture(slice.begin());
  return {&slice, 1};
}

grpc::ByteBuffer DataMessage(grpc::Slice data) {
  const std::string head = FieldHead(v1::ObserveRequest::kDataFieldNumber, kDelimited, data.size());
  return Joined(head, std::move(data));
}

grpc::ByteBuffer ChunkMessage(int tensor, grpc::Slice data) {
  const std::string inner = FieldHead(v1::Chunk::kTensorFieldNumber, kVarint, tensor) +
                            FieldHead(v1::Chunk::kDataFieldNumber, kDelimited, data.size());
  const std::string outer = FieldHead(kChunkField, kDelimited, inner.size() + data.size());
  return Joined(outer + inner, std::move(data));
}

void AnnotateArrival([[maybe_unused]] const grpc::ByteBuffer& bytes) {
  QUANTD_WITH_TSAN({
    std::vector<grpc::Slice> slices;
    if (!bytes.Dump(&slices).ok()) return;
    for (const grpc::Slice& slice : slices) __tsan_acquire(const_cast<uint8_t*>(slice.begin()));
  });
}

bool ParseAroundPayload(const grpc::ByteBuffer& bytes, Message& message,
                        std::vector<grpc::Slice>& slices) {
  slices.clear();
  std::vector<grpc::Slice> all;
  if (!bytes.Dump(&all).ok()) return false;
  std::string head;
  for (const grpc::Slice& slice : all) {
    head.append(reinterpret_cast<const char*>(slice.begin()),
                std::min(slice.size(), kMaxHeadBytes - head.size()));
  }
  message.Clear();
  const std::optional<size_t> start = ParseHead(head, bytes.Length(), message);
  if (!start) return false;
  size_t skip = *start;
  for (const grpc::Slice& slice : all) {
    if (skip < slice.size()) slices.push_back(slice.sub(skip, slice.size()));
    skip -= std::min(skip, slice.size());
  }
  return true;
}

}  // namespace quantd::wire
