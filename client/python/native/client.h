#pragma once

#include <memory>
#include <optional>
#include <string>

#include "client/python/native/session.h"

namespace quantd::python {

struct PyClient {
  // Without an address it starts a server in this process.
  PyClient(const std::optional<std::string>& address, double connect_timeout, double retry_for,
           const std::optional<std::string>& store, const std::optional<std::string>& backend,
           std::optional<int64_t> memory_budget, const Credentials& credentials);

  // In the session, unless that is null.
  absl::StatusOr<v1::Report> Run(const PySession* session, const Model& model,
                                 const v1::Recipe& recipe, ModelSink& sink,
                                 const QuantizeOptions& options) const;

  Embedded embedded;
  std::shared_ptr<Client> client;
};

// Adds `Credentials`, `Client` and the `Result` of its runs.
void BindClient(nb::module_& module);

}  // namespace quantd::python
