#include "client/model/plan/rewrite.h"

#include <algorithm>

#include "client/model/plan/jobs.h"
#include "client/model/plan/resolve.h"
#include "client/model/plan/waiting.h"
#include "kernels/base/status.h"
#include "proto/wire.h"

namespace quantd::client {

Rewrite::Rewrite(const Model& model) : model_(model) {
  for (const NamedTensor& tensor : model.tensors) {
    const TensorSource& source = tensor.second;
    AddVersion(HeaderOf(tensor), {ByteSize(source.dtype, source.shape).value_or(0), &source});
  }
}

bool Rewrite::AddVersion(const v1::TensorHeader& header, const Version& version) {
  const auto index = static_cast<uint32_t>(versions_.size());
  versions_.push_back(version);
  headers_.Add(header);
  return latest_.try_emplace(headers_.name(index), index).second;
}

absl::Status Rewrite::Declare(const Tensors& tensors, const v1::Admission& admission) {
  Step step{.declared = static_cast<uint32_t>(tensors.size()),
            .first_output = static_cast<uint32_t>(versions_.size()),
            .outputs = static_cast<uint32_t>(admission.outputs_size())};
  for (const int input : admission.inputs()) {
    if (input < 0 || input >= tensors.size())
      return Invalid("the plan reads tensor %d of %d; plan the run again", input, tensors.size());
    const auto latest = latest_.find(wire::TensorName(tensors[input]));
    if (latest == latest_.end()) {
      return Invalid("%s is missing, or used by two encodings; use the file as it was written",
                     wire::TensorLabel(tensors[input]));
    }
    if (headers_[latest->second].SerializeAsString() != tensors[input].SerializeAsString()) {
      return Unready("%s has changed its type or shape; plan the run again",
                     wire::TensorLabel(tensors[input]));
    }
    step.inputs.push_back({static_cast<uint32_t>(input), latest->second});
    latest_.erase(latest);
  }
  for (const v1::TensorHeader& header : admission.outputs()) {
    ASSIGN_OR_RETURN(const int64_t bytes, wire::ByteSize(header));
    if (!AddVersion(header, {.bytes = bytes, .made_by = static_cast<uint32_t>(steps_.size())})) {
      return Invalid("%s exists already, and would be overwritten; rename it",
                     wire::TensorLabel(header));
    }
  }
  steps_.push_back(std::move(step));
  return absl::OkStatus();
}

Inventory Rewrite::Settle(const PartialTiles& tiles) {
  Inventory result{{}, {}, model_.metadata, model_.files};
  for (const auto& [name, index] : latest_) {
    v1::TensorHeader header = headers_[index];
    tiles.Crop(header);
    versions_[index].bytes = wire::ByteSize(header).value_or(0);
    versions_[index].in_output = static_cast<uint32_t>(result.tensors.size());
    result.tensors.Add(std::move(header));
  }
  latest_.clear();
  headers_ = {};
  for (Version& version : versions_) {
    if (version.original != nullptr)
      version.original = &readers_.emplace_back(TensorSource{.read = version.original->read});
  }
  return result;
}

int64_t Rewrite::InputBytes(const Step& step) const {
  int64_t bytes = 0;
  for (const Input& input : step.inputs) bytes += versions_[input.version].bytes;
  return bytes;
}

void Rewrite::Skip(const std::vector<bool>& finished) {
  std::vector<bool> needed(steps_.size());
  for (size_t number = steps_.size(); number-- > 0;) {
    Step& step = steps_[number];
    step.skipped = finished[number] && !needed[number];
    if (step.skipped) continue;
    for (const Input& input : step.inputs) {
      if (const uint32_t maker = versions_[input.version].made_by; maker != kNone)
        needed[maker] = true;
    }
  }
}

absl::Status Rewrite::Run(ModelSink& output, const Inventory& result, Call run, int concurrency,
                          const Progress& progress, const CallOptions& call) {
  RETURN_IF_ERROR(CheckConcurrency(concurrency));
  RETURN_IF_ERROR(BeginOutput(output, result));
  std::vector<const Version*> copies;
  int64_t total = 0;
  for (const Version& version : versions_) {
    if (version.original == nullptr || version.in_output == kNone) continue;
    copies.push_back(&version);
    total += version.bytes;
  }
  std::vector<std::vector<size_t>> needs(steps_.size());
  int64_t done = 0;
  for (size_t number = 0; number < steps_.size(); ++number) {
    const Step& step = steps_[number];
    total += InputBytes(step);
    if (step.skipped) done += InputBytes(step);
    for (const Input& input : step.inputs) {
      if (const uint32_t maker = versions_[input.version].made_by; maker != kNone)
        needs[number].push_back(maker);
    }
  }

  const auto advance = [&](int64_t bytes) {
    const std::lock_guard lock(mutex_);
    done += bytes;
    if (progress) progress(done, total);
  };
  if (done > 0) advance(0);
  RETURN_IF_ERROR(RunJobs(needs, concurrency, call, [&](size_t number, const CallOptions& each) {
    return RunStep(number, output, run, advance, each);
  }));
  std::vector<std::byte> piece;
  for (const Version* version : copies) {
    const std::string label = wire::TensorLabel(result.tensors[version->in_output]);
    for (int64_t offset = 0; offset < version->bytes; offset += wire::kChunkBytes) {
      RETURN_IF_ERROR(CheckCall(call));
      piece.resize(std::min(wire::kChunkBytes, version->bytes - offset));
      RETURN_IF_ERROR(Within(label, version->original->read(offset, piece)));
      RETURN_IF_ERROR(output.Write(version->in_output, offset, piece));
      advance(std::ssize(piece));
    }
  }
  advance(0);
  return absl::OkStatus();
}

absl::Status Rewrite::RunStep(size_t number, ModelSink& output, Call run,
                              const std::function<void(int64_t)>& advance,
                              const CallOptions& call) {
  const Step& step = steps_[number];
  if (step.skipped) return absl::OkStatus();
  int64_t counted = 0;
  const auto sent = [&](int64_t bytes) {
    if (bytes > counted) advance(bytes - std::exchange(counted, bytes));
  };
  TensorTraffic traffic{.sources = std::vector<const TensorSource*>(step.declared), .sent = sent};
  std::unique_lock lock(mutex_);
  for (const auto [declared, index] : step.inputs) {
    const TensorSource* original = versions_[index].original;
    traffic.sources[declared] = original != nullptr ? original : &kept_.at(index).source;
  }
  for (uint32_t index = step.first_output; index < step.first_output + step.outputs; ++index) {
    const Version& version = versions_[index];
    if (version.in_output != kNone) continue;
    Kept& kept = kept_[index];
    kept.data.resize(version.bytes);
    kept.source = TensorSource::Of({DType::kU8, {version.bytes}, kept.data});
  }
  lock.unlock();
  traffic.receive = [&](int place, int64_t offset, Bytes data) {
    const uint32_t index = step.first_output + place;
    const Version& version = versions_[index];
    const std::lock_guard writing(mutex_);
    if (version.in_output == kNone) {
      std::ranges::copy(data, kept_.at(index).data.begin() + offset);
      return absl::OkStatus();
    }
    const int64_t wanted = std::clamp<int64_t>(version.bytes - offset, 0, std::ssize(data));
    return wanted > 0 ? output.Write(version.in_output, offset, data.first(wanted))
                      : absl::OkStatus();
  };
  RETURN_IF_ERROR(run(number, traffic, call));
  sent(InputBytes(step));
  lock.lock();
  for (const Input& input : step.inputs) kept_.erase(input.version);
  return absl::OkStatus();
}

}  // namespace quantd::client
