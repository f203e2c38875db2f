// What the loaders will do with a checkpoint's tensors.
//
// The facts are read off the loaders, and not guessed from names: by the Python package from the
// very model, or else from the tables that the scripts in architectures/ generate. They are kept
// by pattern, which is a name with "#" for each number, and without the base model's prefix.
#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/model/conventions.h"

namespace quantd::formats {

// What transformers holds a checkpoint's matrix as.
enum class Held : uint8_t {
  kLinear,
  kExpert,      // A slice of a 3-D parameter, into which it merges a layer's experts.
  kHead,        // A Linear layer that a task adds to the base model.
  kRouter,      // A Linear layer that chooses experts,
  kBareRouter,  // or a bare parameter that does.
  kPrecise,     // A Linear layer that it always keeps in F32.
  kTied,        // A Linear layer that shares its weight.
  kEmbedding,
  kTransposed,  // GPT-2's Conv1D.
  kRearranged,  // Split, joined or permuted on loading, by a rule for the whole layer,
  kConverted,   // or by one for its weight, which quantization changes.
  kOther,
  kUnused,   // Nothing: it passes over the tensor.
  kUnknown,  // The table does not have it.
};

// A layer's experts, as two 3-D tensors and as single matrices.
struct Stack {
  std::string gate_up;
  std::string down;
  // A matrix is EXPERTS.NUMBER.PART.weight, where the parts are gate, up and down. If gate and up
  // are interleaved they stay together, and there are two parts, which are stored [in, out].
  std::string experts;
  std::vector<std::string> parts;
  bool transposed = false;  // Whether transformers holds each expert as [in, out].
  bool saved = false;       // Whether it gives the two tensors these names on saving.

  bool interleaved() const { return parts.size() == 2; }
};

class Architecture {
 public:
  // Of the model with that config.json. `described` is the Python package's JSON, or empty.
  static absl::StatusOr<Architecture> Of(const nlohmann::json& config,
                                         const std::string& described);

  // For messages: its model_type.
  const std::string& type() const { return type_; }
  // Whether transformers, and vLLM, have the model.
  bool known() const { return !layers_.empty(); }
  bool in_vllm() const { return in_vllm_; }
  // "transformers 5.27.0".
  static std::string TableVersion();

  Held HeldAs(const std::string& layer) const;
  bool HasTiedLayers() const;
  // What transformers calls the layer, without the base model's prefix.
  std::vector<std::string> LoaderNames(const std::string& layer) const;
  const std::set<std::string>& base_prefixes() const { return bases_; }
  // Patterns of Linear layers that a model may have although its checkpoint does not have them so.
  const std::set<std::string>& optional_layers() const { return optional_; }

  // The tower or projector of a multimodal model that holds the layer, or else empty.
  std::string TowerOf(const std::string& layer) const;
  // Whether transformers reads the layer's `weight` while it loads, which a packed layer lacks.
  bool ReadsWeightOnLoading(const std::string& layer) const;
  // SentenceTransformers calls a model in a way that passes by the hook that would unpack it.
  bool in_sentence_transformer() const { return in_sentence_transformer_; }
  void set_in_sentence_transformer(bool value) { in_sentence_transformer_ = value; }
  // The ends of the names of layers whose weight it cuts out of a larger one on loading.
  const std::set<std::string>& splits() const { return splits_; }
  bool IsFloatInVllm(const std::string& layer) const;
  bool has_quantized_embedding_in_vllm() const { return has_quantized_embedding_in_vllm_; }
  // Whether vLLM reorders its rows on loading, which tiles do not survive.
  bool IsPermutedInVllm(const std::string& layer) const;
  // The last parts of the names of layers that vLLM multiplies by as one matrix.
  const std::set<std::vector<std::string>>& fused() const { return fused_; }

  // The stack whose gate_up has that name, and the one that those experts are saved as.
  std::optional<Stack> StackOf(const std::string& tensor) const;
  std::optional<Stack> SavedStackOf(const std::string& experts) const;

 private:
  struct Layer {
    Held held;
    std::vector<std::string> loader_names;
  };

  void Add(const nlohmann::json& facts);
  void AddTextModel(const nlohmann::json& facts, const std::string& type);
  void TieHead(const nlohmann::json& config);
  void AddVllm(const nlohmann::json& config);
  void IndexOutlines();
  // The name's pattern, and what is left of that without each base prefix that it has.
  std::vector<std::string> FormsOf(const std::string& name) const;
  const Layer* Find(const std::string& layer) const;
  std::optional<Stack> FindStack(const std::string& name, std::string Stack::* field,
                                 bool only_saved) const;

  std::string type_;
  bool in_vllm_ = false;
  bool has_quantized_embedding_in_vllm_ = false;
  bool in_sentence_transformer_ = false;
  std::set<std::string> bases_;
  std::map<std::string, Layer> layers_;
  std::map<std::string, std::optional<Layer>> by_outline_;  // Empty where layers disagree.
  std::set<std::string> optional_;
  std::set<std::string> towers_;
  std::set<std::string> read_on_loading_;
  std::set<std::string> splits_;
  std::vector<Stack> stacks_;
  std::set<std::string> float_in_vllm_;
  std::set<std::string> permuted_in_vllm_;
  std::set<std::vector<std::string>> fused_;
};

}  // namespace quantd::formats
