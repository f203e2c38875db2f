#include "server/sessions/sessions.h"

#include <algorithm>

#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/statistics.h"
#include "proto/units.h"
#include "proto/wire.h"
#include "server/sessions/snapshot.h"

namespace quantd::server {
namespace {

constexpr absl::Duration kShortestTtl = absl::Seconds(1);
constexpr absl::Duration kLongestTtl = absl::Hours(24 * 3650);

template <class Request>
absl::StatusOr<PageRequest> PageOf(const Request& request) {
  constexpr int kDefaultSize = 200;
  constexpr int kMaxSize = 1000;
  if (request.page_size() < 0) {
    return Invalid("page_size is %d; use up to %d, or 0 for the default", request.page_size(),
                   kMaxSize);
  }
  if (request.page_token().find('\0') != std::string::npos) {
    return Invalid("page_token is not one that a list gave; pass its next_page_token");
  }
  return PageRequest{request.page_token(), request.page_size() == 0
                                               ? kDefaultSize
                                               : std::min(request.page_size(), kMaxSize)};
}

template <class T, class Response>
absl::Status FillPage(absl::StatusOr<Page<T>> page, google::protobuf::RepeatedPtrField<T>* items,
                      Response& response) {
  RETURN_IF_ERROR(page.status());
  for (T& item : page->items) items->Add(std::move(item));
  response.set_next_page_token(page->next);
  return absl::OkStatus();
}

// Answers a request for a page of something in a session.
template <class T, class Request, class Response>
absl::Status List(Store& store,
                  absl::StatusOr<Page<T>> (Store::*list)(const SessionKey&, const PageRequest&),
                  const Caller& caller, const Request& request,
                  google::protobuf::RepeatedPtrField<T>* items, Response& response) {
  ASSIGN_OR_RETURN(const SessionKey key, CheckedSession(caller, request.session()));
  ASSIGN_OR_RETURN(const PageRequest page, PageOf(request));
  return FillPage((store.*list)(key, page), items, response);
}

}  // namespace

absl::StatusOr<SessionKey> CheckedSession(const Caller& caller, const v1::SessionRef& session) {
  RETURN_IF_ERROR(wire::CheckName("session", session.name()));
  if (!session.incarnation().empty())
    RETURN_IF_ERROR(wire::CheckName("incarnation", session.incarnation()));
  return SessionKey{caller.tenant, session.name(), session.incarnation()};
}

absl::Status Answer(Resources& resources, const Caller& caller,
                    const v1::CreateSessionRequest& request, v1::CreateSessionResponse& response) {
  const std::string name = request.name().empty() ? wire::RandomName() : request.name();
  RETURN_IF_ERROR(wire::CheckName("session", name));
  const v1::SessionOptions& options = request.options();
  if (options.expected_writers() < 0 || options.expected_writers() > wire::kMaxWriters) {
    return Invalid("expected_writers is %d; give the number of ranks, up to %d, or 0 for any",
                   options.expected_writers(), wire::kMaxWriters);
  }
  const absl::Duration ttl = wire::FromProto(options.ttl());
  if (options.has_ttl() && (ttl < kShortestTtl || ttl > kLongestTtl)) {
    return Invalid("ttl is %s; choose from %s to %s", absl::FormatDuration(ttl),
                   absl::FormatDuration(kShortestTtl), absl::FormatDuration(kLongestTtl));
  }
  ASSIGN_OR_RETURN(const Store::Created created,
                   resources.store.CreateSession(caller.tenant, name, options));
  *response.mutable_session() = created.session;
  response.set_created(created.is_new);
  return absl::OkStatus();
}

absl::Status Answer(Resources& resources, const Caller& caller,
                    const v1::GetSessionRequest& request, v1::GetSessionResponse& response) {
  ASSIGN_OR_RETURN(const SessionKey key, CheckedSession(caller, request.session()));
  ASSIGN_OR_RETURN(*response.mutable_session(), resources.store.GetSession(key));
  return absl::OkStatus();
}

absl::Status Answer(Resources& resources, const Caller& caller,
                    const v1::ListSessionsRequest& request, v1::ListSessionsResponse& response) {
  ASSIGN_OR_RETURN(const PageRequest page, PageOf(request));
  return FillPage(resources.store.ListSessions(caller.tenant.name, page),
                  response.mutable_sessions(), response);
}

absl::Status Answer(Resources& resources, const Caller& caller,
                    const v1::DeleteSessionRequest& request,
                    v1::DeleteSessionResponse& /*response*/) {
  ASSIGN_OR_RETURN(const SessionKey key, CheckedSession(caller, request.session()));
  return resources.store.DeleteSession(key);
}

absl::Status Answer(Resources& resources, const Caller& caller,
                    const v1::RenewWriterRequest& request, v1::RenewWriterResponse& /*response*/) {
  ASSIGN_OR_RETURN(const SessionKey key, CheckedSession(caller, request.session()));
  RETURN_IF_ERROR(wire::CheckName("writer", request.writer()));
  if (!request.instance().empty()) RETURN_IF_ERROR(wire::CheckName("instance", request.instance()));
  return resources.store.RenewWriter(key, request.writer(), request.instance());
}

absl::Status Answer(Resources& resources, const Caller& caller,
                    const v1::ListWritersRequest& request, v1::ListWritersResponse& response) {
  return List(resources.store, &Store::ListWriters, caller, request, response.mutable_writers(),
              response);
}

absl::Status Answer(Resources& resources, const Caller& caller,
                    const v1::AbandonWriterRequest& request, v1::AbandonWriterResponse& response) {
  ASSIGN_OR_RETURN(const SessionKey key, CheckedSession(caller, request.session()));
  RETURN_IF_ERROR(wire::CheckName("writer", request.writer()));
  ASSIGN_OR_RETURN(*response.mutable_writer(),
                   resources.store.AbandonWriter(key, request.writer()));
  resources.writer_watch.Notify(key);
  return absl::OkStatus();
}

absl::Status Answer(Resources& resources, const Caller& caller,
                    const v1::ListEntriesRequest& request, v1::ListEntriesResponse& response) {
  return List(resources.store, &Store::ListEntries, caller, request, response.mutable_entries(),
              response);
}

absl::Status Answer(Resources& resources, const Caller& caller,
                    const v1::DeleteStatisticsRequest& request,
                    v1::DeleteStatisticsResponse& /*response*/) {
  ASSIGN_OR_RETURN(const SessionKey key, CheckedSession(caller, request.session()));
  RETURN_IF_ERROR(wire::CheckCount("keys", request.keys_size()));
  std::vector<v1::EntryKey> entries;
  for (const v1::EntryKey& entry : request.keys()) {
    ASSIGN_OR_RETURN(entries.emplace_back(), wire::CheckedKey(entry));
  }
  return resources.store.DeleteEntries(key, entries);
}

absl::Status Answer(Resources& resources, const Caller& caller, const v1::SetUnitsRequest& request,
                    v1::SetUnitsResponse& /*response*/) {
  ASSIGN_OR_RETURN(const SessionKey key, CheckedSession(caller, request.session()));
  const std::vector<v1::Unit> units(request.units().begin(), request.units().end());
  RETURN_IF_ERROR(wire::CheckUnits(units));
  return resources.store.SetUnits(key, units, request.append());
}

absl::Status Answer(Resources& resources, const Caller& caller, const v1::ListUnitsRequest& request,
                    v1::ListUnitsResponse& response) {
  return List(resources.store, &Store::ListUnits, caller, request, response.mutable_units(),
              response);
}

absl::Status Answer(Resources& resources, const Caller& caller,
                    const v1::PutReportsRequest& request, v1::PutReportsResponse& /*response*/) {
  ASSIGN_OR_RETURN(const SessionKey key, CheckedSession(caller, request.session()));
  RETURN_IF_ERROR(wire::CheckCount("layers", request.layers_size()));
  for (const v1::LayerReport& report : request.layers()) {
    RETURN_IF_ERROR(wire::CheckName("layer", report.name()));
    if (report.ByteSizeLong() <= wire::kMaxRecordBytes) continue;
    return Invalid(
        "the report of %s takes %d bytes, beyond the limit of %d; send it as Quantize returned it",
        LayerLabel(report.name()), report.ByteSizeLong(), wire::kMaxRecordBytes);
  }
  return resources.store.PutReports(key, {request.layers().begin(), request.layers().end()});
}

absl::Status Answer(Resources& resources, const Caller& caller,
                    const v1::GetSummaryRequest& request, v1::GetSummaryResponse& response) {
  Store& store = resources.store;
  RETURN_IF_ERROR(
      List(store, &Store::ListReports, caller, request, response.mutable_layers(), response));
  if (!request.page_token().empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const SessionKey key, CheckedSession(caller, request.session()));
  v1::Totals& totals = *response.mutable_totals();
  PageRequest rest;
  do {
    ASSIGN_OR_RETURN(const Page<v1::LayerReport> page, store.ListReports(key, rest));
    for (const v1::LayerReport& report : page.items) wire::AddToTotals(report, totals);
    rest.after = page.next;
  } while (!rest.after.empty());
  ASSIGN_OR_RETURN(const WriterCensus census, store.CountWriters(key));
  *response.mutable_calibration() = DescribeCalibration(census);
  return absl::OkStatus();
}

absl::Status Answer(Resources& resources, const Caller& /*caller*/,
                    const v1::GetServerInfoRequest& request, v1::GetServerInfoResponse& response) {
  response.set_version(QUANTD_VERSION);
  if (!request.without_backend()) response.set_backend(resources.backend.Name());
  response.set_store(resources.store.Kind());
  response.set_memory_budget_bytes(resources.memory.capacity());
  response.set_memory_reserved_bytes(resources.memory.reserved());
  response.set_waiting_calls(resources.memory.waiting());
  response.set_max_message_bytes(wire::kMaxMessageBytes);
  return absl::OkStatus();
}

absl::Status SendStatistics(
    Resources& resources, const Caller& caller, const v1::GetStatisticsRequest& request,
    const std::function<absl::Status(const v1::GetStatisticsResponse&)>& send) {
  ASSIGN_OR_RETURN(const SessionKey session, CheckedSession(caller, request.session()));
  RETURN_IF_ERROR(wire::CheckCount("keys", request.keys_size()));
  RETURN_IF_ERROR(resources.store.GetSession(session).status());
  for (const v1::EntryKey& given : request.keys()) {
    ASSIGN_OR_RETURN(const v1::EntryKey key, wire::CheckedKey(given));
    ASSIGN_OR_RETURN(auto stored, resources.store.ReadEntry(session, key, /*with_data=*/false));
    if (!stored) return NoSuchEntry(session, key);
    ASSIGN_OR_RETURN(const StatisticsSpec spec, wire::SpecOf(stored->entry.header()));
    ASSIGN_OR_RETURN(
        const auto reservation,
        Within(wire::KeyLabel(key),
               resources.memory.Reserve(wire::kStreamOverheadBytes + 2 * spec.bytes(), caller)));
    ASSIGN_OR_RETURN(stored, resources.store.ReadEntry(session, key, /*with_data=*/true));
    if (!stored) return NoSuchEntry(session, key);
    v1::GetStatisticsResponse response;
    *response.mutable_entry() = stored->entry;
    RETURN_IF_ERROR(send(response));
    for (size_t offset = 0; offset < stored->data.size(); offset += wire::kChunkBytes) {
      response.set_data(stored->data.substr(offset, wire::kChunkBytes));
      RETURN_IF_ERROR(send(response));
    }
  }
  return absl::OkStatus();
}

}  // namespace quantd::server
