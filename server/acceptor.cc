#include "server/acceptor.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "kernels/base/status.h"
#include "proto/transport/security.h"

namespace quantd::server {
namespace {

constexpr absl::Duration kRecountInterval = absl::Milliseconds(50);

absl::Status SystemError() {
  return absl::UnavailableError(std::generic_category().message(errno));
}

void SetOption(int socket, int level, int name, int value) {
  setsockopt(socket, level, name, &value, sizeof value);
}

absl::StatusOr<int> Listen(const sockaddr* address, socklen_t size) {
  const int listening = socket(address->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (listening < 0) return SystemError();
  SetOption(listening, SOL_SOCKET, SO_REUSEADDR, 1);
  SetOption(listening, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  // The system lowers this to its own limit.
  if (bind(listening, address, size) == 0 && listen(listening, 1 << 16) == 0) return listening;
  const int cause = errno;
  close(listening);
  errno = cause;
  return SystemError();
}

// It has the same place in both versions of IP.
in_port_t& PortOf(sockaddr* address) { return reinterpret_cast<sockaddr_in*>(address)->sin_port; }

ino_t InodeOf(int descriptor) {
  struct stat about{};
  return fstat(descriptor, &about) == 0 ? about.st_ino : 0;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> Listener::Open(const std::string& address) {
  std::unique_ptr<Listener> listener(new Listener);
  listener->address_ = address;
  if (absl::string_view path = address; absl::ConsumePrefix(&path, "unix:")) {
    RETURN_IF_ERROR(listener->OpenUnix(std::string(absl::StripPrefix(path, "//"))));
    return listener;
  }
  const std::optional<wire::HostAndPort> parsed = wire::ParseAddress(address);
  if (!parsed) return Invalid("it is not HOST:PORT");
  RETURN_IF_ERROR(listener->OpenTcp(parsed->host, parsed->port));
  return listener;
}

absl::Status Listener::OpenUnix(std::string path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.empty() || path.size() >= sizeof address.sun_path)
    return Invalid("a socket's path has 1 to %d bytes", sizeof address.sun_path - 1);
  std::ranges::copy(path, address.sun_path);
  // A server that was killed leaves its socket behind.
  struct stat about{};
  if (stat(path.c_str(), &about) == 0 && S_ISSOCK(about.st_mode)) unlink(path.c_str());
  ASSIGN_OR_RETURN(const int listening,
                   Listen(reinterpret_cast<sockaddr*>(&address), sizeof address));
  sockets_.push_back(listening);
  path_ = std::move(path);
  return absl::OkStatus();
}

absl::Status Listener::OpenTcp(std::string host, int port) {
  const std::string given = host;
  host = std::string(absl::StripSuffix(absl::StripPrefix(given, "["), "]"));
  // As in gRPC, each of these means every interface, in IPv6 too if the machine has it.
  const bool is_wildcard = host.empty() || host == "0.0.0.0" || host == "::";
  const addrinfo hints{.ai_flags = AI_PASSIVE, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int error = getaddrinfo(is_wildcard ? nullptr : host.c_str(), "0", &hints, &first))
    return absl::UnavailableError(gai_strerror(error));
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);
  std::vector<const addrinfo*> found;
  for (const addrinfo* each = first; each != nullptr; each = each->ai_next) found.push_back(each);
  std::ranges::stable_sort(found, std::greater(), &addrinfo::ai_family);  // IPv6 first.

  absl::Status failure;
  for (const addrinfo* each : found) {
    PortOf(each->ai_addr) = htons(port);
    const absl::StatusOr<int> listening = Listen(each->ai_addr, each->ai_addrlen);
    // A machine may lack one of its name's addresses, but another server must not have one.
    if (!listening.ok() && errno == EADDRINUSE && sockets_.empty()) return listening.status();
    failure.Update(listening.status());
    if (!listening.ok()) continue;
    sockets_.push_back(*listening);
    socklen_t size = each->ai_addrlen;
    getsockname(*listening, each->ai_addr, &size);
    port = ntohs(PortOf(each->ai_addr));
    if (is_wildcard) break;
  }
  address_ = absl::StrCat(given, ":", port);
  return sockets_.empty() ? failure : absl::OkStatus();
}

Listener::~Listener() {
  for (const int listening : sockets_) close(listening);
  if (!path_.empty()) unlink(path_.c_str());
}

Acceptor::Acceptor(const Listener& listener, int max_connections,
                   std::function<void(int, int)> serve)
    : listener_(listener),
      max_connections_(max_connections),
      serve_(std::move(serve)),
      thread_([this](const std::stop_token& stop) { Run(stop); }) {}

void Acceptor::Stop() {
  if (!thread_.request_stop()) return;
  // This wakes the thread, and refuses those who come later.
  for (const int listening : listener_.sockets()) shutdown(listening, SHUT_RDWR);
  thread_.join();
}

void Acceptor::Run(const std::stop_token& stop) {
  std::vector<pollfd> sockets;
  for (const int listening : listener_.sockets()) sockets.push_back({listening, POLLIN, 0});
  while (!stop.stop_requested()) {
    poll(sockets.data(), sockets.size(), /*timeout=*/-1);
    for (const pollfd& each : sockets) {
      if (each.revents != 0 && !stop.stop_requested()) Accept(each.fd);
    }
  }
}

void Acceptor::Accept(int listening) {
  const int connection = accept4(listening, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (connection < 0) {
    // It stays in the queue until something else gives a descriptor, or memory, back.
    if (errno != EAGAIN && errno != ECONNABORTED) absl::SleepFor(kRecountInterval);
    return;
  }
  if (is_full()) {
    close(connection);
    return;
  }
  SetOption(connection, IPPROTO_TCP, TCP_NODELAY, 1);
  {
    const std::lock_guard lock(mutex_);
    open_[connection] = InodeOf(connection);
  }
  serve_(listening, connection);
}

// gRPC does not tell when it closes one.
void Acceptor::ForgetClosed() {
  if (absl::Now() < counted_ + kRecountInterval) return;
  std::erase_if(open_, [](const auto& each) { return InodeOf(each.first) != each.second; });
  counted_ = absl::Now();
}

int Acceptor::connections() {
  const std::lock_guard lock(mutex_);
  ForgetClosed();
  return static_cast<int>(open_.size());
}

bool Acceptor::is_full() {
  const std::lock_guard lock(mutex_);
  if (std::ssize(open_) >= max_connections_) ForgetClosed();
  return std::ssize(open_) >= max_connections_;
}

int MaxConnections(int kept) {
  rlimit descriptors{};
  getrlimit(RLIMIT_NOFILE, &descriptors);
  const auto limit = static_cast<int>(std::min<rlim_t>(descriptors.rlim_cur, 1 << 20));
  return std::max(limit - kept, limit / 2);
}

}  // namespace quantd::server
