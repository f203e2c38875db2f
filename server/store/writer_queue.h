#pragma once

#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "quantd/v1/session.pb.h"
#include "server/scheduling/caller.h"

namespace quantd::server {

struct SessionScope;

// Whether more changes are about to come, and how long they are worth waiting for.
struct Company {
  std::function<bool()> is_coming = [] { return false; };
  absl::Duration wait;
};

// A change to one writer, which may share a transaction with others.
struct WriterChange {
  using Result = absl::StatusOr<v1::WriterStatus>;
  // Sets the result. A refusal goes there too: what this returns ends the whole transaction.
  using Apply = std::function<absl::Status(SessionScope&, Result&)>;

  const std::string& writer;
  const Apply apply;
  const Company company = {};
  const Caller& caller = Caller::Current();
  Result result = absl::InternalError("the commit was cut short");
  bool is_done = false;
};

// A session's commits must take turns on its entries. Those that arrive during one
// turn share the next, so that many writers cost few transactions, and a session
// keeps only one of a replica's connections busy. Thread-safe.
class WriterQueue {
 public:
  // Each takes a lock, and PostgreSQL has room for 64 to a transaction.
  static constexpr size_t kMaxGroup = 48;

  // Runs a group in one transaction.
  using Run = absl::FunctionRef<absl::Status(std::span<WriterChange*>)>;

  // Returns once this call's `run`, or another's, has set the result of `own`.
  void Submit(const std::string& session, WriterChange& own, Run run);

 private:
  std::mutex mutex_;
  std::map<std::string, std::deque<WriterChange*>> queues_;  // The first of each leads.
};

}  // namespace quantd::server
