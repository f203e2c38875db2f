#include "client/model/formats/gguf/imatrix.h"

#include <re2/re2.h>

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "client/model/formats/computed_tensor.h"
#include "client/model/formats/gguf/source.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "kernels/codecs/elements.h"
#include "kernels/fitting/gram.h"
#include "proto/scheme.h"
#include "proto/units.h"
#include "proto/wire.h"

namespace quantd::formats::gguf {
namespace {

constexpr const char* kSums = ".in_sum2";
constexpr const char* kCounts = ".counts";
constexpr int32_t kMaxOldEntries = 1 << 18;

// By the weight's name: F32, with the sums of each matrix of a stack in turn.
using Entries = std::map<std::string, TensorSource>;

absl::StatusOr<Entries> ReadEntries(const std::shared_ptr<const InputFile>& file) {
  ASSIGN_OR_RETURN(const Contents contents, ReadContents(file));
  Entries entries;
  for (const StoredTensor& tensor : contents.tensors) {
    absl::string_view name = tensor.name;
    if (absl::ConsumeSuffix(&name, kSums) && tensor.type.dtype == DType::kF32)
      entries[std::string(name)] = tensor.data;
  }
  if (entries.empty()) return Invalid("it is no importance matrix; make one with llama-imatrix");
  return entries;
}

// The .dat form: a count, and for each weight its name, a count of calls and its floats. Each
// integer has 32 bits, and the name and the floats follow their lengths.
absl::StatusOr<Entries> ReadOldEntries(const std::shared_ptr<const InputFile>& file) {
  int64_t position = 0;
  const auto skip = [&](int64_t bytes) -> absl::StatusOr<int64_t> {
    if (bytes > 0 && bytes <= file->size() - position)
      return std::exchange(position, position + bytes);
    return Invalid("it is no importance matrix, or is cut off; make one with llama-imatrix");
  };
  const auto integer = [&](int32_t most) -> absl::StatusOr<int64_t> {
    int32_t value = 0;
    ASSIGN_OR_RETURN(const int64_t start, skip(sizeof value));
    RETURN_IF_ERROR(file->Read(start, std::as_writable_bytes(std::span(&value, 1))));
    return value > 0 && value <= most ? value : skip(0);
  };
  Entries entries;
  ASSIGN_OR_RETURN(const int64_t count, integer(kMaxOldEntries));
  for (int64_t i = 0; i < count; ++i) {
    ASSIGN_OR_RETURN(const int64_t length, integer(wire::kMaxNameBytes));
    ASSIGN_OR_RETURN(const int64_t name_start, skip(length + 4));
    std::string name(length, '\0');
    RETURN_IF_ERROR(file->Read(name_start, wire::AsMutableBytes(name)));
    ASSIGN_OR_RETURN(const int64_t values, integer(INT32_MAX));
    ASSIGN_OR_RETURN(const int64_t start, skip(4 * values));
    entries[name] = {DType::kF32, {values}, [file, start](int64_t offset, MutableBytes out) {
                       return file->Read(start + offset, out);
                     }};
  }
  return entries;
}

std::string SquaresOf(const std::string& layer) {
  return absl::StrCat(layer, ".", wire::kInputSquaresRole);
}

// The layer of that weight, or those of its stack. None if the model has no such matrix.
std::vector<std::string> LayersFor(const std::string& weight, const Model& model) {
  const auto is_matrix = [&](const std::string& layer) {
    const auto found = model.tensors.find(layer + ".weight");
    return found != model.tensors.end() && found->second.shape.size() == 2;
  };
  const std::string name(absl::StripSuffix(weight, ".weight"));
  if (is_matrix(name)) return {name};
  std::vector<std::string> layers;
  while (is_matrix(LayerInStack(name, std::ssize(layers))))
    layers.push_back(LayerInStack(name, std::ssize(layers)));
  return layers;
}

// A tied embedding is also the head.
std::string HeadOf(const Model& model) {
  return model.tensors.contains("output.weight") ? "output" : "token_embd";
}

// llama-imatrix leaves the head out, but its input comes straight from the last norm, which scales
// some channels far above the rest. The median is added, since a channel with a small weight may
// have been large before the norm.
absl::Status EstimateHeadImportance(Model& model) {
  const std::string head = HeadOf(model);
  if (LayersFor(head, model) != std::vector{head} || model.tensors.contains(SquaresOf(head)))
    return absl::OkStatus();
  const int64_t width = model.tensors.at(head + ".weight").shape[1];
  std::vector<double> squares;
  for (const char* name : {"output_norm.weight", "output_norm.bias"}) {
    const auto found = model.tensors.find(name);
    if (found == model.tensors.end()) continue;
    const TensorSource& norm = found->second;
    if (norm.shape != Shape{width} || !IsQuantizable(norm.dtype)) continue;
    ASSIGN_OR_RETURN(const std::vector<std::byte> bytes, ReadWhole(norm));
    squares.resize(width);
    for (int64_t i = 0; i < width; ++i)
      squares[i] += std::pow(kernels::LoadFloat(bytes.data(), norm.dtype, i), 2);
  }
  if (squares.empty() || !std::ranges::all_of(squares, [](double x) { return x < FLT_MAX / 2; }))
    return absl::OkStatus();
  const double median = kernels::PositiveMedian(squares);
  model.tensors[SquaresOf(head)] = ComputedTensor(
      DType::kF32, {width}, 4 * width, [squares, median](int64_t /*slice*/, MutableBytes out) {
        for (int64_t i = 0; i < std::ssize(squares); ++i) {
          const auto value = static_cast<float>(squares[i] + median);
          kernels::StoreBits(kernels::Narrow(value, DType::kF32), out.data(), DType::kF32, i);
        }
        return absl::OkStatus();
      });
  return absl::OkStatus();
}

absl::Status AddEntries(const Entries& entries, Model& model) {
  bool has_any = false;
  for (const auto& [weight, sums] : entries) {
    const std::vector<std::string> layers =
        LayersFor(weight == "output.weight" ? HeadOf(model) : weight, model);
    if (layers.empty()) continue;
    const int64_t width = model.tensors.at(layers[0] + ".weight").shape[1];
    if (ElementCount(sums.shape) != width * std::ssize(layers)) {
      return Invalid("it has %d values for %s, which has %d inputs; use the one for this model",
                     ElementCount(sums.shape), Quote(weight), width * std::ssize(layers));
    }
    for (int64_t i = 0; i < std::ssize(layers); ++i) {
      const TensorSource own = PartOf(sums, i * width, {width});
      ASSIGN_OR_RETURN(const std::vector<std::byte> bytes, ReadWhole(own));
      for (int64_t channel = 0; channel < width; ++channel) {
        const float sum = kernels::LoadFloat(bytes.data(), DType::kF32, channel);
        if (sum >= 0 && std::isfinite(sum)) continue;
        return Invalid("it has %g as a sum of squares for %s; make it again, from the BF16 model",
                       sum, Quote(weight));
      }
      // An expert that got no token has zeros.
      if (std::ranges::count(bytes, std::byte{0}) < std::ssize(bytes))
        model.tensors[SquaresOf(layers[i])] = own;
    }
    has_any = true;
  }
  if (has_any) return EstimateHeadImportance(model);
  return Invalid("the model has none of its weights, such as %s; use the one for this model",
                 Quote(entries.begin()->first));
}

// The name of its tensor in a GGUF file, and its place if that is a stack.
std::optional<std::pair<std::string, int64_t>> PlaceOf(const std::string& layer) {
  constexpr std::pair<const char*, const char*> kNames[] = {
      {R"((blk\.\d+\.\w+|output))", R"(\1)"},
      {R"((blk\.\d+\.\w+)\.\d{1,5})", R"(\1)"},
      {"lm_head", "output"},
      {R"(.*layers\.(\d+)\.self_attn\.([qkv])_proj)", R"(blk.\1.attn_\2)"},
      {R"(.*layers\.(\d+)\.self_attn\.qkv_proj)", R"(blk.\1.attn_qkv)"},
      {R"(.*layers\.(\d+)\.self_attn\.o_proj)", R"(blk.\1.attn_output)"},
      {R"(.*layers\.(\d+)\.mlp\.(gate|up|down)_proj)", R"(blk.\1.ffn_\2)"},
      {R"(.*layers\.(\d+)\.mlp\.experts\.\d{1,5}\.(gate|up|down)_proj)", R"(blk.\1.ffn_\2_exps)"},
      {R"(.*layers\.(\d+)\.mlp\.shared_experts?\.(gate|up|down)_proj)", R"(blk.\1.ffn_\2_shexp)"},
      {R"(.*layers\.(\d+)\.block_sparse_moe\.experts\.\d{1,5}\.w1)", R"(blk.\1.ffn_gate_exps)"},
      {R"(.*layers\.(\d+)\.block_sparse_moe\.experts\.\d{1,5}\.w2)", R"(blk.\1.ffn_down_exps)"},
      {R"(.*layers\.(\d+)\.block_sparse_moe\.experts\.\d{1,5}\.w3)", R"(blk.\1.ffn_up_exps)"},
  };
  for (const auto& [pattern, rewrite] : kNames) {
    std::string name;
    if (!RE2::Extract(layer, absl::StrCat("^", pattern, "$"), rewrite, &name)) continue;
    int64_t number = 0;
    RE2::PartialMatch(layer, R"((?:experts|^blk\.\d+\.\w+)\.(\d+)(?:\.|$))", &number);
    return std::pair(name + ".weight", number);
  }
  return std::nullopt;
}

struct Stack {
  size_t width = 0;
  std::vector<float> sums, counts;
};

absl::Status WriteStacks(const std::string& path, const std::map<std::string, Stack>& stacks,
                         const std::string& source) {
  const Type floats{0, DType::kF32};
  std::vector<TensorInfo> tensors;
  std::vector<Bytes> data;
  float rows = 0;
  for (const auto& [name, stack] : stacks) {
    const int64_t matrices = std::ssize(stack.counts);
    tensors.push_back({name + kSums, floats, {matrices, static_cast<int64_t>(stack.width)}});
    tensors.push_back({name + kCounts, floats, {matrices, 1}});
    data.push_back(std::as_bytes(std::span(stack.sums)));
    data.push_back(std::as_bytes(std::span(stack.counts)));
    rows = std::max(rows, std::ranges::max(stack.counts));
  }
  // llama.cpp counts its text in chunks, which a session knows nothing of.
  constexpr float kChunk = 512;
  Keys keys;
  keys.SetText("general.type", "imatrix");
  keys.SetTexts("imatrix.datasets", {source});
  keys.SetU32("imatrix.chunk_count",
              static_cast<uint32_t>(std::min(std::ceil(rows / kChunk), 0x1p31F)));
  keys.SetU32("imatrix.chunk_size", static_cast<uint32_t>(kChunk));
  const Layout layout = LayOut(keys, tensors);
  std::string bytes = layout.header;
  for (size_t i = 0; i < data.size(); ++i) {
    absl::StrAppend(&bytes, wire::AsText(data[i]));
    bytes.resize(layout.starts[i + 1]);
  }
  return WriteWhole(path, wire::AsBytes(bytes));
}

}  // namespace

absl::Status AddImportance(const std::string& path, Model& model) {
  ASSIGN_OR_RETURN(const auto file, InputFile::Open(path));
  ASSIGN_OR_RETURN(const bool is_gguf, IsGguf(*file));
  const std::string label = "imatrix " + Quote(path);
  ASSIGN_OR_RETURN(const Entries entries,
                   Within(label, is_gguf ? ReadEntries(file) : ReadOldEntries(file)));
  if (!model.files.empty()) model.files.push_back(path);
  return Within(label, AddEntries(entries, model));
}

absl::StatusOr<std::vector<std::string>> UseImportance(Model& model, Selection& selection) {
  std::map<std::shared_ptr<const v1::Rule>, std::shared_ptr<const v1::Rule>> searching;
  std::map<std::string, TensorSource> used;
  std::vector<std::string> lacking;
  for (auto& [layer, rule] : selection.rules) {
    const bool is_codec = !rule->method().per_block().codec().empty();
    if (!is_codec && NeededStatistics::Of(*rule).importance.empty()) continue;
    auto squares = model.tensors.extract(SquaresOf(layer));
    // llama-imatrix leaves these two out, unless it is asked for the head.
    if (squares.empty() && layer != "output" && !absl::EndsWith(layer, "token_embd"))
      lacking.push_back(layer);
    if (squares.empty()) continue;
    used.insert(std::move(squares));
    if (!is_codec) continue;
    std::shared_ptr<const v1::Rule>& known = searching[rule];
    if (known == nullptr) {
      const auto copy = std::make_shared<v1::Rule>(*rule);
      copy->mutable_method()->mutable_per_block()->set_scale_fit(v1::PerBlock::SCALE_FIT_SEARCH);
      known = copy;
    }
    rule = known;
  }
  if (used.empty()) {
    return Invalid(
        "no layer of the recipe has a use for the imatrix; leave it out, or use a preset such as "
        "q4_k_m");
  }
  std::erase_if(model.tensors,
                [](const auto& each) { return absl::EndsWith(each.first, SquaresOf("")); });
  model.tensors.merge(used);
  if (lacking.empty()) return std::vector<std::string>();
  return std::vector{absl::StrCat("the imatrix has nothing for ",
                                  Counted(std::ssize(lacking), "layer"), ", such as ",
                                  Quote(lacking[0]), "; each weighs all its channels alike")};
}

absl::StatusOr<std::vector<std::string>> WriteImatrix(
    const std::string& path, const std::map<std::string, Importance>& layers,
    const std::string& source) {
  std::map<std::string, Stack> stacks;
  std::vector<std::string> left_out;
  for (const auto& [layer, importance] : layers) {
    const auto place = PlaceOf(layer);
    if (!place) {
      left_out.push_back(layer);
      continue;
    }
    const auto& [name, number] = *place;
    Stack& stack = stacks[name];
    if (stack.counts.empty()) stack.width = importance.sum_squares.size();
    stack.counts.resize(std::max<size_t>(stack.counts.size(), number + 1));
    if (stack.width != importance.sum_squares.size() || stack.counts[number] > 0) {
      return Invalid("%s and another layer would both be %s; delete the statistics of one",
                     LayerLabel(layer), Quote(name));
    }
    stack.sums.resize(stack.counts.size() * stack.width);
    stack.counts[number] = static_cast<float>(importance.rows);
    std::ranges::transform(
        importance.sum_squares, &stack.sums[number * stack.width],
        [](double sum) { return static_cast<float>(std::min<double>(sum, FLT_MAX)); });
  }
  if (stacks.empty()) {
    return Unready(
        "no layer has moments or a Gram matrix, and a name such as blk.0.attn_q or "
        "model.layers.0.self_attn.q_proj; observe them so");
  }
  // A block's last experts may have got no token, and then only other blocks show that they exist.
  size_t experts = 0;
  for (const auto& [name, stack] : stacks) experts = std::max(experts, stack.counts.size());
  for (auto& [name, stack] : stacks) {
    if (absl::EndsWith(name, "_exps.weight")) stack.counts.resize(experts);
    stack.sums.resize(stack.counts.size() * stack.width);
  }
  RETURN_IF_ERROR(WriteStacks(path, stacks, source));
  return left_out;
}

}  // namespace quantd::formats::gguf
