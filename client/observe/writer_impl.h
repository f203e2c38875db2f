#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <optional>

#include "client/observe/outbox.h"
#include "kernels/backend.h"
#include "proto/transport/ticker.h"
#include "quantd/writer.h"

namespace quantd {

// Numbers the caller's batches, reduces them if it should, and hands them to the outbox.
class Writer::Impl {
 public:
  // Reduced statistics are sent once they take `message_bytes`.
  Impl(std::unique_ptr<client::Outbox> outbox, const WriterOptions& options, int64_t message_bytes);
  ~Impl();

  // `in_memory` is the batch's data if it is in one piece, else empty.
  absl::Status Observe(const std::string& layer, const TensorSource& batch, Bytes in_memory,
                       const BatchOptions& options, const CallOptions& call);
  absl::Status Observe(const std::string& layer, const Statistics& statistics,
                       const BatchOptions& options, const CallOptions& call);
  absl::Status Flush(bool finish, const CallOptions& call);

  v1::WriterStatus status() const { return outbox_->status(); }
  int64_t skipped() const;

 private:
  struct Reduced {
    v1::Batch::Part part;
    Statistics statistics;  // Without `rows`, which would double it: `part` counts them in runs.
  };

  // Gives the batch the next number, and runs `add` unless it is committed already.
  absl::Status Number(absl::FunctionRef<absl::Status()> add, const CallOptions& call);
  absl::Status Accumulate(v1::Batch::Part part, const Statistics& statistics,
                          const CallOptions& call);
  // Gram matrices are too large to send on a timer.
  bool HoldsGram() const;
  // Sends what has been reduced since the last time.
  absl::Status Seal(const CallOptions& call);

  const WriterOptions options_;
  const int64_t message_bytes_;
  const std::unique_ptr<client::Outbox> outbox_;
  const std::unique_ptr<kernels::Backend> backend_;
  const int64_t already_committed_;
  const bool finished_before_;
  std::atomic<bool> overdue_ = false;  // The timer found the writer busy.

  mutable std::mutex mutex_;  // Guards the rest.
  int64_t numbered_ = 0;
  int64_t sealed_;
  bool finished_ = false;
  std::map<std::pair<int, std::string>, Reduced> reduced_;  // By role and layer.
  std::vector<v1::Rejection> rejections_;
  int64_t reduced_bytes_ = 0;
  int64_t header_bytes_ = 0;
  int64_t rejections_told_ = 0;
  std::optional<Ticker> ticker_;
};

}  // namespace quantd
