// Messages that carry a tensor's bytes, written and read around those. Protobuf would copy them
// into the message, and again out of it. On the wire they are ordinary messages.
#pragma once

#include <grpcpp/support/byte_buffer.h>

#include <vector>

#include "google/protobuf/message.h"
#include "kernels/base/shared_bytes.h"

namespace quantd::wire {

grpc::Slice SliceOf(SharedBytes data);
grpc::ByteBuffer Serialized(const google::protobuf::Message& message);

// An ObserveRequest with that `data`.
grpc::ByteBuffer DataMessage(grpc::Slice data);
// A request or a response of any tensor call, with that `chunk`.
grpc::ByteBuffer ChunkMessage(int tensor, grpc::Slice data);

// gRPC's in-process transport passes on the sender's own slices, under locks that ThreadSanitizer
// cannot see. This tells it that those which were made here have arrived.
void AnnotateArrival(const grpc::ByteBuffer& bytes);

// For a message that is laid out as those are: fills `message`, but leaves its bytes empty, and
// gives the `slices` that hold them. False for any other, which needs parsing.
bool ParseAroundPayload(const grpc::ByteBuffer& bytes, google::protobuf::Message& message,
                        std::vector<grpc::Slice>& slices);

}  // namespace quantd::wire
