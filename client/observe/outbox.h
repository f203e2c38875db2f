#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "client/rpc/chunk_pool.h"
#include "proto/transport/ticker.h"
#include "quantd/call_options.h"
#include "quantd/statistics.h"
#include "quantd/tensor.h"
#include "quantd/v1/observe.pb.h"

namespace grpc {
class ClientContext;
}

namespace quantd::client {

class Connection;

// Delivers a writer's numbered messages exactly once. A thread of its own opens
// streams as they are needed, and replays what has not been acknowledged.
// Thread-safe. After a failure that retrying cannot mend, every call returns it.
class Outbox {
 public:
  // Waits for the first stream, and so for the writer's last committed number. An empty
  // `writer` gets a new name. Its lease is renewed while the outbox lasts.
  static absl::StatusOr<std::unique_ptr<Outbox>> Open(std::shared_ptr<Connection> connection,
                                                      const v1::Session& session,
                                                      const std::string& writer, int64_t max_bytes,
                                                      const CallOptions& call);
  ~Outbox();

  // Queues `batch`, whose numbers follow the last one's, with a copy of the
  // `bytes` of `data`. Waits for room; on an error nothing was queued.
  absl::Status Push(v1::Batch batch, const TensorSource& data, int64_t bytes,
                    const CallOptions& call);
  // Likewise with the statistics of its parts, which on success it takes.
  absl::Status Push(v1::Batch batch, std::span<Statistics* const> parts, const CallOptions& call);
  // As Push, for data too large to copy: waits until it is acknowledged. If the
  // call ends first, the outbox fails, since it could no longer replay.
  absl::Status Lend(v1::Batch batch, const TensorSource& data, int64_t bytes,
                    const CallOptions& call);

  // Waits until all that is queued is acknowledged, and the writer finished if asked.
  absl::Status Flush(bool finish, const CallOptions& call);

  v1::WriterStatus status() const;
  absl::Status failure() const;
  bool empty() const;

 private:
  struct Message {
    // With some overhead, so that many empty batches fill the buffer too.
    int64_t size() const { return bytes + 256; }

    v1::ObserveRequest header;
    int64_t bytes = 0;
    // Its data is one of these three.
    std::vector<SharedBytes> chunks;
    const TensorSource* lent = nullptr;
    std::vector<Statistics> reduced;
    bool went_as_points = false;
  };
  class Delivery;

  Outbox(std::shared_ptr<Connection> connection, v1::ObserveRequest::Open open, int64_t max_bytes);

  void Run(const std::stop_token& stop);
  void Renew();
  absl::Status AwaitRoom(int64_t bytes, const CallOptions& call);
  void Enqueue(std::shared_ptr<Message> message);
  // Returns the messages that are done with. They may be large, so free them without the mutex.
  std::vector<std::shared_ptr<Message>> Acknowledge(const v1::WriterStatus& status);
  bool HasWork() const;

  const std::shared_ptr<Connection> connection_;
  const int64_t max_bytes_;
  ChunkPool pool_;      // Trimmed as each stream ends.
  std::mutex lending_;  // Held while lent data is read.

  mutable std::mutex mutex_;  // Guards the rest.
  std::condition_variable_any changed_;
  v1::ObserveRequest::Open open_;  // `resume` is set once a stream has opened.
  v1::WriterStatus status_;
  absl::Status failure_;
  std::deque<std::shared_ptr<Message>> queue_;
  int64_t queued_bytes_ = 0;
  int64_t last_queued_ = 0;
  int64_t flush_through_ = 0;  // Somebody is waiting for this number.
  bool finishing_ = false;
  std::stop_source closing_;
  // Last, so that they end before the rest.
  std::optional<Ticker> renewer_;
  std::jthread thread_;
};

}  // namespace quantd::client
