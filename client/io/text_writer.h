#pragma once

#include <string>

#include "client/io/files.h"
#include "proto/wire.h"

namespace quantd::formats {

// Writes a text that is too long to hold, from many short pieces.
class TextWriter {
 public:
  explicit TextWriter(OutputFile& file, int64_t start = 0) : file_(file), start_(start) {}

  void Add(absl::string_view piece) {
    pending_.append(piece.data(), piece.size());
    if (std::ssize(pending_) >= wire::kChunkBytes) Flush().IgnoreError();
  }
  // Returns the first failure to write, now or earlier.
  absl::Status Flush() {
    if (status_.ok()) status_ = file_.Write(start_ + written_, wire::AsBytes(pending_));
    written_ += std::ssize(pending_);
    pending_.clear();
    return status_;
  }
  int64_t size() const { return written_ + std::ssize(pending_); }

 private:
  OutputFile& file_;
  const int64_t start_;
  int64_t written_ = 0;
  std::string pending_;
  absl::Status status_;
};

}  // namespace quantd::formats
