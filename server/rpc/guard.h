#pragma once

#include <exception>
#include <new>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace quantd::server {

// Turns what the standard library throws into the failure of one call.
inline absl::Status Guarded(absl::FunctionRef<absl::Status()> body) {
  try {
    return body();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("the server ran out of memory; lower its --memory-budget");
  } catch (const std::exception& error) {
    return absl::InternalError(error.what());
  }
}

}  // namespace quantd::server
