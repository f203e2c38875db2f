#include "client/model/formats/safetensors/safetensors.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/io/json.h"
#include "client/io/text_writer.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/wire.h"

namespace quantd::formats {
namespace {

constexpr int64_t kLengthBytes = 8;
constexpr uint64_t kMaxSafetensorsHeader = 100'000'000;
constexpr uint64_t kImplausibleHeader = uint64_t{1} << 40;
constexpr const char* kMetadataKey = "__metadata__";

// Files that people give in place of safetensors, by their first bytes.
absl::Status NameImpostor(const std::string& start) {
  RETURN_IF_ERROR(CheckNotPointer(start));
  if (start.starts_with("PK\x03\x04") || start.starts_with("\x80\x02") ||
      start.starts_with("\x80\x04")) {
    return Invalid("it is a PyTorch pickle; convert it to safetensors");
  }
  if (start.starts_with("GGUF"))
    return Invalid("it is a GGUF file; name it by itself, with no index");
  return Invalid("it is not a safetensors file");
}

absl::StatusOr<std::string> ReadHeaderText(const InputFile& file) {
  std::string start(std::min<int64_t>(file.size(), 32), '\0');
  RETURN_IF_ERROR(file.Read(0, wire::AsMutableBytes(start)));
  if (start.empty()) return Invalid("it is empty; download or write it again");
  uint64_t length = UINT64_MAX;
  if (std::ssize(start) > kLengthBytes) std::memcpy(&length, start.data(), kLengthBytes);
  if (length >= kImplausibleHeader || (start[kLengthBytes] != '{' && start[kLengthBytes] != ' '))
    return NameImpostor(start);
  if (length > kMaxSafetensorsHeader) {
    return Invalid(
        "its header takes %d bytes, beyond the %d that safetensors allows; write it in shards",
        length, kMaxSafetensorsHeader);
  }
  if (static_cast<int64_t>(length) > file.size() - kLengthBytes) {
    return Invalid("it is cut off: its header takes %d bytes, but it has %d; download it again",
                   length, file.size());
  }
  std::string text(length, '\0');
  RETURN_IF_ERROR(file.Read(kLengthBytes, wire::AsMutableBytes(text)));
  return text;
}

absl::StatusOr<Shape> SizesIn(const nlohmann::json& entry, const char* key) {
  const auto list = entry.find(key);
  const auto is_size = [](const nlohmann::json& item) {
    return item.is_number_unsigned() && item.get<uint64_t>() <= INT64_MAX;
  };
  if (list == entry.end() || !list->is_array() ||
      !std::all_of(list->begin(), list->end(), is_size)) {
    return Invalid("its %s is not a list of sizes", key);
  }
  return list->get<Shape>();
}

struct Extent {
  std::string name;
  DType dtype;
  Shape shape;
  int64_t begin;
  int64_t end;
};

absl::StatusOr<Extent> ReadExtent(const std::string& name, const nlohmann::json& entry) {
  const auto type_name = entry.find("dtype");
  if (type_name == entry.end() || !type_name->is_string()) return Invalid("it has no dtype");
  const std::optional<DType> dtype = ParseDType(type_name->get<std::string>());
  if (!dtype) return Invalid("its dtype %s is unknown", Quote(type_name->get<std::string>()));
  ASSIGN_OR_RETURN(Shape shape, SizesIn(entry, "shape"));
  ASSIGN_OR_RETURN(const Shape offsets, SizesIn(entry, "data_offsets"));
  ASSIGN_OR_RETURN(const int64_t bytes, ByteSize(*dtype, shape));
  if (offsets.size() != 2 || offsets[1] - offsets[0] != bytes) {
    return Invalid("%s %s takes %d bytes, but its data_offsets are %s; write the file again",
                   DTypeName(*dtype), ShapeString(shape), bytes, ShapeString(offsets));
  }
  return Extent{name, *dtype, std::move(shape), offsets[0], offsets[1]};
}

absl::Status CheckCoverage(std::vector<Extent>& extents, int64_t data_bytes) {
  std::ranges::sort(extents, {},
                    [](const Extent& extent) { return std::pair(extent.begin, extent.end); });
  int64_t covered = 0;
  for (const Extent& extent : extents) {
    if (extent.begin != covered) {
      return Invalid(
          "tensor %s starts at byte %d of the data, but the one before ends at %d; write "
          "the file again",
          Quote(extent.name), extent.begin, covered);
    }
    covered = extent.end;
  }
  if (covered == data_bytes) return absl::OkStatus();
  return Invalid("%s: its tensors take %d bytes, but it holds %d; download or write it again",
                 covered > data_bytes ? "it is cut off" : "it has bytes to spare", covered,
                 data_bytes);
}

absl::StatusOr<Model> ReadSafetensors(const std::shared_ptr<const InputFile>& file) {
  ASSIGN_OR_RETURN(const std::string text, ReadHeaderText(*file));
  ASSIGN_OR_RETURN(const nlohmann::json header,
                   Within("its header", ParseJson(text, /*comments=*/false)));
  if (!header.is_object()) return Invalid("it is not a safetensors file");
  Model model;
  std::vector<Extent> extents;
  for (const auto& [name, entry] : header.items()) {
    if (name != kMetadataKey) {
      ASSIGN_OR_RETURN(Extent extent, Within("tensor " + Quote(name), ReadExtent(name, entry)));
      extents.push_back(std::move(extent));
      continue;
    }
    if (!entry.is_object() && !entry.is_null()) return Invalid("its metadata is not an object");
    for (const auto& [key, value] : entry.items()) {
      if (!value.is_string()) return Invalid("its metadata %s is not text", Quote(key));
      model.metadata[key] = value.get<std::string>();
    }
  }
  const int64_t data_start = kLengthBytes + std::ssize(text);
  RETURN_IF_ERROR(CheckCoverage(extents, file->size() - data_start));
  for (Extent& extent : extents) {
    model.tensors[extent.name] = {
        extent.dtype, std::move(extent.shape),
        [file, start = data_start + extent.begin](int64_t offset, MutableBytes out) {
          return file->Read(start + offset, out);
        }};
  }
  return model;
}

}  // namespace

absl::StatusOr<Model> OpenSafetensors(const std::string& path) {
  ASSIGN_OR_RETURN(const auto file, InputFile::Open(path));
  ASSIGN_OR_RETURN(Model model, Within(Quote(path), ReadSafetensors(file)));
  model.files = {path};
  return model;
}

absl::Status SafetensorsWriter::Begin(const HeaderTable& table, std::span<const size_t> rows,
                                      std::map<std::string, std::string> metadata) {
  // Widest elements first, which leaves every tensor aligned.
  std::vector<size_t> order(rows.size());
  std::iota(order.begin(), order.end(), 0);
  std::vector<int64_t> widths;
  widths.reserve(rows.size());
  for (const size_t row : rows)
    widths.push_back(ByteSize(wire::FromProto(table.form(row).dtype()), Shape{8}).value_or(0));
  std::ranges::stable_sort(order, std::greater(), [&](size_t index) { return widths[index]; });
  metadata.try_emplace("format", "pt");  // Some loaders refuse a file without it.
  // As text, since a tree of a hundred thousand tensors takes seconds to build.
  TextWriter text(*file_, kLengthBytes);
  text.Add(absl::StrCat("{", JsonText(kMetadataKey), ":", JsonText(metadata)));
  NameSet names = {kMetadataKey};
  starts_.assign(rows.size(), 0);
  int64_t end = 0;
  for (const size_t index : order) {
    const absl::string_view name = table.name(rows[index]);
    const v1::TensorHeader& form = table.form(rows[index]);
    if (!names.insert(name).second)
      return Invalid("a file cannot hold the tensor %s; rename it", Quote(name));
    ASSIGN_OR_RETURN(const int64_t bytes, wire::ByteSize(table[rows[index]]));
    starts_[index] = std::exchange(end, end + bytes);
    text.Add(absl::StrFormat(R"(,%s:{"dtype":"%s","shape":[%s],"data_offsets":[%d,%d]})",
                             JsonText(std::string(name)), DTypeName(wire::FromProto(form.dtype())),
                             absl::StrJoin(form.shape(), ","), starts_[index], end));
  }
  text.Add("}");
  text.Add(std::string(-text.size() & 7, ' '));
  RETURN_IF_ERROR(text.Flush());
  const uint64_t length = text.size();
  if (length > kMaxSafetensorsHeader) {
    return Invalid(
        "the header would take %d bytes, beyond the %d that safetensors allows; quantize the "
        "model in parts",
        length, kMaxSafetensorsHeader);
  }
  for (int64_t& start : starts_) start += kLengthBytes + text.size();
  return file_->Write(0, std::as_bytes(std::span(&length, 1)));
}

}  // namespace quantd::formats
