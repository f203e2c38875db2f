// A call runs in two steps. Planning checks the request and settles its inputs,
// outputs and memory, before any data is sent. The job then runs on the data.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "kernels/backend.h"
#include "quantd/v1/quantize.pb.h"
#include "server/pipeline/inputs.h"

namespace quantd::server {

// A declared tensor that the job will read.
struct Input {
  std::string layer;
  std::string role;
  DType dtype = DType::kF32;
  Shape shape;
  int64_t elements = 0;
  int64_t bytes = 0;

  // `layer "a.b", role "weight"`.
  std::string Label() const;
};

// An index into the plan's outputs.
using Output = int;
inline constexpr Output kNoOutput = -1;

enum class Memory : uint8_t {
  kDevice,  // The stream's. It counts for the host too, which may be the device, or stage it.
  kHost,    // The host's, whatever the backend.
};

class Plan {
 public:
  using Tensors = google::protobuf::RepeatedPtrField<v1::TensorHeader>;

  // `tensors` must outlive the plan.
  static absl::StatusOr<Plan> Create(const Tensors& tensors);

  const Tensors& tensors() const { return *tensors_; }
  bool Has(const std::string& layer, const std::string& role) const;

  // A declared tensor, which does not become an input.
  absl::StatusOr<Input> Describe(const std::string& layer, const std::string& role) const;
  // Adds a non-empty tensor to the inputs. They arrive in the order taken.
  absl::StatusOr<Input> Take(const std::string& layer, const std::string& role);
  // As Take, for one that must be F32, F16 or BF16.
  absl::StatusOr<Input> TakeFloats(const std::string& layer, const std::string& role);
  // As TakeFloats, for one that is no part of the model, and so of no report's sizes.
  absl::StatusOr<Input> TakeStatistics(const std::string& layer, const std::string& role);

  Output AddOutput(const std::string& layer, const std::string& role, DType dtype,
                   const Shape& shape);
  // The encoding of `input`, for the method to fill in.
  v1::Encoding& AddEncoding(const Input& input);
  // The layer's report, which is started if need be. The reference stays valid.
  v1::LayerReport& Report(const std::string& layer);

  // Memory that is held for the whole job, and memory needed for just a part of it.
  void Hold(int64_t bytes, Memory where = Memory::kDevice);
  void Borrow(int64_t bytes, Memory where = Memory::kDevice);
  // The unit will run operations of this kind, which a backend may lack.
  void Needs(const kernels::Op& op) { unit_.operations.push_back(op); }
  const std::vector<kernels::Op>& needs() const { return unit_.operations; }
  // Counts the memory that was asked for since the last unit ended.
  void EndUnit(bool on_host);

  int64_t host_bytes() const { return host_.total(); }
  int64_t gpu_bytes() const { return gpu_.total(); }

  // Fills in the sizes. InvalidArgument if an output would take the name of a
  // declared tensor that is not an input.
  absl::Status Seal();

  // The admission, the encodings and the reports.
  const v1::QuantizeResponse::Admitted& admitted() const { return admitted_; }

 private:
  struct Need {
    int64_t total() const { return held + borrowed; }
    void Add(const Need& other) {
      held += other.held;
      borrowed = std::max(borrowed, other.borrowed);
    }

    int64_t held = 0;
    int64_t borrowed = 0;
  };

  struct Unit {
    std::map<Memory, Need> memory;
    std::vector<kernels::Op> operations;
  };

  explicit Plan(const Tensors& tensors) : tensors_(&tensors) {}

  const Tensors* tensors_;
  std::map<std::pair<std::string, std::string>, int> index_;
  std::map<std::string, int> reports_;
  v1::QuantizeResponse::Admitted admitted_;
  std::set<int> statistics_;  // Indices of tensors.
  Unit unit_;
  Need host_;
  Need gpu_;
};

class UnitInput;

// What a job works with.
struct Exchange {
  Inputs& inputs;
  std::function<absl::Status(Output, Bytes)> send;
  kernels::Stream& stream;
  kernels::Stream& host;       // The CPU backend's.
  UnitInput* input = nullptr;  // Set when quantizing.
};

// Reads every input, sends every output, and completes the plan's reports.
using Job = std::function<absl::Status(Exchange&)>;

}  // namespace quantd::server
