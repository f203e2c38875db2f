#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "client/model/inventory.h"
#include "client/model/plan/partial_tiles.h"
#include "client/model/plan/tensor_service.h"
#include "quantd/run_options.h"

namespace quantd::client {

// Makes one model from another by a series of calls, each of which replaces some
// tensors. First every call is declared, which settles the output's layout;
// then they are run, several at once where none reads what another makes.
class Rewrite {
 public:
  using Tensors = google::protobuf::RepeatedPtrField<v1::TensorHeader>;

  // `model` must have passed LayersOf, and last until Settle.
  explicit Rewrite(const Model& model);

  // Adds a call that declares `tensors` and is admitted as `admission`.
  absl::Status Declare(const Tensors& tensors, const v1::Admission& admission);

  // Leaves a tensor of the model out of the output.
  void Drop(const std::string& name) { latest_.erase(name); }

  // Ends the declaring. Returns what the output will hold, in order of name and without encodings.
  // It will not be sent the rows that `tiles` added.
  Inventory Settle(const PartialTiles& tiles);

  // Has Run leave out the calls that are marked, whose outputs the sink has from an earlier run,
  // unless another call needs what one makes.
  void Skip(const std::vector<bool>& finished);

  // Makes the call of that number, and sets what the traffic expects. Several threads run it at
  // once.
  using Call = absl::FunctionRef<absl::Status(size_t, TensorTraffic&, const CallOptions&)>;

  // Makes the calls, and copies the tensors that none read. The output is then ready to commit.
  absl::Status Run(ModelSink& output, const Inventory& result, Call run, int concurrency,
                   const Progress& progress, const CallOptions& call);

 private:
  static constexpr uint32_t kNone = UINT32_MAX;

  // A tensor at one stage.
  struct Version {
    int64_t bytes = 0;
    const TensorSource* original = nullptr;  // Unless a call makes it.
    uint32_t in_output = kNone;              // Unless a call replaces it.
    uint32_t made_by = kNone;
  };
  // A version between the call that makes it and the one that replaces it.
  struct Kept {
    std::vector<std::byte> data;
    TensorSource source;
  };
  struct Input {
    uint32_t declared;  // Its place among the call's tensors.
    uint32_t version;
  };
  struct Step {
    absl::InlinedVector<Input, 2> inputs = {};
    uint32_t declared = 0;
    uint32_t first_output = 0;  // A version, which the others follow.
    uint32_t outputs = 0;
    bool skipped = false;
  };

  // False if there is a tensor of that name.
  bool AddVersion(const v1::TensorHeader& header, const Version& version);
  absl::Status RunStep(size_t number, ModelSink& output, Call run,
                       const std::function<void(int64_t)>& advance, const CallOptions& call);
  int64_t InputBytes(const Step& step) const;

  const Model& model_;
  std::deque<TensorSource> readers_;  // All that is needed of the model, once all is settled.
  std::deque<Version> versions_;
  HeaderTable headers_;                                  // Of each version, until all is settled.
  absl::btree_map<absl::string_view, uint32_t> latest_;  // Likewise.
  std::deque<Step> steps_;
  std::mutex mutex_;  // Guards the output, and what follows.
  std::map<uint32_t, Kept> kept_;
};

}  // namespace quantd::client
