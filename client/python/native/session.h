#pragma once

#include <memory>

#include "client/python/native/bridge.h"
#include "quantd/client.h"

namespace quantd::server {
class Server;
}  // namespace quantd::server

namespace quantd::python {

// Members are destroyed in reverse, so one that comes first outlasts its users.
using Embedded = std::shared_ptr<server::Server>;

struct PySession {
  Embedded embedded;
  std::shared_ptr<Session> session;
};

// Adds `Writer` and `Session`.
void BindSession(nb::module_& module);

}  // namespace quantd::python
