#include "quantd/client.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "client/model/plan/dequantize.h"
#include "client/model/plan/model_runs.h"
#include "client/observe/writer_impl.h"
#include "client/rpc/connection.h"
#include "client/rpc/credentials.h"
#include "client/rpc/tensor_calls.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/statistics.h"
#include "proto/units.h"
#include "proto/wire.h"

namespace quantd {
namespace {

using Stub = client::Connection::Stub;

template <class Request>
Request About(const v1::SessionRef& session) {
  Request request;
  *request.mutable_session() = session;
  return request;
}

// Follows a list through its pages.
template <class Request, class Response, class Item>
absl::StatusOr<std::vector<Item>> ListAll(
    const client::Connection& connection,
    grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*), Request request,
    const google::protobuf::RepeatedPtrField<Item>& (Response::*items)() const,
    const CallOptions& call) {
  std::vector<Item> all;
  request.set_page_size(1000);
  do {
    ASSIGN_OR_RETURN(const Response page, connection.Call(method, request, call));
    all.insert(all.end(), (page.*items)().begin(), (page.*items)().end());
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  return all;
}

// If an attempt's reply was lost, the next finds nothing left to delete.
template <class Request, class Response>
absl::Status DeleteOnce(const client::Connection& connection,
                        grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                     Response*),
                        const Request& request, const CallOptions& call) {
  int attempts = 0;
  const absl::Status status =
      connection.Retry(call, [&](grpc::ClientContext& context, bool& /*progressed*/) {
        ++attempts;
        Response response;
        return client::Outcome(context, (connection.stub().*method)(&context, request, &response));
      });
  return attempts > 1 && absl::IsNotFound(status) ? absl::OkStatus() : status;
}

// Sends a list in pages, and at least one. `send(page, is_first)` makes each call.
template <class Items, class Send>
absl::Status SendInPages(const Items& items, const Send& send) {
  auto next = items.begin();
  do {
    const bool is_first = next == items.begin();
    google::protobuf::RepeatedPtrField<typename Items::value_type> page;
    for (size_t bytes = 0;
         next != items.end() && bytes < wire::kPageBytes && page.size() < wire::kMaxItems; ++next) {
      *page.Add() = *next;
      bytes += next->ByteSizeLong();
    }
    RETURN_IF_ERROR(send(std::move(page), is_first));
  } while (next != items.end());
  return absl::OkStatus();
}

absl::Status PutReports(const client::Connection& connection, const v1::SessionRef& session,
                        const v1::Report& report, const CallOptions& call) {
  return SendInPages(report.layers(), [&](auto page, bool /*is_first*/) {
    auto request = About<v1::PutReportsRequest>(session);
    *request.mutable_layers() = std::move(page);
    return connection.Call(&Stub::PutReports, request, call).status();
  });
}

}  // namespace

absl::StatusOr<Client> Client::Connect(const std::string& address, const ClientOptions& options,
                                       const CallOptions& call) {
  if (address.empty() || address.starts_with("http://") || address.starts_with("https://")) {
    return Invalid("the server's address is %s; give HOST:PORT, such as 127.0.0.1:50051",
                   Quote(address));
  }
  ClientOptions own = options;
  ASSIGN_OR_RETURN(own.credentials, client::WithToken(options.credentials, address));
  ASSIGN_OR_RETURN(const auto channel, client::Connection::Dial(address, own.credentials));
  const Client probe(channel,
                     {.retry_for = absl::InfiniteDuration(), .credentials = own.credentials});
  const CallOptions first{std::min(call.deadline, absl::Now() + options.connect_timeout),
                          call.stop};
  const absl::Status status = probe.GetServerInfo(first).status();
  if (absl::IsDeadlineExceeded(status)) {
    return Error(
        absl::StatusCode::kUnavailable,
        "no quantd server answers at %s; check the address, that it is running, and %s (%s)",
        Quote(address),
        client::UsesTls(options.credentials) ? "that each side accepts the other's certificate"
                                             : "whether it needs TLS",
        status.message());
  }
  RETURN_IF_ERROR(Within("server " + Quote(address), status));
  return Client(channel, own);
}

Client::Client(std::shared_ptr<grpc::Channel> channel, const ClientOptions& options)
    : Client(std::move(channel), options, nullptr) {}

Client::Client(std::shared_ptr<grpc::Channel> channel, const ClientOptions& options,
               std::shared_ptr<wire::DirectCalls> direct)
    : connection_(
          std::make_shared<client::Connection>(std::move(channel), options, std::move(direct))) {}

absl::StatusOr<Session> Client::OpenSession(const std::string& name,
                                            const v1::SessionOptions& options,
                                            const CallOptions& call) const {
  v1::CreateSessionRequest request;
  // Chosen here, so that a retry does not make a second session.
  request.set_name(name.empty() ? wire::RandomName() : name);
  RETURN_IF_ERROR(wire::CheckName("session", request.name()));
  *request.mutable_options() = options;
  ASSIGN_OR_RETURN(const auto response, connection_->Call(&Stub::CreateSession, request, call));
  return Session(connection_, response.session());
}

absl::StatusOr<Session> Client::FindSession(const std::string& name,
                                            const CallOptions& call) const {
  RETURN_IF_ERROR(wire::CheckName("session", name));
  v1::GetSessionRequest request;
  request.mutable_session()->set_name(name);
  ASSIGN_OR_RETURN(const auto response, connection_->Call(&Stub::GetSession, request, call));
  return Session(connection_, response.session());
}

absl::StatusOr<std::vector<v1::Session>> Client::ListSessions(const CallOptions& call) const {
  return ListAll(*connection_, &Stub::ListSessions, {}, &v1::ListSessionsResponse::sessions, call);
}

absl::StatusOr<v1::Report> Client::Quantize(Model model, const v1::Recipe& recipe,
                                            ModelSink& output,
                                            const QuantizeOptions& options) const {
  return client::QuantizeModel(
      client::TensorCalls(*connection_), nullptr,
      {std::move(model), recipe, options.units.value_or(std::vector<v1::Unit>())}, output, options);
}

absl::Status Client::Dequantize(const Model& model, ModelSink& output,
                                const DequantizeOptions& options) const {
  return client::DequantizeModel(client::TensorCalls(*connection_), model, output, options);
}

absl::StatusOr<Client::Clipped> Client::ClipWeights(const std::string& layer, const v1::Nnue& nnue,
                                                    const TensorView& weight,
                                                    const std::optional<TensorView>& virtual_weight,
                                                    const CallOptions& call) const {
  RETURN_IF_ERROR(wire::CheckName("layer", layer));
  RETURN_IF_ERROR(Within(LayerLabel(layer), weight.Validate()));
  v1::ClipWeightsRequest::Start start;
  *start.mutable_nnue() = nnue;
  *start.add_tensors() = wire::MakeHeader(layer, "weight", weight.dtype, weight.shape);
  if (virtual_weight) {
    *start.add_tensors() =
        wire::MakeHeader(layer, "virtual_weight", virtual_weight->dtype, virtual_weight->shape);
  }
  const TensorSource sources[] = {TensorSource::Of(weight),
                                  TensorSource::Of(virtual_weight.value_or(weight))};
  Clipped clipped{{weight.dtype, weight.shape, std::vector<std::byte>(weight.data.size())}, {}};
  const auto receive = [&](int /*output*/, int64_t offset, Bytes data) {
    if (offset + data.size() > weight.data.size())
      return absl::InternalError("the server's weight is too large");
    std::copy(data.begin(), data.end(), clipped.weight.data.begin() + offset);
    return absl::OkStatus();
  };
  ASSIGN_OR_RETURN(
      const auto replies,
      client::TensorCalls(*connection_)
          .Call(start, {.sources = {&sources[0], &sources[1]}, .receive = receive}, call));
  clipped.clipping = replies.result.clipping();
  return clipped;
}

absl::StatusOr<v1::GetServerInfoResponse> Client::GetServerInfo(const CallOptions& call) const {
  return connection_->Call(&Stub::GetServerInfo, {}, call);
}

Session::Session(std::shared_ptr<client::Connection> connection, v1::Session info)
    : connection_(std::move(connection)), info_(std::move(info)) {
  ref_.set_name(info_.name());
  ref_.set_incarnation(info_.incarnation());
}

absl::StatusOr<Writer> Session::OpenWriter(const WriterOptions& options,
                                           const CallOptions& call) const {
  if (!options.name.empty()) RETURN_IF_ERROR(wire::CheckName("writer", options.name));
  if (options.max_buffered_bytes < 1 || options.flush_interval < absl::Milliseconds(1)) {
    return Invalid("max_buffered_bytes is %d and flush_interval %s; make both positive",
                   options.max_buffered_bytes, absl::FormatDuration(options.flush_interval));
  }
  ASSIGN_OR_RETURN(auto outbox, client::Outbox::Open(connection_, info_, options.name,
                                                     options.max_buffered_bytes, call));
  // The server holds a message of statistics whole, and several times over.
  v1::GetServerInfoRequest limits;
  limits.set_without_backend(true);
  ASSIGN_OR_RETURN(const auto server, connection_->Call(&Stub::GetServerInfo, limits, call));
  const int64_t message_bytes =
      std::min(options.max_buffered_bytes / 2, server.memory_budget_bytes() / 16);
  return Writer(std::make_unique<Writer::Impl>(std::move(outbox), options, message_bytes));
}

absl::StatusOr<std::vector<v1::WriterStatus>> Session::ListWriters(const CallOptions& call) const {
  return ListAll(*connection_, &Stub::ListWriters, About<v1::ListWritersRequest>(ref_),
                 &v1::ListWritersResponse::writers, call);
}

absl::Status Session::AbandonWriter(const std::string& writer, const CallOptions& call) const {
  RETURN_IF_ERROR(wire::CheckName("writer", writer));
  auto request = About<v1::AbandonWriterRequest>(ref_);
  request.set_writer(writer);
  return connection_->Call(&Stub::AbandonWriter, request, call).status();
}

absl::StatusOr<std::vector<v1::Entry>> Session::ListEntries(const CallOptions& call) const {
  return ListAll(*connection_, &Stub::ListEntries, About<v1::ListEntriesRequest>(ref_),
                 &v1::ListEntriesResponse::entries, call);
}

absl::StatusOr<Statistics> Session::GetStatistics(const std::string& layer, v1::EntryKey::Role role,
                                                  const CallOptions& call) const {
  RETURN_IF_ERROR(wire::CheckName("layer", layer));
  auto request = About<v1::GetStatisticsRequest>(ref_);
  *request.add_keys() = wire::MakeKey(layer, role);
  v1::StatisticsHeader header;
  std::string data;
  RETURN_IF_ERROR(connection_->Retry(call, [&](grpc::ClientContext& context, bool& /*progressed*/) {
    const auto stream = connection_->stub().GetStatistics(&context, request);
    data.clear();
    for (v1::GetStatisticsResponse response; stream->Read(&response);) {
      if (response.has_entry()) header = response.entry().header();
      data += response.data();
    }
    return client::Outcome(context, stream->Finish());
  }));
  return wire::ReadStatistics(header, wire::AsBytes(data));
}

absl::Status Session::DeleteStatistics(const std::string& layer, v1::EntryKey::Role role,
                                       const CallOptions& call) const {
  RETURN_IF_ERROR(wire::CheckName("layer", layer));
  auto request = About<v1::DeleteStatisticsRequest>(ref_);
  *request.add_keys() = wire::MakeKey(layer, role);
  return DeleteOnce(*connection_, &Stub::DeleteStatistics, request, call);
}

absl::Status Session::SetUnits(const std::vector<v1::Unit>& units, const CallOptions& call) const {
  RETURN_IF_ERROR(wire::CheckUnits(units));
  return SendInPages(units, [&](auto page, bool is_first) {
    auto request = About<v1::SetUnitsRequest>(ref_);
    *request.mutable_units() = std::move(page);
    request.set_append(!is_first);
    return connection_->Call(&Stub::SetUnits, request, call).status();
  });
}

absl::StatusOr<std::vector<v1::Unit>> Session::ListUnits(const CallOptions& call) const {
  return ListAll(*connection_, &Stub::ListUnits, About<v1::ListUnitsRequest>(ref_),
                 &v1::ListUnitsResponse::units, call);
}

absl::StatusOr<v1::Report> Session::Quantize(Model model, const v1::Recipe& recipe,
                                             ModelSink& output,
                                             const QuantizeOptions& options) const {
  ASSIGN_OR_RETURN(std::vector<v1::Unit> units,
                   options.units ? *options.units : ListUnits(options.call));
  const client::RunSession session{ref_, [&] { return ListEntries(options.call); }};
  ASSIGN_OR_RETURN(
      v1::Report report,
      client::QuantizeModel(client::TensorCalls(*connection_), &session,
                            {std::move(model), recipe, std::move(units)}, output, options));
  const absl::Status kept =
      options.dry_run ? absl::OkStatus() : PutReports(*connection_, ref_, report, options.call);
  // The output is committed, so the run has succeeded. An older server has kept them already.
  if (!kept.ok() && !absl::IsUnimplemented(kept))
    report.add_warnings(absl::StrCat("the session's summary lacks this run: ", kept.message()));
  return report;
}

absl::StatusOr<v1::Report> Session::GetSummary(const CallOptions& call) const {
  auto request = About<v1::GetSummaryRequest>(ref_);
  request.set_page_size(1000);
  v1::Report report;
  do {
    ASSIGN_OR_RETURN(const auto page, connection_->Call(&Stub::GetSummary, request, call));
    report.mutable_layers()->MergeFrom(page.layers());
    if (page.has_calibration()) *report.mutable_calibration() = page.calibration();
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  client::FinishReport(report);
  return report;
}

absl::Status Session::Delete(const CallOptions& call) const {
  return DeleteOnce(*connection_, &Stub::DeleteSession, About<v1::DeleteSessionRequest>(ref_),
                    call);
}

}  // namespace quantd
