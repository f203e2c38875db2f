#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "quantd/call_options.h"
#include "quantd/statistics.h"
#include "quantd/v1/session.pb.h"

namespace quantd {

struct WriterOptions {
  // Empty for a new name, made of the job and the rank if a launcher gives them. A named writer
  // that restarts skips the batches that it had committed, so it must be given the same ones in the
  // same order.
  std::string name;
  // Send the tensors themselves, rather than the statistics of them.
  bool raw = false;
  // Of batches kept for replay until the server has stored them.
  int64_t max_buffered_bytes = int64_t{256} << 20;
  // How often statistics that were reduced here are sent.
  absl::Duration flush_interval = absl::Seconds(30);
  // For reducing; 0 for all.
  int threads = 0;
  // Flush and Finish return OK although batches were rejected.
  bool tolerate_rejections = false;
};

struct BatchOptions {
  // Default: the weight if there is a block shape, else the input.
  std::optional<v1::EntryKey::Role> role = {};
  // Other layers with the same input, which then need no batches of their own.
  std::vector<std::string> aliases = {};
  ObserverOptions observer = {};
};

// One rank's stream of batches into a session. Each batch counts exactly once,
// through broken connections and restarted servers. Thread-safe.
//
// A batch with NaN or infinity, or whose shape differs from the layer's, is
// rejected whole while the others go on. Flush and Finish tell of it.
class Writer {
 public:
  Writer(Writer&&) noexcept;
  Writer& operator=(Writer&&) noexcept;
  // Tries for a few seconds to store what is left, but does not finish the writer.
  ~Writer();

  // Adds a batch, which is not retained. Waits only while the buffer is full. On
  // an error the batch is not counted.
  absl::Status Observe(const std::string& layer, const TensorView& batch,
                       const BatchOptions& options = {}, const CallOptions& call = {});
  absl::Status Observe(const std::string& layer, const TensorSource& batch,
                       const BatchOptions& options = {}, const CallOptions& call = {});
  // Adds statistics that the caller reduced, as one batch. `options.observer` is not read.
  absl::Status Observe(const std::string& layer, const Statistics& statistics,
                       const BatchOptions& options = {}, const CallOptions& call = {});

  // Waits until every batch so far is durable or rejected. InvalidArgument if
  // some were rejected since the last call; the rest are stored all the same.
  absl::Status Flush(const CallOptions& call = {});
  // As Flush, and tells the session that no more will come. Idempotent.
  absl::Status Finish(const CallOptions& call = {});

  // As last acknowledged.
  v1::WriterStatus status() const;
  // Batches that were ignored because an earlier process had committed them.
  int64_t skipped() const;

 private:
  friend class Session;
  class Impl;
  explicit Writer(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace quantd
