#pragma once

#include "absl/container/btree_set.h"
#include "client/model/plan/tensor_service.h"
#include "quantd/model.h"

namespace quantd::client {

// A model has layers that calibration never runs, such as experts that got no token. Under a
// preset those are rounded without their stages, and each says so.
class IdleLayers {
 public:
  // `selection` must outlive the result. `session` may be null.
  static absl::StatusOr<IdleLayers> Find(const RunSession* session, const Selection& selection);

  // Lets the call do without the statistics that it lacks.
  void Excuse(v1::QuantizeRequest::Start& call);
  // Of the calls so far.
  void Warn(v1::Report& report) const;

 private:
  explicit IdleLayers(const Selection& selection) : selection_(&selection) {}

  const Selection* selection_;
  absl::btree_set<std::string> observed_;  // Empty if no call is to be excused.
  int64_t count_ = 0;
  std::string example_;
};

}  // namespace quantd::client
