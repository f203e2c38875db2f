#include "client/model/formats/nnue/nnue.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/io/files.h"
#include "client/model/formats/nnue/accumulators.h"
#include "client/model/formats/nnue/compensation.h"
#include "client/model/formats/nnue/sample.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/wire.h"

namespace quantd {
namespace formats {
namespace {

// With C's escapes, since metadata is text and a description may hold any bytes.
constexpr const char* kDescriptionKey = "quantd.nnue.description";
constexpr const char* kEngineKey = "quantd.nnue.engine";
// Keeps the length of a compressed array within its 32 bits.
constexpr int64_t kMaxL1 = 32768;
constexpr int64_t kMaxNetBytes = int64_t{3} << 30;  // It is read whole.

using nnue::Engine;

bool IsNamed(const Engine& engine, const std::string& name) {
  return absl::EqualsIgnoreCase(name, engine.name) || name == absl::StrCat(engine.name, ".0");
}

// Those that load nets of that architecture, or with null, all.
std::string EngineNames(const nnue::Architecture* architecture) {
  std::vector<std::string> names;
  for (const Engine& engine : nnue::Engines()) {
    if (architecture != nullptr && architecture != &engine.architecture) continue;
    if (names.empty() || names.back() != engine.name) names.emplace_back(engine.name);
  }
  return absl::StrJoin(names, ", ");
}

absl::Status CheckEngineName(const std::string& name) {
  if (std::ranges::any_of(nnue::Engines(), [&](const Engine& each) { return IsNamed(each, name); }))
    return absl::OkStatus();
  return Invalid("quantd writes no nets for the engine %s; choose one of Stockfish %s", Quote(name),
                 EngineNames(nullptr));
}

// Of its rows, the one for that width, or else its big net's.
absl::StatusOr<const Engine*> EngineNamed(const std::string& name, const nnue::Net& net) {
  RETURN_IF_ERROR(CheckEngineName(name));
  const Engine* found = nullptr;
  for (const Engine& engine : nnue::Engines()) {
    if (!IsNamed(engine, name) || &engine.architecture != net.architecture) continue;
    if (found == nullptr || engine.l1 == net.l1) found = &engine;
  }
  if (found != nullptr) return found;
  return Invalid("Stockfish %s loads no net with %s; choose the engine %s", name,
                 net.architecture->name, EngineNames(net.architecture));
}

// The newest whose big net is of that architecture, and if there is one, of that layout too.
const Engine& NewestEngine(const nnue::Net& net, bool is_read) {
  const auto rank = [&](const Engine& engine) {
    const bool is_alike = is_read && engine.compressed == net.compressed;
    return std::tuple(&engine.architecture == net.architecture, !engine.is_small_net, is_alike,
                      is_alike && engine.l1 == net.l1, &engine);
  };
  return *std::ranges::max_element(nnue::Engines(), {}, rank);
}

class NnueSink final : public ModelSink {
 public:
  NnueSink(std::unique_ptr<OutputFile> file, NnueOptions options)
      : file_(std::move(file)), options_(std::move(options)) {}

  absl::Status Arrange(Model& model) override {
    if (!options_.sample) return absl::OkStatus();
    for (const auto& [name, tensor] : model.tensors) {
      if (name.starts_with("layer_stacks.")) dense_floats_.tensors[name] = tensor;
    }
    return absl::OkStatus();
  }

  absl::Status Adapt(const Model& /*model*/, v1::Recipe& recipe,
                     std::vector<v1::Unit>& /*units*/) override {
    if (std::ranges::all_of(recipe.rules(), [](const v1::Rule& rule) {
          return rule.method().has_nnue() || rule.method().has_keep();
        })) {
      return absl::OkStatus();
    }
    return Invalid("a net holds only the method nnue; use the recipe nnue, or another format");
  }

  absl::StatusOr<std::vector<std::string>> Check(const Manifest& manifest) override {
    std::map<std::string, const v1::TensorHeader*> left;
    for (const v1::TensorHeader& header : manifest.tensors)
      left[wire::TensorName(header)] = &header;
    const auto bias = left.find("input.bias");
    net_.l1 = bias == left.end() ? 1 : ElementCount(wire::ToShape(bias->second->shape()));
    if (net_.l1 > kMaxL1) return Invalid("L1 is %d, but a net holds %d at most", net_.l1, kMaxL1);
    net_.architecture =
        &nnue::ArchitectureWith([&](const std::string& name) { return left.contains(name); });
    RETURN_IF_ERROR(ReadSettings(manifest.metadata));

    std::vector<std::string> warnings;
    for (const nnue::Part& part : nnue::Parts(*net_.architecture, net_.l1)) {
      const auto given = left.extract(part.name());
      const auto encoding =
          std::ranges::find(manifest.encodings, part.name(),
                            [](const auto& each) { return wire::TensorName(each.tensor()); });
      if (given.empty() || encoding == manifest.encodings.end() ||
          wire::FromProto(given.mapped()->dtype()) != part.dtype ||
          wire::ToShape(given.mapped()->shape()) != part.shape) {
        return Invalid(
            "a net needs the tensor %s as %s %s; give a checkpoint of Stockfish's trainer, and the "
            "recipe nnue",
            Quote(part.name()), DTypeName(part.dtype), ShapeString(part.shape));
      }
      if (encoding->fixed_point_scale() == part.scale) continue;
      if (options_.sample) {
        return Invalid(
            "%s has the scale %g, but a sample needs the engine's %g; use the recipe nnue",
            part.name(), encoding->fixed_point_scale(), part.scale);
      }
      warnings.push_back(absl::StrFormat("%s has the scale %g, but Stockfish assumes %g",
                                         part.name(), encoding->fixed_point_scale(), part.scale));
    }
    if (!left.empty()) {
      warnings.push_back(absl::StrFormat("%d tensors, such as %s, have no place in a net",
                                         left.size(), Quote(left.begin()->first)));
    }
    if (net_.l1 != engine_->l1) warnings.push_back(WidthWarning());
    if (options_.sample) RETURN_IF_ERROR(nnue::Sample::Check(*options_.sample, net_.l1));
    return warnings;
  }

  absl::Status Begin(const Manifest& manifest) override {
    RETURN_IF_ERROR(CheckDistinct(file_->path(), manifest.sources));
    RETURN_IF_ERROR(Check(manifest).status());
    if (options_.sample) {
      RETURN_IF_ERROR(CheckDistinct(file_->path(), {*options_.sample}));
      if (dense_floats_.tensors.empty())
        return Invalid("a sample is for quantizing a float model; leave it out");
      ASSIGN_OR_RETURN(compensation_,
                       nnue::Compensation::Fit(*engine_, net_.l1, dense_floats_, *options_.sample));
    }
    net_.tensors.clear();
    return tensors_.Begin(manifest);
  }

  absl::Status Write(size_t tensor, int64_t offset, Bytes data) override {
    return tensors_.Write(tensor, offset, data);
  }

  void Describe(v1::Report& report) override {
    if (compensation_) compensation_->Apply(Whole(), report);
    const nnue::Interval range = nnue::AccumulatorRange(Whole());
    v1::NnueNet& figures = *report.mutable_nnue();
    figures.set_engine(engine_->name);
    figures.set_l1(net_.l1);
    figures.set_accumulator_min(range.min);
    figures.set_accumulator_max(range.max);
    figures.set_accumulator_limit(engine_->accumulator_limit);
    if (std::max(-range.min - 1, range.max) <= engine_->accumulator_limit) return;
    report.add_warnings(absl::StrFormat(
        "accumulators may run from %d to %d, beyond the %d that Stockfish %s holds; the bound "
        "includes positions that no game reaches",
        range.min, range.max, engine_->accumulator_limit, engine_->name));
  }

  absl::Status Commit() override {
    RETURN_IF_ERROR(file_->Write(0, nnue::SerializeNet(Whole())));
    return file_->Commit();
  }

 private:
  absl::Status ReadSettings(const std::map<std::string, std::string>& metadata) {
    const auto stored = [&](const char* key, const char* fallback) {
      return metadata.contains(key) ? metadata.at(key) : fallback;
    };
    const std::string usual = stored(kEngineKey, NewestEngine(net_, /*is_read=*/false).name);
    ASSIGN_OR_RETURN(engine_, EngineNamed(options_.engine.value_or(usual), net_));
    net_.compressed = engine_->compressed;
    if (options_.description) {
      net_.description = *options_.description;
    } else if (!absl::CUnescape(stored(kDescriptionKey, "Quantized by quantd"),
                                &net_.description)) {
      return Invalid("the metadata %s has a broken escape; give a description", kDescriptionKey);
    }
    return absl::OkStatus();
  }

  std::string WidthWarning() const {
    const auto fit = std::ranges::find_if(nnue::Engines(), [&](const Engine& engine) {
      return &engine.architecture == net_.architecture && engine.l1 == net_.l1;
    });
    return absl::StrFormat(
        "Stockfish %s has an L1 of %d, and loads this net of %d only if it is rebuilt for that%s",
        engine_->name, engine_->l1, net_.l1,
        fit == nnue::Engines().end() ? ""
                                     : absl::StrCat("; the engine ", fit->name, " fits as it is"));
  }

  // Once every tensor has been written.
  nnue::Net& Whole() {
    if (net_.tensors.empty()) net_.tensors = std::move(tensors_.tensors());
    return net_;
  }

  const std::unique_ptr<OutputFile> file_;
  const NnueOptions options_;
  const Engine* engine_ = nullptr;
  Model dense_floats_;  // These two only with a sample.
  std::optional<nnue::Compensation> compensation_;
  MemorySink tensors_;
  nnue::Net net_;
};

}  // namespace

absl::StatusOr<std::optional<Model>> OpenNnue(const std::string& path) {
  ASSIGN_OR_RETURN(const auto file, InputFile::Open(path));
  std::vector<std::byte> bytes(std::min<int64_t>(file->size(), 4));
  RETURN_IF_ERROR(file->Read(0, bytes));
  if (!nnue::IsNet(bytes)) return std::nullopt;
  if (file->size() > kMaxNetBytes) {
    return Invalid("%s starts as a net, but is larger than %s; check that it is the right file",
                   Quote(path), ByteString(kMaxNetBytes));
  }
  bytes.resize(file->size());
  RETURN_IF_ERROR(file->Read(0, bytes));
  ASSIGN_OR_RETURN(nnue::Net parsed, Within(Quote(path), nnue::ParseNet(bytes)));
  const auto net = std::make_shared<const nnue::Net>(std::move(parsed));
  Model model{.metadata = {{kDescriptionKey, absl::CEscape(net->description)},
                           {kEngineKey, NewestEngine(*net, /*is_read=*/true).name}},
              .files = {path}};
  for (const nnue::Part& part : nnue::Parts(*net->architecture, net->l1)) {
    const TensorSource source = TensorSource::Of(net->tensors.at(part.name()).view());
    model.tensors[part.name()] = {
        part.dtype, part.shape,
        [net, read = source.read](int64_t offset, MutableBytes out) { return read(offset, out); }};
    v1::Encoding& encoding = model.encodings.emplace_back();
    *encoding.mutable_tensor() = wire::MakeHeader(part.layer, part.role, DType::kF32, part.shape);
    encoding.set_codes_role(part.role);
    encoding.set_fixed_point_scale(part.scale);
  }
  return model;
}

}  // namespace formats

absl::StatusOr<std::unique_ptr<ModelSink>> NewNnueSink(const std::string& path,
                                                       const NnueOptions& options) {
  if (options.engine) RETURN_IF_ERROR(formats::CheckEngineName(*options.engine));
  ASSIGN_OR_RETURN(auto file, formats::OutputFile::Create(path));
  return std::make_unique<formats::NnueSink>(std::move(file), options);
}

}  // namespace quantd
