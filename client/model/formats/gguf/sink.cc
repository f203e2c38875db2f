// Writes a GGUF file with the keys of the one that the model was read from, and its own tensors.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "client/model/formats/gguf/mixes.h"
#include "client/model/formats/gguf/source.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/wire.h"

namespace quantd {
namespace formats::gguf {
namespace {

constexpr const char* kOutput = "a GGUF output";
constexpr uint32_t kQuantizationVersion = 2;

// How the manifest's tensors go into the file.
struct Arrangement {
  std::vector<TensorInfo> tensors;
  struct Place {
    size_t tensor;
    int64_t offset;
  };
  // For each of the manifest's. None for smoothing's factors, which are ones, as they were folded.
  std::vector<std::optional<Place>> places;
};

// Of a manifest's tensor, under the name of the one that it stands for.
struct Piece {
  size_t index;
  std::optional<Type> type;
};

absl::StatusOr<std::map<std::string, Piece>> PiecesOf(const ModelSink::Manifest& manifest) {
  std::map<std::string, Piece> pieces;
  for (size_t i = 0; i < manifest.tensors.size(); ++i) {
    const v1::TensorHeader& header = manifest.tensors[i];
    pieces[wire::TensorName(header)] = {i, Type::Of(wire::FromProto(header.dtype()))};
  }
  for (const v1::Encoding& encoding : manifest.encodings) {
    const std::string& layer = encoding.tensor().layer();
    const std::optional<Type> type = Type::OfCodec(encoding.per_block().codec());
    if (!type || encoding.has_activations()) {
      return Invalid(
          "%s: a GGUF file holds only block codecs, with no activations; use a preset such as "
          "q4_k_m or q8_0",
          LayerLabel(layer));
    }
    auto blocks = pieces.extract(absl::StrCat(layer, ".", encoding.codes_role()));
    if (blocks.empty()) return Invalid("%s has an encoding but no blocks", LayerLabel(layer));
    pieces[wire::TensorName(encoding.tensor())] = {blocks.mapped().index, type};
    if (!encoding.input_scale_role().empty())
      pieces.erase(absl::StrCat(layer, ".", encoding.input_scale_role()));
  }
  return pieces;
}

absl::StatusOr<Arrangement> Arranged(const Source& source, const ModelSink::Manifest& manifest) {
  ASSIGN_OR_RETURN(auto pieces, PiecesOf(manifest));
  Arrangement result;
  result.places.resize(manifest.tensors.size());
  for (const StoredTensor& original : source.tensors) {
    const std::vector<std::string> names = NamesOf(original);
    TensorInfo tensor = original;
    int64_t bytes = 0;
    for (const std::string& name : names) {
      const auto piece = pieces.extract(name);
      const std::optional<Type> type = piece.empty() ? std::nullopt : piece.mapped().type;
      if (!type)
        return Invalid("the tensor %s is missing, or of no type of GGUF; keep it", Quote(name));
      if (bytes > 0 && type->id != tensor.type.id) {
        return Invalid("the matrices of %s would differ in type; give them all one rule",
                       Quote(tensor.name));
      }
      tensor.type = *type;
      result.places[piece.mapped().index] = {result.tensors.size(), bytes};
      bytes += wire::ByteSize(manifest.tensors[piece.mapped().index]).value_or(0);
    }
    if (bytes != tensor.bytes())
      return Invalid("the tensor %s has changed its shape; keep that", Quote(tensor.name));
    result.tensors.push_back(std::move(tensor));
  }
  if (pieces.empty()) return result;
  return Invalid("the tensor %s is not in the model's GGUF file; leave it out",
                 Quote(pieces.begin()->first));
}

// The type that has the most elements.
Type UsualType(const std::vector<TensorInfo>& tensors) {
  std::map<uint32_t, double> elements;
  Type usual{0, DType::kF32};
  for (const TensorInfo& tensor : tensors) {
    elements[tensor.type.id] += static_cast<double>(ElementCount(tensor.shape));
    if (elements[tensor.type.id] > elements[usual.id]) usual = tensor.type;
  }
  return usual;
}

class GgufSink final : public ModelSink {
 public:
  explicit GgufSink(std::unique_ptr<OutputFile> file) : file_(std::move(file)) {}

  absl::Status Adapt(const Model& /*model*/, v1::Recipe& recipe,
                     std::vector<v1::Unit>& /*units*/) override {
    for (v1::Rule& rule : *recipe.mutable_rules()) {
      if (!rule.gguf_mix().empty()) mix_ = rule.gguf_mix();
      for (v1::Transform& transform : *rule.mutable_transforms()) {
        if (transform.has_smooth()) transform.mutable_smooth()->set_only_folded(true);
        if (transform.has_awq()) transform.mutable_awq()->set_only_folded(true);
      }
    }
    return absl::OkStatus();
  }

  absl::Status Select(Model& model, Selection& selection) override {
    ASSIGN_OR_RETURN(const Source source, SourceOf(model.files, kOutput));
    for (const StoredTensor& tensor : source.tensors) {
      std::vector<std::string> stack;
      for (const std::string& name : NamesOf(tensor))
        stack.push_back(wire::HeaderNamed(name, DType::kF32, {}).layer());
      if (stack.size() > 1) selection.fused.push_back(std::move(stack));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<std::string>> Check(const Manifest& manifest) override {
    ASSIGN_OR_RETURN(const Source source, SourceOf(manifest.sources, kOutput));
    RETURN_IF_ERROR(Arranged(source, manifest).status());
    return std::vector<std::string>();
  }

  std::optional<Destination> destination() const override { return Destination{file_->path()}; }
  void StageIn(const std::string& folder) override { staging_ = folder; }

  absl::Status Begin(const Manifest& manifest) override {
    const std::string path = file_->path();
    RETURN_IF_ERROR(CheckDistinct(path, manifest.sources));
    ASSIGN_OR_RETURN(Source source, SourceOf(manifest.sources, kOutput));
    ASSIGN_OR_RETURN(arrangement_, Arranged(source, manifest));
    source.keys.SetU32("general.quantization_version", kQuantizationVersion);
    source.keys.SetU32("general.file_type", FileType(mix_, UsualType(arrangement_.tensors)));
    const Layout layout = LayOut(source.keys, arrangement_.tensors);
    starts_ = layout.starts;
    RETURN_IF_ERROR(CheckRoom(path, starts_.back() - BytesOnDisk(staging_)));
    if (!staging_.empty()) {
      ASSIGN_OR_RETURN(file_, OutputFile::Staged(path, staging_ + "/model.gguf"));
    }
    RETURN_IF_ERROR(file_->Write(0, wire::AsBytes(layout.header)));
    if (arrangement_.tensors.empty()) return absl::OkStatus();
    // Gaps read as zeros by themselves, but the last would be missing.
    const int64_t end = starts_.end()[-2] + arrangement_.tensors.back().bytes();
    return file_->Write(end, std::vector<std::byte>(starts_.back() - end));
  }

  absl::Status Write(size_t tensor, int64_t offset, Bytes data) override {
    const std::optional<Arrangement::Place>& place = arrangement_.places[tensor];
    if (!place) return absl::OkStatus();
    return file_->Write(starts_[place->tensor] + place->offset + offset, data);
  }

  absl::Status Commit() override { return file_->Commit(); }

 private:
  std::unique_ptr<OutputFile> file_;
  std::string staging_;
  std::string mix_;
  Arrangement arrangement_;
  std::vector<int64_t> starts_;
};

}  // namespace
}  // namespace formats::gguf

absl::StatusOr<std::unique_ptr<ModelSink>> NewGgufSink(const std::string& path) {
  ASSIGN_OR_RETURN(auto file, formats::OutputFile::Create(path));
  return std::make_unique<formats::gguf::GgufSink>(std::move(file));
}

}  // namespace quantd
