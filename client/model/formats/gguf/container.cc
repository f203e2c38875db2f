#include "client/model/formats/gguf/container.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <set>

#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/wire.h"

namespace quantd::formats::gguf {
namespace {

constexpr absl::string_view kMagic = "GGUF";
constexpr uint32_t kVersion = 3;  // Version 2 differs only in having no big-endian form.
constexpr const char* kAlignmentKey = "general.alignment";
constexpr int64_t kDefaultAlignment = 32;

constexpr int64_t kMaxAlignment = 1 << 16;
constexpr int64_t kMaxHeaderBytes = int64_t{256} << 20;
constexpr uint64_t kMaxKeys = 1 << 16;
constexpr uint64_t kMaxTensors = 1 << 18;
constexpr uint32_t kMaxAxes = 4;

// The types of keys, and the sizes of those that have one.
enum KeyType : uint8_t {
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kF32,
  kBool,
  kString,
  kArray,
  kU64,
  kI64,
  kF64,
  kKeyTypes
};
constexpr uint64_t kKeyBytes[kKeyTypes] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

constexpr std::pair<uint32_t, DType> kPlainTypes[] = {
    {0, DType::kF32},  {1, DType::kF16},  {24, DType::kI8},  {25, DType::kI16},
    {26, DType::kI32}, {27, DType::kI64}, {28, DType::kF64}, {30, DType::kBF16}};
// Some have no codec here, and are named only in errors.
constexpr std::pair<uint32_t, const char*> kBlockTypes[] = {
    {2, "q4_0"},     {3, "q4_1"},   {6, "q5_0"},    {7, "q5_1"},   {8, "q8_0"},     {10, "q2_k"},
    {11, "q3_k"},    {12, "q4_k"},  {13, "q5_k"},   {14, "q6_k"},  {16, "iq2_xxs"}, {17, "iq2_xs"},
    {18, "iq3_xxs"}, {19, "iq1_s"}, {20, "iq4_nl"}, {21, "iq3_s"}, {22, "iq2_s"},   {23, "iq4_xs"},
    {29, "iq1_m"},   {34, "tq1_0"}, {35, "tq2_0"},  {39, "mxfp4"}, {40, "nvfp4"}};

absl::StatusOr<Type> TypeWithId(uint32_t id) {
  std::string name = absl::StrCat("number ", id);
  for (const auto& [each, dtype] : kPlainTypes) {
    if (each == id) return Type{id, dtype};
  }
  for (const auto& [each, codec] : kBlockTypes) {
    if (each != id) continue;
    if (const std::optional<Type> type = Type::OfCodec(codec)) return *type;
    name = codec;
  }
  return Invalid("quantd cannot read its type, %s; start from the model's F16 or BF16 file", name);
}

template <class T>
T Load(absl::string_view bytes) {
  T value;
  std::memcpy(&value, bytes.data(), sizeof value);
  return value;
}

template <class T>
std::string Stored(T value) {
  return std::string(wire::AsText(std::as_bytes(std::span(&value, 1))));
}

std::string StoredText(absl::string_view text) {
  return absl::StrCat(Stored<uint64_t>(text.size()), text);
}

int64_t Aligned(int64_t offset, int64_t alignment) {
  return (offset + alignment - 1) / alignment * alignment;
}

// The header's length is known only once it has been parsed.
class HeaderReader {
 public:
  explicit HeaderReader(const InputFile& file) : file_(file) {}

  int64_t position() const { return position_; }
  std::string Since(int64_t start) const { return read_.substr(start, position_ - start); }

  // Valid until the next call.
  absl::StatusOr<absl::string_view> Take(uint64_t count, uint64_t bytes_each = 1) {
    if (count > static_cast<uint64_t>(file_.size() - position_) / bytes_each)
      return Invalid("it is cut off within its header, or damaged; download or write it again");
    const int64_t end = position_ + static_cast<int64_t>(count * bytes_each);
    if (end > kMaxHeaderBytes) {
      return Invalid("its header is damaged, or beyond the limit of %s; write it again",
                     ByteString(kMaxHeaderBytes));
    }
    if (const int64_t had = std::ssize(read_); end > had) {
      read_.resize(std::min(file_.size(), end + (1 << 20)));
      RETURN_IF_ERROR(file_.Read(had, wire::AsMutableBytes(read_).subspan(had)));
    }
    const int64_t start = std::exchange(position_, end);
    return absl::string_view(read_).substr(start, end - start);
  }

  template <class T>
  absl::StatusOr<T> Number() {
    ASSIGN_OR_RETURN(const absl::string_view bytes, Take(sizeof(T)));
    return Load<T>(bytes);
  }

  absl::StatusOr<absl::string_view> Text() {
    ASSIGN_OR_RETURN(const uint64_t length, Number<uint64_t>());
    return Take(length);
  }

  absl::Status SkipValue(uint32_t type) {
    uint64_t count = 1;
    if (type == kArray) {
      ASSIGN_OR_RETURN(type, Number<uint32_t>());
      ASSIGN_OR_RETURN(count, Number<uint64_t>());
    }
    if (type >= kKeyTypes || type == kArray)
      return Invalid("it has type %d, which llama.cpp does not read; write the file again", type);
    if (type != kString) return Take(count, kKeyBytes[type]).status();
    for (; count > 0; --count) RETURN_IF_ERROR(Text().status());
    return absl::OkStatus();
  }

 private:
  const InputFile& file_;
  std::string read_;
  int64_t position_ = 0;
};

absl::Status CheckVersion(uint32_t version) {
  if (version == 2 || version == kVersion) return absl::OkStatus();
  if (version != 0 && (version & 0xFFFF) == 0)
    return Invalid("it is big-endian; convert it with gguf-convert-endian");
  return Invalid("it is in version %d of GGUF, and quantd reads 2 and 3; convert the model again",
                 version);
}

absl::StatusOr<Keys> ReadKeys(HeaderReader& reader, uint64_t count) {
  Keys keys;
  std::set<std::string> names;
  for (; count > 0; --count) {
    ASSIGN_OR_RETURN(const absl::string_view text, reader.Text());
    const auto [name, is_new] = names.emplace(text);
    if (!is_new) return Invalid("it has the key %s twice; write it again", Quote(*name));
    ASSIGN_OR_RETURN(const uint32_t type, reader.Number<uint32_t>());
    const int64_t start = reader.position();
    RETURN_IF_ERROR(Within("key " + Quote(*name), reader.SkipValue(type)));
    keys.Add({*name, type, reader.Since(start)});
  }
  const int64_t alignment =
      names.contains(kAlignmentKey) ? keys.Integer(kAlignmentKey).value_or(0) : kDefaultAlignment;
  if (alignment > kMaxAlignment || alignment < 1 ||
      !std::has_single_bit(static_cast<uint64_t>(alignment))) {
    return Invalid("its %s is no power of two up to %d; write it again", kAlignmentKey,
                   kMaxAlignment);
  }
  return keys;
}

absl::StatusOr<TensorInfo> ReadShapeAndType(HeaderReader& reader, const std::string& name) {
  ASSIGN_OR_RETURN(const uint32_t axes, reader.Number<uint32_t>());
  if (axes > kMaxAxes)
    return Invalid("it has %d axes, and GGUF allows %d; write the file again", axes, kMaxAxes);
  Shape shape(axes);
  for (uint32_t axis = axes; axis-- > 0;) {
    ASSIGN_OR_RETURN(shape[axis], reader.Number<int64_t>());
  }
  RETURN_IF_ERROR(ByteSize(DType::kF32, shape).status());
  ASSIGN_OR_RETURN(const uint32_t id, reader.Number<uint32_t>());
  ASSIGN_OR_RETURN(const Type type, TypeWithId(id));
  if (type.codec != nullptr && (shape.empty() || shape.back() % type.codec->values != 0)) {
    return Invalid("its shape, %s, does not fill blocks of %s; write the file again",
                   ShapeString(shape), type.codec->name);
  }
  RETURN_IF_ERROR(ByteSize(type.dtype, type.StoredShape(shape)).status());
  return TensorInfo{name, type, std::move(shape)};
}

}  // namespace

const Keys::Key* Keys::Find(absl::string_view name) const {
  const auto found = std::ranges::find_if(keys_, [&](const Key& key) { return key.name == name; });
  return found != keys_.end() ? &*found : nullptr;
}

void Keys::Erase(absl::string_view name) {
  std::erase_if(keys_, [&](const Key& key) { return key.name == name; });
}

void Keys::Set(Key key) {
  Erase(key.name);
  Add(std::move(key));
}

std::optional<int64_t> Keys::Integer(absl::string_view name) const {
  const Key* key = Find(name);
  if (key == nullptr) return std::nullopt;
  absl::string_view value = key->value;
  const uint32_t type = key->type == kArray ? Load<uint32_t>(value) : key->type;
  if (key->type == kArray) value.remove_prefix(sizeof(uint32_t) + sizeof(uint64_t));
  if (value.empty()) return std::nullopt;
  switch (type) {
    case kU16:
      return Load<uint16_t>(value);
    case kU32:
      return Load<uint32_t>(value);
    case kI32:
      return Load<int32_t>(value);
    case kU64:
    case kI64:
      return Load<int64_t>(value);
    default:
      return std::nullopt;
  }
}

std::optional<std::string> Keys::Text(absl::string_view name) const {
  const Key* key = Find(name);
  if (key == nullptr || key->type != kString) return std::nullopt;
  return key->value.substr(sizeof(uint64_t));
}

void Keys::SetU32(const std::string& name, uint32_t value) { Set({name, kU32, Stored(value)}); }

void Keys::SetText(const std::string& name, absl::string_view text) {
  Set({name, kString, StoredText(text)});
}

void Keys::SetTexts(const std::string& name, const std::vector<std::string>& texts) {
  std::string value = Stored<uint32_t>(kString) + Stored<uint64_t>(texts.size());
  for (const std::string& text : texts) value += StoredText(text);
  Set({name, kArray, std::move(value)});
}

std::optional<Type> Type::Of(DType dtype) {
  for (const auto& [id, each] : kPlainTypes) {
    if (each == dtype) return Type{id, dtype};
  }
  return std::nullopt;
}

std::optional<Type> Type::OfCodec(absl::string_view name) {
  for (const auto& [id, each] : kBlockTypes) {
    for (const kernels::BlockCodec& codec : kernels::BlockCodecs()) {
      if (name == each && name == codec.name) return Type{id, DType::kU8, &codec};
    }
  }
  return std::nullopt;
}

Shape Type::StoredShape(Shape shape) const {
  if (codec != nullptr) shape.back() = shape.back() / codec->values * codec->bytes;
  return shape;
}

int64_t TensorInfo::bytes() const { return ByteSize(type.dtype, type.StoredShape(shape)).value(); }

absl::StatusOr<bool> IsGguf(const InputFile& file) {
  std::string start(std::min<int64_t>(file.size(), kMagic.size()), '\0');
  RETURN_IF_ERROR(file.Read(0, wire::AsMutableBytes(start)));
  return start == kMagic;
}

absl::StatusOr<Contents> ReadContents(const std::shared_ptr<const InputFile>& file) {
  ASSIGN_OR_RETURN(const bool is_gguf, IsGguf(*file));
  if (!is_gguf) return Invalid("it is not a GGUF file; download or write it again");
  HeaderReader reader(*file);
  RETURN_IF_ERROR(reader.Take(kMagic.size()).status());
  ASSIGN_OR_RETURN(const uint32_t version, reader.Number<uint32_t>());
  RETURN_IF_ERROR(CheckVersion(version));
  ASSIGN_OR_RETURN(const uint64_t tensors, reader.Number<uint64_t>());
  ASSIGN_OR_RETURN(const uint64_t keys, reader.Number<uint64_t>());
  if (tensors > kMaxTensors || keys > kMaxKeys) {
    return Invalid("it has %d tensors and %d keys, and the limits are %d and %d; write it again",
                   tensors, keys, kMaxTensors, kMaxKeys);
  }
  Contents contents;
  ASSIGN_OR_RETURN(contents.keys, ReadKeys(reader, keys));
  const int64_t alignment = contents.keys.Integer(kAlignmentKey).value_or(kDefaultAlignment);

  std::vector<int64_t> offsets;
  int64_t end = 0;
  while (contents.tensors.size() < tensors) {
    ASSIGN_OR_RETURN(const absl::string_view text, reader.Text());
    const std::string name(text), label = "tensor " + Quote(name);
    ASSIGN_OR_RETURN(TensorInfo info, Within(label, ReadShapeAndType(reader, name)));
    ASSIGN_OR_RETURN(const int64_t offset, reader.Number<int64_t>());
    if (offset != Aligned(end, alignment)) {
      return Invalid(
          "%s starts at byte %d of the data, but the one before ends at %d; write the "
          "file again",
          label, offset, end);
    }
    end = offsets.emplace_back(offset) + info.bytes();
    contents.tensors.push_back({std::move(info), {}});
    if (end > file->size()) break;
  }
  const int64_t data_start = Aligned(reader.position(), alignment);
  if (end > 0 && data_start + end > file->size()) {
    return Invalid(
        "it is cut off: it has %d bytes, and its tensors need more; download or write it again",
        file->size());
  }
  for (size_t i = 0; i < offsets.size(); ++i) {
    StoredTensor& tensor = contents.tensors[i];
    tensor.data = {tensor.type.dtype, tensor.type.StoredShape(tensor.shape),
                   [file, start = data_start + offsets[i]](int64_t offset, MutableBytes out) {
                     return file->Read(start + offset, out);
                   }};
  }
  return contents;
}

Layout LayOut(const Keys& keys, const std::vector<TensorInfo>& tensors) {
  const int64_t alignment = keys.Integer(kAlignmentKey).value_or(kDefaultAlignment);
  std::string header = absl::StrCat(kMagic, Stored(kVersion), Stored<uint64_t>(tensors.size()),
                                    Stored<uint64_t>(keys.all().size()));
  for (const Keys::Key& key : keys.all())
    absl::StrAppend(&header, StoredText(key.name), Stored(key.type), key.value);
  std::vector<int64_t> starts = {0};
  for (const TensorInfo& tensor : tensors) {
    absl::StrAppend(&header, StoredText(tensor.name),
                    Stored(static_cast<uint32_t>(tensor.shape.size())));
    for (size_t axis = tensor.shape.size(); axis-- > 0;) header += Stored(tensor.shape[axis]);
    absl::StrAppend(&header, Stored(tensor.type.id), Stored(starts.back()));
    starts.push_back(Aligned(starts.back() + tensor.bytes(), alignment));
  }
  header.resize(Aligned(std::ssize(header), alignment));
  for (int64_t& start : starts) start += std::ssize(header);
  return {std::move(header), std::move(starts)};
}

}  // namespace quantd::formats::gguf
