// The report, for a terminal.
#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/model/formats/compressed_tensors/architecture.h"
#include "client/model/report/table.h"
#include "kernels/base/text.h"
#include "quantd/report.h"

namespace quantd {
namespace {

std::string LayerTable(const v1::Report& report) {
  std::vector<std::string> headings = {"layer", "format", "before", "after", "rows"};
  if (!report.dry_run()) headings.insert(headings.end(), {"SQNR dB", "max error", "clipped"});
  if (std::ranges::any_of(report.layers(), &v1::LayerReport::has_output))
    headings.emplace_back("output dB");
  Table table(headings, 2);
  for (const v1::LayerReport& layer : report.layers()) {
    std::vector<std::string> row = {
        layer.name(),
        layer.format().empty() ? layer.method() : layer.format(),
        ByteString(layer.bytes_before()),
        ByteString(layer.bytes_after()),
        layer.rows_observed() > 0 ? absl::StrCat(layer.rows_observed()) : "-",
        layer.has_sqnr_db()    ? absl::StrFormat("%.1f", layer.sqnr_db())
        : layer.elements() > 0 ? "exact"
                               : "-",
        absl::StrFormat("%.3g", layer.max_error()),
        absl::StrFormat("%.2f%%", 100 * layer.clipped_share()),
        layer.output().has_sqnr_db()
            ? absl::StrFormat("%s%.1f", layer.output().sampled_channels() > 0 ? "~" : "",
                              layer.output().sqnr_db())
            : "-"};
    row.resize(headings.size());
    table.Add(std::move(row));
  }
  return table.Text();
}

std::string NamesInShort(const std::string& pattern, const std::vector<std::string>& names) {
  return Printable(names.size() == 1 ? names[0] : absl::StrCat(pattern, " (", names.size(), ")"));
}

// A line for each reason, with the tensors that differ only in their numbers together.
std::string FloatLines(const v1::Report& report) {
  std::map<std::string, std::map<std::string, std::vector<std::string>>> reasons;
  std::map<std::string, int64_t> bytes;
  for (const v1::FloatTensor& tensor : report.left_in_float()) {
    reasons[tensor.reason()][formats::PatternOf(tensor.name())].push_back(tensor.name());
    bytes[tensor.reason()] += tensor.bytes();
  }
  std::string text;
  for (const auto& [reason, patterns] : reasons) {
    absl::StrAppend(&text, "Left in float (", ByteString(bytes[reason]), "), as ",
                    Printable(reason), ":\n");
    for (const auto& [pattern, names] : patterns)
      absl::StrAppend(&text, "  ", NamesInShort(pattern, names), "\n");
  }
  return text;
}

// Layers that differ only in their numbers share a line.
std::string NoteLines(const v1::Report& report) {
  std::map<std::pair<std::string, std::string>, std::vector<std::string>> layers;
  for (const v1::LayerReport& layer : report.layers()) {
    for (const std::string& note : layer.fallbacks())
      layers[{formats::PatternOf(layer.name()), note}].push_back(layer.name());
  }
  std::string text;
  for (const auto& [kind, names] : layers) {
    absl::StrAppend(&text, "Note: ", NamesInShort(kind.first, names), ": ", Printable(kind.second),
                    "\n");
  }
  return text;
}

std::string RuntimeLine(const v1::Runtime& runtime) {
  std::vector<std::string> parts(runtime.notes().begin(), runtime.notes().end());
  parts.insert(parts.begin(), !runtime.has_loads()
                                  ? "has the scheme, and loads it if it has the model"
                              : runtime.loads() ? "loads it"
                                                : "does not load it");
  return Printable(absl::StrCat(runtime.name(), " ", absl::StrJoin(parts, "; "))) + "\n";
}

std::string ForecastLine(const v1::Forecast& forecast) {
  std::string line = "The run needs up to " + ByteString(forecast.memory_bytes()) + " of memory";
  if (forecast.device_memory_bytes() > 0)
    absl::StrAppend(&line, ", ", ByteString(forecast.device_memory_bytes()), " on the GPU");
  absl::StrAppend(&line, " and ", ByteString(forecast.disk_bytes()), " of disk");
  if (forecast.free_disk_bytes() > 0)
    absl::StrAppend(&line, ", where ", ByteString(forecast.free_disk_bytes()), " is free");
  return line + ".\n";
}

std::string WithError(const v1::Estimate& estimate, double unit, int decimals) {
  std::string text = absl::StrFormat("%.*f", decimals, unit * estimate.value());
  if (estimate.has_standard_error())
    absl::StrAppendFormat(&text, " +- %.*f", decimals, unit * estimate.standard_error());
  return text;
}

// What was run, and what the whole model lost.
std::string Heading(const v1::Report& report) {
  std::string text;
  if (!report.model().empty()) absl::StrAppend(&text, "Model: ", Printable(report.model()), "\n");
  if (!report.recipe_name().empty())
    absl::StrAppend(&text, "Recipe: ", Printable(report.recipe_name()), "\n");
  if (report.has_evaluation()) text += EvaluationText(report.evaluation());
  return text.empty() ? "" : text + "\n";
}

std::string FindingLines(const v1::Report& report) {
  const auto share = [](const v1::ErrorGroup& group) {
    return absl::StrFormat("%.2f%%", 100 * std::sqrt(group.relative_noise()));
  };
  std::string text;
  const char* of = report.errors_are_of_outputs() ? "outputs" : "weights";
  if (report.errors_by_kind_size() > 1) {
    absl::StrAppend(&text, "Error in the ", of, ", by kind of layer:\n");
    for (const v1::ErrorGroup& kind : report.errors_by_kind())
      absl::StrAppendFormat(&text, "%8s  %s\n", share(kind), Printable(kind.name()));
  }
  if (report.errors_by_block_size() > 1) {
    const auto [least, most] =
        std::ranges::minmax(report.errors_by_block(), {}, &v1::ErrorGroup::relative_noise);
    absl::StrAppend(&text, "By block: from ", share(least), " in ", Printable(least.name()), " to ",
                    share(most), " in ", Printable(most.name()), "\n");
  }
  for (const std::string& advice : report.advice())
    absl::StrAppend(&text, "Advice: ", Printable(advice), "\n");
  return text;
}

std::string Body(const v1::Report& report) {
  const v1::Totals& totals = report.totals();
  std::string text =
      absl::StrCat(Counted(totals.layers(), "layer"), ": ", ByteString(totals.bytes_before()),
                   " -> ", ByteString(totals.bytes_after()));
  if (totals.has_sqnr_db()) {
    absl::StrAppendFormat(&text, ", SQNR %.1f dB (lowest %.1f dB, in %s)", totals.sqnr_db(),
                          totals.worst_sqnr_db(), Printable(totals.worst_layer()));
  }
  text += "\n";
  if (report.model_bytes_before() > 0) {
    absl::StrAppend(&text, "Whole model: ", ByteString(report.model_bytes_before()), " -> ",
                    ByteString(report.model_bytes_after()), ", with ",
                    Counted(report.unquantized_size(), "tensor"), " not quantized\n");
  }
  text += FloatLines(report);
  for (const v1::Runtime& runtime : report.runtimes()) text += RuntimeLine(runtime);
  std::set<std::string> backends;
  for (const v1::LayerReport& layer : report.layers()) backends.insert(layer.backend());
  if (!backends.empty())
    absl::StrAppend(&text, "Backend: ", Printable(absl::StrJoin(backends, "; ")), "\n");
  if (report.has_output_sqnr_db())
    absl::StrAppendFormat(&text, "SQNR of the model's output: %.1f dB\n", report.output_sqnr_db());
  if (report.has_nnue()) {
    const v1::NnueNet& net = report.nnue();
    absl::StrAppendFormat(&text,
                          "For Stockfish %s, L1 %d. Accumulators stay within %d to %d, of +-%d\n",
                          Printable(net.engine()), net.l1(), net.accumulator_min(),
                          net.accumulator_max(), net.accumulator_limit());
    if (const v1::NnueNet::Evaluation& loss = net.evaluation(); net.has_evaluation()) {
      absl::StrAppendFormat(&text,
                            "The dense layers move the evaluation by %.2f centipawns, against %.2f "
                            "if rounded to nearest (mean of %d held-out positions)\n",
                            loss.error(), loss.nearest_error(), loss.held_out());
    }
  }
  for (const v1::LayerReport& layer : report.layers()) {
    if (const v1::NnueClipping& clipping = layer.nnue(); clipping.clipped() > 0) {
      absl::StrAppendFormat(&text, "Clipped: %s: %d of %d weights to +-%.4g, by up to %.3g\n",
                            Printable(layer.name()), clipping.clipped(), clipping.total_elements(),
                            clipping.max_weight(), clipping.clipped_max());
    }
  }
  text += NoteLines(report);
  if (report.has_recipe())
    absl::StrAppendFormat(&text, "Formats were chosen: %.3f bits for each weight\n",
                          report.bits_per_weight());
  int64_t grams = 0;
  for (const v1::LayerReport& layer : report.layers()) grams += layer.gram_bytes();
  if (report.dry_run() && grams > 0) {
    const auto& largest =
        *std::ranges::max_element(report.layers(), {}, &v1::LayerReport::gram_bytes);
    absl::StrAppend(&text, "Gram matrices take ", ByteString(grams), " in all, and the largest ",
                    ByteString(largest.gram_bytes()), ".\n");
  }
  if (report.dry_run()) {
    absl::StrAppend(&text, "Dry run: nothing was quantized. The largest call needs ",
                    ByteString(report.peak_reserved_bytes()), " of server memory.\n");
  }
  if (report.has_forecast()) text += ForecastLine(report.forecast());
  return text + FindingLines(report);
}

}  // namespace

std::string EvaluationText(const v1::Evaluation& evaluation) {
  return absl::StrCat(
      "KL divergence: ", WithError(evaluation.kl(), 1, 5),
      "\nPerplexity: ", WithError(evaluation.perplexity(), 1, 3), ", from ",
      WithError(evaluation.float_perplexity(), 1, 3), " in float",
      "\nSame first choice of token: ", WithError(evaluation.top_1_agreement(), 100, 1), "% of ",
      Counted(evaluation.tokens(), "token"), "\n");
}

std::string ReportSummary(const v1::Report& report) { return Heading(report) + Body(report); }

std::string ReportText(const v1::Report& report) {
  return absl::StrCat(Heading(report), LayerTable(report), "\n", Body(report));
}

}  // namespace quantd
