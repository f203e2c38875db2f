#include "server/store/database.h"

#include <cstdlib>
#include <filesystem>

#include "absl/strings/strip.h"
#include "kernels/status.h"
#include "kernels/text.h"

namespace quantd::server {
namespace {

absl::StatusOr<std::string> DefaultSqlitePath() {
  const char* state = std::getenv("XDG_STATE_HOME");
  const char* home = std::getenv("HOME");
  std::filesystem::path folder;
  if (state != nullptr && *state == '/') {
    folder = state;
  } else if (home != nullptr && *home != '\0') {
    folder = std::filesystem::path(home) / ".local/state";
  } else {
    return Invalid("neither XDG_STATE_HOME nor HOME is set; name a file with --store sqlite:PATH");
  }
  folder /= "quantd";
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) {
    return Unready("cannot create %s: %s; name another file with --store sqlite:PATH",
                   Quote(folder.string()), error.message());
  }
  return (folder / "sessions.db").string();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Database>> OpenDatabase(const std::string& url) {
  if (url.empty()) {
    ASSIGN_OR_RETURN(const std::string path, DefaultSqlitePath());
    return OpenSqlite(path);
  }
  absl::string_view path = url;
  if (absl::ConsumePrefix(&path, "sqlite:") && !path.empty()) return OpenSqlite(std::string(path));
  // Only the scheme is repeated, since the rest may hold a password.
  return Invalid("the store %s is not one that this version has; use sqlite:PATH",
                 Quote(url.substr(0, url.find(':'))));
}

}  // namespace quantd::server
