#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <utility>
#include <variant>

#include "absl/strings/string_view.h"

namespace spdlog {
class logger;  // NOLINT(readability-identifier-naming)
}

namespace quantd::server {

enum class LogLevel : uint8_t { kInfo, kWarning, kError, kOff };

// Writes one JSON object to a line of standard error. Thread-safe.
class Log {
 public:
  using Field = std::pair<const char*, std::variant<absl::string_view, int64_t>>;

  explicit Log(LogLevel lowest);

  void Write(LogLevel level, const char* event, std::initializer_list<Field> fields = {}) const;

 private:
  LogLevel lowest_;
  std::shared_ptr<spdlog::logger> logger_;
};

}  // namespace quantd::server
