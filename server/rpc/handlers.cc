#include "server/rpc/handlers.h"

#include "kernels/base/status.h"
#include "server/sessions/sessions.h"

namespace quantd::server {
namespace {

absl::Status ReadRequest(CallMessages& messages, google::protobuf::Message& request) {
  return messages.Read(request) ? absl::OkStatus() : Invalid("the call has no request; send one");
}

template <class Request, class Response>
absl::Status ServeUnary(Resources& resources, const Caller& caller, CallMessages& messages) {
  if constexpr (requires(Response page) { page.next_page_token(); }) messages.KeepRoom();
  Request request;
  RETURN_IF_ERROR(ReadRequest(messages, request));
  auto response = std::make_unique<Response>();
  RETURN_IF_ERROR(Answer(resources, caller, request, *response));
  return Sent(messages.WriteLast(std::move(response)));
}

absl::Status ServeGetStatistics(Resources& resources, const Caller& caller,
                                CallMessages& messages) {
  v1::GetStatisticsRequest request;
  RETURN_IF_ERROR(ReadRequest(messages, request));
  return SendStatistics(resources, caller, request,
                        [&](const auto& response) { return Sent(messages.Write(response)); });
}

template <auto kServe>
absl::Status ServeStream(Resources& resources, const Caller& caller, CallMessages& messages) {
  return kServe(resources, caller, messages);
}

template <class Response>
void Announce(const grpc::Status& status, CallMessages& messages) {
  Response last;
  last.mutable_failure()->set_code(status.error_code());
  last.mutable_failure()->set_message(status.error_message());
  messages.Write(last);
}

// NOLINTBEGIN(bugprone-macro-parentheses): `Name` is a name.
#define QUANTD_UNARY(Name) \
  Handler { #Name, ServeUnary<v1::Name##Request, v1::Name##Response> }
#define QUANTD_DUPLEX(Name) \
  Handler { #Name, ServeStream<Serve##Name>, Announce<v1::Name##Response> }
// NOLINTEND(bugprone-macro-parentheses)

constexpr Handler kHandlers[] = {
    QUANTD_UNARY(CreateSession),    QUANTD_UNARY(GetSession),
    QUANTD_UNARY(ListSessions),     QUANTD_UNARY(DeleteSession),
    QUANTD_DUPLEX(Observe),         QUANTD_UNARY(RenewWriter),
    QUANTD_UNARY(ListWriters),      QUANTD_UNARY(AbandonWriter),
    QUANTD_UNARY(ListEntries),      {"GetStatistics", ServeGetStatistics},
    QUANTD_UNARY(DeleteStatistics), QUANTD_UNARY(SetUnits),
    QUANTD_UNARY(ListUnits),        QUANTD_DUPLEX(Quantize),
    QUANTD_DUPLEX(Dequantize),      QUANTD_DUPLEX(ClipWeights),
    QUANTD_UNARY(PutReports),       QUANTD_UNARY(GetSummary),
    QUANTD_UNARY(GetServerInfo),
};

}  // namespace

std::span<const Handler> Handlers() { return kHandlers; }

}  // namespace quantd::server
