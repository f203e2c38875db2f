#include "server/rpc/service.h"

#include "proto/grpc_status.h"
#include "quantd/v1/service.grpc.pb.h"
#include "server/rpc/calls.h"
#include "server/rpc/guard.h"
#include "server/rpc/watchdog.h"
#include "server/sessions/sessions.h"

namespace quantd::server {
namespace {

LogLevel LevelOf(const absl::Status& status) {
  switch (status.code()) {
    case absl::StatusCode::kOk:
      return LogLevel::kInfo;
    case absl::StatusCode::kInternal:
    case absl::StatusCode::kDataLoss:
    case absl::StatusCode::kUnknown:
      return LogLevel::kError;
    default:
      return LogLevel::kWarning;
  }
}

// NOLINTBEGIN(bugprone-macro-parentheses): `Name` is a name.
#define QUANTD_UNARY(Name)                                                          \
  grpc::Status Name(grpc::ServerContext* context, const v1::Name##Request* request, \
                    v1::Name##Response* response) override {                        \
    return Handle(#Name, *context, [&](const Caller& caller) {                      \
      return Answer(resources_, caller, *request, *response);                       \
    });                                                                             \
  }
#define QUANTD_DUPLEX(Name)                                                                  \
  grpc::Status Name(grpc::ServerContext* context,                                            \
                    grpc::ServerReaderWriter<v1::Name##Response, v1::Name##Request>* stream) \
      override {                                                                             \
    return HandleDuplex(#Name, *context, *stream);                                           \
  }
// NOLINTEND(bugprone-macro-parentheses)

class Service final : public v1::QuantizationService::Service {
 public:
  Service(Resources& resources, const Log& log, std::stop_token draining,
          absl::Duration stall_timeout)
      : resources_(resources),
        log_(log),
        draining_(std::move(draining)),
        watchdog_(stall_timeout) {}

  QUANTD_UNARY(CreateSession)
  QUANTD_UNARY(GetSession)
  QUANTD_UNARY(ListSessions)
  QUANTD_UNARY(DeleteSession)
  QUANTD_UNARY(ListWriters)
  QUANTD_UNARY(AbandonWriter)
  QUANTD_UNARY(ListEntries)
  QUANTD_UNARY(DeleteStatistics)
  QUANTD_UNARY(PutUnits)
  QUANTD_UNARY(ListUnits)
  QUANTD_UNARY(GetSummary)
  QUANTD_UNARY(GetServerInfo)
  QUANTD_DUPLEX(Observe)
  QUANTD_DUPLEX(Quantize)
  QUANTD_DUPLEX(Dequantize)
  QUANTD_DUPLEX(ClipWeights)

  grpc::Status GetStatistics(grpc::ServerContext* context, const v1::GetStatisticsRequest* request,
                             grpc::ServerWriter<v1::GetStatisticsResponse>* stream) override {
    return Handle("GetStatistics", *context, [&](const Caller& caller) {
      return SendStatistics(resources_, caller, *request, [&](const auto& response) {
        return Sent(Transfer(*context, [&] { return stream->Write(response); }));
      });
    });
  }

 private:
  bool Transfer(grpc::ServerContext& context, absl::FunctionRef<bool()> transfer) {
    return watchdog_.Watch(transfer, [&] {
      log_.Write(LogLevel::kWarning, "stalled call cancelled", {{"peer", context.peer()}});
      context.TryCancel();
    });
  }

  template <class Request, class Response>
  grpc::Status HandleDuplex(const char* method, grpc::ServerContext& context,
                            grpc::ServerReaderWriter<Response, Request>& stream) {
    const Duplex<Request, Response> duplex{
        [&](Request& request) { return Transfer(context, [&] { return stream.Read(&request); }); },
        [&](const Response& response) {
          return Transfer(context, [&] { return stream.Write(response); });
        }};
    return Handle(method, context,
                  [&](const Caller& caller) { return Serve(resources_, caller, duplex); });
  }

  grpc::Status Handle(const char* method, grpc::ServerContext& context,
                      absl::FunctionRef<absl::Status(const Caller&)> body) {
    const absl::Time started = absl::Now();
    const Caller caller{.deadline = absl::FromChrono(context.deadline()),
                        .cancelled = [&] { return context.IsCancelled(); },
                        .draining = draining_};
    absl::Status status = Guarded([&] { return body(caller); });
    // A broken stream looks like missing data.
    if (!status.ok() && context.IsCancelled())
      status = absl::CancelledError("the call was cancelled");
    log_.Write(LevelOf(status), "call",
               {{"method", method},
                {"peer", context.peer()},
                {"code", absl::StatusCodeToString(status.code())},
                {"ms", absl::ToInt64Milliseconds(absl::Now() - started)},
                {"message", status.message()}});
    return wire::ToGrpc(status);
  }

  Resources& resources_;
  const Log& log_;
  const std::stop_token draining_;
  Watchdog watchdog_;
};

}  // namespace

std::unique_ptr<grpc::Service> NewService(Resources& resources, const Log& log,
                                          std::stop_token draining, absl::Duration stall_timeout) {
  return std::make_unique<Service>(resources, log, std::move(draining), stall_timeout);
}

}  // namespace quantd::server
