#include "server/log.h"

#include <poll.h>
#include <unistd.h>

#include <climits>
#include <mutex>
#include <nlohmann/json.hpp>

#include "absl/time/clock.h"

namespace quantd::server {
namespace {

constexpr size_t kMaxBacklogBytes = 1 << 20;

std::string Line(LogLevel level, const char* event, std::initializer_list<Log::Field> fields) {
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
  return line.dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace) + "\n";
}

// Standard error is shared with other processes, so it must not be made non-blocking.
class Backlog {
 public:
  static Backlog& OfProcess() {
    static Backlog& backlog = *new Backlog;
    return backlog;
  }

  void Add(const std::string& line) {
    const std::lock_guard lock(mutex_);
    WriteWhatFits();
    if (text_.size() + line.size() > kMaxBacklogBytes) {
      dropped_ += line.empty() ? 0 : 1;
      return;
    }
    if (text_.empty() && told_ < dropped_) {
      text_ = Line(LogLevel::kWarning, "log lines dropped", {{"count", dropped_ - told_}});
      told_ = dropped_;
    }
    text_ += line;
    WriteWhatFits();
  }

  int64_t dropped() {
    const std::lock_guard lock(mutex_);
    return dropped_;
  }

 private:
  // A pipe that is ready takes PIPE_BUF bytes without blocking.
  void WriteWhatFits() {
    absl::string_view rest = text_;
    for (pollfd file{STDERR_FILENO, POLLOUT, 0}; !rest.empty() && poll(&file, 1, 0) == 1;) {
      const ssize_t written =
          write(STDERR_FILENO, rest.data(), std::min<size_t>(rest.size(), PIPE_BUF));
      if (written <= 0) break;
      rest.remove_prefix(written);
    }
    text_.erase(0, text_.size() - rest.size());
  }

  std::mutex mutex_;
  std::string text_;
  int64_t dropped_ = 0;
  int64_t told_ = 0;
};

}  // namespace

void Log::Write(LogLevel level, const char* event, std::initializer_list<Field> fields) const {
  if (level >= lowest_) Backlog::OfProcess().Add(Line(level, event, fields));
}

void Log::CatchUp() { Backlog::OfProcess().Add(""); }

int64_t Log::DroppedLines() { return Backlog::OfProcess().dropped(); }

}  // namespace quantd::server
