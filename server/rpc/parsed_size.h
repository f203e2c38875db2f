#pragma once

#include <cstdint>

#include "google/protobuf/io/zero_copy_stream.h"
#include "google/protobuf/message.h"

namespace quantd::server {

// About how much memory `bytes` would take as a message like `prototype`, found without parsing
// them. That can be a hundred times their size, since an empty item of a list takes two bytes.
// Counting stops at malformed bytes, as parsing does, and once it has passed `limit`.
int64_t ParsedSize(google::protobuf::io::ZeroCopyInputStream& bytes,
                   const google::protobuf::Message& prototype, int64_t limit);

}  // namespace quantd::server
