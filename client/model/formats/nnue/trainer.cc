#include "client/model/formats/nnue/trainer.h"

#include <algorithm>
#include <functional>

#include "absl/strings/str_cat.h"
#include "client/model/formats/nnue/trainer_layout.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "kernels/codecs/elements.h"

namespace quantd::formats {
namespace {

using kernels::ElementBytes;
using nnue::kStacks;
using nnue::kTrainers;

// The state of the trainer's loss, which its checkpoints hold beside the weights.
constexpr const char* kJitterBuffer = "jitter_buffer_value";

// A tensor to add, and the element of it at which each row of the sum starts.
struct Term {
  TensorSource source;
  std::function<int64_t(int64_t row)> start;
};

// Rows are added up as they are read, in F32 as the trainer does.
TensorSource Sum(const Shape& shape, int64_t cols, std::vector<Term> terms) {
  const auto read = [cols, terms = std::move(terms)](int64_t offset, MutableBytes out) {
    std::vector<float> sum;
    std::vector<std::byte> stored;
    while (!out.empty()) {
      sum.assign(cols, 0);
      for (const auto& [source, start] : terms) {
        const int64_t bytes = ElementBytes(source.dtype);
        stored.resize(cols * bytes);
        RETURN_IF_ERROR(source.read(start(offset / (4 * cols)) * bytes, stored));
        for (int64_t i = 0; i < cols; ++i)
          sum[i] += kernels::LoadFloat(stored.data(), source.dtype, i);
      }
      const Bytes row = std::as_bytes(std::span(sum)).subspan(offset % (4 * cols));
      const size_t size = std::min(row.size(), out.size());
      std::copy_n(row.begin(), size, out.begin());
      out = out.subspan(size);
      offset += static_cast<int64_t>(size);
    }
    return absl::OkStatus();
  };
  return {DType::kF32, shape, read};
}

class Importer {
 public:
  Importer(Model model, const nnue::TrainerLayout& layout)
      : model_(std::move(model)), layout_(layout), prefix_(layout.prefix) {}

  absl::StatusOr<Model> Run() && {
    ASSIGN_OR_RETURN(const int64_t l1, AddTransformer());
    for (const nnue::Part& part : nnue::DenseParts(*layout_.architecture, l1))
      RETURN_IF_ERROR(AddDense(part));
    for (const std::string& name : taken_) model_.tensors.erase(name);
    for (const char* module : {"input.", "layer_stacks."}) {
      const auto next = model_.tensors.lower_bound(prefix_ + module);
      if (next == model_.tensors.end() || !next->first.starts_with(prefix_ + module)) continue;
      return Invalid("the tensor %s has no place in a net; %s", Quote(next->first), kTrainers);
    }
    model_.tensors.merge(net_);
    return std::move(model_);
  }

 private:
  bool Has(const std::string& name) const { return model_.tensors.contains(prefix_ + name); }

  absl::StatusOr<TensorSource> Take(const std::string& name, const Shape& shape) {
    const std::string& whole = taken_.emplace_back(prefix_ + name);
    if (!Has(name)) return Invalid("the tensor %s is missing; %s", Quote(whole), kTrainers);
    const TensorSource& source = model_.tensors.at(whole);
    if (!IsQuantizable(source.dtype)) {
      return Invalid("the tensor %s is %s; convert it to F32", Quote(whole),
                     DTypeName(source.dtype));
    }
    if (source.shape == shape) return source;
    return Invalid("the tensor %s has shape %s, where this net needs %s; %s", Quote(whole),
                   ShapeString(source.shape), ShapeString(shape), kTrainers);
  }

  // Returns L1.
  absl::StatusOr<int64_t> AddTransformer() {
    if (layout_.sets.empty()) return Take("input.weight", {}).status();
    const int64_t width = model_.tensors.at(prefix_ + layout_.sets[0].tensor).shape[1];
    for (const nnue::FeatureRows& set : layout_.sets) RETURN_IF_ERROR(AddFeatures(set, width));
    // The bias of the PSQT columns cancels between the two sides, so nets have none.
    ASSIGN_OR_RETURN(const TensorSource bias, Take("input.bias", {width}));
    const int64_t l1 = width - kStacks;
    net_["input.bias"] = Sum({l1}, l1, {{bias, [](int64_t) { return 0; }}});
    return l1;
  }

  absl::Status AddFeatures(const nnue::FeatureRows& set, int64_t width) {
    ASSIGN_OR_RETURN(const TensorSource real, Take(set.tensor, {set.tensor_rows, width}));
    std::optional<TensorSource> shared;
    if (!set.virtual_tensor.empty()) {
      const int64_t rows = set.first_virtual + nnue::kVirtualFeatures;
      ASSIGN_OR_RETURN(shared, Take(set.virtual_tensor, {rows, width}));
    }
    const auto columns = [&](int64_t first, int64_t count) {
      std::vector<Term> terms = {
          {real, [=](int64_t row) { return set.RowOf(row) * width + first; }}};
      if (shared) {
        terms.push_back({*shared, [=](int64_t row) {
                           return (set.first_virtual + nnue::VirtualFeature(row)) * width + first;
                         }});
      }
      return Sum({set.features, count}, count, std::move(terms));
    };
    net_[set.layer + ".weight"] = columns(0, width - kStacks);
    net_[set.layer + ".psqt_weight"] = columns(width - kStacks, kStacks);
    return absl::OkStatus();
  }

  absl::Status AddDense(const nnue::Part& part) {
    const std::string newer = part.layer + ".linear." + part.role;
    ASSIGN_OR_RETURN(const TensorSource own,
                     Take(Has(part.name()) ? part.name() : newer, part.shape));
    Shape stack = part.shape;
    stack[0] /= kStacks;
    const int64_t size = ElementCount(stack);
    std::vector<Term> terms = {{own, [=](int64_t index) { return index * size; }}};
    for (const char* factorizer : {nnue::kFactorized, nnue::kOlderFactorized}) {
      if (part.layer != "layer_stacks.l1" || !Has(factorizer + part.role)) continue;
      ASSIGN_OR_RETURN(const TensorSource shared, Take(factorizer + part.role, stack));
      terms.push_back({shared, [](int64_t) { return 0; }});
    }
    net_[part.name()] = Sum(part.shape, size, std::move(terms));
    return absl::OkStatus();
  }

  Model model_;
  const nnue::TrainerLayout& layout_;
  const std::string& prefix_;
  std::vector<std::string> taken_ = {kJitterBuffer};
  std::map<std::string, TensorSource> net_;
};

// Dense layers can be clipped without their features, or beside unknown ones in `input.weight`:
// while the trainer had that tensor, their bounds never changed.
absl::StatusOr<std::optional<nnue::TrainerLayout>> LayoutToClip(Model model) {
  if (!nnue::FindLayout(model).ok())
    std::erase_if(model.tensors,
                  [](const auto& each) { return each.first.ends_with("input.weight"); });
  ASSIGN_OR_RETURN(auto layout, nnue::FindLayout(model));
  if (!layout || !layout->sets.empty()) return layout;
  const auto output = model.tensors.find(layout->prefix + "layer_stacks.output.linear.weight");
  for (const nnue::Architecture& each : nnue::Architectures()) {
    if (each.output_reads_l1 && output != model.tensors.end() &&
        output->second.shape == Shape{kStacks, each.dense.back().inputs})
      layout->architecture = &each;
  }
  return layout;
}

}  // namespace

absl::StatusOr<Model> FromTrainer(const Model& model) {
  if (model.tensors.contains("input.psqt_weight")) return model;
  ASSIGN_OR_RETURN(const auto layout, nnue::FindLayout(model));
  return layout ? Importer(model, *layout).Run() : model;
}

absl::StatusOr<std::vector<TrainerBound>> TrainerBounds(const Model& model) {
  std::vector<TrainerBound> bounds;
  ASSIGN_OR_RETURN(const auto layout, LayoutToClip(model));
  if (!layout) return bounds;
  const nnue::Architecture& architecture = *layout->architecture;
  const auto first_of = [&](const std::string& name, const std::string& older) {
    for (const std::string& each : {layout->prefix + name, layout->prefix + older}) {
      if (model.tensors.contains(each)) return each;
    }
    return std::string();
  };
  for (const nnue::Dense& dense : architecture.dense) {
    const std::string layer = dense.layer;
    TrainerBound bound{first_of(layer + ".linear.weight", layer + ".weight"),
                       nnue::MethodFor(architecture, layer)};
    if (bound.tensor.empty()) continue;
    if (dense.inputs == 0) {
      bound.factorizer = first_of(absl::StrCat(nnue::kFactorized, "weight"),
                                  absl::StrCat(nnue::kOlderFactorized, "weight"));
    }
    bounds.push_back(std::move(bound));
  }
  for (size_t i = 0; i + 1 < layout->sets.size(); ++i) {
    const nnue::Int8Features& set = architecture.int8_features[i];
    bounds.push_back({.tensor = layout->prefix + layout->sets[i].tensor,
                      .rows = set.rows,
                      .min = set.least_code / architecture.transformer_scale,
                      .max = INT8_MAX / architecture.transformer_scale});
  }
  return bounds;
}

}  // namespace quantd::formats
