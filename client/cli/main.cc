#include <unistd.h>

#include <csignal>
#include <iostream>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "client/cli/commands.h"
#include "kernels/base/text.h"
#include "proto/wire.h"
#include "server/flags.h"
#include "server/signals.h"

namespace quantd::cli {
namespace {

using server::AddDurationFlag;

constexpr int kUsageExit = 2;
constexpr int kInterruptedExit = 130;

constexpr const char* kNeedsPython =
    "this runs the model, which takes quantd's Python package; install its wheel with the extra "
    "[verify], and run `python -m quantd --help`";

class CommandLine {
 public:
  CommandLine()
      : app_("quantctl: quantize models through a quantd server, or on its own", "quantctl") {
    app_.set_version_flag("--version", QUANTD_VERSION);
    app_.require_subcommand(1);
    AddObserve();
    AddQuantize();
    AddDequantize();
    AddSessions();
    app_.add_subcommand("presets", "List the built-in recipes, or print one")
        ->callback([this] { chosen_ = [this] { return RunPresets(preset_); }; })
        ->add_option("NAME", preset_, "A preset or a recipe file");
    app_.add_subcommand("evaluate", "Measure what a language model has lost (needs Python)")
        ->allow_extras()
        ->callback([] { throw CLI::ValidationError("evaluate", kNeedsPython); });
    Command(app_, "info", "Describe the server", [this] { return RunInfo(service_); });
  }

  int Run(int argc, char** argv, std::stop_token stop) {
    std::vector<std::string> arguments(argv + 1, argv + argc);
    if (server::HidePasswords({argv, argv + argc}))
      std::cerr << "quantctl: warning: " << server::kPasswordWarning << '\n';
    try {
      app_.parse(std::vector(arguments.rbegin(), arguments.rend()));
    } catch (const CLI::ParseError& error) {
      return server::ReportUsage(app_, error) == 0 ? 0 : kUsageExit;
    }
    service_.call.stop = std::move(stop);
    if (timeout_ > absl::ZeroDuration()) service_.call.deadline = absl::Now() + timeout_;
    absl::Status status = chosen_();
    if (status.ok() && !std::cout.flush())
      status = absl::DataLossError("cannot write to standard output");
    if (status.ok()) return 0;
    std::cerr << "quantctl: " << absl::StatusCodeToString(status.code()) << ": ";
    for (const absl::string_view line : absl::StrSplit(status.message(), '\n'))
      std::cerr << Printable(line) << '\n';
    return service_.call.stop.stop_requested() ? kInterruptedExit : 1;
  }

 private:
  CLI::App& Command(CLI::App& parent, const char* name, const char* description,
                    const std::function<absl::Status()>& run) {
    CLI::App& command = *parent.add_subcommand(name, description);
    constexpr const char* kGroup = "Service";
    CLI::Option* address =
        command
            .add_option("--server", service_.address,
                        "HOST:PORT of a quantd (default: $QUANTD_SERVER, or an embedded one)")
            ->check([](const std::string& text) { return text.empty() ? "give HOST:PORT" : ""; })
            ->group(kGroup);
    Credentials& credentials = service_.options.credentials;
    const std::vector<CLI::Option*> remote = {
        command.add_flag("--tls", credentials.tls, "Use TLS, which the other --tls flags imply"),
        command.add_option("--tls-ca", credentials.tls_ca,
                           "The server's CA (default: $QUANTD_SERVER_CA, or the system's)"),
        command.add_option("--tls-cert", credentials.tls_cert, "A certificate for mutual TLS"),
        command.add_option("--tls-key", credentials.tls_key, "Its private key"),
        command.add_option("--tls-server-name", credentials.tls_server_name,
                           "The name in the server's certificate (default: the address's)"),
        command.add_option(
            "--token-file", credentials.token_file,
            "A file with a bearer token (default: $QUANTD_TOKEN_FILE, or $QUANTD_TOKEN)"),
        command.add_flag("--insecure", credentials.insecure,
                         "Allow sending the token without TLS")};
    for (CLI::Option* flag : remote) flag->group(kGroup);
    // Left unknown, it would be repeated in the error, with its value.
    command
        .add_option_function<std::string>(
            "--token",
            [](const std::string&) {
              throw CLI::ValidationError("--token",
                                         "others could see it; use QUANTD_TOKEN or --token-file");
            })
        ->group("");
    const std::vector<CLI::Option*> embedded = server::AddEngineFlags(command, service_.embedded);
    for (CLI::Option* flag : embedded) flag->group(kGroup)->excludes(address);
    command.callback([this, run, embedded, remote] {
      const auto given = [](const CLI::Option* flag) { return flag->count() > 0; };
      const char* usual = std::getenv("QUANTD_SERVER");
      if (service_.address.empty() && usual != nullptr && std::ranges::none_of(embedded, given))
        service_.address = usual;
      if (service_.address.empty() && std::ranges::any_of(remote, given))
        throw CLI::ValidationError("--server",
                                   "TLS and tokens are for a remote server; give its address");
      chosen_ = run;
    });
    constexpr absl::Duration kLeast = absl::Milliseconds(1);
    AddDurationFlag(command, "--timeout", timeout_, kLeast, "Give up after this long")
        ->group(kGroup);
    AddDurationFlag(command, "--connect-timeout", service_.options.connect_timeout, kLeast,
                    "How long to wait for the server at first")
        ->group(kGroup);
    AddDurationFlag(command, "--retry-for", service_.options.retry_for, absl::ZeroDuration(),
                    "How long an outage may last")
        ->group(kGroup);
    return command;
  }

  static void AddConcurrency(CLI::App& command, int& concurrency) {
    command.add_option("--concurrency", concurrency, "Calls to keep in flight")
        ->capture_default_str();
  }

  void AddObserve() {
    CLI::App& command = Command(
        app_, "observe", "Add each tensor of a safetensors file to a session, as a batch", [this] {
          if (ttl_ > absl::ZeroDuration())
            *observe_.session_options.mutable_ttl() = wire::ToProto(ttl_);
          return RunObserve(service_, observe_);
        });
    ObserverOptions& observer = observe_.batch.observer;
    v1::SessionOptions& session = observe_.session_options;
    command.add_option("FILE", observe_.file, "A safetensors file, a shard index or their folder")
        ->required();
    command.add_option("--session", observe_.session, "Created if need be")->required();
    command.add_option("--layer", observe_.layer,
                       "The layer of every batch (default: each tensor's name)");
    command.add_option("--match", observe_.match,
                       "Only the tensors whose whole name matches this RE2");
    command.add_option("--role", observe_.role, "Default: input, or weight with --block-shape")
        ->check(CLI::IsMember({"input", "weight", "gram"}));
    command
        .add_option("--alias", observe_.batch.aliases,
                    "Another layer with the same input; may be repeated")
        ->allow_extra_args(false)
        ->needs("--layer");
    command.add_option_function<std::string>(
        "--block-shape",
        [&observer](const std::string& text) {
          for (const absl::string_view size : absl::StrSplit(text, ',')) {
            if (absl::SimpleAtoi(size, &observer.block_shape.emplace_back())) continue;
            throw CLI::ValidationError("--block-shape", "give sizes with commas, such as 1,16");
          }
        },
        "Keep the range of each block, such as 1,16; -1 is a whole axis");
    command.add_flag("--moments", observer.moments, "Keep the sums of x and x^2 of each channel");
    command.add_flag("--histogram", observer.histogram, "Keep a histogram of magnitudes");
    command.add_option("--channel-axis", observer.channel_axis, "Negative counts from the last")
        ->capture_default_str();
    command.add_option("--full-width", observer.full_width,
                       "The layer's channels, if the file has a shard of them");
    command.add_option("--column-offset", observer.column_offset, "Where that shard starts")
        ->needs("--full-width");
    command.add_flag("--raw", observe_.writer.raw,
                     "Send the tensors, rather than their statistics");
    command.add_option("--writer", observe_.writer.name,
                       "A name, under which an interrupted run can be resumed");
    command.add_flag_callback(
        "--ragged", [&session] { session.set_ragged(true); },
        "Let a layer's batches differ in width");
    command.add_option_function<int32_t>(
        "--expected-writers", [&session](int32_t count) { session.set_expected_writers(count); },
        "Quantizing waits for this many writers");
    AddDurationFlag(command, "--ttl", ttl_, absl::Seconds(1),
                    "Delete the session once unused this long (default: 7d)");
    command.add_flag("-q,--quiet", observe_.quiet, "Print only problems");
  }

  void AddQuantize() {
    CLI::App& command = Command(app_, "quantize", "Quantize a checkpoint",
                                [this] { return RunQuantize(service_, quantize_); });
    command
        .add_option("INPUT", quantize_.input,
                    "A safetensors file, a shard index, their folder, or a GGUF file")
        ->required();
    command.add_option("-o,--output", quantize_.output,
                       "A .safetensors, .gguf or .nnue file, or a folder for compressed-tensors");
    command
        .add_option("--recipe", quantize_.recipe,
                    "A preset (see `quantctl presets`) or a JSON file")
        ->required();
    for (const char* flag : {"--text", "--dataset", "--max-kl", "--model"}) {
      command.add_option(flag)->group("")->check([](const std::string&) { return kNeedsPython; });
    }
    command.footer(absl::StrCat(
        "To calibrate on text, take a model by its name, or evaluate it: ", kNeedsPython, "."));
    command.add_option("--session", quantize_.session, "The session with the statistics");
    command
        .add_option("--imatrix", quantize_.options.imatrix,
                    "An importance matrix of llama.cpp, to weigh the errors by")
        ->check([](const std::string& path) { return path.empty() ? "name a file" : ""; })
        ->type_name("FILE");
    command.add_option("--report", quantize_.report, "Write the report to a .json or .html file");
    command
        .add_option("--min-sqnr", quantize_.options.min_sqnr,
                    "Fail, with no output, if a layer's SQNR is below this")
        ->type_name("DB");
    std::vector<std::string> formats;
    for (const Format& format : Formats()) formats.emplace_back(format.name);
    command.add_option("--format", quantize_.format, "Default: by the output's name")
        ->check(CLI::IsMember(formats));
    command.add_option("--engine", quantize_.layout.nnue.engine,
                       "For a net: Stockfish 15.1 to 18, or SFNNv16 (default: its source's, else "
                       "the newest that fits)");
    command.add_option("--description", quantize_.layout.nnue.description, "For a net's header");
    command
        .add_option("--sample", quantize_.layout.nnue.sample,
                    "For a net: inputs of its dense layers, to round them for the least error")
        ->type_name("FILE");
    command
        .add_option("--max-shard-size", quantize_.layout.compressed_tensors.max_shard_bytes,
                    "For compressed-tensors (default: 5GB)")
        ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""))
        ->type_name("SIZE");
    command
        .add_option(
            "--ignore", quantize_.options.ignore,
            "Leave in float the layers or modules that this RE2 expression matches; repeatable")
        ->allow_extra_args(false)
        ->type_name("PATTERN");
    command.add_option("--group-size", quantize_.group_size, "Replace the recipe's group size");
    command.add_option("--target-bits", quantize_.options.target_bits,
                       "Choose each unit's format, for this many bits a weight");
    command
        .add_option("--save-recipe", quantize_.saved_recipe,
                    "Write the recipe chosen to a JSON file")
        ->needs("--target-bits");
    command.add_option("--units", quantize_.units,
                       "A JSON file of the layers that share inputs (default: the session's)");
    command.add_flag("--dry-run", quantize_.options.dry_run,
                     "Check everything, and print the sizes and the memory and disk needed");
    command.add_flag("--restart", quantize_.options.restart,
                     "Discard the work of an unfinished run, rather than go on from it");
    AddDurationFlag(command, "--writer-wait", quantize_.options.writer_wait, absl::ZeroDuration(),
                    "How long to wait for unfinished writers");
    command.add_flag("--allow-partial", quantize_.options.allow_partial, "Do not wait for them");
    AddConcurrency(command, quantize_.options.concurrency);
    command.add_flag("-q,--quiet", quantize_.quiet, "Print only problems");
  }

  void AddDequantize() {
    CLI::App& command = Command(app_, "dequantize", "Turn a quantized model back into floats",
                                [this] { return RunDequantize(service_, dequantize_); });
    command
        .add_option("INPUT", dequantize_.input,
                    "A raw artifact, a GGUF file, a Stockfish net, or a checkpoint in FP8, MXFP4 "
                    "or compressed-tensors")
        ->required();
    command
        .add_option("-o,--output", dequantize_.output,
                    "The .safetensors or .gguf file to write, or for a checkpoint, a folder")
        ->required();
    command
        .add_option_function<std::string>(
            "--dtype",
            [this](const std::string& name) {
              dequantize_.dtype = ParseDType(absl::AsciiStrToUpper(name));
            },
            "Default: f32 for GGUF and NNUE, else the original type")
        ->check(CLI::IsMember({"f32", "f16", "bf16"}, CLI::ignore_case));
    AddConcurrency(command, dequantize_.concurrency);
    command.add_flag("-q,--quiet", dequantize_.quiet, "Print only problems");
  }

  void AddSessions() {
    CLI::App& sessions = *app_.add_subcommand("sessions", "List, inspect and manage sessions");
    sessions.require_subcommand(1);
    const auto add = [&](const char* name, const char* description, auto run) -> CLI::App& {
      CLI::App& command =
          Command(sessions, name, description, [this, run] { return run(service_, session_); });
      if (run != ListSessions) command.add_option("NAME", session_.name, "The session")->required();
      return command;
    };
    add("list", "List the sessions", ListSessions).add_flag("--json", session_.json, "As JSON");
    CLI::App& show = add("show", "Show a session's writers, statistics and reports", ShowSession);
    show.add_flag("--json", session_.json, "As JSON");
    show.add_flag("--values", session_.values, "With the statistics' values")->needs("--json");
    add("delete", "Delete a session", DeleteSession);
    CLI::App& forget = add("delete-statistics", "Delete one layer's statistics", DeleteStatistics);
    forget.add_option("LAYER", session_.argument, "Its name")->required();
    forget.add_option("--role", session_.role)
        ->capture_default_str()
        ->check(CLI::IsMember({"input", "weight", "gram"}));
    add("abandon", "Retire a writer that will never finish", AbandonWriter)
        .add_option("WRITER", session_.argument, "Its name")
        ->required();
    add("imatrix", "Write a session's moments as an importance matrix for llama.cpp", WriteImatrix)
        .add_option("-o,--output", session_.argument, "The .gguf file to write")
        ->required();
    add("set-units", "Store which layers share inputs", SetUnits)
        .add_option("FILE", session_.argument, "JSON: {\"units\": [...]}")
        ->required();
  }

  CLI::App app_;
  Service service_;
  absl::Duration timeout_;
  absl::Duration ttl_;
  std::function<absl::Status()> chosen_;
  ObserveCommand observe_;
  QuantizeCommand quantize_;
  DequantizeCommand dequantize_;
  SessionCommand session_;
  std::string preset_;
};

// The first signal cancels the command, which then cleans up; a second ends it at once.
std::stop_token StopOnSignal() {
  const sigset_t signals = server::BlockStopSignals();
  const std::stop_source source;
  std::thread([signals, source]() mutable {
    int received = 0;
    sigwait(&signals, &received);
    source.request_stop();
    sigwait(&signals, &received);
    _exit(kInterruptedExit);
  }).detach();
  return source.get_token();
}

}  // namespace
}  // namespace quantd::cli

int main(int argc, char** argv) {
  try {
    quantd::server::TuneProcess(/*arenas=*/1);  // With more, memory grows with the model.
    std::signal(SIGXFSZ, SIG_IGN);  // So that a limit on file size is an error, not a crash.
    std::stop_token stop = quantd::cli::StopOnSignal();
    return quantd::cli::CommandLine().Run(argc, argv, std::move(stop));
  } catch (const std::exception& error) {
    std::cerr << "quantctl: " << error.what() << '\n';
    return 1;
  }
}
