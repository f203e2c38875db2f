// One GGUF file, as ggml defines it: typed keys, a list of tensors, and then their bytes.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/io/files.h"
#include "kernels/codecs/block_codec.h"

namespace quantd::formats::gguf {

// Keys stay in their order, and their values as they were stored.
class Keys {
 public:
  struct Key {
    std::string name;
    uint32_t type;
    std::string value;
  };

  const std::vector<Key>& all() const { return keys_; }
  void Add(Key key) { keys_.push_back(std::move(key)); }
  void Erase(absl::string_view name);

  // None if it is missing or of another type. A list of integers gives its first.
  std::optional<int64_t> Integer(absl::string_view name) const;
  std::optional<std::string> Text(absl::string_view name) const;

  void SetU32(const std::string& name, uint32_t value);
  void SetText(const std::string& name, absl::string_view text);
  void SetTexts(const std::string& name, const std::vector<std::string>& texts);

 private:
  const Key* Find(absl::string_view name) const;
  void Set(Key key);

  std::vector<Key> keys_;
};

// One of ggml's types: plain elements, or the blocks of a codec.
struct Type {
  uint32_t id;
  DType dtype;  // U8 for blocks.
  const kernels::BlockCodec* codec = nullptr;

  static std::optional<Type> Of(DType dtype);
  static std::optional<Type> OfCodec(absl::string_view name);

  // That of the stored elements, for a tensor of that shape.
  Shape StoredShape(Shape shape) const;
};

struct TensorInfo {
  std::string name;
  Type type;
  Shape shape;  // Outermost first, as everywhere in quantd. The file has it the other way round.

  int64_t bytes() const;
};

struct StoredTensor : TensorInfo {
  TensorSource data;  // With the stored type and shape.
};

struct Contents {
  Keys keys;
  std::vector<StoredTensor> tensors;
};

absl::StatusOr<bool> IsGguf(const InputFile& file);
// Reads the header, and checks that the file has all that it promises.
absl::StatusOr<Contents> ReadContents(const std::shared_ptr<const InputFile>& file);

struct Layout {
  std::string header;
  std::vector<int64_t> starts;  // Of each tensor, and then the file's end. Gaps hold zeros.
};
// The keys' `general.alignment` must be valid, as ReadContents leaves it.
Layout LayOut(const Keys& keys, const std::vector<TensorInfo>& tensors);

}  // namespace quantd::formats::gguf
