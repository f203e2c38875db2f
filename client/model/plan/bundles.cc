#include "client/model/plan/bundles.h"

#include <algorithm>
#include <set>

#include "proto/wire.h"

namespace quantd::client {
namespace {

constexpr size_t kLeastBundles = 64;
constexpr int64_t kMaxBundleBytes = int64_t{8} << 20;
// With the longest names, the reply for this many still fits in a message.
constexpr int kMaxBundleTensors = 128;

}  // namespace

void ForEachBundle(size_t count, absl::FunctionRef<v1::QuantizeRequest::Start(size_t)> call_at,
                   absl::FunctionRef<bool(Bundle)> take) {
  std::vector<v1::QuantizeRequest::Start> bundle;
  std::string open_rule;
  int64_t bytes = 0;
  int tensors = 0;
  std::set<std::string> layers;
  for (size_t number = 0; number < count; ++number) {
    v1::QuantizeRequest::Start call = call_at(number);
    int64_t size = 0;
    for (const v1::TensorHeader& tensor : call.tensors())
      size += std::min(wire::ByteSize(tensor).value_or(0), kMaxBundleBytes);
    // A fold's outputs may be a later call's inputs.
    const bool must_follow = std::ranges::any_of(call.tensors(), [&](const v1::TensorHeader& each) {
      return layers.contains(each.layer());
    });
    std::string rule = call.rule().SerializeAsString();
    if (bundle.empty() || must_follow || rule != open_rule || bytes + size > kMaxBundleBytes ||
        tensors + call.tensors_size() > kMaxBundleTensors ||
        bundle.size() >= count / kLeastBundles) {
      if (!bundle.empty() && !take(bundle)) return;
      bundle.clear();
      open_rule = std::move(rule);
      bytes = tensors = 0;
      layers.clear();
    }
    for (const v1::TensorHeader& tensor : call.tensors()) layers.insert(tensor.layer());
    bytes += size;
    tensors += call.tensors_size();
    bundle.push_back(std::move(call));
  }
  if (!bundle.empty()) take(bundle);
}

v1::QuantizeRequest::Start Joined(Bundle bundle) {
  v1::QuantizeRequest::Start joined = bundle.front();
  for (const v1::QuantizeRequest::Start& call : bundle.subspan(1)) {
    joined.mutable_tensors()->MergeFrom(call.tensors());
    *joined.add_more_units() = call.unit();
  }
  return joined;
}

}  // namespace quantd::client
