#pragma once

#include "server/store/tables.h"

namespace quantd::server {

// A row of `writers`.
struct WriterRow {
  static constexpr const char* kColumns =
      "name, state, epoch, committed, rejected, instance, host, job_rank, lease, active, replaced";
  // From those, and so without its rejections.
  static WriterRow From(const Row& row);
  // Its status, with what lists show of its lease.
  v1::WriterStatus Listed(absl::Time now) const;

  v1::WriterStatus status;  // Its state is unspecified if the writer is new.
  std::string instance;
  Lease lease;
  int64_t active = 0;  // 0 if it was last written before there were leases.
  bool is_replaced = false;
};

absl::StatusOr<WriterCensus> TakeCensus(SessionScope& scope);

}  // namespace quantd::server
