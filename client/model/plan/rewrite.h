#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "client/model/plan/tensor_service.h"
#include "quantd/model.h"
#include "quantd/run_options.h"

namespace quantd::client {

// Makes one model from another by a series of calls, each of which replaces some
// tensors. First every call is declared, which settles the output's layout;
// then they are run, several at once where none reads what another makes.
class Rewrite {
 public:
  using Tensors = google::protobuf::RepeatedPtrField<v1::TensorHeader>;

  // `model` must outlive it, and have passed LayersOf.
  explicit Rewrite(const Model& model);

  // Adds a call that declares `tensors` and is admitted as `admission`.
  absl::Status Declare(const Tensors& tensors, const v1::Admission& admission);

  // The tensor of that name after the calls so far. Null if there is none.
  const v1::TensorHeader* Find(const std::string& name) const;

  // Leaves a tensor of the model out of the output.
  void Drop(const std::string& name) { latest_.erase(name); }

  // What the output will hold, in order of name.
  ModelSink::Manifest Result(std::vector<v1::Encoding> encodings) const;

  // Has Run leave out those calls, whose outputs the sink has from an earlier run, unless another
  // call needs what one makes.
  void Skip(const std::set<size_t>& finished);

  // Makes the call of that number. Several threads run it at once.
  using Call = absl::FunctionRef<absl::Status(size_t, const TensorTraffic&, const CallOptions&)>;

  // Makes the calls, and copies the tensors that none read. The output is then ready to commit.
  absl::Status Run(ModelSink& output, const ModelSink::Manifest& result, Call run, int concurrency,
                   const Progress& progress, const CallOptions& call);

 private:
  // A tensor at one stage.
  struct Version {
    v1::TensorHeader header;
    int64_t bytes = 0;
    const TensorSource* original = nullptr;  // Unless a call makes it.
    std::optional<size_t> in_output = {};    // Unless a call replaces it.
    std::optional<size_t> made_by = {};
    // Between the call that makes it and the one that replaces it.
    struct Kept {
      std::vector<std::byte> data;
      TensorSource source;
    };
    std::unique_ptr<Kept> kept = {};
  };
  struct Step {
    v1::Admission admission;
    std::vector<size_t> declared;  // Indices of versions.
    std::vector<size_t> outputs;
    bool skipped = false;
  };

  absl::Status RunStep(size_t number, ModelSink& output, Call run,
                       const std::function<void(int64_t)>& advance, const CallOptions& call);
  int64_t InputBytes(const Step& step) const;

  const Model& model_;
  std::deque<Version> versions_;
  std::map<std::string, size_t> latest_;
  std::vector<Step> steps_;
  std::mutex writing_;  // Held while the output is written to.
};

}  // namespace quantd::client
