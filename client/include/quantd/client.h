// The C++ client. Handles are cheap to copy and thread-safe. Calls are retried
// while the service is unavailable, within `ClientOptions::retry_for`.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "quantd/call_options.h"
#include "quantd/credentials.h"
#include "quantd/model.h"
#include "quantd/recipe.h"
#include "quantd/run_options.h"
#include "quantd/v1/service.pb.h"
#include "quantd/writer.h"

namespace grpc {
class Channel;
}

namespace quantd {

namespace client {
class Connection;
}
namespace wire {
class DirectCalls;
}

struct ClientOptions {
  // How long Connect waits for the server's first answer.
  absl::Duration connect_timeout = absl::Seconds(10);
  // How long an outage may last before calls fail.
  absl::Duration retry_for = absl::Minutes(2);
  Credentials credentials = {};
};

// A handle to one incarnation of a session. Once that is deleted or has expired,
// calls give NotFound.
class Session {
 public:
  const std::string& name() const { return info_.name(); }
  // As of when the handle was made.
  const v1::Session& info() const { return info_; }

  absl::StatusOr<Writer> OpenWriter(const WriterOptions& options = {},
                                    const CallOptions& call = {}) const;
  absl::StatusOr<std::vector<v1::WriterStatus>> ListWriters(const CallOptions& call = {}) const;
  // Retires a writer that will never finish. What it committed stays.
  absl::Status AbandonWriter(const std::string& writer, const CallOptions& call = {}) const;

  absl::StatusOr<std::vector<v1::Entry>> ListEntries(const CallOptions& call = {}) const;
  absl::StatusOr<Statistics> GetStatistics(const std::string& layer,
                                           v1::EntryKey::Role role = v1::EntryKey::ROLE_INPUT,
                                           const CallOptions& call = {}) const;
  absl::Status DeleteStatistics(const std::string& layer,
                                v1::EntryKey::Role role = v1::EntryKey::ROLE_INPUT,
                                const CallOptions& call = {}) const;

  // Replaces the session's units. A list of over 2 MiB is stored in parts, so after an error
  // only some may be there.
  absl::Status SetUnits(const std::vector<v1::Unit>& units, const CallOptions& call = {}) const;
  absl::StatusOr<std::vector<v1::Unit>> ListUnits(const CallOptions& call = {}) const;

  // As Client::Quantize, with the session's statistics. The whole run sees one
  // state of them, or fails with FailedPrecondition.
  absl::StatusOr<v1::Report> Quantize(Model model, const v1::Recipe& recipe, ModelSink& output,
                                      const QuantizeOptions& options = {}) const;
  // The latest report of each layer, from the session's runs that were committed.
  absl::StatusOr<v1::Report> GetSummary(const CallOptions& call = {}) const;

  absl::Status Delete(const CallOptions& call = {}) const;

 private:
  friend class Client;
  Session(std::shared_ptr<client::Connection> connection, v1::Session info);

  std::shared_ptr<client::Connection> connection_;
  v1::Session info_;
  v1::SessionRef ref_;
};

class Client {
 public:
  // `address` is "HOST:PORT", or any gRPC target. Calls go round all the addresses
  // that it stands for. Unavailable if nothing answers.
  static absl::StatusOr<Client> Connect(const std::string& address,
                                        const ClientOptions& options = {},
                                        const CallOptions& call = {});
  // Uses a channel of the caller's. Of the credentials, only the token applies.
  explicit Client(std::shared_ptr<grpc::Channel> channel, const ClientOptions& options = {});
  // For quantd's own programs, with the server that they embed.
  Client(std::shared_ptr<grpc::Channel> channel, const ClientOptions& options,
         std::shared_ptr<wire::DirectCalls> direct);

  // Creates the session, or joins it. An empty name makes a fresh one.
  absl::StatusOr<Session> OpenSession(const std::string& name = "",
                                      const v1::SessionOptions& options = {},
                                      const CallOptions& call = {}) const;
  // NotFound unless it exists.
  absl::StatusOr<Session> FindSession(const std::string& name, const CallOptions& call = {}) const;
  absl::StatusOr<std::vector<v1::Session>> ListSessions(const CallOptions& call = {}) const;

  // Quantizes the layers that the recipe matches, and copies the other tensors.
  // Every layer is checked before any data is sent, and all faults are listed.
  // For the method nnue, a trainer's checkpoint is first brought into a net's layers.
  // Move a model of very many tensors in, to save the copy of its list.
  absl::StatusOr<v1::Report> Quantize(Model model, const v1::Recipe& recipe, ModelSink& output,
                                      const QuantizeOptions& options = {}) const;
  // Restores the tensors that have encodings, or those of a checkpoint in FP8, MXFP4 or
  // compressed-tensors, and copies the others.
  absl::Status Dequantize(const Model& model, ModelSink& output,
                          const DequantizeOptions& options = {}) const;

  struct Clipped {
    Tensor weight;
    v1::NnueClipping clipping;
  };
  // Clamps the weight of a hidden or output NNUE layer to what quantizing can
  // hold. `virtual_weight`, repeated down the first axis, counts towards it.
  absl::StatusOr<Clipped> ClipWeights(const std::string& layer, const v1::Nnue& nnue,
                                      const TensorView& weight,
                                      const std::optional<TensorView>& virtual_weight = {},
                                      const CallOptions& call = {}) const;

  absl::StatusOr<v1::GetServerInfoResponse> GetServerInfo(const CallOptions& call = {}) const;

 private:
  std::shared_ptr<client::Connection> connection_;
};

}  // namespace quantd
