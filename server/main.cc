#include <CLI/CLI.hpp>
#include <csignal>
#include <iostream>

#include "server/flags.h"
#include "server/server.h"

namespace {

using quantd::server::LogLevel;

int RunServer(int argc, char** argv) {
  quantd::server::ServerOptions options{.listen = "127.0.0.1:50051", .log_level = LogLevel::kInfo};
  CLI::App app("quantd: quantization as a service", "quantd");
  app.set_version_flag("--version", QUANTD_VERSION);
  app.add_option("--listen", options.listen, "HOST:PORT or unix:PATH; port 0 picks a free one")
      ->capture_default_str()
      ->check([](const std::string& address) { return address.empty() ? "give an address" : ""; });
  app.add_flag("--insecure", options.insecure, "Allow listening beyond loopback, unprotected");
  quantd::server::AddEngineFlags(app, options);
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
  AddDurationFlag(app, "--drain-timeout", options.drain_timeout, absl::ZeroDuration(),
                  "How long running calls get after SIGTERM");
  const std::map<std::string, LogLevel> levels = {{"info", LogLevel::kInfo},
                                                  {"warning", LogLevel::kWarning},
                                                  {"error", LogLevel::kError},
                                                  {"off", LogLevel::kOff}};
  app.add_option_function<std::string>(
         "--log-level", [&](const std::string& name) { options.log_level = levels.at(name); },
         "Lowest level of the JSON log on standard error")
      ->check(CLI::IsMember(levels))
      ->default_str("info");
  CLI11_PARSE(app, argc, argv);

  // Block these before any thread starts, so that only sigwait gets them.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGINT);
  sigaddset(&stop_signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);
  quantd::server::TuneProcess();

  const auto server = quantd::server::Server::Start(options);
  if (!server.ok()) {
    std::cerr << "quantd: " << server.status().message() << '\n';
    return 1;
  }
  int received = 0;
  sigwait(&stop_signals, &received);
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
