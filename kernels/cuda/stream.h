#pragma once

#include <functional>
#include <memory>

#include "kernels/backend.h"
#include "kernels/cuda/device.h"

namespace quantd::kernels::cuda {

struct StreamOptions {
  // What grids are sized for.
  int multiprocessors;
  // Asked when an operation first needs them.
  std::function<absl::StatusOr<const Libraries*>()> libraries;
  // Runs when all the work has ended.
  std::function<void()> on_close;
};

// Whether a stream runs it by cuBLAS or cuSOLVER, rather than by our own kernels.
bool NeedsLibraries(const Op& op);

// One call's work on a GPU.
absl::StatusOr<std::unique_ptr<Stream>> OpenStream(Device& device, StreamOptions options);

}  // namespace quantd::kernels::cuda
