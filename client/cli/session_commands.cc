#include <algorithm>
#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cli/commands.h"
#include "client/io/files.h"
#include "client/io/json.h"
#include "client/model/formats/gguf/imatrix.h"
#include "client/model/report/table.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/statistics.h"
#include "quantd/report.h"

namespace quantd::cli {
namespace {

using nlohmann::ordered_json;

absl::StatusOr<Session> SessionOf(Service& service, const SessionCommand& command) {
  ASSIGN_OR_RETURN(const Client client, service.Connect(/*sessions=*/true));
  return client.FindSession(command.name, service.call);
}

std::string TimeText(const google::protobuf::Timestamp& time) {
  return absl::FormatTime("%Y-%m-%d %H:%M:%S UTC", absl::FromUnixSeconds(time.seconds()),
                          absl::UTCTimeZone());
}

template <class Message>
ordered_json JsonList(const std::vector<Message>& messages) {
  ordered_json list = ordered_json::array();
  for (const Message& message : messages)
    list.push_back(formats::FromMessage(message, /*defaults=*/true));
  return list;
}

struct SessionContents {
  std::vector<v1::WriterStatus> writers;
  std::vector<v1::Entry> entries;
  std::vector<v1::Unit> units;
  v1::Report summary;
};

absl::Status PrintJson(const Session& session, const SessionContents& contents, bool values,
                       const CallOptions& call) {
  ordered_json entries = JsonList(contents.entries);
  for (size_t i = 0; i < entries.size(); ++i) {
    const v1::Entry& entry = contents.entries[i];
    entries[i]["rows"] = wire::MaxRows(entry.header());
    if (!values) continue;
    ASSIGN_OR_RETURN(const Statistics statistics,
                     session.GetStatistics(entry.key().layer(), entry.key().role(), call));
    entries[i]["values"] = {{"min", statistics.min},
                            {"max", statistics.max},
                            {"sum", statistics.sum},
                            {"sum_squares", statistics.sum_squares},
                            {"block_min", statistics.block_min},
                            {"block_max", statistics.block_max},
                            {"histogram", statistics.histogram},
                            {"gram", statistics.gram}};
  }
  const ordered_json all = {{"session", formats::FromMessage(session.info(), /*defaults=*/true)},
                            {"writers", JsonList(contents.writers)},
                            {"entries", std::move(entries)},
                            {"units", JsonList(contents.units)},
                            {"summary", formats::FromMessage(contents.summary, /*defaults=*/true)}};
  std::cout << all.dump(2, ' ', /*ensure_ascii=*/true) << "\n";
  return absl::OkStatus();
}

void PrintTables(const v1::Session& session, const SessionContents& contents) {
  std::cout << "Session " << Quote(session.name())
            << (session.options().ragged() ? " (ragged)" : "") << ", created "
            << TimeText(session.create_time()) << ", expires " << TimeText(session.expire_time())
            << ", " << Counted(std::ssize(contents.units), "unit") << "\n\n";
  Table writers({"writer", "state", "host", "last active", "batches", "rejected"}, 4);
  for (const v1::WriterStatus& writer : contents.writers) {
    const std::string state = v1::WriterStatus::State_Name(writer.state());
    writers.Add(
        {writer.name(),
         absl::StrCat(absl::AsciiStrToLower(state.substr(state.find('_') + 1)),
                      writer.lapsed() ? ", lapsed" : "", writer.replaced() ? ", replaced" : ""),
         writer.host(), writer.has_active_time() ? TimeText(writer.active_time()) : "",
         absl::StrCat(writer.committed()), absl::StrCat(writer.rejected_batches())});
  }
  Table entries({"layer", "role", "also keeps", "width", "rows"}, 3);
  for (const v1::Entry& entry : contents.entries) {
    const v1::StatisticsHeader& header = entry.header();
    std::vector<std::string> kinds;
    if (header.moments()) kinds.emplace_back("moments");
    if (header.histogram()) kinds.emplace_back("histogram");
    if (!header.block_shape().empty())
      kinds.push_back("blocks " + absl::StrJoin(header.block_shape(), ","));
    if (!entry.aliases().empty())
      kinds.push_back(Counted(entry.aliases_size(), "alias", "aliases"));
    entries.Add({entry.key().layer(), wire::RoleName(entry.key().role()),
                 absl::StrJoin(kinds, ", "), absl::StrCat(header.width()),
                 absl::StrCat(wire::MaxRows(header))});
  }
  std::cout << writers.Text() << "\n" << entries.Text();
  if (!contents.summary.layers().empty()) std::cout << "\n" << ReportText(contents.summary);
  for (const std::string& warning : contents.summary.calibration().warnings()) {
    std::cout << "Warning: " << Printable(warning) << "\n";
  }
}

}  // namespace

absl::Status ListSessions(Service& service, const SessionCommand& command) {
  ASSIGN_OR_RETURN(const Client client, service.Connect(/*sessions=*/true));
  ASSIGN_OR_RETURN(const auto sessions, client.ListSessions(service.call));
  Table table({"session", "created", "expires"}, 3);
  for (const v1::Session& session : sessions) {
    table.Add({session.name(), TimeText(session.create_time()), TimeText(session.expire_time())});
  }
  std::cout << (command.json ? ordered_json{{"sessions", JsonList(sessions)}}.dump(
                                   2, ' ', /*ensure_ascii=*/true) +
                                   "\n"
                             : table.Text());
  return absl::OkStatus();
}

absl::Status ShowSession(Service& service, const SessionCommand& command) {
  ASSIGN_OR_RETURN(const Session session, SessionOf(service, command));
  SessionContents contents;
  ASSIGN_OR_RETURN(contents.writers, session.ListWriters(service.call));
  ASSIGN_OR_RETURN(contents.entries, session.ListEntries(service.call));
  ASSIGN_OR_RETURN(contents.units, session.ListUnits(service.call));
  ASSIGN_OR_RETURN(contents.summary, session.GetSummary(service.call));
  if (command.json) return PrintJson(session, contents, command.values, service.call);
  PrintTables(session.info(), contents);
  return absl::OkStatus();
}

absl::Status DeleteSession(Service& service, const SessionCommand& command) {
  ASSIGN_OR_RETURN(const Session session, SessionOf(service, command));
  return session.Delete(service.call);
}

absl::Status DeleteStatistics(Service& service, const SessionCommand& command) {
  ASSIGN_OR_RETURN(const Session session, SessionOf(service, command));
  ASSIGN_OR_RETURN(const auto role, wire::RoleNamed(command.role));
  return session.DeleteStatistics(command.argument, role, service.call);
}

absl::Status AbandonWriter(Service& service, const SessionCommand& command) {
  ASSIGN_OR_RETURN(const Session session, SessionOf(service, command));
  return session.AbandonWriter(command.argument, service.call);
}

absl::Status WriteImatrix(Service& service, const SessionCommand& command) {
  RETURN_IF_ERROR(formats::CheckDistinct(command.argument, {service.embedded.StoreFile()}));
  ASSIGN_OR_RETURN(const Session session, SessionOf(service, command));
  ASSIGN_OR_RETURN(std::vector<v1::Entry> entries, session.ListEntries(service.call));
  // A Gram matrix has the same on its diagonal, but is far more to read.
  std::ranges::stable_partition(entries,
                                [](const v1::Entry& entry) { return entry.header().moments(); });
  std::map<std::string, formats::gguf::Importance> layers;
  for (const v1::Entry& entry : entries) {
    const v1::EntryKey& key = entry.key();
    const bool has_moments = key.role() == v1::EntryKey::ROLE_INPUT && entry.header().moments();
    if (!has_moments && (key.role() != v1::EntryKey::ROLE_GRAM || layers.contains(key.layer())))
      continue;
    ASSIGN_OR_RETURN(const Statistics found,
                     session.GetStatistics(key.layer(), key.role(), service.call));
    formats::gguf::Importance importance{found.sum_squares, found.MaxRows()};
    if (!has_moments) importance.sum_squares = found.GramDiagonal();
    layers.try_emplace(key.layer(), importance);
    for (const std::string& alias : entry.aliases()) layers.try_emplace(alias, importance);
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> left_out,
                   formats::gguf::WriteImatrix(command.argument, layers, session.name()));
  if (!left_out.empty()) {
    std::cerr << "quantctl: warning: left out " << Counted(std::ssize(left_out), "layer")
              << " with no name in GGUF, such as " << Quote(left_out[0]) << "\n";
  }
  return absl::OkStatus();
}

absl::Status SetUnits(Service& service, const SessionCommand& command) {
  ASSIGN_OR_RETURN(const auto units, LoadUnits(command.argument));
  ASSIGN_OR_RETURN(const Session session, SessionOf(service, command));
  return session.SetUnits(units, service.call);
}

}  // namespace quantd::cli
