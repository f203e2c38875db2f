#include "quantd/tensor.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/base/limits.h"
#include "kernels/base/status.h"

namespace quantd {
namespace {

struct TypeInfo {
  DType dtype;
  const char* name;
  int bits;
};

constexpr TypeInfo kTypes[] = {
    {DType::kF32, "F32", 32},
    {DType::kF16, "F16", 16},
    {DType::kBF16, "BF16", 16},
    {DType::kF64, "F64", 64},
    {DType::kI8, "I8", 8},
    {DType::kU8, "U8", 8},
    {DType::kI16, "I16", 16},
    {DType::kU16, "U16", 16},
    {DType::kI32, "I32", 32},
    {DType::kU32, "U32", 32},
    {DType::kI64, "I64", 64},
    {DType::kU64, "U64", 64},
    {DType::kBool, "BOOL", 8},
    {DType::kF8E4M3, "F8_E4M3", 8},
    {DType::kF8E5M2, "F8_E5M2", 8},
    {DType::kF8E8M0, "F8_E8M0", 8},
    {DType::kF8E4M3Fnuz, "F8_E4M3FNUZ", 8},
    {DType::kF8E5M2Fnuz, "F8_E5M2FNUZ", 8},
    {DType::kF4, "F4", 4},
    {DType::kF6E2M3, "F6_E2M3", 6},
    {DType::kF6E3M2, "F6_E3M2", 6},
    {DType::kC64, "C64", 64},
};

const TypeInfo* FindType(DType dtype) {
  const auto* found = std::ranges::find(kTypes, dtype, &TypeInfo::dtype);
  return found == std::end(kTypes) ? nullptr : found;
}

// A lender lives inside `read`, so that a source whose `read` is replaced cannot lend other bytes.
struct LendingReader {
  absl::Status operator()(int64_t offset, MutableBytes out) const { return read(offset, out); }

  decltype(TensorSource::read) read;
  Lend lend;
};

}  // namespace

const char* DTypeName(DType dtype) {
  const TypeInfo* info = FindType(dtype);
  return info != nullptr ? info->name : "unspecified";
}

std::optional<DType> ParseDType(absl::string_view name) {
  for (const TypeInfo& info : kTypes) {
    if (name == info.name) return info.dtype;
  }
  return std::nullopt;
}

std::string ShapeString(std::span<const int64_t> shape) {
  constexpr size_t kShown = 16;
  return absl::StrCat("[", absl::StrJoin(shape.first(std::min(shape.size(), kShown)), ", "),
                      shape.size() > kShown ? ", ...]" : "]");
}

int64_t ElementCount(std::span<const int64_t> shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

absl::StatusOr<int64_t> ByteSize(DType dtype, std::span<const int64_t> shape) {
  const TypeInfo* info = FindType(dtype);
  if (info == nullptr) return Invalid("the element type is unspecified or unknown; set one");
  if (shape.size() > kMaxCopiedRank)
    return Invalid("the shape has %d axes; reshape it to at most %d", shape.size(), kMaxCopiedRank);
  // Zeros count as ones, so that no partial product of an accepted shape overflows.
  int64_t bound = 1;
  for (const int64_t size : shape) {
    if (size < 0) return Invalid("shape %s has a negative size", ShapeString(shape));
    if (__builtin_mul_overflow(bound, std::max<int64_t>(size, 1), &bound) || bound > kMaxElements) {
      return Invalid("shape %s has more than 2^56 elements", ShapeString(shape));
    }
  }
  const int64_t bits = ElementCount(shape) * info->bits;
  if (bits % 8 != 0) {
    return Invalid("%s %s does not fill whole bytes", info->name, ShapeString(shape));
  }
  return bits / 8;
}

absl::Status TensorView::Validate() const {
  ASSIGN_OR_RETURN(const int64_t size, ByteSize(dtype, shape));
  if (size == std::ssize(data)) return absl::OkStatus();
  return Invalid("%s %s takes %d bytes, but %d were given; correct the type, shape or data",
                 DTypeName(dtype), ShapeString(shape), size, data.size());
}

TensorSource TensorSource::Of(const TensorView& view) {
  TensorSource source{
      view.dtype, view.shape,
      [valid = view.Validate(), data = view.data](int64_t offset, MutableBytes out) {
        if (valid.ok()) std::copy_n(data.begin() + offset, out.size(), out.begin());
        return valid;
      }};
  if (view.Validate().ok())
    source.SetLender([data = view.data](std::optional<int>) { return Loan{data}; });
  return source;
}

void TensorSource::SetLender(Lend lend) { read = LendingReader{std::move(read), std::move(lend)}; }

const Lend* TensorSource::lender() const {
  const auto* reader = read.target<LendingReader>();
  return reader != nullptr ? &reader->lend : nullptr;
}

}  // namespace quantd
