#include "client/model/plan/forecast.h"

#include <algorithm>
#include <numeric>

#include "client/io/files.h"
#include "client/model/plan/model_plan.h"
#include "kernels/base/status.h"

namespace quantd::client {
namespace {

// Any of the calls may be in flight together.
int64_t SumOfLargest(std::vector<int64_t> sizes, int count) {
  std::ranges::sort(sizes, std::greater());
  sizes.resize(std::clamp<int64_t>(count, 0, std::ssize(sizes)));
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{0});
}

}  // namespace

absl::Status AddForecast(const v1::PackedPlan& plan, int concurrency, const ModelSink& output,
                         v1::Report& report) {
  std::vector<int64_t> on_host, on_device;
  for (const std::string& bytes : plan.calls()) {
    ASSIGN_OR_RETURN(const auto call, Parsed<v1::ModelPlan::Call>(bytes));
    on_host.push_back(call.admission().reserved_bytes());
    on_device.push_back(call.admission().device_bytes());
  }
  v1::Forecast& forecast = *report.mutable_forecast();
  forecast.set_memory_bytes(SumOfLargest(std::move(on_host), concurrency));
  forecast.set_device_memory_bytes(SumOfLargest(std::move(on_device), concurrency));
  forecast.set_disk_bytes(report.model_bytes_after());
  const std::optional<ModelSink::Destination> destination = output.destination();
  if (!destination) return absl::OkStatus();
  forecast.set_free_disk_bytes(formats::FreeBytes(destination->path).value_or(0));
  const absl::Status room = formats::CheckRoom(destination->path, forecast.disk_bytes());
  if (!room.ok()) report.add_warnings(std::string(room.message()));
  return absl::OkStatus();
}

}  // namespace quantd::client
