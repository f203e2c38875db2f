// Descriptions of tensors, and ways to hand over their bytes. All tensors are
// dense, row-major and little-endian; their bytes need no alignment.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "quantd/dtype.h"

namespace quantd {

using Shape = std::vector<int64_t>;
using Bytes = std::span<const std::byte>;
using MutableBytes = std::span<std::byte>;

// The safetensors name of a type, such as "BF16", and its inverse.
const char* DTypeName(DType dtype);
std::optional<DType> ParseDType(absl::string_view name);

// "[2, 3]".
std::string ShapeString(std::span<const int64_t> shape);

// The product of a shape that `ByteSize` accepts.
int64_t ElementCount(std::span<const int64_t> shape);

// InvalidArgument for a negative size, an unknown type, more than 64 axes or 2^56
// elements, or elements that do not fill whole bytes.
absl::StatusOr<int64_t> ByteSize(DType dtype, std::span<const int64_t> shape);

// A tensor in the caller's memory.
struct TensorView {
  DType dtype = DType::kF32;
  Shape shape;
  Bytes data;

  static TensorView Of(std::span<const float> values, Shape shape) {
    return {DType::kF32, std::move(shape), std::as_bytes(values)};
  }

  // InvalidArgument unless `data` has exactly the bytes of the type and shape.
  absl::Status Validate() const;
};

// A tensor that owns its bytes.
struct Tensor {
  DType dtype = DType::kF32;
  Shape shape;
  std::vector<std::byte> data;

  TensorView view() const { return {dtype, shape, data}; }
};

// All of a tensor's bytes, where they already lie. They must not change while the loan lasts.
struct Loan {
  Bytes data;
  bool is_on_gpu = false;                  // If so, `data` is aligned to 16 bytes, and is ready.
  std::shared_ptr<const void> owner = {};  // Dropped when the loan ends, on any thread.
};
// Lends the host's memory, or that of the CUDA device `gpu` if one is named.
using Lend = std::function<absl::StatusOr<Loan>(std::optional<int> gpu)>;

// A tensor that is read piece by piece, so that it never has to fit in memory.
struct TensorSource {
  DType dtype = DType::kF32;
  Shape shape;
  // Fills `out` with the bytes from `offset`. May be called from any thread,
  // while other sources are being read, and again for the same bytes when a call is retried.
  std::function<absl::Status(int64_t offset, MutableBytes out)> read;

  // Reads from `view`, whose memory must outlive the source.
  static TensorSource Of(const TensorView& view);

  // Lets an embedded server use the bytes in place, and not `read` them, until that is replaced.
  void SetLender(Lend lend);
  // Null if it has none.
  const Lend* lender() const;
};

}  // namespace quantd
