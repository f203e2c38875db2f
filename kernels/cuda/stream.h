#pragma once

#include <functional>
#include <memory>

#include "kernels/backend.h"
#include "kernels/cuda/device.h"

namespace quantd::kernels::cuda {

// One call's work on a GPU, with grids sized for that many multiprocessors.
// `on_close` runs when it has all ended.
absl::StatusOr<std::unique_ptr<Stream>> OpenStream(Device& device, int multiprocessors,
                                                   std::function<void()> on_close);

}  // namespace quantd::kernels::cuda
