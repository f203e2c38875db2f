#include "client/model/plan/stepwise_output.h"

#include "client/model/plan/resume.h"
#include "client/model/plan/waiting.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/wire.h"

namespace quantd::client {
namespace {

absl::Status NotAsPlanned(const std::string& name) {
  return Invalid(
      "the tensor %s did not come out as the whole model's plan has it; check that calibration "
      "reaches its layer, or leave that out with `ignore`",
      Quote(name));
}

}  // namespace

// Passes a dry run on to the output's sink, and keeps what that settles.
class StepwiseOutput::Planner final : public ModelSink {
 public:
  explicit Planner(StepwiseOutput& output) : output_(output), sink_(*output.sink_) {}

  absl::Status Arrange(Model& model) override { return sink_.Arrange(model); }
  absl::Status Adapt(const Model& model, v1::Recipe& recipe,
                     std::vector<v1::Unit>& units) override {
    return sink_.Adapt(model, recipe, units);
  }
  absl::Status Select(Model& model, Selection& selection) override {
    RETURN_IF_ERROR(sink_.Select(model, selection));
    output_.model_ = model;
    return absl::OkStatus();
  }
  absl::StatusOr<std::vector<std::string>> Check(const Manifest& manifest) override {
    output_.manifest_ = manifest;
    return sink_.Check(manifest);
  }
  absl::Status Begin(const Manifest& /*manifest*/) override { return NotDry(); }
  absl::Status Write(size_t /*tensor*/, int64_t /*offset*/, Bytes /*data*/) override {
    return NotDry();
  }
  absl::Status Commit() override { return NotDry(); }

 private:
  static absl::Status NotDry() { return absl::InternalError("the plan's run is not a dry one"); }

  StepwiseOutput& output_;
  ModelSink& sink_;
};

absl::StatusOr<std::unique_ptr<StepwiseOutput>> StepwiseOutput::Begin(
    std::unique_ptr<ModelSink> sink, formats::WorkFolder& work,
    absl::FunctionRef<absl::Status(ModelSink&)> dry_run) {
  std::unique_ptr<StepwiseOutput> output(new StepwiseOutput(std::move(sink), work));
  Planner planner(*output);
  RETURN_IF_ERROR(dry_run(planner));
  const ModelSink::Manifest& manifest = output->manifest_;
  const std::optional<ModelSink::Destination> destination = output->sink_->destination();
  if (!destination)
    return Invalid("that format cannot be written in steps; use raw or compressed-tensors");
  RETURN_IF_ERROR(work.Require(destination->settings));
  RETURN_IF_ERROR(work.Require(IdentityOf(Inventory::Of(manifest))));
  output->sink_->StageIn(work.staging());
  RETURN_IF_ERROR(output->sink_->Begin(manifest));
  for (size_t i = 0; i < manifest.tensors.size(); ++i)
    output->places_[wire::TensorName(manifest.tensors[i])] = i;
  for (const v1::Encoding& encoding : manifest.encodings)
    output->encodings_[wire::TensorName(encoding.tensor())] = &encoding;
  for (const v1::Checkpoint& checkpoint : work.earlier())
    output->written_.insert(checkpoint.tensors().begin(), checkpoint.tensors().end());
  return output;
}

absl::Status StepwiseOutput::Write(const Model& part, const CallOptions& call) {
  std::set<std::string> encoded;
  for (const v1::Encoding& encoding : part.encodings) {
    const std::string& name = *encoded.insert(wire::TensorName(encoding.tensor())).first;
    const auto planned = encodings_.find(name);
    if (planned == encodings_.end() ||
        planned->second->SerializeAsString() != encoding.SerializeAsString())
      return NotAsPlanned(name);
  }
  for (const auto& [name, source] : part.tensors) {
    if (encodings_.contains(name) && !encoded.contains(name)) return NotAsPlanned(name);
    RETURN_IF_ERROR(WriteTensor(name, source, call));
    written_.insert(name);
    next_.add_tensors(name);
  }
  return absl::OkStatus();
}

absl::Status StepwiseOutput::WriteTensor(const std::string& name, const TensorSource& source,
                                         const CallOptions& call) {
  const auto place = places_.find(name);
  const v1::TensorHeader header = wire::HeaderNamed(name, source.dtype, source.shape);
  if (place == places_.end() ||
      manifest_.tensors[place->second].SerializeAsString() != header.SerializeAsString())
    return NotAsPlanned(name);
  ASSIGN_OR_RETURN(const int64_t bytes, wire::ByteSize(header));
  std::vector<std::byte> piece;
  for (int64_t offset = 0; offset < bytes; offset += wire::kChunkBytes) {
    RETURN_IF_ERROR(CheckCall(call));
    piece.resize(std::min(wire::kChunkBytes, bytes - offset));
    RETURN_IF_ERROR(Within(wire::TensorLabel(header), source.read(offset, piece)));
    RETURN_IF_ERROR(sink_->Write(place->second, offset, piece));
  }
  return absl::OkStatus();
}

absl::Status StepwiseOutput::Checkpoint(const std::string& note) {
  next_.set_note(note);
  return work_.Add(std::exchange(next_, {}));
}

absl::Status StepwiseOutput::Commit(const CallOptions& call) {
  for (const auto& [name, place] : places_) {
    if (written_.contains(name)) continue;
    if (encodings_.contains(name) || !model_.tensors.contains(name)) return NotAsPlanned(name);
    RETURN_IF_ERROR(WriteTensor(name, model_.tensors.at(name), call));
  }
  RETURN_IF_ERROR(sink_->Commit());
  work_.Discard();
  return absl::OkStatus();
}

}  // namespace quantd::client
