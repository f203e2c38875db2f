#include "server/scheduling/budget.h"

#include <algorithm>
#include <utility>

#include "kernels/base/status.h"
#include "kernels/base/text.h"

namespace quantd::server {

struct Budget::Request {
  int64_t amount;
  const Caller& caller;
  bool is_queued = true;
  std::optional<std::list<Holding>::iterator> granted = {};
};

Budget::Reservation& Budget::Reservation::operator=(Reservation&& other) noexcept {
  std::swap(budget_, other.budget_);
  std::swap(holding_, other.holding_);
  other.ShrinkTo(0);
  return *this;
}

int64_t Budget::Reservation::amount() const { return budget_ != nullptr ? holding_->amount : 0; }

void Budget::Reservation::ShrinkTo(int64_t amount) {
  if (amount >= this->amount()) return;
  Budget& budget = *budget_;
  const std::lock_guard lock(budget.mutex_);
  const int64_t freed = std::exchange(holding_->amount, amount) - amount;
  const int64_t of_spare = std::min(freed, holding_->from_spare);
  holding_->from_spare -= of_spare;
  budget.from_spare_ -= of_spare;
  budget.reserved_ -= freed;
  const auto share = holding_->share;
  share->second.held -= freed;
  share->second.turn = ++budget.turns_;
  if (amount == 0) std::exchange(budget_, nullptr)->Forget(holding_);
  budget.Settle(share);
}

void Budget::Reservation::Absorb(Reservation other) {
  if (other.budget_ == nullptr) return;
  if (budget_ == nullptr) {
    *this = std::move(other);
    return;
  }
  const std::lock_guard lock(budget_->mutex_);
  holding_->amount += other.holding_->amount;
  holding_->from_spare += other.holding_->from_spare;
  std::exchange(other.budget_, nullptr)->Forget(other.holding_);
}

absl::Status Budget::CheckFits(int64_t bytes) const {
  if (bytes <= limits_.capacity) return absl::OkStatus();
  return Error(absl::StatusCode::kResourceExhausted,
               "it needs %s of server memory, but the whole budget is %s; raise --memory-budget",
               ByteString(bytes), ByteString(limits_.capacity));
}

absl::StatusOr<Budget::Reservation> Budget::Reserve(int64_t amount, const Caller& caller,
                                                    absl::Time give_up) {
  RETURN_IF_ERROR(CheckFits(amount));
  Reservation reservation;
  if (amount == 0) return reservation;
  Request request{amount, caller};
  std::unique_lock lock(mutex_);
  const auto share = shares_.try_emplace(caller.tenant.name, Share{.turn = turns_}).first;
  std::list<Request*>& queue = share->second.queue;
  const auto place = queue.insert(queue.end(), &request);
  ++waiting_;
  GrantWhatFits();
  if (waiting_ > limits_.max_waiting) {
    // The newest call of the longest queue gives way.
    auto longest = share;
    for (auto each = shares_.begin(); each != shares_.end(); ++each) {
      if (each->second.queue.size() > longest->second.queue.size()) longest = each;
    }
    Dequeue(longest->second, std::prev(longest->second.queue.end()));
    Settle(longest);
  }
  if (request.is_queued && absl::Now() < give_up) Settle(share);
  while (request.is_queued) {
    absl::Status status = caller.CheckWaiting();
    if (absl::Now() >= give_up)
      status.Update(absl::UnavailableError("the server is busy; try again"));
    if (!status.ok()) {
      Dequeue(share->second, place);
      Settle(share);
      return status;
    }
    lock.unlock();
    caller.Wait(give_up);
    lock.lock();
  }
  if (!request.granted) {
    return Error(absl::StatusCode::kUnavailable,
                 "%d calls are already waiting for the server's memory; try again",
                 limits_.max_waiting);
  }
  reservation.budget_ = this;
  reservation.holding_ = *request.granted;
  lock.unlock();
  return reservation;
}

void Budget::GrantWhatFits() {
  const auto rank = [](const Share& share) { return std::pair(share.held, share.turn); };
  while (waiting_ > 0) {
    auto next = shares_.end();
    auto modest = shares_.end();
    for (auto each = shares_.begin(); each != shares_.end(); ++each) {
      const Share& share = each->second;
      if (share.queue.empty()) continue;
      if (next == shares_.end() || rank(share) < rank(next->second)) next = each;
      const int64_t amount = share.queue.front()->amount;
      if (share.held + amount <= std::min(limits_.spare, limits_.capacity) &&
          from_spare_ + amount <= limits_.spare &&
          (modest == shares_.end() || rank(share) < rank(modest->second))) {
        modest = each;
      }
    }
    const bool fits =
        reserved_ - from_spare_ + next->second.queue.front()->amount <= limits_.capacity;
    if (!fits && modest == shares_.end()) return;
    Grant(fits ? next : modest, /*from_spare=*/!fits);
  }
}

void Budget::Grant(Shares::iterator share, bool from_spare) {
  Request& request = *share->second.queue.front();
  const Holding holding{share, request.caller.signals, request.amount,
                        from_spare ? request.amount : 0};
  request.granted = holdings_.insert(holdings_.end(), holding);
  if (is_wanted_) ++holding.signals->wanted_holdings;
  reserved_ += holding.amount;
  from_spare_ += holding.from_spare;
  share->second.held += holding.amount;
  share->second.turn = ++turns_;
  Dequeue(share->second, share->second.queue.begin());
}

void Budget::Dequeue(Share& share, std::list<Request*>::iterator place) {
  (*place)->is_queued = false;
  (*place)->caller.signals->event.Set();
  share.queue.erase(place);
  --waiting_;
}

void Budget::Forget(std::list<Holding>::iterator holding) {
  if (is_wanted_) --holding->signals->wanted_holdings;
  holdings_.erase(holding);
}

// Follows any change to `share`.
void Budget::Settle(Shares::iterator share) {
  if (share->second.held == 0 && share->second.queue.empty()) shares_.erase(share);
  GrantWhatFits();
  if (std::exchange(is_wanted_, waiting_ > 0) == (waiting_ > 0)) return;
  for (const Holding& holding : holdings_) {
    holding.signals->wanted_holdings += is_wanted_ ? 1 : -1;
    if (is_wanted_) holding.signals->event.Set();
  }
}

int64_t Budget::reserved() const {
  const std::lock_guard lock(mutex_);
  return reserved_;
}

size_t Budget::holders() const {
  const std::lock_guard lock(mutex_);
  return holdings_.size();
}

int Budget::waiting() const {
  const std::lock_guard lock(mutex_);
  return waiting_;
}

}  // namespace quantd::server
