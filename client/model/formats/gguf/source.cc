#include "client/model/formats/gguf/source.h"

#include <re2/re2.h>

#include <algorithm>
#include <iterator>
#include <set>

#include "absl/strings/str_cat.h"
#include "client/model/formats/computed_tensor.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/scheme.h"
#include "proto/wire.h"

namespace quantd::formats::gguf {
namespace {

constexpr const char* kPartKey = "split.no";
constexpr const char* kPartsKey = "split.count";
constexpr const char* kTensorsKey = "split.tensors.count";
constexpr absl::string_view kWeight = ".weight";
constexpr int64_t kMaxMatrices = 1 << 20;

absl::StatusOr<Contents> ReadFile(const std::string& path) {
  ASSIGN_OR_RETURN(const auto file, InputFile::Open(path));
  return Within(Quote(path), ReadContents(file));
}

absl::StatusOr<Source> ReadParts(const std::string& path, int64_t parts) {
  std::string stem;
  if (!RE2::FullMatch(path, RE2(R"((?s)(.*)-\d{5}-of-\d{5}\.gguf)", RE2::Latin1), &stem)) {
    return Invalid(
        "%s is one of %d parts; give them their names again, such as NAME-00001-of-%05d.gguf",
        Quote(path), parts, parts);
  }
  Source source;
  for (int64_t number = 0; number < parts; ++number) {
    const std::string& name =
        source.files.emplace_back(absl::StrFormat("%s-%05d-of-%05d.gguf", stem, number + 1, parts));
    absl::StatusOr<Contents> part = ReadFile(name);
    if (absl::IsNotFound(part.status()))
      return Error(absl::StatusCode::kNotFound, "the part %s is missing; download it", Quote(name));
    RETURN_IF_ERROR(part.status());
    if (number == 0) source.keys = part->keys;
    if (part->keys.Integer(kPartKey) != number || part->keys.Integer(kPartsKey) != parts ||
        part->keys.Integer(kTensorsKey) != source.keys.Integer(kTensorsKey)) {
      return Invalid("%s is not part %d of this model's %d; download the parts again", Quote(name),
                     number + 1, parts);
    }
    std::ranges::move(part->tensors, std::back_inserter(source.tensors));
  }
  const int64_t promised = source.keys.Integer(kTensorsKey).value_or(0);
  if (promised == std::ssize(source.tensors)) return source;
  return Invalid("the parts of %s have %d tensors, and should have %d; download them again",
                 Quote(path), source.tensors.size(), promised);
}

// 0 unless it is a stack of matrices that a codec could take.
int64_t MatricesIn(const TensorInfo& tensor) {
  const Shape& shape = tensor.shape;
  if (shape.size() < 3 || ElementCount(shape) == 0 || shape.back() % 32 != 0) return 0;
  const bool is_weight = tensor.name.ends_with(std::string(kWeight));
  return is_weight ? ElementCount(std::span(shape).first(shape.size() - 2)) : 0;
}

absl::Status AddTensor(const StoredTensor& tensor, Model& model) {
  const std::vector<std::string> names = NamesOf(tensor);
  Shape shape = tensor.shape;
  if (MatricesIn(tensor) > 0) shape.erase(shape.begin(), shape.end() - 2);
  const Shape stored = tensor.type.StoredShape(shape);
  for (int64_t i = 0; i < std::ssize(names); ++i) {
    std::string name = names[i];
    if (const kernels::BlockCodec* codec = tensor.type.codec) {
      v1::Encoding& encoding = model.encodings.emplace_back();
      *encoding.mutable_tensor() = wire::HeaderNamed(name, DType::kF32, shape);
      if (encoding.tensor().role() != "weight" || shape.size() != 2) {
        return Invalid("tensor %s is quantized, but is no matrix of weights; use the F16 file",
                       Quote(tensor.name));
      }
      v1::PerBlock options;
      options.set_codec(codec->name);
      ASSIGN_OR_RETURN(const Scheme scheme, Scheme::Of(options));
      ASSIGN_OR_RETURN(const kernels::Blocking blocking, scheme.BlockingOf(shape, 1));
      scheme.Describe(blocking, encoding);
      name = absl::StrCat(encoding.tensor().layer(), ".", encoding.codes_role());
    }
    if (!model.tensors.try_emplace(name, PartOf(tensor.data, i * ElementCount(stored), stored))
             .second)
      return Invalid("two of its tensors are named %s; rename one", Quote(name));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Source> ReadSource(const std::string& path) {
  ASSIGN_OR_RETURN(Contents contents, ReadFile(path));
  const int64_t parts = contents.keys.Integer(kPartsKey).value_or(1);
  Source source{std::move(contents), {path}};
  if (parts > 1) {
    ASSIGN_OR_RETURN(source, ReadParts(path, parts));
  }
  for (const char* key : {kPartKey, kPartsKey, kTensorsKey}) source.keys.Erase(key);
  int64_t matrices = 0;
  std::set<std::string> names;
  for (const StoredTensor& tensor : source.tensors) {
    if (!names.insert(tensor.name).second)
      return Invalid("%s has the tensor %s twice; write it again", Quote(path), Quote(tensor.name));
    matrices += MatricesIn(tensor);
    if (matrices <= kMaxMatrices) continue;
    return Invalid("%s stacks more matrices than the limit of %d; check that it is a model",
                   Quote(path), kMaxMatrices);
  }
  return source;
}

absl::StatusOr<Source> SourceOf(const std::vector<std::string>& files, absl::string_view what) {
  if (!files.empty()) {
    ASSIGN_OR_RETURN(const auto file, InputFile::Open(files[0]));
    ASSIGN_OR_RETURN(const bool is_gguf, IsGguf(*file));
    if (is_gguf) return ReadSource(files[0]);
  }
  return Invalid(
      "%s is for a model in a GGUF file; make one in F16 or BF16 with llama.cpp's "
      "convert_hf_to_gguf.py, and give that",
      what);
}

std::string LayerInStack(const std::string& stack, int64_t number) {
  return absl::StrCat(stack, ".", number);
}

std::vector<std::string> NamesOf(const TensorInfo& tensor) {
  const int64_t matrices = MatricesIn(tensor);
  if (matrices == 0) return {tensor.name};
  const std::string stack = tensor.name.substr(0, tensor.name.size() - kWeight.size());
  std::vector<std::string> names(matrices);
  for (int64_t i = 0; i < matrices; ++i) names[i] = absl::StrCat(LayerInStack(stack, i), kWeight);
  return names;
}

absl::StatusOr<std::optional<Model>> Open(const std::string& path) {
  ASSIGN_OR_RETURN(const auto file, InputFile::Open(path));
  ASSIGN_OR_RETURN(const bool is_gguf, IsGguf(*file));
  if (!is_gguf) return std::nullopt;
  ASSIGN_OR_RETURN(const Source source, ReadSource(path));
  if (source.keys.Text("general.type") == "imatrix")
    return Invalid("%s is an importance matrix; give it as --imatrix, beside a model", Quote(path));
  Model model{.files = source.files, .is_decoded = true};
  if (const auto architecture = source.keys.Text(kArchitectureKey))
    model.metadata[kArchitectureKey] = Printable(*architecture);
  for (const StoredTensor& tensor : source.tensors)
    RETURN_IF_ERROR(Within(Quote(path), AddTensor(tensor, model)));
  return model;
}

}  // namespace quantd::formats::gguf
