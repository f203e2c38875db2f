#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "quantd/v1/observe.pb.h"
#include "server/resources.h"

namespace quantd::server {

// One stream of a writer: gathers its batches in memory, and commits them. It holds memory only
// for the batch at hand, and for those that it has yet to commit.
class Ingest {
 public:
  // The next run of the bytes of `data` messages.
  struct Data {
    Bytes run;
    int64_t message_bytes = 0;  // If it starts a message: of all its runs.
  };
  using NextData = std::function<absl::StatusOr<Data>()>;  // It may commit meanwhile.

  // Takes the writer over from any earlier stream.
  static absl::StatusOr<std::unique_ptr<Ingest>> Open(Resources& resources, const Caller& caller,
                                                      const v1::ObserveRequest::Open& open);

  // A batch then gets Unavailable, rather than wait longer for memory.
  void LimitWaits(absl::Duration longest) { longest_wait_ = longest; }

  // Waits for the writer's turn, and passes serialized pages of bounds to `send`.
  absl::Status SendBounds(const v1::ObserveRequest::AskBounds& request,
                          absl::FunctionRef<absl::Status(const SharedBytes&)> send);

  // Reads the batch's bytes from `next`, which gives OutOfRange if something
  // else comes instead. On an error nothing of the batch is kept.
  absl::Status Add(const v1::Batch& batch, const NextData& next);

  // Stores what was added, if anything, and finishes the writer if asked.
  absl::Status Commit(bool finish);

  // When to commit, unasked. Sooner if others wait for what it holds, and otherwise never while
  // that would write a Gram matrix.
  absl::Time CommitDue() const;

  // Drops what was added, and frees the layers that only it gave a shape.
  void Discard();

  // As of the last commit.
  const v1::WriterStatus& status() const { return status_; }

 private:
  struct Part;

  Ingest(Resources& resources, const Caller& caller, SessionKey session, bool ragged,
         v1::WriterStatus status);

  absl::Status CheckNumbers(const v1::Batch& batch) const;
  absl::Status CheckQuota(const std::vector<Part>& parts) const;
  absl::StatusOr<Budget::Reservation> MakeRoom(const v1::Batch& batch,
                                               const std::vector<Part>& parts);
  absl::StatusOr<Budget::Reservation> Reserve(int64_t bytes);
  absl::Status Reduce(std::vector<Part>& parts, const NextData& next);
  absl::Status Register(std::vector<Part>& parts);
  // Returns how many bytes the delta has grown by.
  int64_t Merge(const v1::Batch& batch, std::vector<Part>& parts);

  Resources& resources_;
  const Caller& caller_;
  const SessionKey session_;
  const bool ragged_;
  absl::Duration longest_wait_ = absl::InfiniteDuration();
  v1::WriterStatus status_;

  Delta delta_;
  Budget::Reservation delta_memory_;
  absl::Time holds_since_ = absl::InfiniteFuture();  // Of the delta, or of a turn.
  int64_t commit_bytes_ = 0;  // Of that memory: for the store, while it merges the largest entry.
  bool holds_gram_ = false;
  std::shared_ptr<BoundsTurns> turns_;
  BoundsTurns::Turn turn_;
};

}  // namespace quantd::server
