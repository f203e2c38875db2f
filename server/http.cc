#include "server/http.h"

#include <fcntl.h>
#include <microhttpd.h>
#include <sys/socket.h>

#include "absl/strings/str_cat.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"

namespace quantd::server {
namespace {

constexpr unsigned kMaxConnections = 64;
constexpr size_t kConnectionBytes = 32 << 10;  // For a request's headers.
constexpr unsigned kSilentSeconds = 5;

struct Reply {
  unsigned status;
  std::string text;
  const char* type = "text/plain";
};

Reply Readiness(const Server& server, MHD_Connection* connection) {
  // To HAProxy, only 404 means "send nothing new, but let running calls end".
  const char* asked = MHD_lookup_connection_value(connection, MHD_GET_ARGUMENT_KIND, "stopping");
  const unsigned closed = absl::NullSafeStringView(asked) == "404" ? 404 : 503;
  switch (server.readiness()) {
    case Server::Readiness::kReady:
      return {200, "ready\n"};
    case Server::Readiness::kNoStore:
      return {503, "the store cannot commit\n"};
    case Server::Readiness::kFailed:
      return {503, "the backend has failed\n"};
    case Server::Readiness::kFull:
      return {closed, "no descriptors are left for connections\n"};
    case Server::Readiness::kStopping:
      break;
  }
  return {closed, "stopping\n"};
}

Reply Route(const Server& server, MHD_Connection* connection, absl::string_view method,
            absl::string_view path) {
  if (method != "GET" && method != "HEAD") return {405, "use GET\n"};
  if (path == "/metrics") return {200, server.MetricsText(), "text/plain; version=0.0.4"};
  if (path == "/readyz") return Readiness(server, connection);
  if (path != "/livez") return {404, "there are /metrics, /livez and /readyz\n"};
  return server.live() ? Reply{200, "live\n"} : Reply{503, "the backend has failed\n"};
}

// Answers before any body is read.
MHD_Result Answer(void* server, MHD_Connection* connection, const char* path, const char* method,
                  const char* /*version*/, const char* /*body*/, size_t* /*body_size*/,
                  void** /*state*/) {
  Reply reply = Route(*static_cast<const Server*>(server), connection, method, path);
  const std::unique_ptr<MHD_Response, void (*)(MHD_Response*)> response(
      MHD_create_response_from_buffer(reply.text.size(), reply.text.data(), MHD_RESPMEM_MUST_COPY),
      MHD_destroy_response);
  if (response == nullptr) return MHD_NO;
  MHD_add_response_header(response.get(), "Content-Type", reply.type);
  MHD_add_response_header(response.get(), "Connection", "close");
  return MHD_queue_response(connection, reply.status, response.get());
}

// Keeps room for a probe, by cutting off whoever has been here longest.
void Track(void* list, MHD_Connection* connection, void** /*state*/,
           MHD_ConnectionNotificationCode event) {
  std::list<int>& connections = *static_cast<std::list<int>*>(list);
  const int socket =
      MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
  connections.remove(socket);
  if (event == MHD_CONNECTION_NOTIFY_CLOSED) return;
  connections.push_back(socket);
  if (connections.size() < kMaxConnections) return;
  shutdown(connections.front(), SHUT_RDWR);
  connections.pop_front();
}

}  // namespace

absl::StatusOr<std::unique_ptr<HttpPort>> HttpPort::Open(const std::string& address,
                                                         const Server& server) {
  if (!wire::ParseAddress(address))
    return Invalid("cannot serve HTTP on %s; give HOST:PORT", Quote(address));
  const auto refuse = [&](absl::string_view cause) {
    return Error(absl::StatusCode::kUnavailable,
                 "cannot serve HTTP on %s (%s); stop what is using it, or choose another with "
                 "--http-listen",
                 Quote(address), cause);
  };
  absl::StatusOr<std::unique_ptr<Listener>> listener = Listener::Open(address);
  if (!listener.ok()) return refuse(listener.status().message());
  std::unique_ptr<HttpPort> own(new HttpPort);
  own->listener_ = *std::move(listener);
  for (const int socket : own->listener_->sockets()) {
    Daemon& each = own->daemons_.emplace_back();
    each.daemon =
        MHD_start_daemon(MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC, 0, nullptr, nullptr, Answer,
                         const_cast<Server*>(&server), MHD_OPTION_LISTEN_SOCKET,
                         fcntl(socket, F_DUPFD_CLOEXEC, 0),             // It closes its own.
                         MHD_OPTION_CONNECTION_LIMIT, kMaxConnections,  //
                         MHD_OPTION_CONNECTION_MEMORY_LIMIT, kConnectionBytes,  //
                         MHD_OPTION_CONNECTION_TIMEOUT, kSilentSeconds,         //
                         MHD_OPTION_NOTIFY_CONNECTION, Track, &each.connections, MHD_OPTION_END);
    if (each.daemon == nullptr) return refuse("no thread or memory");
  }
  server.log().Write(LogLevel::kInfo, "serving http", {{"address", own->listener_->address()}});
  return own;
}

HttpPort::~HttpPort() {
  for (const Daemon& each : daemons_) {
    if (each.daemon != nullptr) MHD_stop_daemon(each.daemon);
  }
}

}  // namespace quantd::server
