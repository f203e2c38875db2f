#include "server/rpc/parsed_size.h"

#include <map>

#include "google/protobuf/descriptor.h"
#include "google/protobuf/io/coded_stream.h"

namespace quantd::server {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;

enum WireType : uint8_t { kVarint, kFixed64, kDelimited, kGroupStart, kGroupEnd, kFixed32 };

// A list grows by doubling, and is copied as it does.
constexpr int64_t kListSlack = 3;
constexpr int64_t kAllocationBytes = 16 + 8 * kListSlack;  // With the pointer to it, in a list.
constexpr int64_t kStringBytes = 32 + 2 * kAllocationBytes;
constexpr int64_t kUnknownFieldBytes = 16 * kListSlack;

class Walk {
 public:
  Walk(google::protobuf::io::ZeroCopyInputStream& bytes, int64_t limit)
      : input_(&bytes), limit_(limit) {}

  int64_t total() const { return total_; }

  // Returns whether counting should go on.
  bool Message(const Descriptor& type) {
    total_ += SizeOf(type) + kAllocationBytes;
    int groups = 0;  // That are open. Their fields are all unknown.
    for (uint32_t tag = input_.ReadTag(); tag != 0; tag = input_.ReadTag()) {
      const auto wire_type = static_cast<WireType>(tag & 7);
      const FieldDescriptor* field =
          groups > 0 ? nullptr : type.FindFieldByNumber(static_cast<int>(tag >> 3));
      groups += wire_type == kGroupStart ? 1 : wire_type == kGroupEnd ? -1 : 0;
      if (total_ > limit_ || !Field(field, wire_type)) return false;
    }
    return input_.ConsumedEntireMessage();
  }

 private:
  bool Field(const FieldDescriptor* field, WireType wire_type) {
    if (wire_type == kDelimited) return Delimited(field);
    // A known field that comes as another type is kept as an unknown one.
    const bool is_inline = field != nullptr && !field->is_repeated() && TypeOf(*field) == wire_type;
    if (!is_inline) total_ += kUnknownFieldBytes;
    uint64_t ignored = 0;
    switch (wire_type) {
      case kVarint:
        return input_.ReadVarint64(&ignored);
      case kFixed64:
        return input_.Skip(8);
      case kFixed32:
        return input_.Skip(4);
      case kGroupStart:
      case kGroupEnd:
        return true;
      default:
        return false;
    }
  }

  bool Delimited(const FieldDescriptor* field) {
    int length = 0;
    if (!input_.ReadVarintSizeAsInt(&length)) return false;
    if (field != nullptr && field->message_type() != nullptr) {
      const auto [outer, depth_left] = input_.IncrementRecursionDepthAndPushLimit(length);
      return depth_left >= 0 && Message(*field->message_type()) &&
             input_.DecrementRecursionDepthAndPopLimit(outer);
    }
    // A packed number may take one byte here, and eight in a list that may be half empty.
    const bool may_grow = field != nullptr && field->is_repeated() && TypeOf(*field) == kVarint;
    total_ += kStringBytes + int64_t{length} * (may_grow ? 16 : 1);
    return input_.Skip(length);
  }

  static WireType TypeOf(const FieldDescriptor& field) {
    switch (field.type()) {
      case FieldDescriptor::TYPE_DOUBLE:
      case FieldDescriptor::TYPE_FIXED64:
      case FieldDescriptor::TYPE_SFIXED64:
        return kFixed64;
      case FieldDescriptor::TYPE_FLOAT:
      case FieldDescriptor::TYPE_FIXED32:
      case FieldDescriptor::TYPE_SFIXED32:
        return kFixed32;
      case FieldDescriptor::TYPE_STRING:
      case FieldDescriptor::TYPE_BYTES:
      case FieldDescriptor::TYPE_MESSAGE:
        return kDelimited;
      default:
        return kVarint;
    }
  }

  int64_t SizeOf(const Descriptor& type) {
    int64_t& size = sizes_[&type];
    if (size == 0) {
      const auto* empty =
          google::protobuf::MessageFactory::generated_factory()->GetPrototype(&type);
      size = static_cast<int64_t>(empty->SpaceUsedLong());
    }
    return size;
  }

  google::protobuf::io::CodedInputStream input_;
  const int64_t limit_;
  int64_t total_ = 0;
  std::map<const Descriptor*, int64_t> sizes_;
};

}  // namespace

int64_t ParsedSize(google::protobuf::io::ZeroCopyInputStream& bytes,
                   const google::protobuf::Message& prototype, int64_t limit) {
  Walk walk(bytes, limit);
  walk.Message(*prototype.GetDescriptor());
  return walk.total();
}

}  // namespace quantd::server
