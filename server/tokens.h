#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "server/tenant.h"

namespace quantd::server {

// Tells from a call's bearer token whose it is. No error holds a token. Thread-safe.
class Tokens {
 public:
  // With an empty `path`, every call is let in as the one nameless tenant.
  static absl::StatusOr<std::unique_ptr<Tokens>> Open(const std::string& path);

  // Returns whether the file has changed. On an error the earlier tokens stay.
  // For one thread at a time.
  absl::StatusOr<bool> Reload();

  // Takes the `authorization` header. Unauthenticated unless it has a known token;
  // Unavailable if the tenant has all the calls that it may. On success, call Leave later.
  // A call that is not `limited` is let in beyond that quota.
  absl::StatusOr<Tenant> Enter(absl::string_view authorization, bool limited);
  void Leave(const Tenant& tenant);

 private:
  explicit Tokens(std::string path) : path_(std::move(path)) {}

  const std::string path_;
  std::string file_digest_;
  std::mutex mutex_;  // Guards the rest.
  // By the tokens' digests, so that the time a search takes says nothing of a token.
  std::map<std::string, Tenant> tenants_;
  std::map<std::string, int64_t> calls_;  // By tenant.
};

}  // namespace quantd::server
