#pragma once

#include "client/model/names.h"
#include "client/model/plan/resolve.h"

namespace quantd::client {

// The calls that quantize a model: one for each rule in each unit. A call that rescales a layer
// comes before the one that quantizes it.
class Calls {
 public:
  // The arguments must outlive the result.
  static absl::StatusOr<Calls> Of(const Selection& selection, const Layers& layers,
                                  const std::vector<v1::Unit>& units);

  size_t size() const { return calls_.size(); }
  // With its `rule`, `unit` and `tensors`. It is made anew each time, as all would not fit.
  v1::QuantizeRequest::Start operator[](size_t number) const;

 private:
  struct Call {
    const v1::Rule* rule;
    const v1::Unit* unit;            // Null for a layer that is in none.
    const std::string* first_layer;  // Of the call's consumers.
  };

  Calls(const Selection& selection, const Layers& layers)
      : selection_(&selection), layers_(&layers) {}

  // Null for a layer that is not quantized in its unit.
  const v1::Rule* RuleOf(const v1::Consumer& consumer) const;
  std::vector<absl::string_view> QuantizedBy(const Call& call) const;
  absl::Status AddUnit(const v1::Unit& unit);
  absl::Status Order();

  const Selection* selection_;
  const Layers* layers_;
  std::vector<Call> calls_;
  NameSet rescaled_;        // The layers that a fold changes,
  NameSet rescaled_first_;  // and those of them that are the first that a call quantizes.
};

}  // namespace quantd::client
