// The parsers of files and text.
#include <fuzzer/FuzzedDataProvider.h>

#include <algorithm>
#include <filesystem>

#include "client/model/formats/compressed_tensors/assets.h"
#include "client/model/formats/compressed_tensors/quantized_source.h"
#include "client/model/formats/gguf/imatrix.h"
#include "client/model/formats/gguf/mixes.h"
#include "client/model/formats/gguf/source.h"
#include "client/model/formats/nnue/net.h"
#include "client/model/plan/calls.h"
#include "kernels/base/text.h"
#include "proto/transport/security.h"
#include "proto/units.h"
#include "proto/wire.h"
#include "quantd/recipe.h"
#include "server/flags.h"
#include "server/tokens.h"
#include "tests/fuzz/fuzz.h"

namespace quantd::fuzz {
namespace {

void ListCalls(const v1::Recipe& recipe, const std::vector<v1::Unit>& units) {
  Model model;
  for (const std::string name : {"a", "b", "c", "lm_head"})
    model.tensors[name + ".weight"] = {DType::kF32, {4, 4}, nullptr};
  const client::Layers layers = client::LayersOf(model).value();
  const absl::StatusOr<Selection> selection = client::Match(recipe, layers);
  if (!Accepted(selection)) return;
  const absl::StatusOr<client::Calls> calls = client::Calls::Of(*selection, layers, units);
  if (!Accepted(calls)) return;
  for (size_t i = 0; i < calls->size(); ++i)
    Require(!(*calls)[i].tensors().empty(), "a call declares its layers' tensors");
}

std::string SafetensorsFile(absl::string_view header, absl::string_view data) {
  const uint64_t length = header.size();
  return std::string(wire::AsText(std::as_bytes(std::span(&length, 1))))
      .append(header.data(), header.size())
      .append(data.data(), data.size());
}

void OpenAndRead(const std::string& path) {
  const absl::StatusOr<Model> model = OpenModel(path);
  if (!Accepted(model)) return;
  Accepted(client::LayersOf(*model));
  for (const auto& [name, tensor] : model->tensors) {
    std::vector<std::byte> data(ByteSize(tensor.dtype, tensor.shape).value());
    Require(tensor.read(0, data).ok(), "a tensor of a model that opened can be read");
  }
  for (const std::string& file : model->files)
    Require(std::filesystem::canonical(file).string().starts_with(Scratch("")), file);
  Model restored = *model;
  if (!Accepted(formats::RestoreFloats(restored))) return;
  for (const auto& [name, tensor] : restored.tensors) {
    std::vector<std::byte> data(ByteSize(tensor.dtype, tensor.shape).value());
    Accepted(tensor.read(0, data));
  }
}

std::string SmallestNet(bool compressed) {
  formats::nnue::Net net{.l1 = 2, .description = "net", .compressed = compressed};
  for (const formats::nnue::Part& part : formats::nnue::Parts(*net.architecture, net.l1)) {
    net.tensors[part.name()] = {part.dtype, part.shape,
                                std::vector<std::byte>(ByteSize(part.dtype, part.shape).value())};
  }
  return std::string(wire::AsText(formats::nnue::SerializeNet(net)));
}

}  // namespace

void FuzzRecipe(const std::string& input) {
  const absl::StatusOr<v1::Recipe> recipe = LoadRecipe(WriteScratch("recipe.json", input));
  if (!Accepted(recipe)) return;
  const std::string json = ToJson(*recipe);
  const absl::StatusOr<v1::Recipe> again = ParseRecipe(json);
  Require(again.ok() && ToJson(*again) == json, "a recipe that is written reads back: " + json);
  ListCalls(*recipe, {});
}

void FuzzUnits(const std::string& input) {
  const absl::StatusOr<std::vector<v1::Unit>> units = LoadUnits(WriteScratch("units.json", input));
  if (!Accepted(units) || !Accepted(wire::CheckUnits(*units))) return;
  ListCalls(LoadRecipe("smoothquant").value(), *units);
}

// The input is a file, or its header and data on two lines, since no mutation would keep
// the length before them right.
void FuzzSafetensors(const std::string& input) {
  const size_t line = input.find('\n');
  OpenAndRead(WriteScratch("a.safetensors",
                           input.starts_with('{') && line != std::string::npos
                               ? SafetensorsFile(input.substr(0, line), input.substr(line + 1))
                               : input));
}

// The input is tried as a model, and as an importance matrix in either form.
void FuzzGguf(const std::string& input) {
  namespace gguf = formats::gguf;
  const std::string path = WriteScratch("a-00001-of-00001.gguf", input);
  Model weighed;
  for (const char* name :
       {"blk.0.attn_v.weight", "blk.0.ffn_up_exps.0.weight", "blk.0.ffn_up_exps.1.weight"})
    weighed.tensors[name] = {DType::kF32, {2, 32}, nullptr};
  Accepted(gguf::AddImportance(path, weighed));

  OpenAndRead(path);
  const absl::StatusOr<gguf::Source> source = gguf::ReadSource(path);
  if (!Accepted(source)) return;
  gguf::Layout layout =
      gguf::LayOut(source->keys, {source->tensors.begin(), source->tensors.end()});
  layout.header.resize(layout.starts.back());
  const auto again = gguf::ReadSource(WriteScratch("again.gguf", layout.header));
  Require(again.ok() && again->keys.all().size() == source->keys.all().size(),
          "a header that is written reads back");

  const absl::StatusOr<Model> model = OpenModel(path);
  const absl::StatusOr<client::Layers> layers =
      model.ok() ? client::LayersOf(*model) : model.status();
  if (!layers.ok()) return;
  absl::StatusOr<Selection> selection = client::Match(LoadRecipe("q4_k_m").value(), *layers, {});
  if (Accepted(selection)) Accepted(gguf::ApplyMixes(*model, *selection));
}

void FuzzIndex(const std::string& input) {
  for (const std::string name : {"a", "b"}) {
    if (std::filesystem::exists(Scratch(name))) continue;
    WriteScratch(
        name,
        SafetensorsFile(
            R"({")" + name + R"(.w": {"dtype": "U8", "shape": [], "data_offsets": [0, 1]}})", "x"));
  }
  OpenAndRead(WriteScratch("index.json", input));
}

void FuzzConfig(const std::string& input) {
  WriteScratch("config.json", input);
  const absl::StatusOr<formats::Assets> assets = formats::Assets::Read(Scratch(""));
  if (!Accepted(assets)) return;
  const auto output = formats::OutputFolder::Create(Scratch("out")).value();
  Require(assets->Write(*output, assets->ConfigText(nullptr)).ok() &&
              formats::Assets::Read(*output / "").ok(),
          "a configuration that is written reads back");
}

// The smallest net takes 270 kB, so the input is a list of edits to one.
void FuzzNet(const std::string& input) {
  static const auto* const nets = new std::array{SmallestNet(false), SmallestNet(true)};
  FuzzedDataProvider edits(reinterpret_cast<const uint8_t*>(input.data()), input.size());
  std::string file = (*nets)[edits.ConsumeBool() ? 1 : 0];
  while (edits.remaining_bytes() > 0) {
    const size_t reach = edits.ConsumeBool() ? file.size() : std::min<size_t>(file.size(), 120);
    const auto at = edits.ConsumeIntegralInRange<size_t>(0, reach);
    const std::string bytes = edits.ConsumeRandomLengthString(32);
    file.replace(at, edits.PickValueInArray({bytes.size(), size_t{0}, size_t{1}, file.size()}),
                 bytes);
  }
  formats::nnue::IsNet(wire::AsBytes(file));
  const auto net = formats::nnue::ParseNet(wire::AsBytes(file));
  if (!Accepted(net)) return;
  for (const formats::nnue::Part& part : formats::nnue::Parts(*net->architecture, net->l1))
    Require(net->tensors.at(part.name()).view().Validate().ok(), "a net's tensors are whole");
}

void FuzzTenants(const std::string& input) {
  const auto tokens = server::Tokens::Open(WriteScratch("tenants.json", input));
  const std::string secret = "0123456789abcdef";
  Require(tokens.status().ToString().find(secret) == std::string::npos, "no error shows a token");
  if (!Accepted(tokens)) return;
  const auto tenant = (*tokens)->Enter("Bearer " + secret, /*limited=*/true);
  if (Accepted(tenant)) (*tokens)->Leave(*tenant);
}

// Names, addresses and the values of flags.
void FuzzText(const std::string& input) {
  Require(IsUtf8(Printable(input)) && IsUtf8(Quote(input)), "quoted text is UTF-8");
  Require(!IsUtf8(input) || IsUtf8(Abridge(input, input.size() / 2)),
          "text is cut between characters");
  Accepted(wire::CheckToken(input));
  wire::IsLocal(input);
  if (const auto address = wire::ParseAddress(input))
    Require(address->port >= 0 && address->port <= UINT16_MAX, "a port is in range");
  const std::string front = input.substr(0, input.size() / 2), back = input.substr(front.size());
  Require(!Accepted(wire::CheckName("layer", input)) || front == back ||
              client::NaturalLess(front, back) != client::NaturalLess(back, front),
          "two names have one order");
  std::string argument = input;
  char* data = argument.data();
  server::HidePasswords({&data, 1});

  CLI::App app;
  absl::Duration duration = absl::Seconds(1);
  server::AddDurationFlag(app, "--wait", duration, absl::ZeroDuration(), "");
  try {
    app.parse(std::vector<std::string>{input, "--wait"});
  } catch (const CLI::ParseError&) {
    return;
  }
  Require(duration >= absl::ZeroDuration() && duration < absl::InfiniteDuration(),
          "a duration is in range");
}

}  // namespace quantd::fuzz
