#pragma once

#include <memory>
#include <string>

#include "quantd/tensor.h"

namespace quantd {

// Bytes that stay as they are while any copy of this lasts.
struct SharedBytes {
  static SharedBytes Of(std::string text) {
    const auto kept = std::make_shared<const std::string>(std::move(text));
    return {std::as_bytes(std::span(*kept)), kept};
  }

  Bytes bytes;
  std::shared_ptr<const void> owner;
};

}  // namespace quantd
