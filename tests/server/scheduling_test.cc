#include <latch>
#include <list>
#include <optional>

#include "server/scheduling/budget.h"
#include "tests/support/checks.h"

namespace quantd::testing {
namespace {

using server::Budget;
using server::Caller;
using server::Scheduler;
using ::testing::ElementsAre;

Caller Of(const char* tenant) { return {.tenant = {tenant}}; }

// Calls that queue one after another, each on a fiber. One thread runs them all.
class BudgetTest : public ::testing::Test {
 protected:
  // It gives its amount back at once, and notes its name or its failure.
  void Queue(Budget& budget, const char* tenant, int64_t amount, const char* name) {
    const Caller& caller = callers_.emplace_back(Of(tenant));
    ASSERT_OK(scheduler_->Start(caller, [=, this, &budget, &caller] {
      const auto reservation = budget.Reserve(amount, caller);
      order_.push_back(reservation.ok() ? name : std::string(name) + " refused");
    }));
    Settle();
  }

  // Waits until the fibers have gone as far as they can.
  void Settle() {
    std::atomic<bool> has_run = false;
    ASSERT_OK(scheduler_->Start(callers_.back(), [&] { has_run = true; }));
    ASSERT_TRUE(Eventually([&] { return has_run.load(); }));
  }

  const std::vector<std::string>& Order() {
    scheduler_.reset();
    return order_;
  }

  std::list<Caller> callers_;
  std::vector<std::string> order_;
  std::optional<Scheduler> scheduler_{1};
};

TEST_F(BudgetTest, AdmitsInOrderAndBoundsItsQueue) {
  Budget budget({.capacity = 100, .max_waiting = 2});
  EXPECT_TRUE(
      Fails(budget.Reserve(101, {}), absl::StatusCode::kResourceExhausted, {"101 B", "100 B"}));
  auto held = Must(budget.Reserve(60, {}));
  Queue(budget, "", 100, "large");
  Queue(budget, "", 10, "small");  // Would fit now, but it came second.
  EXPECT_EQ(budget.waiting(), 2);
  EXPECT_TRUE(Fails(budget.Reserve(1, {}), absl::StatusCode::kUnavailable, {"2 calls"}));
  held = {};
  EXPECT_THAT(Order(), ElementsAre("large", "small"));
  EXPECT_EQ(budget.reserved(), 0);
}

TEST_F(BudgetTest, TenantsTakeTurnsHoweverManyCallsOneHasQueued) {
  Budget budget({.capacity = 1});
  auto held = Must(budget.Reserve(1, Of("greedy")));
  for (const char* name : {"g1", "g2", "g3"}) Queue(budget, "greedy", 1, name);
  for (const char* name : {"m1", "m2"}) Queue(budget, "modest", 1, name);
  held = {};
  EXPECT_THAT(Order(), ElementsAre("m1", "g1", "m2", "g2", "g3"));
}

TEST_F(BudgetTest, AFullQueueMakesRoomForAnotherTenant) {
  Budget budget({.capacity = 1, .max_waiting = 3});
  auto held = Must(budget.Reserve(1, Of("greedy")));
  for (const char* name : {"g1", "g2", "g3"}) Queue(budget, "greedy", 1, name);
  Queue(budget, "modest", 1, "m1");
  Settle();
  held = {};
  EXPECT_THAT(Order(), ElementsAre("g3 refused", "m1", "g1", "g2"));
}

TEST_F(BudgetTest, TheSpareIsOnlyForTenantsThatHoldLittle) {
  Budget budget({.capacity = 100, .spare = 20});
  const auto try_now = [&](int64_t amount, const char* tenant) {
    return budget.Reserve(amount, Of(tenant), absl::InfinitePast());
  };
  auto all = Must(try_now(100, "greedy"));
  EXPECT_FALSE(try_now(1, "greedy").ok());
  EXPECT_FALSE(try_now(21, "modest").ok());
  const auto little = Must(try_now(15, "modest"));
  EXPECT_FALSE(try_now(6, "third").ok());
  all = {};
  EXPECT_OK(try_now(100, "greedy").status()) << "what is lent does not keep a large call out";
}

TEST_F(BudgetTest, HoldersLearnThatOthersWait) {
  Budget budget({.capacity = 100});
  const Caller holder;
  auto held = Must(budget.Reserve(60, holder));
  held.Absorb(Must(budget.Reserve(30, holder)));
  EXPECT_EQ(held.amount(), 90);
  EXPECT_FALSE(holder.keeps_others_waiting());
  Queue(budget, "", 50, "other");
  EXPECT_TRUE(holder.keeps_others_waiting());
  held.ShrinkTo(50);
  EXPECT_FALSE(holder.keeps_others_waiting());
  EXPECT_THAT(Order(), ElementsAre("other"));
  EXPECT_EQ(budget.reserved(), 50);
}

TEST_F(BudgetTest, AWaitEndsWithItsCaller) {
  Budget budget({.capacity = 100});
  const auto held = Must(budget.Reserve(60, {}));
  Queue(budget, "", 50, "cancelled");
  callers_.back().signals->Cancel();
  EXPECT_THAT(Order(), ElementsAre("cancelled refused"));
  EXPECT_TRUE(Fails(budget.Reserve(50, {.deadline = absl::Now() + absl::Milliseconds(5)}),
                    absl::StatusCode::kDeadlineExceeded, {}));
  EXPECT_EQ(budget.waiting(), 0);
  EXPECT_EQ(budget.reserved(), 60);
}

TEST(SchedulerTest, FibersKeepTheirCallersAndStateAcrossThreads) {
  Budget turns({.capacity = 1});
  std::list<Caller> callers(200);
  int total = 0;  // Guarded by the turn.
  {
    Scheduler scheduler(4);
    for (const Caller& caller : callers) {
      ASSERT_OK(scheduler.Start(caller, [&] {
        for (int round = 0; round < 10; ++round) {
          caller.Wait(absl::Now() + absl::Milliseconds(round % 2));
          const auto turn = turns.Reserve(1, caller);
          server::OnThreadStack([&] { total += &Caller::Current() == &caller ? 1 : 0; });
        }
        EXPECT_THROW(server::OnThreadStack([] { throw std::bad_alloc(); }), std::bad_alloc);
      }));
    }
  }
  EXPECT_EQ(total, 2000);
}

TEST(SchedulerTest, OneTenantCannotBlockEveryThread) {
  std::latch other_has_run(1);
  const std::list<Caller> callers = {Of("greedy"), Of("modest")};
  std::atomic<int> blocked = 0;
  Scheduler scheduler(4);
  for (int call = 0; call < 8; ++call) {
    ASSERT_OK(scheduler.Start(callers.front(), [&] {
      ++blocked;
      other_has_run.wait();
    }));
  }
  EXPECT_TRUE(Eventually([&] { return blocked == 3; }));
  ASSERT_OK(scheduler.Start(callers.back(), [&] {
    EXPECT_EQ(blocked, 3);
    other_has_run.count_down();
  }));
}

}  // namespace
}  // namespace quantd::testing
