// What both sides need to read and write the protocol's messages.
#pragma once

#include <cmath>
#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "google/protobuf/duration.pb.h"
#include "proto/limits.h"
#include "quantd/tensor.h"
#include "quantd/v1/report.pb.h"
#include "quantd/v1/tensor.pb.h"

namespace quantd::wire {

inline constexpr int64_t kChunkBytes = int64_t{1} << 20;

// Both ends must agree on these, or the server hangs up on a client that pings.
inline constexpr int kKeepaliveMillis = 20'000;
inline constexpr int kKeepaliveTimeoutMillis = 20'000;
// A trailer on every status that the server itself gives, unlike those of a proxy or the network.
inline constexpr const char* kVersionTrailer = "quantd-version";
// See proxy.proto for these two.
inline constexpr const char* kProxySafeHeader = "quantd-proxy-safe";
inline constexpr int64_t kConsumedStepBytes = int64_t{512} << 10;
inline constexpr int64_t kMaxUnconsumedBytes = int64_t{3} << 20;
// What gRPC and the server hold for a call that moves tensors: messages in, and one out.
inline constexpr int64_t kStreamOverheadBytes = int64_t{8} << 20;

inline Bytes AsBytes(absl::string_view text) { return std::as_bytes(std::span(text)); }
inline MutableBytes AsMutableBytes(std::string& text) {
  return std::as_writable_bytes(std::span(text));
}
inline absl::string_view AsText(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// Values that this version does not know give a type that ByteSize refuses.
DType FromProto(v1::DataType dtype);
inline v1::DataType ToProto(DType dtype) { return static_cast<v1::DataType>(dtype); }

absl::Duration FromProto(const google::protobuf::Duration& duration);
google::protobuf::Duration ToProto(absl::Duration duration);

template <class Sizes>
Shape ToShape(const Sizes& sizes) {
  return {sizes.begin(), sizes.end()};
}

v1::TensorHeader MakeHeader(const std::string& layer, const std::string& role, DType dtype,
                            const Shape& shape);
absl::StatusOr<int64_t> ByteSize(const v1::TensorHeader& header);

// "layer.role", or the role alone if the layer is empty, and its inverse.
std::string TensorName(const v1::TensorHeader& header);
v1::TensorHeader HeaderNamed(const std::string& name, DType dtype, const Shape& shape);

// `layer "a.b", role "weight"`.
std::string TensorLabel(const v1::TensorHeader& header);

// InvalidArgument unless `name` is UTF-8 of 1 to kMaxNameBytes bytes, without NUL.
absl::Status CheckName(const char* what, absl::string_view name);

// InvalidArgument if a message lists more than kMaxItems of `what`.
absl::Status CheckCount(const char* what, int64_t count);

// Fields from a newer client would be ignored, and the result not what it asked for.
bool HasUnknownFields(const google::protobuf::Message& message);

// 32 hex digits that no other process will choose.
std::string RandomName();

// Sets `figures.sqnr_db` from its signal and noise.
template <class Figures>
void SetSqnr(Figures& figures) {
  if (figures.noise() > 0 && figures.signal() > 0) {
    figures.set_sqnr_db(10 * std::log10(figures.signal() / figures.noise()));
  }
}

void AddToTotals(const v1::LayerReport& report, v1::Totals& totals);

}  // namespace quantd::wire
