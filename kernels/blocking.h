#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/ops.h"
#include "quantd/tensor.h"

namespace quantd::kernels {

// The usual size of a slab: small enough to stay in cache, large enough to
// spread over threads and to hide the cost of a message or a launch.
inline constexpr int64_t kSlabElements = int64_t{1} << 20;

// Consecutive indices of a tensor's first axis, as a tensor of their own.
struct Slab {
  int64_t first_index = 0;
  int64_t first_element = 0;
  int64_t elements = 0;
  int64_t first_block = 0;
  BlockLayout layout;
};

// A non-empty tensor shape cut into equal blocks. Per tensor, per channel, per
// group and square tiles are all block shapes.
class Blocking {
 public:
  // `block` has a size for each axis that divides it, or -1 for all of it.
  static absl::StatusOr<Blocking> Create(Shape shape, Shape block);

  // One block for all of `elements`.
  static Blocking Whole(int64_t elements);
  // One block for each row, or for each column, of a matrix.
  static Blocking Rows(int64_t rows, int64_t cols);
  static Blocking Columns(int64_t rows, int64_t cols);
  // One block for each index of `axis`.
  static Blocking Channels(const Shape& shape, int axis);

  const Shape& shape() const { return shape_; }
  const Shape& block() const { return block_; }  // With -1 resolved.
  const Shape& given_block() const { return given_block_; }
  // One entry for each block. Axes that one block covers are dropped, unless
  // the block's size there was given as 1.
  const Shape& scale_shape() const { return scale_shape_; }
  int64_t elements() const { return ElementCount(shape_); }
  int64_t blocks() const { return ElementCount(scale_shape_); }
  BlockLayout layout() const { return Slice(0, length()).layout; }

  // The size of the first axis.
  int64_t length() const { return shape_.empty() ? 1 : shape_[0]; }
  // If so, every slab holds a part of every block. If not, slabs hold whole blocks.
  bool spans_first_axis() const { return shape_.empty() || block_[0] == shape_[0]; }

  // The length of slabs of about `elements`, or the least possible. Slabs of
  // this length, bar the last, have an even number of elements.
  int64_t SlabLength(int64_t elements = kSlabElements) const;
  // At most `count` indices from `first`, both multiples of a SlabLength.
  Slab Slice(int64_t first, int64_t count) const;

 private:
  Blocking(Shape shape, Shape block);

  Shape shape_;
  Shape block_;
  Shape given_block_;
  Shape scale_shape_;
};

}  // namespace quantd::kernels
