#include "server/pipeline/unit_input.h"

#include <algorithm>
#include <cmath>

#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/statistics.h"
#include "proto/units.h"
#include "server/pipeline/given_gram.h"
#include "server/pipeline/slabs.h"

namespace quantd::server {
namespace {

UnitInput::Found EntryOf(const Input& given) {
  UnitInput::Found found{.spec = {.width = given.elements, .moments = true}};
  if (given.role == wire::kInputGramRole) found.spec = {.width = WidthOfGram(given), .gram = true};
  found.entry.mutable_key()->set_layer(given.layer);
  return found;
}

absl::StatusOr<Input> TakeSquares(Plan& plan, const v1::Consumer& target) {
  ASSIGN_OR_RETURN(Input squares, plan.TakeStatistics(target.layer(), wire::kInputSquaresRole));
  ASSIGN_OR_RETURN(const Input weight, plan.Describe(target.layer(), "weight"));
  if (weight.shape.size() != 2 || squares.shape != Shape{weight.shape[wire::InputAxis(target)]}) {
    return Invalid("%s has shape %s, and its weight %s; give one for each input of a matrix",
                   squares.Label(), ShapeString(squares.shape), ShapeString(weight.shape));
  }
  if (plan.Has(target.layer(), wire::kInputGramRole))
    return Invalid("%s is the diagonal of its input_gram; send only that", squares.Label());
  plan.Hold(squares.bytes + 64 * squares.elements, Memory::kHost);
  return squares;
}

std::vector<double> Rescaled(std::vector<double> signal, const std::vector<float>& scales) {
  for (size_t i = 0; i < scales.size(); ++i) signal[i] = signal[i] * scales[i] * scales[i];
  return signal;
}

}  // namespace

// Sums may be beyond F32's range. Their unit is a power of two, which changes no digit, and leaves
// as much of that range below the largest as is safe.
UnitInput::Loaded UnitInput::InSinglePrecision(const Id& id, Statistics statistics) {
  constexpr int kLargestExponent = 100;
  std::vector<double> diagonal = statistics.GramDiagonal();
  const std::vector<double> gram = std::exchange(statistics.gram, {});
  Loaded loaded{id, std::move(statistics)};
  loaded.signal = gram.empty() ? loaded.statistics.sum_squares : std::move(diagonal);
  if (gram.empty()) return loaded;
  int exponent = 0;
  std::frexp(std::max(std::ranges::max(loaded.signal), 1e-200), &exponent);
  loaded.gram_unit = std::ldexp(1.0, exponent - kLargestExponent);
  loaded.gram.resize(gram.size());
  std::ranges::transform(gram, loaded.gram.begin(), [inverse = 1 / loaded.gram_unit](double sum) {
    return static_cast<float>(sum * inverse);
  });
  return loaded;
}

int64_t UnitInput::DeviceBytes(const Found& entry) { return 4 * entry.spec.gram_size(); }

// A session's is held twice. One that comes with the call has its memory from the start.
int64_t UnitInput::LoadingBytes(const Found& entry) {
  const v1::EntryKey& key = entry.entry.key();
  const bool is_given = key.role() == v1::EntryKey::ROLE_UNSPECIFIED && !key.layer().empty();
  return is_given ? 0 : 2 * entry.spec.bytes();
}

absl::StatusOr<UnitInput> UnitInput::Create(const std::vector<v1::Consumer>& targets, Plan& plan,
                                            Snapshot& session) {
  UnitInput input(session);
  if (plan.Has(targets[0].layer(), wire::kFoldedScaleRole)) {
    ASSIGN_OR_RETURN(const Input scale,
                     plan.TakeStatistics(targets[0].layer(), wire::kFoldedScaleRole));
    for (const v1::Consumer& target : targets) {
      ASSIGN_OR_RETURN(const Input weight, plan.Describe(target.layer(), "weight"));
      if (weight.shape.size() >= 2 && weight.shape[wire::InputAxis(target)] == scale.elements)
        continue;
      return Invalid(
          "%s has %d values, which are not for the inputs of %s; send it as it was returned",
          scale.Label(), scale.elements, weight.Label());
    }
    plan.Hold(scale.bytes + 12 * scale.elements, Memory::kHost);
    input.folded_scale_ = scale;
  }
  for (const v1::Consumer& target : targets) {
    if (plan.Has(target.layer(), wire::kInputSquaresRole)) {
      ASSIGN_OR_RETURN(input.given_squares_.emplace_back(), TakeSquares(plan, target));
    }
  }
  for (const v1::Consumer& target : targets) {
    if (!plan.Has(target.layer(), wire::kInputGramRole)) continue;
    ASSIGN_OR_RETURN(Input gram, TakeGram(plan, target.layer(), wire::kInputGramRole));
    input.given_gram_of_[target.layer()] = input.given_grams_.size();
    input.given_grams_.push_back(std::move(gram));
  }
  for (const v1::Consumer& target : targets) {
    if (target.gram_of().empty()) continue;
    const auto shared = std::ranges::find(input.given_grams_, target.gram_of(), &Input::layer);
    if (shared == input.given_grams_.end()) {
      return Invalid("%s has the gram_of %s, which brings no input_gram in its unit; send that one",
                     LayerLabel(target.layer()), Quote(target.gram_of()));
    }
    input.given_gram_of_.try_emplace(target.layer(), shared - input.given_grams_.begin());
  }
  return input;
}

absl::StatusOr<std::optional<UnitInput::Found>> UnitInput::FindRanges(
    const std::string& layer) const {
  return session_->Find(layer, v1::EntryKey::ROLE_INPUT);
}

absl::StatusOr<std::optional<UnitInput::Found>> UnitInput::FindMoments(
    const std::string& layer) const {
  const auto given = std::ranges::find(given_squares_, layer, &Input::layer);
  if (given != given_squares_.end()) return EntryOf(*given);
  ASSIGN_OR_RETURN(std::optional<Found> ranges, FindRanges(layer));
  return ranges && ranges->spec.moments ? std::move(ranges) : std::nullopt;
}

absl::StatusOr<std::optional<UnitInput::Found>> UnitInput::FindGram(
    const std::string& layer) const {
  const auto given = given_gram_of_.find(layer);
  if (given == given_gram_of_.end()) return session_->Find(layer, v1::EntryKey::ROLE_GRAM);
  return EntryOf(given_grams_[given->second]);
}

void UnitInput::ReserveRanges(const Found& entry, Plan& plan) {
  plan.Hold(4 * entry.spec.width, Memory::kHost);
  plan.Borrow(3 * entry.spec.bytes(), Memory::kHost);
}

absl::Status UnitInput::Receive(Exchange& io) {
  if (folded_scale_) {
    ASSIGN_OR_RETURN(folded_, ReceiveFloats(io, *folded_scale_));
    if (const float least = std::ranges::min(folded_); least <= 0)
      return Invalid("%s holds %g; send it as it was returned", folded_scale_->Label(), least);
  }
  for (const Input& input : given_squares_) {
    ASSIGN_OR_RETURN(const std::vector<float> squares, ReceiveFloats(io, input));
    if (const float least = std::ranges::min(squares); least < 0)
      return Invalid("%s holds %g; send the sums of squares of the inputs", input.Label(), least);
    const Id id = IdOf(EntryOf(input));
    received_[id] = std::make_shared<Loaded>(
        Loaded{id, Statistics::Empty({.width = input.elements}), {squares.begin(), squares.end()}});
  }
  for (const Input& gram : given_grams_) {
    ASSIGN_OR_RETURN(ReceivedGram given, ReceiveGram(io, gram));
    const Id id = IdOf(EntryOf(gram));
    received_[id] =
        std::make_shared<Loaded>(Loaded{id, Statistics::Empty({.width = WidthOfGram(gram)}),
                                        std::move(given.diagonal), std::move(given.packed)});
  }
  return absl::OkStatus();
}

void UnitInput::SetFactors(const std::vector<float>& factors) {
  inverse_.clear();
  for (const float factor : factors) inverse_.push_back(1 / factor);
}

std::vector<float> UnitInput::Scales(Basis basis) const {
  if (basis == Basis::kAsSent || inverse_.empty()) return folded_;
  std::vector<float> scales = inverse_;
  for (size_t i = 0; i < folded_.size(); ++i) scales[i] *= folded_[i];
  return scales;
}

absl::StatusOr<std::shared_ptr<UnitInput::Loaded>> UnitInput::Load(const Found& entry) {
  const Id id = IdOf(entry);
  if (received_.contains(id)) return received_.at(id);
  if (entry.spec.gram) {
    if (gram_ != nullptr && gram_->id == id) return gram_;
    mirrored_.reset();
    mirror_ = nullptr;
    gram_ = nullptr;
  }
  ASSIGN_OR_RETURN(Statistics statistics, session_->Load(entry));
  auto loaded = std::make_shared<Loaded>(InSinglePrecision(id, std::move(statistics)));
  if (entry.spec.gram) gram_ = loaded;
  return loaded;
}

absl::StatusOr<std::vector<float>> UnitInput::Magnitudes(std::span<const Found> entries,
                                                         int64_t width) {
  std::vector<float> largest;
  for (const Found& entry : entries) {
    std::vector<float>& own = magnitudes_[IdOf(entry)];
    if (own.empty()) {
      ASSIGN_OR_RETURN(const auto loaded, Load(entry));
      own = loaded->statistics.Magnitudes();
    }
    largest.resize(std::max(largest.size(), own.size()));
    for (size_t i = 0; i < own.size(); ++i) largest[i] = std::max(largest[i], own[i]);
  }
  largest.resize(width, 1);
  const std::vector<float> scales = Scales(Basis::kTransformed);
  for (size_t i = 0; i < scales.size(); ++i) largest[i] *= scales[i];
  return largest;
}

absl::StatusOr<std::vector<double>> UnitInput::Signal(const Found& entry) {
  ASSIGN_OR_RETURN(const auto loaded, Load(entry));
  return Rescaled(loaded->signal, Scales(Basis::kTransformed));
}

absl::StatusOr<kernels::Gram> UnitInput::Gram(const Found& entry, Basis basis,
                                              kernels::Stream& stream) {
  ASSIGN_OR_RETURN(const auto loaded, Load(entry));
  if (mirrored_ != loaded->id) {
    mirror_ = nullptr;
    ASSIGN_OR_RETURN(kernels::Buffer mirror,
                     stream.Mirror(std::as_writable_bytes(std::span(loaded->gram))));
    mirror_ = std::make_shared<kernels::Buffer>(std::move(mirror));
    mirrored_ = loaded->id;
  }
  return kernels::Gram{kernels::As<float>(*mirror_), loaded->gram_unit, Scales(basis),
                       Rescaled(loaded->signal, Scales(basis))};
}

}  // namespace quantd::server
