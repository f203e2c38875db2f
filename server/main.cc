#include <unistd.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <iostream>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "proto/transport/ticker.h"
#include "server/flags.h"
#include "server/http.h"
#include "server/server.h"
#include "server/signals.h"

namespace {

using quantd::server::LogLevel;

constexpr absl::Duration kExitGrace = absl::Seconds(1);

struct Environment {
  std::vector<std::string> flags;
  std::set<std::string> unread;  // Names that start as ours do.
};

// Makes each flag --foo-bar also the variable QUANTD_FOO_BAR. The library's own
// way of doing that ignores a bad value.
Environment ReadEnvironment(CLI::App& app) {
  Environment found;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (text.starts_with("QUANTD_")) found.unread.emplace(text.substr(0, text.find('=')));
  }
  for (CLI::Option* option : app.get_options()) {
    if (option == app.get_help_ptr() || option == app.get_version_ptr()) continue;
    option->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
    const std::string& name = option->get_lnames().front();
    const std::string variable =
        "QUANTD_" + absl::AsciiStrToUpper(absl::StrReplaceAll(name, {{"-", "_"}}));
    const char* value = std::getenv(variable.c_str());
    if (value != nullptr && *value != '\0')
      found.flags.push_back(absl::StrCat("--", name, "=", value));
    found.unread.erase(variable);
  }
  return found;
}

int Fail(const absl::Status& status) {
  std::cerr << "quantd: " << status.message() << '\n';
  return 1;
}

int RunServer(int argc, char** argv) {
  quantd::server::ServerOptions options{.listen = "127.0.0.1:50051", .log_level = LogLevel::kInfo};
  CLI::App app("quantd: quantization as a service", "quantd");
  app.set_version_flag("--version", QUANTD_VERSION);
  app.add_option("--listen", options.listen, "HOST:PORT or unix:PATH; port 0 picks a free one")
      ->capture_default_str()
      ->check([](const std::string& address) { return address.empty() ? "give an address" : ""; });
  app.add_flag("--insecure", options.insecure, "Allow listening beyond loopback, unprotected");
  app.add_option("--tls-cert", options.tls.certificate,
                 "A PEM certificate chain to serve TLS with");
  app.add_option("--tls-key", options.tls.key, "Its private key");
  app.add_option("--tls-client-ca", options.tls.authority,
                 "Demand client certificates from this CA");
  app.add_option("--tenants", options.tenants,
                 "A JSON file of tenants, with their tokens and quotas");
  std::string http_address;
  app.add_option("--http-listen", http_address, "HOST:PORT for /metrics, /livez and /readyz");
  quantd::server::AddEngineFlags(app, options);
  app.add_option("--store-connections", options.store_connections,
                 "The size of the PostgreSQL pool")
      ->capture_default_str()
      ->check(CLI::Range(1, 1024));
  app.add_option("--max-waiting-calls", options.max_waiting_calls,
                 "Calls that may queue for memory")
      ->capture_default_str()
      ->check(CLI::NonNegativeNumber);
  using quantd::server::AddDurationFlag;
  constexpr absl::Duration kLeast = absl::Milliseconds(10);
  AddDurationFlag(app, "--commit-interval", options.commit_interval, kLeast,
                  "Longest that batches stay uncommitted");
  AddDurationFlag(app, "--stall-timeout", options.stall_timeout, kLeast,
                  "Cancel a stream that is silent for this long");
  AddDurationFlag(app, "--progress-timeout", options.progress_timeout, kLeast,
                  "Cancel a slow call that has kept others waiting for this long");
  app.add_option("--stream-window", options.stream_window,
                 "What a client may send on a call before it is read (default: 64KiB)")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
      ->check(CLI::Range(64 << 10, 64 << 20).description(""))
      ->type_name("SIZE");
  AddDurationFlag(app, "--max-connection-age", options.max_connection_age, kLeast,
                  "Ask clients to reconnect after this long");
  AddDurationFlag(app, "--drain-delay", options.drain_delay, absl::ZeroDuration(),
                  "How long to go on serving, unready, after SIGTERM");
  AddDurationFlag(app, "--drain-timeout", options.drain_timeout, absl::ZeroDuration(),
                  "How long running calls get after that");
  const std::map<std::string, LogLevel> levels = {{"info", LogLevel::kInfo},
                                                  {"warning", LogLevel::kWarning},
                                                  {"error", LogLevel::kError},
                                                  {"off", LogLevel::kOff}};
  app.add_option_function<std::string>(
         "--log-level", [&](const std::string& name) { options.log_level = levels.at(name); },
         "Lowest level of the JSON log on standard error")
      ->check(CLI::IsMember(levels))
      ->default_str("info");
  app.footer("Each flag is also an environment variable: --store is QUANTD_STORE. The flag wins.");
  auto [arguments, unread] = ReadEnvironment(app);
  arguments.insert(arguments.end(), argv + 1, argv + argc);
  const bool showed_password = quantd::server::HidePasswords({argv, argv + argc});
  try {
    app.parse(std::vector(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::ParseError& error) {
    return quantd::server::ReportUsage(app, error);
  }

  const sigset_t stop_signals = quantd::server::BlockStopSignals();
  std::signal(SIGPIPE, SIG_IGN);
  quantd::server::TuneProcess(/*arenas=*/4);  // Many would outgrow the memory budget.
  quantd::server::PrepareToServe(options.log_level);

  const auto server = quantd::server::Server::Start(options);
  if (!server.ok()) return Fail(server.status());
  if (showed_password) {
    (*server)->log().Write(LogLevel::kWarning, "password shown",
                           {{"message", quantd::server::kPasswordWarning}});
  }
  // Not an error, since clients' variables and Kubernetes' service links start the same way.
  if (!unread.empty()) {
    (*server)->log().Write(LogLevel::kWarning, "variables ignored",
                           {{"names", absl::StrJoin(unread, " ")},
                            {"message", "no flag has these names; see quantd --help"}});
  }
  absl::StatusOr<std::unique_ptr<quantd::server::HttpPort>> http = nullptr;
  if (!http_address.empty()) http = quantd::server::HttpPort::Open(http_address, **server);
  if (!http.ok()) return Fail(http.status());
  int received = 0;
  sigwait(&stop_signals, &received);
  // A call may be stuck in a disk or a driver. What it has not committed, its client will send
  // again.
  const quantd::Ticker last_resort(options.drain_delay + options.drain_timeout + kExitGrace, [&] {
    (*server)->log().Write(LogLevel::kWarning, "stopped with calls running");
    _exit(0);
  });
  (*server)->Drain();
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return RunServer(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "quantd: " << error.what() << '\n';
    return 1;
  }
}
