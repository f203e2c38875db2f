#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "client/io/files.h"
#include "client/model/tensor_table.h"
#include "quantd/model.h"

namespace quantd::formats {

// Reads the header of one file, and checks it against the file's size. The
// result has `tensors`, `metadata` and `files`.
absl::StatusOr<Model> OpenSafetensors(const std::string& path);

// Writes one file, in the layout of the reference writer.
class SafetensorsWriter {
 public:
  explicit SafetensorsWriter(std::unique_ptr<OutputFile> file) : file_(std::move(file)) {}

  // The file's tensors are those rows of the table.
  absl::Status Begin(const HeaderTable& table, std::span<const size_t> rows,
                     std::map<std::string, std::string> metadata);
  absl::Status Write(size_t tensor, int64_t offset, Bytes data) {
    return file_->Write(starts_[tensor] + offset, data);
  }
  OutputFile& file() { return *file_; }

 private:
  std::unique_ptr<OutputFile> file_;
  std::vector<int64_t> starts_;
};

}  // namespace quantd::formats
