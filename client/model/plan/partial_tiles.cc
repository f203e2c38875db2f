#include "client/model/plan/partial_tiles.h"

#include <algorithm>

#include "proto/wire.h"

namespace quantd::client {
namespace {

// Larger tiles would let a small matrix take any amount of memory.
constexpr int64_t kMaxTileRows = 1024;

}  // namespace

PartialTiles PartialTiles::Pad(const Selection& selection, Model& model) {
  PartialTiles tiles;
  for (const auto& [layer, rule] : selection.rules) {
    const v1::PerBlock& method = rule->method().per_block();
    if (selection.for_runtimes && method.format() == v1::NUMBER_FORMAT_FP8_E4M3 &&
        method.block_shape_size() == 2 && rule->transforms().empty()) {
      tiles.Add(layer, method.block_shape(0), model);
    }
  }
  return tiles;
}

PartialTiles PartialTiles::PadCodes(Model& model) {
  PartialTiles tiles;
  for (v1::Encoding& encoding : model.encodings) {
    v1::TensorHeader& tensor = *encoding.mutable_tensor();
    const auto codes = model.tensors.find(tensor.layer() + ".weight");
    if (encoding.format() != v1::NUMBER_FORMAT_FP8_E4M3 || encoding.block_shape_size() != 2 ||
        codes == model.tensors.end() || codes->second.shape != wire::ToShape(tensor.shape())) {
      continue;
    }
    tiles.Add(tensor.layer(), encoding.block_shape(0), model);
    if (tiles.layers_.contains(tensor.layer())) tensor.set_shape(0, codes->second.shape[0]);
  }
  return tiles;
}

void PartialTiles::Add(const std::string& layer, int64_t tile_rows, Model& model) {
  const auto found = model.tensors.find(layer + ".weight");
  if (found == model.tensors.end() || tile_rows <= 0 || tile_rows > kMaxTileRows) return;
  TensorSource& weight = found->second;
  if (weight.shape.size() != 2 || weight.shape[0] % tile_rows == 0) return;
  const int64_t rows = weight.shape[0];
  const int64_t size = ByteSize(weight.dtype, weight.shape).value_or(0);
  weight.shape[0] = (rows / tile_rows + 1) * tile_rows;
  layers_[layer] = {rows, weight.shape[0], weight.shape[1], ByteSize(weight.dtype, {}).value_or(0)};
  weight.read = [read = weight.read, size](int64_t offset, MutableBytes out) {
    const int64_t own = std::clamp<int64_t>(size - offset, 0, std::ssize(out));
    std::ranges::fill(out.subspan(own), std::byte{0});
    return own > 0 ? read(offset, out.first(own)) : absl::OkStatus();
  };
}

void PartialTiles::Crop(v1::TensorHeader& tensor) const {
  if (tensor.role() == "weight" && layers_.contains(tensor.layer()))
    tensor.set_shape(0, layers_.at(tensor.layer()).own);
}

void PartialTiles::Crop(v1::LayerReport& report) const {
  const auto found = layers_.find(report.name());
  if (found == layers_.end()) return;
  const Rows& rows = found->second;
  const int64_t zeros = (rows.padded - rows.own) * rows.cols;
  report.set_bytes_before(report.bytes_before() - zeros * rows.value_bytes);
  report.set_bytes_after(report.bytes_after() - zeros);
  if (report.elements() > 0) report.set_elements(report.elements() - zeros);
  report.set_clipped_share(report.clipped_share() * static_cast<double>(rows.padded) /
                           static_cast<double>(rows.own));
}

}  // namespace quantd::client
