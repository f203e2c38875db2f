// A net's floats, written as the trainer has them.
#include <algorithm>
#include <functional>

#include "client/model/formats/nnue/trainer.h"
#include "client/model/formats/nnue/trainer_layout.h"
#include "kernels/base/status.h"
#include "kernels/codecs/elements.h"
#include "proto/wire.h"

namespace quantd::formats {
namespace {

using nnue::kStacks;

class TrainerSink final : public ModelSink {
 public:
  TrainerSink(ModelSink& output, const nnue::Architecture& architecture, int64_t l1)
      : output_(output),
        parts_(nnue::Parts(architecture, l1)),
        sets_(nnue::UsualLayout(architecture)),
        l1_(l1) {}

  absl::Status Begin(const Manifest& manifest) override {
    trainer_ = manifest;
    trainer_.tensors.clear();
    places_.clear();
    zeros_.clear();
    for (const v1::TensorHeader& header : manifest.tensors) places_.push_back(PlaceOf(header));
    RETURN_IF_ERROR(output_.Begin(trainer_));
    for (const auto& [tensor, start, bytes] : zeros_)
      RETURN_IF_ERROR(output_.Write(tensor, start, std::vector<std::byte>(bytes)));
    return absl::OkStatus();
  }

  absl::Status Write(size_t tensor, int64_t offset, Bytes data) override {
    const Place& place = places_[tensor];
    while (!data.empty()) {
      const int64_t within = offset % place.run;
      const int64_t size = std::min(place.run - within, std::ssize(data));
      RETURN_IF_ERROR(
          output_.Write(place.tensor, place.start(offset / place.run) + within, data.first(size)));
      data = data.subspan(size);
      offset += size;
    }
    return absl::OkStatus();
  }

  absl::Status Commit() override { return output_.Commit(); }

 private:
  // Runs of bytes in a tensor of the output.
  struct Place {
    size_t tensor;
    int64_t run = INT64_MAX;
    std::function<int64_t(int64_t run)> start = [](int64_t) { return 0; };
  };
  // What the net has no values for.
  struct Zeros {
    size_t tensor;
    int64_t start;
    int64_t bytes;
  };

  size_t Add(const std::string& name, DType dtype, const Shape& shape) {
    std::vector<v1::TensorHeader>& all = trainer_.tensors;
    const size_t index = std::ranges::find(all, name, wire::TensorName) - all.begin();
    if (index == all.size()) all.push_back(wire::HeaderNamed(name, dtype, shape));
    return index;
  }

  void AddZeros(const std::string& name, DType dtype, const Shape& shape) {
    zeros_.push_back({Add(name, dtype, shape), 0, ByteSize(dtype, shape).value()});
  }

  Place PlaceOf(const v1::TensorHeader& header) {
    const std::string name = wire::TensorName(header);
    const DType dtype = wire::FromProto(header.dtype());
    Shape shape = wire::ToShape(header.shape());
    if (std::ranges::count(parts_, name, &nnue::Part::name) == 0) {
      trainer_.tensors.push_back(header);
      return {trainer_.tensors.size() - 1};
    }
    if (name == "input.bias") {
      const size_t bias = Add(name, dtype, {l1_ + kStacks});
      const int64_t bytes = kernels::ElementBytes(dtype);
      zeros_.push_back({bias, l1_ * bytes, kStacks * bytes});
      return {bias};
    }
    if (const auto set = std::ranges::find(sets_, header.layer(), &nnue::FeatureRows::layer);
        set != sets_.end()) {
      return PlaceOfFeatures(*set, dtype, /*is_psqt=*/header.role() != "weight");
    }
    const size_t own = Add(header.layer() + ".linear." + header.role(), dtype, shape);
    shape[0] /= kStacks;
    if (header.layer() == "layer_stacks.l1")
      AddZeros(nnue::kFactorized + header.role(), dtype, shape);
    return {own};
  }

  Place PlaceOfFeatures(const nnue::FeatureRows& set, DType dtype, bool is_psqt) {
    const int64_t bytes = kernels::ElementBytes(dtype);
    const int64_t stride = (l1_ + kStacks) * bytes;
    const size_t tensor = Add(set.tensor, dtype, {set.tensor_rows, l1_ + kStacks});
    if (set.has_both_kings && !is_psqt) {
      std::vector<bool> is_used(set.tensor_rows);
      for (int64_t feature = 0; feature < set.features; ++feature)
        is_used[set.RowOf(feature)] = true;
      for (int64_t row = 0; row < set.tensor_rows; ++row) {
        if (!is_used[row]) zeros_.push_back({tensor, row * stride, stride});
      }
      AddZeros(set.virtual_tensor, dtype, {nnue::kVirtualFeatures, l1_ + kStacks});
    }
    const int64_t first = is_psqt ? l1_ * bytes : 0;
    return {tensor, (is_psqt ? kStacks : l1_) * bytes,
            [=](int64_t feature) { return set.RowOf(feature) * stride + first; }};
  }

  ModelSink& output_;
  const std::vector<nnue::Part> parts_;
  const std::vector<nnue::FeatureRows> sets_;
  const int64_t l1_;
  Manifest trainer_;
  std::vector<Place> places_;
  std::vector<Zeros> zeros_;
};

}  // namespace

std::unique_ptr<ModelSink> ToTrainer(const Model& model, ModelSink& output) {
  std::map<std::string, Shape> restored;
  for (const v1::Encoding& encoding : model.encodings) {
    if (!encoding.has_fixed_point_scale()) return nullptr;
    restored[wire::TensorName(encoding.tensor())] = wire::ToShape(encoding.tensor().shape());
  }
  if (restored["input.bias"].size() != 1) return nullptr;
  const int64_t l1 = restored["input.bias"][0];
  const nnue::Architecture& architecture =
      nnue::ArchitectureWith([&](const std::string& name) { return restored.contains(name); });
  for (const nnue::Part& part : nnue::Parts(architecture, l1)) {
    if (restored[part.name()] != part.shape) return nullptr;
  }
  return std::make_unique<TrainerSink>(output, architecture, l1);
}

}  // namespace quantd::formats
