// Gram matrices that come with a call, as tensors.
#pragma once

#include <vector>

#include "kernels/base/pages.h"
#include "server/pipeline/plan.h"

namespace quantd::server {

// Adds it to the plan's inputs, with the host's memory for it.
absl::StatusOr<Input> TakeGram(Plan& plan, const std::string& layer, const std::string& role);
int64_t WidthOfGram(const Input& gram);

struct ReceivedGram {
  std::vector<float, PageAllocator<float>> packed;  // The lower triangle, row by row.
  std::vector<double> diagonal;
};
absl::StatusOr<ReceivedGram> ReceiveGram(Exchange& io, const Input& gram);

}  // namespace quantd::server
