// Whole models: where their tensors come from, and where results go.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "quantd/tensor.h"
#include "quantd/v1/quantize.pb.h"

namespace quantd {

struct Model {
  // The tensor "a.b.weight" is role "weight" of layer "a.b".
  std::map<std::string, TensorSource> tensors;
  // One for each tensor that is quantized.
  std::vector<v1::Encoding> encodings;
  // Carried over to the output.
  std::map<std::string, std::string> metadata;
  // The files that it is read from, if any.
  std::vector<std::string> files;
  // Whether the tensors are floats already, whatever a config.json beside those files says.
  bool is_decoded = false;

  // The view's memory must outlive the model.
  void Add(const std::string& name, const TensorView& view) {
    tensors[name] = TensorSource::Of(view);
  }
};

// Opens a safetensors file, a shard index, or a folder that holds either. Only
// the headers are read now. Also reads a GGUF file, split or not, and a Stockfish net.
absl::StatusOr<Model> OpenModel(const std::string& path);

// Which layers of a model are quantized, and why others are not.
struct Selection {
  // The rule of each layer to quantize. Layers of one rule share it.
  std::map<std::string, std::shared_ptr<const v1::Rule>> rules;
  // By the name of a layer, or of a tensor that is no layer's weight.
  std::map<std::string, std::string> reasons = {};
  // Sets of layers that a runtime multiplies by as one, and that so need one format.
  std::vector<std::vector<std::string>> fused = {};
  // Whether group sizes are yet to be chosen, so that the rules' own need not fit.
  bool any_group_size = false;
  // Set by a format that is loaded into a model, whose runtimes take a partial last row of tiles.
  bool for_runtimes = false;
};

// Receives a model. Its methods are called in order, by one thread at a time.
class ModelSink {
 public:
  struct Manifest {
    std::vector<v1::TensorHeader> tensors;
    std::vector<v1::Encoding> encodings;
    std::map<std::string, std::string> metadata;
    std::vector<std::string> sources = {};  // The files that are being read.
  };

  // Where the output goes on disk.
  struct Destination {
    std::string path;
    // What decides its bytes besides the manifest, under the words that a message uses for each.
    std::map<std::string, std::string> settings = {};
  };

  virtual ~ModelSink() = default;

  // Brings the model's tensors into the form that the format holds them in.
  virtual absl::Status Arrange(Model& /*model*/) { return absl::OkStatus(); }
  // When quantizing: fits the recipe and the units to what the format can hold.
  virtual absl::Status Adapt(const Model& /*model*/, v1::Recipe& /*recipe*/,
                             std::vector<v1::Unit>& /*units*/) {
    return absl::OkStatus();
  }
  // When quantizing: takes out the layers that the format leaves in float, or refuses a rule that
  // demands one. It may undo what Arrange did to them.
  virtual absl::Status Select(Model& /*model*/, Selection& /*selection*/) {
    return absl::OkStatus();
  }
  // When quantizing, in a dry run too: refuses what the format cannot hold, and
  // returns warnings about the rest.
  virtual absl::StatusOr<std::vector<std::string>> Check(const Manifest& /*manifest*/) {
    return std::vector<std::string>();
  }
  // After Check: where the output will load.
  virtual std::vector<v1::Runtime> Runtimes() const { return {}; }
  // After Arrange. A sink that has one lets a run be resumed: it must then write straight into the
  // files that it stages, and keep what an earlier run wrote there.
  virtual std::optional<Destination> destination() const { return std::nullopt; }
  // Before Begin: the folder for those files until Commit.
  virtual void StageIn(const std::string& /*folder*/) {}
  // The manifest lasts until Commit has returned.
  virtual absl::Status Begin(const Manifest& manifest) = 0;
  // Bytes of `manifest.tensors[tensor]`. Tensors come in any order, and again
  // from their start if a call is retried.
  virtual absl::Status Write(size_t tensor, int64_t offset, Bytes data) = 0;
  // When quantizing, once all is written: adds what only the whole output shows.
  virtual void Describe(v1::Report& /*report*/) {}
  // Not called if the run fails, or is a dry run.
  virtual absl::Status Commit() = 0;
};

// Keeps a model in memory.
class MemorySink : public ModelSink {
 public:
  absl::Status Begin(const Manifest& manifest) override;
  absl::Status Write(size_t tensor, int64_t offset, Bytes data) override;
  absl::Status Commit() override { return absl::OkStatus(); }

  const std::map<std::string, Tensor>& tensors() const { return tensors_; }
  std::map<std::string, Tensor>& tensors() { return tensors_; }
  // Reads from this sink, which must outlive it.
  Model model() const;

 private:
  Manifest manifest_;
  std::map<std::string, Tensor> tensors_;
  std::vector<Tensor*> by_index_;
};

// Writes one safetensors file, with the encodings in its metadata: the `raw`
// format. The file appears, whole, only on Commit.
absl::StatusOr<std::unique_ptr<ModelSink>> NewRawSink(const std::string& path);

struct CompressedTensorsOptions {
  // The folder with config.json and the tokenizer's files. Default: the model's.
  std::string assets = {};
  int64_t max_shard_bytes = 5'000'000'000;
  // Linear layers whose weight is tied to another's, and so is not among the tensors.
  // Needed only for a model that transformers does not have.
  std::vector<std::string> tied_layers = {};
  // What the Python package has read off the loader's own model. Default: a built-in table's.
  std::string architecture = {};
};

// Writes a checkpoint folder for transformers and vLLM. Its files appear only on Commit, with
// config.json last, and replace nothing but an earlier output.
absl::StatusOr<std::unique_ptr<ModelSink>> NewCompressedTensorsSink(
    const std::string& folder, const CompressedTensorsOptions& options = {});

// Likewise for a model in float, as Dequantize makes of a quantized checkpoint.
absl::StatusOr<std::unique_ptr<ModelSink>> NewFloatFolderSink(
    const std::string& folder, const CompressedTensorsOptions& options = {});

// Writes a GGUF file, which appears, whole, only on Commit. The model must have been read from
// one, whose keys it gets.
absl::StatusOr<std::unique_ptr<ModelSink>> NewGgufSink(const std::string& path);

struct NnueOptions {
  // The Stockfish release, from "15.1" to "18", or "SFNNv16". Default: that of the net which the
  // model was dequantized from, else the newest whose big net has the model's features.
  std::optional<std::string> engine = {};
  // Default: likewise that net's, else one that names quantd.
  std::optional<std::string> description = {};
  // A safetensors file with `inputs` [positions, L1] and `stacks` [positions], which the dense
  // layers were given. They are then rounded with their errors compensated.
  std::optional<std::string> sample = {};
};

// Writes a Stockfish net, which appears, whole, only on Commit.
absl::StatusOr<std::unique_ptr<ModelSink>> NewNnueSink(const std::string& path,
                                                       const NnueOptions& options = {});

}  // namespace quantd
