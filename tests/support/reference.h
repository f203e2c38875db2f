#pragma once

#include <memory>

#include "kernels/backend.h"

namespace quantd::testing {

// Plain loops over the scalar rules: what every backend must match.
std::unique_ptr<kernels::Backend> NewReferenceBackend();

}  // namespace quantd::testing
