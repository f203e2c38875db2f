#include "client/model/plan/resume.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/model/plan/model_plan.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"

namespace quantd::client {
namespace {

// Stands for a series of messages, which may be too long to hold as one text.
class Digest {
 public:
  void Add(const google::protobuf::MessageLite& message) {
    value_ = absl::StrCat(std::hash<std::string>()(value_ + ":" + message.SerializeAsString()));
  }
  const std::string& value() const { return value_; }

 private:
  std::string value_;
};

}  // namespace

formats::Identity IdentityOf(const v1::Recipe& recipe, const std::vector<v1::Unit>& units,
                             const QuantizeOptions& options) {
  Digest of_units;
  for (const v1::Unit& unit : units) of_units.Add(unit);
  return {{"quantd's version", QUANTD_VERSION},
          {"the recipe", recipe.SerializeAsString()},
          {"the units", of_units.value()},
          {"the layers to ignore", absl::StrJoin(options.ignore, "\n")},
          {"the target of bits", absl::StrFormat("%a", options.target_bits.value_or(0))}};
}

formats::Identity IdentityOf(const Inventory& inventory) {
  Digest digest;
  for (size_t i = 0; i < inventory.tensors.size(); ++i) digest.Add(inventory.tensors[i]);
  for (size_t i = 0; i < inventory.encodings.size(); ++i) digest.Add(inventory.encodings[i]);
  return {{"the output's tensors",
           digest.value() + absl::StrJoin(inventory.metadata, "\n", absl::PairFormatter("="))}};
}

absl::StatusOr<formats::Identity> IdentityOf(const v1::PackedPlan& plan) {
  Digest digest;
  for (const std::string& bytes : plan.calls()) {
    ASSIGN_OR_RETURN(auto call, Parsed<v1::ModelPlan::Call>(bytes));
    call.mutable_start()->clear_writer_wait();
    digest.Add(call.start());
  }
  return formats::Identity{{"the session or its statistics", digest.value()}};
}

absl::Status Conclude(formats::WorkFolder& work, const absl::Status& outcome) {
  // After these two the input has to change, which no later run could go on from.
  if (outcome.ok() || absl::IsInvalidArgument(outcome) || absl::IsDataLoss(outcome)) work.Discard();
  if (!work.has_work()) return outcome;
  return Error(outcome.code(),
               "%s\nthe finished work is kept in %s; the same command goes on from it",
               outcome.message(), Quote(work.path()));
}

CallJournal::CallJournal(formats::WorkFolder& work)
    : work_(work), thread_([this](const std::stop_token& stop) { Record(stop); }) {}

absl::Status CallJournal::Add(size_t call, const std::string& result) {
  const std::lock_guard lock(mutex_);
  (*pending_.mutable_results())[call] = result;
  added_.notify_one();
  return status_;
}

absl::Status CallJournal::Finish() {
  thread_ = {};
  return status_;
}

void CallJournal::Record(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (status_.ok() && added_.wait(lock, stop, [&] { return !pending_.results().empty(); })) {
    v1::Checkpoint checkpoint = std::exchange(pending_, {});
    lock.unlock();
    const absl::Status status = work_.Add(std::move(checkpoint));
    lock.lock();
    status_ = status;
  }
}

}  // namespace quantd::client
