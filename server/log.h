#pragma once

#include <cstdint>
#include <initializer_list>
#include <utility>
#include <variant>

#include "absl/strings/string_view.h"

namespace quantd::server {

enum class LogLevel : uint8_t { kInfo, kWarning, kError, kOff };

// Writes one JSON object to a line of standard error. It never waits for a reader: what that is not
// ready for is kept, up to a limit, and beyond it dropped and counted. Thread-safe.
class Log {
 public:
  using Field = std::pair<const char*, std::variant<absl::string_view, int64_t>>;

  explicit Log(LogLevel lowest) : lowest_(lowest) {}

  void Write(LogLevel level, const char* event, std::initializer_list<Field> fields = {}) const;
  // Writes what is kept, as far as the reader is ready for it.
  static void CatchUp();
  // Of the whole process.
  static int64_t DroppedLines();

 private:
  LogLevel lowest_;
};

}  // namespace quantd::server
