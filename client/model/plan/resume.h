// Lets a model's run go on from where an earlier one stopped.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "client/io/work_folder.h"
#include "client/model/inventory.h"
#include "quantd/run_options.h"

namespace quantd::client {

// What a run's result depends on, of what the caller asked for.
formats::Identity IdentityOf(const v1::Recipe& recipe, const std::vector<v1::Unit>& units,
                             const QuantizeOptions& options);
// Likewise of where each tensor goes,
formats::Identity IdentityOf(const Inventory& inventory);
// and of the calls, with the revisions of their statistics.
absl::StatusOr<formats::Identity> IdentityOf(const v1::PackedPlan& plan);

// Settles the work of a run that has ended with `outcome`, and returns that with a word on any
// work that is kept.
absl::Status Conclude(formats::WorkFolder& work, const absl::Status& outcome);

// Adds finished calls to a work folder. The disk is waited for on a thread of its own, and the
// calls that finish meanwhile share the next checkpoint.
class CallJournal {
 public:
  explicit CallJournal(formats::WorkFolder& work);

  // Thread-safe. All of the call's outputs must be written. Returns any earlier failure to record.
  absl::Status Add(size_t call, const std::string& result);
  // Waits until all are recorded.
  absl::Status Finish();

 private:
  void Record(const std::stop_token& stop);

  formats::WorkFolder& work_;
  std::mutex mutex_;
  std::condition_variable_any added_;
  v1::Checkpoint pending_;
  absl::Status status_;
  std::jthread thread_;
};

}  // namespace quantd::client
