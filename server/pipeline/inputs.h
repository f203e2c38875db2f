#pragma once

#include "kernels/backend.h"

namespace quantd::server {

// The bytes of a job's inputs, one after another. No read goes beyond the end of a tensor.
class Inputs {
 public:
  virtual ~Inputs() = default;

  // The next `size` bytes in one piece, valid until the next call. They are put in `room`, if that
  // is given, and has their size.
  virtual absl::StatusOr<Bytes> Next(int64_t size, MutableBytes room) = 0;
  // The next `size` bytes in the caller's own memory, which must not be written to. Null, and
  // nothing has been read, unless `stream` can use them there.
  virtual absl::StatusOr<kernels::Buffer> Borrow(const kernels::Stream& /*stream*/,
                                                 int64_t /*size*/) {
    return kernels::Buffer();
  }
};

}  // namespace quantd::server
