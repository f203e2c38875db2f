// Puts small units together, since a call costs as much as quantizing a megabyte.
#pragma once

#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "quantd/v1/quantize.pb.h"

namespace quantd::client {

// Consecutive calls that can go as one.
using Bundle = std::span<const v1::QuantizeRequest::Start>;

// Hands over `count` calls in order, in enough bundles to spread over replicas. It asks for each
// call once, and stops when `take` returns false.
void ForEachBundle(size_t count, absl::FunctionRef<v1::QuantizeRequest::Start(size_t)> call_at,
                   absl::FunctionRef<bool(Bundle)> take);

v1::QuantizeRequest::Start Joined(Bundle bundle);

}  // namespace quantd::client
