#pragma once

#include <cstdint>
#include <limits>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "server/scheduling/caller.h"

namespace quantd::server {

// Something of which calls together may hold only so much: bytes of memory, or turns at the store.
// The tenant that holds least is served first, and its calls in the order that they came, so a
// large one is not starved. Thread-safe.
class Budget {
  struct Holding;

 public:
  struct Limits {
    int64_t capacity = 0;
    // Beyond the capacity, for tenants that hold no more than this in all. So a neighbour that
    // has taken everything does not delay their small calls.
    int64_t spare = 0;
    int max_waiting = std::numeric_limits<int>::max();
  };

  // Gives its amount back when destroyed.
  class Reservation {
   public:
    Reservation() = default;
    Reservation(Reservation&& other) noexcept { *this = std::move(other); }
    Reservation& operator=(Reservation&& other) noexcept;
    ~Reservation() { ShrinkTo(0); }

    int64_t amount() const;
    // It cannot grow, since two holders that both waited to could wait for ever.
    void ShrinkTo(int64_t amount);
    // Takes over another of the same caller's, from the same budget.
    void Absorb(Reservation other);

   private:
    friend class Budget;
    Budget* budget_ = nullptr;
    std::list<Holding>::iterator holding_;
  };

  explicit Budget(const Limits& limits) : limits_(limits) {}

  // ResourceExhausted if so many bytes can never be reserved.
  absl::Status CheckFits(int64_t bytes) const;
  // Waits its turn. Unavailable if the tenant's share of the queue is full, or at `give_up`.
  absl::StatusOr<Reservation> Reserve(int64_t amount, const Caller& caller,
                                      absl::Time give_up = absl::InfiniteFuture());

  int64_t capacity() const { return limits_.capacity; }
  int64_t reserved() const;
  int waiting() const;
  size_t holders() const;

 private:
  struct Request;
  struct Share {
    int64_t held = 0;
    int64_t turn = 0;  // Among tenants that hold as much, the lowest is next.
    std::list<Request*> queue;
  };
  using Shares = std::map<std::string, Share>;  // Of the tenants that hold or wait.
  struct Holding {
    Shares::iterator share;
    std::shared_ptr<Caller::Signals> signals;
    int64_t amount = 0;
    int64_t from_spare = 0;  // Of that.
  };

  // These need the lock.
  void GrantWhatFits();
  void Grant(Shares::iterator share, bool from_spare);
  void Dequeue(Share& share, std::list<Request*>::iterator place);
  void Forget(std::list<Holding>::iterator holding);
  void Settle(Shares::iterator share);

  const Limits limits_;
  mutable std::mutex mutex_;  // Guards the rest.
  Shares shares_;
  std::list<Holding> holdings_;
  int64_t reserved_ = 0;
  int64_t from_spare_ = 0;  // Of that.
  int64_t turns_ = 0;
  int waiting_ = 0;
  bool is_wanted_ = false;  // As the holders were last told.
};

}  // namespace quantd::server
