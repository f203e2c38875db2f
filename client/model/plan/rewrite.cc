#include "client/model/plan/rewrite.h"

#include <algorithm>

#include "client/model/plan/jobs.h"
#include "client/model/plan/waiting.h"
#include "kernels/base/status.h"
#include "proto/wire.h"

namespace quantd::client {

Rewrite::Rewrite(const Model& model) : model_(model) {
  for (const auto& [name, source] : model.tensors) {
    latest_[name] = versions_.size();
    versions_.push_back({wire::HeaderNamed(name, source.dtype, source.shape),
                         ByteSize(source.dtype, source.shape).value_or(0), &source});
  }
}

absl::Status Rewrite::Declare(const Tensors& tensors, const v1::Admission& admission) {
  Step step{.admission = admission};
  constexpr size_t kGone = SIZE_MAX;
  for (const v1::TensorHeader& tensor : tensors) {
    const auto latest = latest_.find(wire::TensorName(tensor));
    step.declared.push_back(latest != latest_.end() ? latest->second : kGone);
  }
  for (const int input : admission.inputs()) {
    if (input < 0 || input >= tensors.size())
      return Invalid("the plan reads tensor %d of %d; plan the run again", input, tensors.size());
    const v1::TensorHeader* own = Find(wire::TensorName(tensors[input]));
    if (own == nullptr) {
      return Invalid("%s is missing, or used by two encodings; use the file as it was written",
                     wire::TensorLabel(tensors[input]));
    }
    if (own->SerializeAsString() != tensors[input].SerializeAsString())
      return Unready("%s has changed its type or shape; plan the run again",
                     wire::TensorLabel(*own));
    latest_.erase(wire::TensorName(*own));
  }
  for (const v1::TensorHeader& header : admission.outputs()) {
    if (!latest_.try_emplace(wire::TensorName(header), versions_.size()).second) {
      return Invalid("%s exists already, and would be overwritten; rename it",
                     wire::TensorLabel(header));
    }
    step.outputs.push_back(versions_.size());
    ASSIGN_OR_RETURN(const int64_t bytes, wire::ByteSize(header));
    versions_.push_back({.header = header, .bytes = bytes, .made_by = steps_.size()});
  }
  steps_.push_back(std::move(step));
  return absl::OkStatus();
}

const v1::TensorHeader* Rewrite::Find(const std::string& name) const {
  const auto latest = latest_.find(name);
  return latest != latest_.end() ? &versions_[latest->second].header : nullptr;
}

ModelSink::Manifest Rewrite::Result(std::vector<v1::Encoding> encodings) const {
  ModelSink::Manifest result{{}, std::move(encodings), model_.metadata, model_.files};
  result.tensors.reserve(latest_.size());
  for (const auto& [name, version] : latest_) result.tensors.push_back(versions_[version].header);
  return result;
}

int64_t Rewrite::InputBytes(const Step& step) const {
  int64_t bytes = 0;
  for (const int input : step.admission.inputs()) bytes += versions_[step.declared[input]].bytes;
  return bytes;
}

void Rewrite::Skip(const std::set<size_t>& finished) {
  std::set<size_t> needed;
  for (size_t number = steps_.size(); number-- > 0;) {
    Step& step = steps_[number];
    step.skipped = finished.contains(number) && !needed.contains(number);
    if (step.skipped) continue;
    for (const int input : step.admission.inputs()) {
      if (const auto maker = versions_[step.declared[input]].made_by) needed.insert(*maker);
    }
  }
}

absl::Status Rewrite::Run(ModelSink& output, const ModelSink::Manifest& result, Call run,
                          int concurrency, const Progress& progress, const CallOptions& call) {
  constexpr int kMaxConcurrency = 256;
  if (concurrency < 1 || concurrency > kMaxConcurrency) {
    return Invalid("concurrency is %d; choose from 1 to %d", concurrency, kMaxConcurrency);
  }
  std::vector<const Version*> copies;
  int64_t total = 0;
  size_t position = 0;
  for (const auto& [name, index] : latest_) {
    Version& version = versions_[index];
    version.in_output = position++;
    if (version.original == nullptr) continue;
    copies.push_back(&version);
    total += version.bytes;
  }
  std::vector<std::vector<size_t>> needs;
  int64_t done = 0;
  for (const Step& step : steps_) {
    total += InputBytes(step);
    if (step.skipped) done += InputBytes(step);
    needs.emplace_back();
    for (const int input : step.admission.inputs()) {
      if (const auto maker = versions_[step.declared[input]].made_by)
        needs.back().push_back(*maker);
    }
  }
  RETURN_IF_ERROR(output.Begin(result));

  const auto advance = [&](int64_t bytes) {
    const std::lock_guard lock(writing_);
    done += bytes;
    if (progress) progress(done, total);
  };
  if (done > 0) advance(0);
  RETURN_IF_ERROR(RunJobs(needs, concurrency, call, [&](size_t number, const CallOptions& each) {
    return RunStep(number, output, run, advance, each);
  }));
  std::vector<std::byte> piece;
  for (const Version* version : copies) {
    for (int64_t offset = 0; offset < version->bytes; offset += wire::kChunkBytes) {
      RETURN_IF_ERROR(CheckCall(call));
      piece.resize(std::min(wire::kChunkBytes, version->bytes - offset));
      RETURN_IF_ERROR(
          Within(wire::TensorLabel(version->header), version->original->read(offset, piece)));
      RETURN_IF_ERROR(output.Write(version->in_output.value(), offset, piece));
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
  TensorTraffic traffic{.sources = std::vector<const TensorSource*>(step.declared.size()),
                        .expected = &step.admission,
                        .sent = sent};
  for (const int input : step.admission.inputs()) {
    const Version& version = versions_[step.declared[input]];
    traffic.sources[input] = version.original != nullptr ? version.original : &version.kept->source;
  }
  for (const size_t index : step.outputs) {
    Version& version = versions_[index];
    if (version.in_output) continue;
    version.kept = std::make_unique<Version::Kept>();
    version.kept->data.resize(version.bytes);
    version.kept->source = TensorSource::Of({DType::kU8, {version.bytes}, version.kept->data});
  }
  traffic.receive = [&](int index, int64_t offset, Bytes data) {
    Version& version = versions_[step.outputs[index]];
    const std::lock_guard lock(writing_);
    if (version.in_output) return output.Write(*version.in_output, offset, data);
    std::copy(data.begin(), data.end(), version.kept->data.begin() + offset);
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(run(number, traffic, call));
  sent(InputBytes(step));
  for (const int input : step.admission.inputs()) versions_[step.declared[input]].kept.reset();
  return absl::OkStatus();
}

}  // namespace quantd::client
