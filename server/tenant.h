#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace quantd::server {

// Whose sessions a call sees, and how much they may take. Without tokens there
// is one tenant, with no name and no quotas.
struct Tenant {
  std::string name;
  // These two count all that the store holds for the tenant.
  std::optional<int64_t> max_sessions = {};
  std::optional<int64_t> max_statistics_bytes = {};
  // At once, on each replica.
  std::optional<int64_t> max_calls = {};
};

}  // namespace quantd::server
