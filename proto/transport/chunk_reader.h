#pragma once

#include <functional>
#include <vector>

#include "absl/status/statusor.h"
#include "quantd/tensor.h"

namespace quantd::wire {

// Reads a run of bytes that arrives in chunks cut anywhere.
class ChunkReader {
 public:
  // Returns the next chunk, which stays valid until it is called again. The end
  // of the data is an error, since it is called only when more is needed.
  using NextChunk = std::function<absl::StatusOr<Bytes>()>;

  explicit ChunkReader(NextChunk next) : next_(std::move(next)) {}

  absl::Status Fill(MutableBytes out);
  // The next `size` bytes in one piece, valid until the next call. They are put in `room`, if that
  // is given, and has their size.
  absl::StatusOr<Bytes> Next(int64_t size, MutableBytes room = {});

 private:
  NextChunk next_;
  Bytes rest_;
  std::vector<std::byte> joined_;
};

}  // namespace quantd::wire
