#pragma once

#include "client/model/plan/tensor_service.h"
#include "quantd/model.h"
#include "quantd/run_options.h"

namespace quantd::client {

absl::Status DequantizeModel(const TensorService& service, Model model, ModelSink& output,
                             const DequantizeOptions& options);

}  // namespace quantd::client
