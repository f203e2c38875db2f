#include "proto/transport/chunk_reader.h"

#include <algorithm>

#include "kernels/base/status.h"

namespace quantd::wire {

absl::Status ChunkReader::Fill(MutableBytes out) {
  while (!out.empty()) {
    if (rest_.empty()) {
      ASSIGN_OR_RETURN(rest_, next_());
    }
    const size_t piece = std::min(out.size(), rest_.size());
    std::copy_n(rest_.begin(), piece, out.begin());
    rest_ = rest_.subspan(piece);
    out = out.subspan(piece);
  }
  return absl::OkStatus();
}

absl::StatusOr<Bytes> ChunkReader::Next(int64_t size, MutableBytes room) {
  if (rest_.empty() && size > 0) {
    ASSIGN_OR_RETURN(rest_, next_());
  }
  if (room.empty() && size <= std::ssize(rest_)) {
    const Bytes whole = rest_.first(size);
    rest_ = rest_.subspan(size);
    return whole;
  }
  if (room.empty()) {
    if (std::ssize(joined_) < size) joined_.resize(size);
    room = std::span(joined_).first(size);
  }
  RETURN_IF_ERROR(Fill(room));
  return room;
}

}  // namespace quantd::wire
