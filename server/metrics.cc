#include "server/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <mutex>

#include "server/log.h"

namespace quantd::server {
namespace {

prometheus::Histogram::BucketBoundaries SecondsBuckets() {
  return {0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120};
}

}  // namespace

struct Metrics::Families {
  template <template <class> class Builder, class Metric>
  prometheus::Family<Metric>& Family(Builder<Metric> builder, const char* name, const char* help) {
    return builder.Name(name).Help(help).Register(registry);
  }

  prometheus::Registry registry;
  prometheus::Family<prometheus::Counter>& calls =
      Family(prometheus::BuildCounter(), "quantd_calls_total", "Calls that have ended");
  prometheus::Family<prometheus::Histogram>& call_seconds =
      Family(prometheus::BuildHistogram(), "quantd_call_seconds", "How long calls lasted");
  prometheus::Family<prometheus::Gauge>& active =
      Family(prometheus::BuildGauge(), "quantd_active_calls", "Calls that are running or waiting");
  prometheus::Family<prometheus::Counter>& bytes =
      Family(prometheus::BuildCounter(), "quantd_bytes_total", "The size of messages");
  prometheus::Histogram& commit_seconds =
      Family(prometheus::BuildHistogram(), "quantd_commit_seconds",
             "How long writers' commits took")
          .Add({}, SecondsBuckets());
  prometheus::Counter& kernel_seconds =
      Family(prometheus::BuildCounter(), "quantd_kernel_seconds_total",
             "Time that calls spent in kernels")
          .Add({});
  prometheus::Gauge& reserved =
      Family(prometheus::BuildGauge(), "quantd_memory_reserved_bytes", "Memory that calls hold")
          .Add({});
  prometheus::Gauge& budget =
      Family(prometheus::BuildGauge(), "quantd_memory_budget_bytes", "Memory that calls may hold")
          .Add({});
  prometheus::Gauge& waiting =
      Family(prometheus::BuildGauge(), "quantd_waiting_calls", "Calls that wait for memory")
          .Add({});
  prometheus::Gauge& ready =
      Family(prometheus::BuildGauge(), "quantd_ready", "1 while /readyz says so").Add({});
  prometheus::Gauge& connections =
      Family(prometheus::BuildGauge(), "quantd_connections", "Open connections").Add({});
  prometheus::Gauge& max_connections = Family(prometheus::BuildGauge(), "quantd_max_connections",
                                              "Connections that there are descriptors for")
                                           .Add({});
  prometheus::Counter& dropped_lines =
      Family(prometheus::BuildCounter(), "quantd_log_lines_dropped_total",
             "Lines that the log's reader was too slow for")
          .Add({});
  std::mutex collecting;
};

Metrics::Metrics(const Budget& memory) : memory_(memory), families_(std::make_unique<Families>()) {}

Metrics::~Metrics() = default;

void Metrics::DeclareMethod(const char* method) {
  const auto declare = [&](absl::StatusCode code) {
    families_->calls.Add({{"method", method}, {"code", absl::StatusCodeToString(code)}});
  };
  for (const absl::StatusCode code : kFaults) declare(code);
  declare(absl::StatusCode::kUnavailable);
}

void Metrics::BeginCall(const char* method) {
  ++active_calls_;
  families_->active.Add({{"method", method}}).Increment();
}

void Metrics::EndCall(const char* method, absl::StatusCode code, absl::Duration time) {
  --active_calls_;
  families_->active.Add({{"method", method}}).Decrement();
  families_->calls.Add({{"method", method}, {"code", absl::StatusCodeToString(code)}}).Increment();
  families_->call_seconds.Add({{"method", method}}, SecondsBuckets())
      .Observe(absl::ToDoubleSeconds(time));
}

void Metrics::CountBytes(const char* method, Direction direction, size_t bytes) {
  families_->bytes
      .Add({{"method", method}, {"direction", direction == Direction::kIn ? "in" : "out"}})
      .Increment(static_cast<double>(bytes));
}

void Metrics::CountCommit(absl::Duration time) {
  families_->commit_seconds.Observe(absl::ToDoubleSeconds(time));
}

void Metrics::CountKernels(absl::Duration time) {
  families_->kernel_seconds.Increment(absl::ToDoubleSeconds(time));
}

std::string Metrics::Text(const State& state) {
  const std::lock_guard lock(families_->collecting);
  families_->ready.Set(state.is_ready ? 1 : 0);
  families_->connections.Set(state.connections);
  families_->max_connections.Set(state.max_connections);
  families_->dropped_lines.Increment(static_cast<double>(Log::DroppedLines()) -
                                     families_->dropped_lines.Value());
  families_->reserved.Set(static_cast<double>(memory_.reserved()));
  families_->budget.Set(static_cast<double>(memory_.capacity()));
  families_->waiting.Set(memory_.waiting());
  return prometheus::TextSerializer().Serialize(families_->registry.Collect());
}

}  // namespace quantd::server
