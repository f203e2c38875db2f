// The options of a whole model's run. An exception from a callback, a source or a sink ends the run
// with nothing committed, and reaches the caller.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "quantd/call_options.h"
#include "quantd/dtype.h"
#include "quantd/v1/report.pb.h"
#include "quantd/v1/unit.pb.h"

namespace quantd {

// Told of the input bytes done so far, and of their total, by one thread at a time.
using Progress = std::function<void(int64_t done, int64_t total)>;

// How many calls a model's run keeps in flight, so that it spreads over replicas.
inline constexpr int kDefaultConcurrency = 4;

struct QuantizeOptions {
  // Which layers share inputs. Default: the session's. Other layers stand alone.
  std::optional<std::vector<v1::Unit>> units = {};
  // Check everything and report the sizes, but send and write nothing.
  bool dry_run = false;
  // How long to wait for the session's writers to finish,
  absl::Duration writer_wait = absl::Seconds(30);
  // or use what they have committed.
  bool allow_partial = false;
  Progress progress = {};
  CallOptions call = {};
  // FailedPrecondition, with no output, if any layer's SQNR is below this, in dB.
  std::optional<double> min_sqnr = {};
  // Sees the report before that check, and before the output is committed. An error ends the run.
  std::function<absl::Status(const v1::Report&)> on_report = {};
  int concurrency = kDefaultConcurrency;
  // Choose each unit's format so that codes and scales take at most this many bits for each
  // weight. The report has the recipe. Formats are tried on the weights, in a dry run too.
  std::optional<double> target_bits = {};
  // RE2 expressions for the whole names of layers, or of modules, to leave in float.
  std::vector<std::string> ignore = {};
  // Keep the finished work of a run that is killed or fails, and go on from any that is there.
  // FailedPrecondition if the model's files, the statistics or an option have changed since. It has
  // no effect unless the model is read from files, and the sink has a `destination`.
  bool resume = false;
  // With `resume`: discard the work that is there.
  bool restart = false;
  // With `dry_run`: plan as if every layer's input had been observed, for a caller that will.
  bool assume_ranges = false;
  // What the report calls these.
  std::string model_name = {};
  std::string recipe_name = {};
  // The path of an importance matrix of llama.cpp. Block codecs then search by it, and it serves
  // any other rule in place of a session's moments.
  std::string imatrix = {};
};

struct Dequantized {
  int64_t tensors = 0;
  std::vector<std::string> warnings = {};
};

struct DequantizeOptions {
  // Default: the original type of a raw artifact's tensors; see docs/formats.md for the others.
  std::optional<DType> dtype = {};
  Progress progress = {};
  CallOptions call = {};
  int concurrency = kDefaultConcurrency;
  // Told what was restored, once the output is committed.
  std::function<void(const Dequantized&)> on_done = {};
};

}  // namespace quantd
