#include "server/pipeline/plan.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kernels/base/limits.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/wire.h"

namespace quantd::server {
namespace {

// Larger than any real tensor, and small enough that sizes can be added and
// multiplied freely.
constexpr int64_t kMaxTensorBytes = int64_t{1} << 42;

}  // namespace

std::string Input::Label() const {
  return wire::TensorLabel(wire::MakeHeader(layer, role, dtype, {}));
}

absl::StatusOr<Plan> Plan::Create(const Tensors& tensors) {
  if (tensors.empty()) return Invalid("the call declares no tensors; declare at least one");
  RETURN_IF_ERROR(wire::CheckCount("tensors", tensors.size()));
  Plan plan(tensors);
  for (int i = 0; i < tensors.size(); ++i) {
    const v1::TensorHeader& header = tensors[i];
    RETURN_IF_ERROR(wire::CheckName("layer", header.layer()));
    RETURN_IF_ERROR(Within(LayerLabel(header.layer()), wire::CheckName("role", header.role())));
    RETURN_IF_ERROR(wire::ByteSize(header).status());
    if (!plan.index_.try_emplace({header.layer(), header.role()}, i).second) {
      return Invalid("%s is declared twice; declare it once", wire::TensorLabel(header));
    }
  }
  return plan;
}

bool Plan::Has(const std::string& layer, const std::string& role) const {
  return index_.contains({layer, role});
}

absl::StatusOr<Input> Plan::Describe(const std::string& layer, const std::string& role) const {
  const auto found = index_.find({layer, role});
  if (found == index_.end()) {
    return Invalid("%s has no tensor %s; provide it, or keep the layer out of this rule",
                   LayerLabel(layer), Quote(role));
  }
  const v1::TensorHeader& header = tensors_->Get(found->second);
  Input input{layer, role, wire::FromProto(header.dtype()), wire::ToShape(header.shape())};
  input.elements = ElementCount(input.shape);
  ASSIGN_OR_RETURN(input.bytes, wire::ByteSize(header));
  return input;
}

absl::StatusOr<Input> Plan::Take(const std::string& layer, const std::string& role) {
  ASSIGN_OR_RETURN(Input input, Describe(layer, role));
  if (input.elements == 0 || input.shape.size() > kMaxRank || input.bytes > kMaxTensorBytes) {
    return Invalid(
        "%s has shape %s, but needs some elements, at most %d axes and at most %s; keep the layer "
        "out of this rule",
        input.Label(), ShapeString(input.shape), kMaxRank, ByteString(kMaxTensorBytes));
  }
  auto& inputs = *admitted_.mutable_admission()->mutable_inputs();
  const int index = index_.at({layer, role});
  if (std::ranges::count(inputs, index) > 0) {
    return Invalid("%s is named for two purposes; give each its own tensor", input.Label());
  }
  inputs.Add(index);
  return input;
}

absl::StatusOr<Input> Plan::TakeFloats(const std::string& layer, const std::string& role) {
  ASSIGN_OR_RETURN(Input input, Take(layer, role));
  if (IsQuantizable(input.dtype)) return input;
  return Invalid(
      "%s is %s %s, and may be quantized already; send F32, F16 or BF16, or keep the layer out of "
      "this rule",
      input.Label(), DTypeName(input.dtype), ShapeString(input.shape));
}

absl::StatusOr<Input> Plan::TakeStatistics(const std::string& layer, const std::string& role) {
  ASSIGN_OR_RETURN(Input input, TakeFloats(layer, role));
  statistics_.insert(index_.at({layer, role}));
  return input;
}

Output Plan::AddOutput(const std::string& layer, const std::string& role, DType dtype,
                       const Shape& shape) {
  *admitted_.mutable_admission()->add_outputs() = wire::MakeHeader(layer, role, dtype, shape);
  return admitted_.admission().outputs_size() - 1;
}

v1::Encoding& Plan::AddEncoding(const Input& input) {
  v1::Encoding& encoding = *admitted_.add_encodings();
  *encoding.mutable_tensor() = wire::MakeHeader(input.layer, input.role, input.dtype, input.shape);
  return encoding;
}

v1::LayerReport& Plan::Report(const std::string& layer) {
  const auto [place, is_new] = reports_.try_emplace(layer, admitted_.layers_size());
  if (is_new) admitted_.add_layers()->set_name(layer);
  return *admitted_.mutable_layers(place->second);
}

void Plan::Hold(int64_t bytes, Memory where) { unit_.memory[where].Add({.held = bytes}); }

void Plan::Borrow(int64_t bytes, Memory where) { unit_.memory[where].Add({.borrowed = bytes}); }

void Plan::EndUnit(bool on_host) {
  host_.Add(unit_.memory[Memory::kDevice]);
  host_.Add(unit_.memory[Memory::kHost]);
  if (!on_host) gpu_.Add(unit_.memory[Memory::kDevice]);
  unit_ = {};
}

absl::Status Plan::Seal() {
  EndUnit(/*on_host=*/false);
  v1::Admission& admission = *admitted_.mutable_admission();
  admission.set_reserved_bytes(wire::kStreamOverheadBytes + host_bytes());
  std::vector<bool> taken(tensors_->size());
  for (const int index : admission.inputs()) {
    const v1::TensorHeader& header = tensors_->Get(index);
    taken[index] = true;
    if (!reports_.contains(header.layer()) || statistics_.contains(index)) continue;
    ASSIGN_OR_RETURN(const int64_t bytes, wire::ByteSize(header));
    v1::LayerReport& report = Report(header.layer());
    report.set_bytes_before(report.bytes_before() + bytes);
  }
  for (const v1::TensorHeader& header : admission.outputs()) {
    const auto same = index_.find({header.layer(), header.role()});
    if (same != index_.end() && !taken[same->second]) {
      return Invalid(
          "%s exists already, and would be overwritten; the layer may be quantized already, else "
          "rename that tensor",
          wire::TensorLabel(header));
    }
    if (!reports_.contains(header.layer())) continue;
    ASSIGN_OR_RETURN(const int64_t bytes, wire::ByteSize(header));
    v1::LayerReport& report = Report(header.layer());
    report.set_bytes_after(report.bytes_after() + bytes);
  }
  return absl::OkStatus();
}

}  // namespace quantd::server
