#include "client/rpc/chunk_pool.h"

#include <algorithm>

#include "kernels/base/status.h"
#include "proto/wire.h"

namespace quantd::client {

std::shared_ptr<std::byte[]> ChunkPool::Take(int64_t size) {
  if (size < wire::kChunkBytes) return Memory(new std::byte[size]);
  Memory memory;
  if (const std::lock_guard lock(spares_->mutex); !spares_->chunks.empty()) {
    memory = std::move(spares_->chunks.back());
    spares_->chunks.pop_back();
  }
  return {memory != nullptr ? memory.release() : new std::byte[size],
          [spares = spares_](std::byte* spent) {
            const std::lock_guard lock(spares->mutex);
            spares->chunks.emplace_back(spent);
          }};
}

absl::StatusOr<SharedBytes> ChunkPool::Read(const TensorSource& source, int64_t offset,
                                            int64_t bytes) {
  const int64_t size = std::min(wire::kChunkBytes, bytes - offset);
  std::shared_ptr<std::byte[]> memory = Take(size);
  const MutableBytes chunk(memory.get(), size);
  RETURN_IF_ERROR(source.read(offset, chunk));
  return SharedBytes{chunk, std::move(memory)};
}

void ChunkPool::Trim() {
  const std::lock_guard lock(spares_->mutex);
  spares_->chunks.clear();
}

}  // namespace quantd::client
