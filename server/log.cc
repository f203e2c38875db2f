#include "server/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <nlohmann/json.hpp>

#include "absl/time/clock.h"

namespace quantd::server {

Log::Log(LogLevel lowest)
    : lowest_(lowest),
      logger_(std::make_shared<spdlog::logger>("quantd",
                                               std::make_shared<spdlog::sinks::stderr_sink_mt>())) {
  logger_->set_pattern("%v");
}

void Log::Write(LogLevel level, const char* event, std::initializer_list<Field> fields) const {
  if (level < lowest_) return;
  constexpr const char* kLevels[] = {"info", "warning", "error"};
  nlohmann::ordered_json line = {
      {"time", absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::Now(), absl::UTCTimeZone())},
      {"level", kLevels[static_cast<int>(level)]},
      {"event", event}};
  for (const auto& [name, value] : fields) {
    if (const auto* text = std::get_if<absl::string_view>(&value)) {
      if (!text->empty()) line[name] = std::string(*text);
    } else {
      line[name] = std::get<int64_t>(value);
    }
  }
  logger_->log(spdlog::level::info,
               line.dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace));
}

}  // namespace quantd::server
