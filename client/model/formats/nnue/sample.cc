#include "client/model/formats/nnue/sample.h"

#include <cstring>

#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "kernels/codecs/elements.h"

namespace quantd::formats::nnue {
namespace {

constexpr int64_t kMostValues = int64_t{1} << 29;  // They are held in F32.
constexpr int64_t kHeldOutShare = 8;

struct Sources {
  TensorSource inputs;
  TensorSource stacks;
};

absl::StatusOr<Sources> Open(const std::string& path, int64_t l1) {
  ASSIGN_OR_RETURN(const Model file, OpenModel(path));
  for (const char* name : {"inputs", "stacks"}) {
    if (file.tensors.contains(name)) continue;
    return Invalid(
        "it has no tensor \"%s\"; save the two arguments of layer_stacks as \"inputs\" and "
        "\"stacks\"",
        name);
  }
  const TensorSource& inputs = file.tensors.at("inputs");
  const TensorSource& stacks = file.tensors.at("stacks");
  if (!IsQuantizable(inputs.dtype) || inputs.shape.size() != 2 || inputs.shape[1] != l1 ||
      inputs.shape[0] < kHeldOutShare) {
    return Invalid("\"inputs\" is %s %s; give F32, F16 or BF16 [positions, %d], with %d or more",
                   DTypeName(inputs.dtype), ShapeString(inputs.shape), l1, kHeldOutShare);
  }
  if (inputs.shape[0] > kMostValues / l1) {
    return Invalid("it has %d positions; give up to %d", inputs.shape[0], kMostValues / l1);
  }
  if ((stacks.dtype != DType::kI64 && stacks.dtype != DType::kI32 && stacks.dtype != DType::kU8) ||
      ElementCount(stacks.shape) != inputs.shape[0]) {
    return Invalid("\"stacks\" is %s %s; give I64, I32 or U8 [%d]", DTypeName(stacks.dtype),
                   ShapeString(stacks.shape), inputs.shape[0]);
  }
  return Sources{inputs, stacks};
}

absl::StatusOr<Sample> ReadAll(const std::string& path, int64_t l1) {
  ASSIGN_OR_RETURN(const Sources sources, Open(path, l1));
  const int64_t positions = sources.inputs.shape[0];
  Sample sample{std::make_unique<float[]>(positions * l1), positions};
  std::vector<std::byte> indices(ByteSize(sources.stacks.dtype, Shape{positions}).value());
  RETURN_IF_ERROR(sources.stacks.read(0, indices));
  const int64_t index_bytes = std::ssize(indices) / positions;
  std::vector<std::byte> stored(l1 * kernels::ElementBytes(sources.inputs.dtype));
  for (int64_t position = 0; position < positions; ++position) {
    int64_t stack = 0;
    std::memcpy(&stack, &indices[position * index_bytes], index_bytes);
    if (stack < 0 || stack >= kStacks) {
      return Invalid("position %d has no stack from 0 to %d; give (pieces - 1) / 4, rounded down",
                     position, kStacks - 1);
    }
    RETURN_IF_ERROR(sources.inputs.read(position * std::ssize(stored), stored));
    const std::span<float> row(&sample.inputs[position * l1], l1);
    for (int64_t i = 0; i < l1; ++i) {
      row[i] = kernels::LoadFloat(stored.data(), sources.inputs.dtype, i);
      if (row[i] >= 0 && row[i] <= 1) continue;
      return Invalid(
          "position %d has the input %g; give l1's inputs in the trainer's units, 0 to 1", position,
          row[i]);
    }
    const bool is_held_out = position >= positions - positions / kHeldOutShare;
    (is_held_out ? sample.held_out : sample.to_fit)[stack].emplace_back(row);
  }
  return sample;
}

}  // namespace

absl::Status Sample::Check(const std::string& path, int64_t l1) {
  return Within("the sample " + Quote(path), Open(path, l1).status());
}

absl::StatusOr<Sample> Sample::Read(const std::string& path, int64_t l1) {
  return Within("the sample " + Quote(path), ReadAll(path, l1));
}

}  // namespace quantd::formats::nnue
