#include "server/sessions/bounds_desk.h"

#include "kernels/base/status.h"

namespace quantd::server {
namespace {

constexpr size_t kMaxKeptBytes = 32 << 20;
constexpr size_t kMaxKeptPages = 256;
constexpr double kNotableShare = 0.1;  // A commit of more has changed the bounds much.
constexpr absl::Duration kKeptFor = absl::Seconds(3);
constexpr absl::Duration kLeastWait = absl::Milliseconds(300);
constexpr absl::Duration kWaitForWholeRanges = absl::Seconds(2);

}  // namespace

absl::StatusOr<BoundsTurns::Turn> BoundsTurns::Take(const Caller& caller) {
  // What a turn weighs is known only once it is next.
  ASSIGN_OR_RETURN(const auto place, front_.Reserve(1, caller));
  Turn turn;
  ASSIGN_OR_RETURN(turn.place, turns_.Reserve(Weight(), caller));
  ASSIGN_OR_RETURN(turn.on_its_way, on_their_way_.Reserve(1, caller));
  return turn;
}

int64_t BoundsTurns::Weight() const { return has_bounds_ ? 1 : kMostAtOnce / kFirstAtOnce; }

void BoundsTurns::Lighten(Turn& turn) {
  has_bounds_ = true;
  turn.place.ShrinkTo(1);
}

void BoundsTurns::Count(double share) {
  share_ = std::min(share, 1.0);
  if (share > kNotableShare) outdated_until_ = absl::GetCurrentTimeNanos();
}

Company BoundsTurns::company() const {
  return {[this] { return on_their_way_.holders() > 0; },
          kLeastWait + share_.load() * kWaitForWholeRanges};
}

absl::StatusOr<BoundsDesk::Page> BoundsDesk::Read(Store& store, const SessionKey& session,
                                                  std::span<const v1::EntryKey> keys,
                                                  absl::Time read_after) {
  std::string name = session.text();
  for (const v1::EntryKey& key : keys) key.AppendToString(&(name += '\0'));
  // Of those who ask together, one reads.
  const std::shared_ptr<Reading> reading = readings_.Get(name);
  ASSIGN_OR_RETURN(const auto turn, reading->turn.Reserve(1, Caller::Current()));
  {
    const std::lock_guard lock(mutex_);
    const auto is_good = [&, oldest = std::max(read_after, absl::Now() - kKeptFor)](
                             const Kept& each) { return each.read > oldest && each.name == name; };
    if (const auto found = std::ranges::find_if(kept_, is_good); found != kept_.end())
      return found->page;
  }
  ASSIGN_OR_RETURN(std::vector<v1::Bounds> found, store.ReadBounds(session, keys));
  const bool has_any =
      std::ranges::any_of(found, [](const auto& each) { return !each.data().empty(); });
  v1::ObserveResponse response;
  for (v1::Bounds& bounds : found) *response.mutable_bounds()->add_bounds() = std::move(bounds);
  Page page{SharedBytes::Of(response.SerializeAsString()), has_any};
  if (!has_any) return page;  // The first commit will change that.

  const std::lock_guard lock(mutex_);
  kept_bytes_ +=
      kept_.emplace_back(Kept{name, absl::Now(), page, name.size() + page.message.bytes.size()})
          .bytes;
  while (kept_bytes_ > kMaxKeptBytes || kept_.size() > kMaxKeptPages) {
    kept_bytes_ -= kept_.front().bytes;
    kept_.pop_front();
  }
  return page;
}

}  // namespace quantd::server
