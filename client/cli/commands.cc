#include "client/cli/commands.h"

#include <re2/re2.h>

#include <algorithm>
#include <iostream>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "client/cli/progress_bar.h"
#include "client/io/files.h"
#include "client/io/json.h"
#include "client/io/text_writer.h"
#include "client/model/report/table.h"
#include "google/protobuf/util/field_mask_util.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "kernels/statistics/observer.h"
#include "proto/statistics.h"
#include "proto/wire.h"
#include "quantd/report.h"

namespace quantd::cli {
namespace {

// Refuses to write over a file that the command also uses.
absl::Status CheckDistinct(const Service& service, const std::string& output,
                           std::vector<std::string> others) {
  others.push_back(service.embedded.StoreFile());
  return formats::CheckDistinct(output, others);
}

bool IsPreset(const std::string& recipe) {
  const auto is_it = [&](const Preset& preset) { return formats::SameName(preset.name, recipe); };
  return std::ranges::any_of(Presets(), is_it) || std::ranges::any_of(GgufPresets(), is_it);
}

void PrintWarnings(const auto& warnings) {
  for (const std::string& warning : warnings)
    std::cerr << "quantctl: warning: " << Printable(warning) << "\n";
}

// What ToJson gives, but a layer at a time: as one tree, each would take several kilobytes.
void AddJson(const v1::Report& report, formats::TextWriter& text) {
  using google::protobuf::util::FieldMaskUtil;
  auto others = FieldMaskUtil::GetFieldMaskForAllFields<v1::Report>();
  others.mutable_paths()->erase(std::ranges::find(others.paths(), "layers"));
  v1::Report rest;
  FieldMaskUtil::MergeMessageTo(report, others, {}, &rest);
  const std::string json = ToJson(rest, /*defaults=*/true);
  const std::string start = "\n  \"layers\": [";
  const size_t place = json.find(start) + start.size();
  text.Add(json.substr(0, place));
  const char* separator = "\n    ";
  for (const v1::LayerReport& layer : report.layers()) {
    text.Add(std::exchange(separator, ",\n    "));
    text.Add(absl::StrReplaceAll(ToJson(layer, /*defaults=*/true), {{"\n", "\n    "}}));
  }
  text.Add("\n  " + json.substr(place) + "\n");
}

absl::Status WriteReport(const v1::Report& report, formats::OutputFile& file) {
  formats::TextWriter text(file);
  if (absl::EndsWithIgnoreCase(file.path(), ".html") ||
      absl::EndsWithIgnoreCase(file.path(), ".htm")) {
    text.Add(ReportHtml(report));
  } else {
    AddJson(report, text);
  }
  RETURN_IF_ERROR(text.Flush());
  return file.Commit();
}

absl::StatusOr<v1::Report> QuantizeWith(Service& service, const QuantizeCommand& command,
                                        Model model, const v1::Recipe& recipe, ModelSink& output) {
  ASSIGN_OR_RETURN(const Client client, service.Connect(command.session.has_value()));
  ProgressBar bar("quantizing", command.quiet);
  QuantizeOptions options = command.options;
  options.call = service.call;
  options.resume = true;
  options.progress = [&](int64_t done, int64_t total) { bar.Update(done, total); };
  if (command.units) {
    ASSIGN_OR_RETURN(options.units, LoadUnits(*command.units));
  }
  if (!command.session) return client.Quantize(std::move(model), recipe, output, options);
  ASSIGN_OR_RETURN(const Session session, client.FindSession(*command.session, service.call));
  return session.Quantize(std::move(model), recipe, output, options);
}

struct NamedBatch {
  std::string layer;
  const TensorSource* tensor;
  int64_t bytes;
};

// Checks them all first, so that a bad file changes nothing.
absl::StatusOr<std::vector<NamedBatch>> BatchesOf(const Model& file,
                                                  const ObserveCommand& command) {
  const RE2 wanted(command.match.value_or("(?s).*"), RE2::Quiet);
  if (!wanted.ok())
    return Invalid("--match is not an RE2 expression (%s); correct it", Printable(wanted.error()));
  std::vector<NamedBatch> batches;
  for (const auto& [name, tensor] : file.tensors) {
    if (!RE2::FullMatch(name, wanted)) continue;
    const bool weights = command.batch.role == v1::EntryKey::ROLE_WEIGHT;
    const std::string layer =
        command.layer.value_or(std::string(weights ? absl::StripSuffix(name, ".weight") : name));
    RETURN_IF_ERROR(wire::CheckName("layer", layer));
    RETURN_IF_ERROR(
        Within(LayerLabel(layer) + (layer != name ? ", tensor " + Quote(name) : ""),
               kernels::Observer::Create(tensor.dtype, tensor.shape, command.batch.observer,
                                         command.batch.role == v1::EntryKey::ROLE_GRAM)
                   .status()));
    batches.push_back({layer, &tensor, ByteSize(tensor.dtype, tensor.shape).value_or(0)});
  }
  if (!batches.empty()) return batches;
  return Invalid("%s holds no tensors%s; give a file of batches", Quote(command.file),
                 command.match ? " that --match selects" : "");
}

absl::Status SendBatches(Writer& writer, const std::vector<NamedBatch>& batches,
                         const ObserveCommand& command, const CallOptions& call) {
  int64_t total = 0;
  for (const NamedBatch& batch : batches) total += batch.bytes;
  ProgressBar bar("observing", command.quiet);
  int64_t done = 0;
  for (const NamedBatch& batch : batches) {
    RETURN_IF_ERROR(writer.Observe(batch.layer, *batch.tensor, command.batch, call));
    bar.Update(done += batch.bytes, total);
  }
  return writer.Finish(call);
}

}  // namespace

absl::StatusOr<Client> Service::Connect(bool sessions) {
  if (!address.empty()) {
    options.credentials = options.credentials.WithEnvironment();
    return Client::Connect(address, options, call);
  }
  server::ServerOptions own = embedded;
  if (!sessions && own.store.empty()) own.store = "sqlite::memory:";
  ASSIGN_OR_RETURN(server_, server::EmbeddedServer::Start(own, call.deadline, call.stop));
  if (const std::string warning = server_->StoreWarning(); !warning.empty())
    std::cerr << "quantctl: warning: " << warning << "\n";
  // Nothing comes back in this process: a full disk stays full.
  return Client(server_->InProcessChannel(),
                {.retry_for = std::min(options.retry_for, absl::Seconds(2))},
                server_->direct_calls());
}

absl::Status RunObserve(Service& service, ObserveCommand command) {
  ASSIGN_OR_RETURN(command.batch.role, command.role.empty()
                                           ? wire::UsualRole(command.batch.observer.block_shape)
                                           : wire::RoleNamed(command.role));
  command.writer.tolerate_rejections = true;
  RETURN_IF_ERROR(wire::CheckName("session", command.session));
  ASSIGN_OR_RETURN(const Model file, OpenModel(command.file));
  ASSIGN_OR_RETURN(const std::vector<NamedBatch> batches, BatchesOf(file, command));
  ASSIGN_OR_RETURN(const Client client, service.Connect(/*sessions=*/true));
  ASSIGN_OR_RETURN(const Session session,
                   client.OpenSession(command.session, command.session_options, service.call));
  ASSIGN_OR_RETURN(Writer writer, session.OpenWriter(command.writer, service.call));
  const absl::Status sent = SendBatches(writer, batches, command, service.call);
  const v1::WriterStatus status = writer.status();
  if (status.state() != v1::WriterStatus::STATE_OPEN) RETURN_IF_ERROR(sent);
  if (!sent.ok()) {
    return Error(sent.code(),
                 "%s\nwriter %s stopped short; resume it with --writer, or retire it with "
                 "`quantctl sessions abandon`",
                 sent.message(), Quote(status.name()));
  }
  if (writer.skipped() > 0) {
    std::cerr << "quantctl: skipped " << Counted(writer.skipped(), "batch", "batches")
              << " that writer " << Quote(status.name()) << " had committed before\n";
  }
  if (status.rejected_batches() > 0) {
    std::string causes;
    for (const v1::Rejection& rejection : status.rejections()) causes += "\n" + rejection.message();
    return Invalid("%d of %s rejected, and any others stored:%s", status.rejected_batches(),
                   Counted(status.committed(), "batch", "batches"), causes);
  }
  if (!command.quiet) {
    std::cout << "Session " << Quote(session.name()) << ": observed "
              << Counted(std::ssize(batches) - writer.skipped(), "batch", "batches") << "\n";
  }
  return absl::OkStatus();
}

absl::Status RunQuantize(Service& service, QuantizeCommand command) {
  if (command.output.empty() && !command.options.dry_run) return Invalid("name the output with -o");
  ASSIGN_OR_RETURN(const Format format, ChooseFormat(command.output, command.format));
  if (!format.is_folder() && command.layout.compressed_tensors.max_shard_bytes !=
                                 CompressedTensorsOptions().max_shard_bytes)
    return Invalid("the format %s is one file; leave --max-shard-size out", format.name);
  ASSIGN_OR_RETURN(v1::Recipe recipe, LoadRecipe(command.recipe));
  if (command.group_size) RETURN_IF_ERROR(SetGroupSize(recipe, *command.group_size));
  const auto fits_a_mix = [](const v1::Rule& rule) {
    return !rule.gguf_mix().empty() && !rule.transforms().empty();
  };
  if (!command.session && std::ranges::any_of(recipe.rules(), fits_a_mix)) {
    return Invalid(
        "the recipe %s runs the model; give this command to `python -m quantd`, or "
        "take a preset without -best and an --imatrix",
        Quote(command.recipe));
  }
  ASSIGN_OR_RETURN(Model model, OpenModel(command.input));

  command.options.model_name = command.input;
  command.options.recipe_name = command.recipe;

  std::vector<std::string> used = model.files;
  if (!IsPreset(command.recipe)) used.push_back(command.recipe);
  if (command.units) used.push_back(*command.units);
  if (command.layout.nnue.sample) used.push_back(*command.layout.nnue.sample);
  if (!command.options.imatrix.empty()) used.push_back(command.options.imatrix);
  RETURN_IF_ERROR(CheckDistinct(service, command.output, used));
  ASSIGN_OR_RETURN(const auto output, NewSink(command.output, format, command.layout));
  used.push_back(command.output);
  for (const auto& file : {command.report, command.saved_recipe}) {
    if (!file || !formats::IsInside(*file, command.output)) continue;
    return Invalid("%s is inside the output, which holds only the model; name a file beside it",
                   Quote(*file));
  }
  std::unique_ptr<formats::OutputFile> report_file;
  if (command.report) {
    RETURN_IF_ERROR(CheckDistinct(service, *command.report, used));
    ASSIGN_OR_RETURN(report_file, formats::OutputFile::Create(*command.report));
    // A run that fails --min-sqnr leaves its report too.
    command.options.on_report = [&](const v1::Report& report) {
      return WriteReport(report, *report_file);
    };
    used.push_back(*command.report);
  }
  std::unique_ptr<formats::OutputFile> recipe_file;
  if (command.saved_recipe) {
    RETURN_IF_ERROR(CheckDistinct(service, *command.saved_recipe, used));
    ASSIGN_OR_RETURN(recipe_file, formats::OutputFile::Create(*command.saved_recipe));
  }

  ASSIGN_OR_RETURN(const v1::Report report,
                   QuantizeWith(service, command, std::move(model), recipe, *output));
  if (recipe_file != nullptr) {
    RETURN_IF_ERROR(recipe_file->Write(0, wire::AsBytes(ToJson(report.recipe()) + "\n")));
    RETURN_IF_ERROR(recipe_file->Commit());
  }
  if (!command.quiet) std::cout << ReportText(report) << std::flush;
  PrintWarnings(report.calibration().warnings());
  PrintWarnings(report.warnings());
  return absl::OkStatus();
}

absl::Status RunDequantize(Service& service, const DequantizeCommand& command) {
  ASSIGN_OR_RETURN(const Model model, OpenModel(command.input));
  RETURN_IF_ERROR(CheckDistinct(service, command.output, model.files));
  if (command.output.empty()) return Invalid("name the output with -o");
  ASSIGN_OR_RETURN(const auto output, NewFloatSink(command.output, model));
  ASSIGN_OR_RETURN(const Client client, service.Connect(/*sessions=*/false));
  Dequantized result;
  const auto on_done = [&](const Dequantized& figures) { result = figures; };
  {
    ProgressBar bar("dequantizing", command.quiet);
    const auto progress = [&](int64_t done, int64_t total) { bar.Update(done, total); };
    RETURN_IF_ERROR(client.Dequantize(
        model, *output, {command.dtype, progress, service.call, command.concurrency, on_done}));
  }
  if (!command.quiet) std::cout << "Restored " << Counted(result.tensors, "tensor") << "\n";
  PrintWarnings(result.warnings);
  return absl::OkStatus();
}

absl::Status RunPresets(const std::string& name) {
  if (name.empty()) {
    Table table({"preset", "what it does"}, 2);
    for (const Preset& preset : Presets()) table.Add({preset.name, preset.description});
    std::cout << table.Text() << "\nFor GGUF files, each also with -best at its end:\n ";
    for (const Preset& preset : GgufPresets()) {
      if (!preset.name.ends_with("-best")) std::cout << ' ' << preset.name;
    }
    std::cout << '\n';
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const v1::Recipe recipe, LoadRecipe(name));
  std::cout << ToJson(recipe) << "\n";
  return absl::OkStatus();
}

absl::Status RunInfo(Service& service) {
  ASSIGN_OR_RETURN(const Client client, service.Connect(/*sessions=*/false));
  ASSIGN_OR_RETURN(const auto info, client.GetServerInfo(service.call));
  std::cout << ToJson(info, /*defaults=*/true) << "\n";
  return absl::OkStatus();
}

}  // namespace quantd::cli
