// What is known of a unit's input. Stages read its statistics here and nowhere else, so they always
// see the input as it is now: divided by the factors of this call's transforms, and by those of a
// fold that an earlier call made.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "kernels/base/pages.h"
#include "kernels/fitting/gram.h"
#include "server/pipeline/plan.h"
#include "server/sessions/snapshot.h"

namespace quantd::server {

// A job works on a copy of the planned one, which must not outlive its streams.
class UnitInput {
 public:
  using Found = Snapshot::Found;
  // What tells entries apart: role and layer. One that came with the call has no role.
  using Id = std::pair<int, std::string>;
  static Id IdOf(const Found& found) {
    return {found.entry.key().role(), found.entry.key().layer()};
  }

  // Takes the tensors that bring statistics for those consumers.
  static absl::StatusOr<UnitInput> Create(const std::vector<v1::Consumer>& targets, Plan& plan,
                                          Snapshot& session);

  // Whether an earlier call has folded factors into the unit.
  bool was_folded() const { return folded_scale_.has_value(); }
  // The entry with a layer's ranges, and perhaps its moments.
  absl::StatusOr<std::optional<Found>> FindRanges(const std::string& layer) const;
  // These two are from the call's tensors, or else from the session.
  absl::StatusOr<std::optional<Found>> FindMoments(const std::string& layer) const;
  absl::StatusOr<std::optional<Found>> FindGram(const std::string& layer) const;

  // Tells the plan of the memory that reading an entry's ranges takes.
  static void ReserveRanges(const Found& entry, Plan& plan);

  // What an entry with moments or a Gram matrix takes on the device, and while it is read.
  static int64_t DeviceBytes(const Found& entry);
  static int64_t LoadingBytes(const Found& entry);

  // Reads those tensors, which are the unit's first. The rest of the methods are for after that.
  absl::Status Receive(Exchange& io);

  // From now on each channel is divided by its factor, which is that of all transforms so far.
  void SetFactors(const std::vector<float>& factors);

  // max |x| of each channel over those entries. Channels that all lack, up to `width`, get 1.
  absl::StatusOr<std::vector<float>> Magnitudes(std::span<const Found> entries, int64_t width);
  // Each channel's sum of squares, from an entry with moments or a Gram matrix.
  absl::StatusOr<std::vector<double>> Signal(const Found& entry);

  enum class Basis : uint8_t {
    kTransformed,  // For the weights times the factors,
    kAsSent,       // or as the caller sent them.
  };
  // Valid until another entry's is asked for: only one is held at a time.
  absl::StatusOr<kernels::Gram> Gram(const Found& entry, Basis basis, kernels::Stream& stream);

 private:
  struct Loaded {
    Id id;
    Statistics statistics;  // Without its Gram matrix, which is the following.
    std::vector<double> signal = {};
    std::vector<float, PageAllocator<float>> gram = {};
    double gram_unit = 1;
  };

  static Loaded InSinglePrecision(const Id& id, Statistics statistics);

  explicit UnitInput(Snapshot& session) : session_(&session) {}

  absl::StatusOr<std::shared_ptr<Loaded>> Load(const Found& entry);
  // What each observed channel is multiplied by. Empty for ones.
  std::vector<float> Scales(Basis basis) const;

  Snapshot* session_;
  std::optional<Input> folded_scale_;
  std::vector<Input> given_grams_;
  std::vector<Input> given_squares_;
  std::map<std::string, size_t> given_gram_of_;  // By layer, a place in those.

  std::vector<float> folded_;
  std::vector<float> inverse_;
  std::map<Id, std::shared_ptr<Loaded>> received_;  // Those that came with the call.
  std::shared_ptr<Loaded> gram_;                    // The session's that was last used.
  std::map<Id, std::vector<float>> magnitudes_;
  // The Gram matrix that is on the device.
  std::optional<Id> mirrored_;
  std::shared_ptr<kernels::Buffer> mirror_;
};

}  // namespace quantd::server
