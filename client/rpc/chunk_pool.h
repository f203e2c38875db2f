#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/base/shared_bytes.h"

namespace quantd::client {

// Reads tensors into chunks that gRPC sends as they are, and uses the memory of whole ones again.
// Fresh memory costs more in page faults than the copy into it does, and a host process's allocator
// is not ours to tune. Thread-safe; its chunks may outlive it.
class ChunkPool {
 public:
  // The chunk at `offset` of a tensor of `bytes`.
  absl::StatusOr<SharedBytes> Read(const TensorSource& source, int64_t offset, int64_t bytes);
  // Frees the memory that is not in use.
  void Trim();

 private:
  using Memory = std::unique_ptr<std::byte[]>;
  struct Spares {
    std::mutex mutex;
    std::vector<Memory> chunks;
  };

  std::shared_ptr<std::byte[]> Take(int64_t size);

  const std::shared_ptr<Spares> spares_ = std::make_shared<Spares>();
};

}  // namespace quantd::client
