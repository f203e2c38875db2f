#include "client/model/formats/nnue/net.h"

#include <algorithm>

#include "kernels/base/status.h"
#include "kernels/codecs/elements.h"
#include "proto/wire.h"

namespace quantd::formats::nnue {
namespace {

using kernels::ElementBytes;

constexpr uint32_t kOlderVersion = 0x7AF32F16;
constexpr uint32_t kWidthBits = 0xFFFFF;  // Of a transformer's hash, at most.
constexpr absl::string_view kLebMarker = "COMPRESSED_LEB128";
constexpr const char* kSupported = "quantd has the nets of Stockfish 15.1 to 18, and SFNNv16";

// The parts that are stored as one.
using Array = std::vector<Part>;

bool CanBeCompressed(const Array& array) { return array[0].dtype != DType::kI8; }

// Calls `row(offset, bytes, padding)` for each run of a dense part that one stack stores.
template <class Row>
void ForEachRow(const Part& part, int64_t stack, const Row& row) {
  const int64_t rows = part.shape[0] / kStacks;
  if (part.role == "bias") return row(stack * rows * 4, rows * 4, 0);
  const int64_t cols = part.shape[1];
  for (int64_t i = 0; i < rows; ++i) row((stack * rows + i) * cols, cols, (32 - cols % 32) % 32);
}

class NetWriter {
 public:
  std::vector<std::byte> Write(const Net& net) && {
    const Architecture& architecture = *net.architecture;
    Word(architecture.version);
    Word(architecture.TransformerHash(net.l1) ^ architecture.StackHash(net.l1));
    Word(net.description.size());
    Append(wire::AsBytes(net.description));
    Word(architecture.TransformerHash(net.l1));
    for (const Array& array : TransformerArrays(architecture, net.l1)) {
      if (net.compressed && CanBeCompressed(array)) {
        Compressed(array, net);
      } else {
        for (const Part& part : array) Append(net.tensors.at(part.name()).data);
      }
    }
    for (int64_t stack = 0; stack < kStacks; ++stack) {
      Word(architecture.StackHash(net.l1));
      for (const Part& part : DenseParts(architecture, net.l1)) {
        ForEachRow(part, stack, [&](int64_t offset, int64_t bytes, int64_t padding) {
          Append(Bytes(net.tensors.at(part.name()).data).subspan(offset, bytes));
          file_.resize(file_.size() + padding);
        });
      }
    }
    return std::move(file_);
  }

 private:
  void Append(Bytes bytes) { file_.insert(file_.end(), bytes.begin(), bytes.end()); }
  void Word(uint32_t word) { Append(std::as_bytes(std::span(&word, 1))); }

  void Compressed(const Array& array, const Net& net) {
    Append(wire::AsBytes(kLebMarker));
    Word(0);
    const size_t start = file_.size();
    for (const Part& part : array) {
      const Tensor& tensor = net.tensors.at(part.name());
      for (int64_t i = 0, count = ElementCount(tensor.shape); i < count; ++i) {
        int32_t value = ValueAt(tensor, i);
        for (; value < -64 || value > 63; value >>= 7)
          file_.push_back(static_cast<std::byte>(value | 0x80));
        file_.push_back(static_cast<std::byte>(value & 0x7F));
      }
    }
    kernels::StoreBits(file_.size() - start, &file_[start - 4], DType::kI32, 0);
  }

  std::vector<std::byte> file_;
};

class NetReader {
 public:
  explicit NetReader(Bytes file) : rest_(file) {}

  absl::StatusOr<Net> Read() {
    ASSIGN_OR_RETURN(Net net, Header());
    net.compressed = IsCompressed();
    for (const Array& array : TransformerArrays(*net.architecture, net.l1)) {
      if (!CanBeCompressed(array) && net.compressed) RETURN_IF_ERROR(CheckRows(array[0]));
      RETURN_IF_ERROR(CanBeCompressed(array) && IsCompressed() ? Compressed(array, net)
                                                               : Plain(array, net));
    }
    for (int64_t stack = 0; stack < kStacks; ++stack) {
      ASSIGN_OR_RETURN(const uint32_t hash, Word());
      if (hash != net.architecture->StackHash(net.l1))
        return Damaged(absl::StrFormat("stack %d is misplaced", stack));
      for (const Part& part : DenseParts(*net.architecture, net.l1)) {
        RETURN_IF_ERROR(Rows(part, stack, net.tensors[part.name()]));
      }
    }
    if (rest_.empty()) return net;
    return Damaged(absl::StrFormat("%d bytes follow its end", rest_.size()));
  }

 private:
  static absl::Status Damaged(const std::string& how) {
    return Invalid("the net is damaged: %s; download or export it again", how);
  }

  absl::StatusOr<Bytes> Take(size_t size) {
    if (size > rest_.size())
      return Damaged(absl::StrFormat("it ends at least %d bytes early", size - rest_.size()));
    return std::exchange(rest_, rest_.subspan(size)).first(size);
  }

  absl::StatusOr<uint32_t> Word() {
    ASSIGN_OR_RETURN(const Bytes bytes, Take(4));
    return kernels::LoadBits(bytes.data(), DType::kI32, 0);
  }

  absl::StatusOr<Net> Header() {
    ASSIGN_OR_RETURN(const uint32_t version, Word());
    if (version == kOlderVersion)
      return Invalid("it is a net of an older Stockfish (version %08X); %s", version, kSupported);
    ASSIGN_OR_RETURN(const uint32_t network, Word());
    ASSIGN_OR_RETURN(const uint32_t length, Word());
    ASSIGN_OR_RETURN(const Bytes description, Take(length));
    ASSIGN_OR_RETURN(const uint32_t transformer, Word());
    for (const Architecture& each : Architectures()) {
      const int64_t l1 = ((transformer ^ each.feature_hash) & kWidthBits) / 2;
      if (version == each.version && l1 > 0 && transformer == each.TransformerHash(l1) &&
          network == (transformer ^ each.StackHash(l1))) {
        return Net{&each, l1, std::string(wire::AsText(description))};
      }
    }
    return Invalid("it is a net of another architecture (version %08X, hashes %08X and %08X); %s",
                   version, network, transformer, kSupported);
  }

  bool IsCompressed() const {
    return wire::AsText(rest_).substr(0, kLebMarker.size()) == kLebMarker;
  }

  // The hashes do not cover the number of features, but the next array shows where these end.
  absl::Status CheckRows(const Part& part) const {
    const size_t size = wire::AsText(rest_).find(kLebMarker);
    const size_t l1 = part.shape[1];
    if (size == absl::string_view::npos || size % l1 != 0 ||
        std::cmp_equal(size / l1, part.shape[0]))
      return absl::OkStatus();
    return Invalid("its %s has %d rows and not %d, as in a development net between releases; %s",
                   part.name(), size / l1, part.shape[0], kSupported);
  }

  absl::Status Plain(const Array& array, Net& net) {
    for (const Part& part : array) {
      ASSIGN_OR_RETURN(const Bytes data, Take(ElementCount(part.shape) * ElementBytes(part.dtype)));
      net.tensors[part.name()] = {part.dtype, part.shape, {data.begin(), data.end()}};
    }
    return absl::OkStatus();
  }

  absl::Status Compressed(const Array& array, Net& net) {
    rest_ = rest_.subspan(kLebMarker.size());
    ASSIGN_OR_RETURN(const uint32_t length, Word());
    ASSIGN_OR_RETURN(Bytes data, Take(length));
    for (const Part& part : array) {
      if (!Decode(part, data, net.tensors[part.name()]) ||
          (&part == &array.back() && !data.empty()))
        return Damaged(part.name() + " is not valid LEB128");
    }
    return absl::OkStatus();
  }

  // Takes the part's values off the front of `data`.
  static bool Decode(const Part& part, Bytes& data, Tensor& tensor) {
    const int64_t count = ElementCount(part.shape);
    if (count > std::ssize(data)) return false;
    tensor = {part.dtype, part.shape, std::vector<std::byte>(count * ElementBytes(part.dtype))};
    size_t next = 0;
    for (int64_t i = 0; i < count; ++i) {
      int64_t value = 0;
      int64_t byte = 0x80;
      int shift = 0;
      for (; (byte & 0x80) != 0; shift += 7) {
        if (next == data.size() || shift > 28) return false;
        byte = std::to_integer<int64_t>(data[next++]);
        value |= (byte & 0x7F) << shift;
      }
      value -= (byte & 0x40) << (shift - 6);
      kernels::StoreBits(static_cast<uint32_t>(value), tensor.data.data(), part.dtype, i);
      if (ValueAt(tensor, i) != value) return false;
    }
    data = data.subspan(next);
    return true;
  }

  // The padding is left behind: the engine multiplies it by zeros.
  absl::Status Rows(const Part& part, int64_t stack, Tensor& tensor) {
    tensor.dtype = part.dtype;
    tensor.shape = part.shape;
    absl::Status status;
    ForEachRow(part, stack, [&](int64_t /*offset*/, int64_t bytes, int64_t padding) {
      const absl::StatusOr<Bytes> row = Take(bytes + padding);
      status.Update(row.status());
      if (row.ok()) tensor.data.insert(tensor.data.end(), row->begin(), row->begin() + bytes);
    });
    return status;
  }

  Bytes rest_;
};

}  // namespace

int32_t ValueAt(const Tensor& tensor, int64_t index) {
  const uint32_t bits = kernels::LoadBits(tensor.data.data(), tensor.dtype, index);
  if (tensor.dtype == DType::kI8) return static_cast<int8_t>(bits);
  return tensor.dtype == DType::kI16 ? static_cast<int16_t>(bits) : static_cast<int32_t>(bits);
}

bool IsNet(Bytes start) {
  if (start.size() < 4) return false;
  const uint32_t version = kernels::LoadBits(start.data(), DType::kI32, 0);
  return version == kOlderVersion ||
         std::ranges::count(Architectures(), version, &Architecture::version) > 0;
}

absl::StatusOr<Net> ParseNet(Bytes file) { return NetReader(file).Read(); }

std::vector<std::byte> SerializeNet(const Net& net) { return NetWriter().Write(net); }

}  // namespace quantd::formats::nnue
