#include "proto/wire.h"

#include <algorithm>
#include <random>

#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"

namespace quantd::wire {

static_assert(static_cast<int>(DType::kC64) == v1::DATA_TYPE_C64);

DType FromProto(v1::DataType dtype) {
  return static_cast<DType>(v1::DataType_IsValid(dtype) ? dtype : v1::DATA_TYPE_UNSPECIFIED);
}

absl::Duration FromProto(const google::protobuf::Duration& duration) {
  return absl::Seconds(duration.seconds()) + absl::Nanoseconds(duration.nanos());
}

google::protobuf::Duration ToProto(absl::Duration duration) {
  constexpr int64_t kLongestSeconds = 315'576'000'000;  // Protobuf's limit.
  duration = std::clamp(duration, absl::Seconds(-kLongestSeconds), absl::Seconds(kLongestSeconds));
  google::protobuf::Duration proto;
  proto.set_seconds(absl::IDivDuration(duration, absl::Seconds(1), &duration));
  proto.set_nanos(static_cast<int32_t>(absl::ToInt64Nanoseconds(duration)));
  return proto;
}

v1::TensorHeader MakeHeader(const std::string& layer, const std::string& role, DType dtype,
                            const Shape& shape) {
  v1::TensorHeader header;
  header.set_layer(layer);
  header.set_role(role);
  header.set_dtype(ToProto(dtype));
  header.mutable_shape()->Add(shape.begin(), shape.end());
  return header;
}

absl::StatusOr<int64_t> ByteSize(const v1::TensorHeader& header) {
  absl::StatusOr<int64_t> size =
      quantd::ByteSize(FromProto(header.dtype()), ToShape(header.shape()));
  return size.ok() ? size : Within(TensorLabel(header), size.status());
}

std::string TensorName(const v1::TensorHeader& header) {
  return header.layer().empty() ? header.role() : absl::StrCat(header.layer(), ".", header.role());
}

v1::TensorHeader HeaderNamed(const std::string& name, DType dtype, const Shape& shape) {
  const size_t dot = name.rfind('.');
  if (dot == std::string::npos || dot == 0) return MakeHeader("", name, dtype, shape);
  return MakeHeader(name.substr(0, dot), name.substr(dot + 1), dtype, shape);
}

std::string TensorLabel(const v1::TensorHeader& header) {
  return absl::StrCat(LayerLabel(header.layer()), ", role ", Quote(header.role()));
}

absl::Status CheckName(const char* what, absl::string_view name) {
  if (name.empty()) return Invalid("the %s name is empty; give one", what);
  if (name.size() > kMaxNameBytes) {
    return Invalid("the %s name %s has %d bytes; use at most %d", what, Quote(name), name.size(),
                   kMaxNameBytes);
  }
  if (!IsUtf8(name) || name.find('\0') != absl::string_view::npos) {
    return Invalid("the %s name %s must be UTF-8 text without NUL", what, Quote(name));
  }
  return absl::OkStatus();
}

absl::Status CheckCount(const char* what, int64_t count) {
  if (count <= kMaxItems) return absl::OkStatus();
  return Invalid("the message has %d %s; send at most %d at once", count, what, kMaxItems);
}

bool HasUnknownFields(const google::protobuf::Message& message) {
  const std::unique_ptr<google::protobuf::Message> known(message.New());
  known->CopyFrom(message);
  known->DiscardUnknownFields();
  return known->ByteSizeLong() != message.ByteSizeLong();
}

std::string RandomName() {
  std::random_device random;
  return absl::StrFormat("%08x%08x%08x%08x", random(), random(), random(), random());
}

void AddToTotals(const v1::LayerReport& report, v1::Totals& totals) {
  totals.set_layers(totals.layers() + 1);
  // Callers may store reports of their own, with any figures.
  const auto sum = [](int64_t total, int64_t more) {
    return total + std::clamp<int64_t>(more, 0, INT64_MAX - total);
  };
  totals.set_bytes_before(sum(totals.bytes_before(), report.bytes_before()));
  totals.set_bytes_after(sum(totals.bytes_after(), report.bytes_after()));
  totals.set_elements(sum(totals.elements(), report.elements()));
  totals.set_signal(totals.signal() + report.signal());
  totals.set_noise(totals.noise() + report.noise());
  SetSqnr(totals);
  if (!report.fallbacks().empty()) {
    totals.set_layers_with_fallbacks(totals.layers_with_fallbacks() + 1);
  }
  if (report.has_sqnr_db() &&
      (!totals.has_worst_sqnr_db() || report.sqnr_db() < totals.worst_sqnr_db())) {
    totals.set_worst_layer(report.name());
    totals.set_worst_sqnr_db(report.sqnr_db());
  }
}

}  // namespace quantd::wire
