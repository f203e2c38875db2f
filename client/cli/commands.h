// What quantctl's commands do, apart from how they are spelt.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/model/formats/formats.h"
#include "quantd/client.h"
#include "server/server.h"

namespace quantd::cli {

// The service that a command talks to: a remote one, or one inside this process.
class Service {
 public:
  std::string address;  // Empty for an embedded server.
  server::ServerOptions embedded;
  ClientOptions options;
  CallOptions call;

  // Without `sessions`, an embedded server leaves the default store alone.
  absl::StatusOr<Client> Connect(bool sessions);

 private:
  std::unique_ptr<server::EmbeddedServer> server_;
};

struct ObserveCommand {
  std::string file;
  std::string session;
  v1::SessionOptions session_options;
  std::optional<std::string> layer;
  std::optional<std::string> match;
  std::string role;  // Empty to go by the block shape.
  BatchOptions batch;
  WriterOptions writer;
  bool quiet = false;
};

struct QuantizeCommand {
  std::string input;
  std::string output;
  std::string recipe;
  std::string format;  // Empty to go by the output's name.
  std::optional<std::string> session;
  std::optional<std::string> report;
  std::optional<std::string> saved_recipe;
  std::optional<std::string> units;
  std::optional<int64_t> group_size;
  SinkOptions layout;
  QuantizeOptions options;
  bool quiet = false;
};

struct DequantizeCommand {
  std::string input;
  std::string output;
  std::optional<DType> dtype;
  int concurrency = kDefaultConcurrency;
  bool quiet = false;
};

struct SessionCommand {
  std::string name;
  std::string argument;  // The writer, the layer, or a file.
  std::string role = "input";
  bool json = false;
  bool values = false;
};

absl::Status RunObserve(Service& service, ObserveCommand command);
absl::Status RunQuantize(Service& service, QuantizeCommand command);
absl::Status RunDequantize(Service& service, const DequantizeCommand& command);
// Prints the recipe of that name, or with none, a list.
absl::Status RunPresets(const std::string& name);
absl::Status RunInfo(Service& service);

absl::Status ListSessions(Service& service, const SessionCommand& command);
absl::Status ShowSession(Service& service, const SessionCommand& command);
absl::Status DeleteSession(Service& service, const SessionCommand& command);
absl::Status DeleteStatistics(Service& service, const SessionCommand& command);
absl::Status AbandonWriter(Service& service, const SessionCommand& command);
absl::Status WriteImatrix(Service& service, const SessionCommand& command);
absl::Status SetUnits(Service& service, const SessionCommand& command);

}  // namespace quantd::cli
