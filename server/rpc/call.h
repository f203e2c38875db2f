#pragma once

#include <grpcpp/server_context.h>
#include <grpcpp/support/async_stream.h>
#include <grpcpp/support/byte_buffer.h>

#include <atomic>
#include <functional>
#include <memory>

#include "server/scheduling/caller.h"

namespace quantd::server {

// What a call may hold of a message without reserving it.
inline constexpr int64_t kUncountedBytes = 32 << 10;

// How long the server waits for a client.
struct Patience {
  absl::Duration stall;  // For any one message.
  // While the call keeps others waiting: for all its messages, less what their bytes earn.
  absl::Duration progress;
};

// One call on gRPC's asynchronous interface, as blocking functions for its fiber. Its messages are
// bytes, so nothing is parsed unasked. A client that outlasts the server's patience is cancelled.
class Call : public std::enable_shared_from_this<Call> {
 public:
  using Stream = grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>;

  // What a completion queue gives back. It keeps its call alive until then.
  class Operation {
   public:
    void Complete(bool succeeded);

   private:
    friend class Call;
    std::shared_ptr<Call> call_;
    std::function<void(bool)> on_complete_;
    std::atomic<bool> is_pending_ = false;
    bool succeeded_ = false;
    absl::Time completed_;
  };

  // Makes a call that has yet to arrive. `request` asks gRPC for it, with that tag. `on_arrival`
  // runs on the queue's only thread, unless the server stops first.
  static void Expect(const Patience& patience,
                     absl::FunctionRef<void(grpc::ServerContext&, Stream&, void* tag)> request,
                     std::function<void(const std::shared_ptr<Call>&)> on_arrival);

  grpc::ServerContext& context() { return context_; }
  Caller& caller() { return caller_; }
  // Waits a moment if a failed read may mean that it was.
  bool WasCancelled();
  bool has_stalled() const { return has_stalled_; }
  // Whether the client is known to have no more to send.
  bool is_exhausted() const { return is_exhausted_; }

  // Asks for the next message, unless that has been done.
  void ReadAhead();
  // Whether Read would now return at once. False at `until`, or when the call is woken for
  // another reason. A client that `is_idle` owes no progress.
  bool AwaitMessage(absl::Time until, bool is_idle = false);
  // False once the client has no more, or has gone.
  bool Read(grpc::ByteBuffer& message);
  // False once the client has gone. It does not wait for a small message to be taken.
  bool Write(const grpc::ByteBuffer& message);
  // Waits only if something has been written.
  void Finish(const grpc::Status& status);

 private:
  explicit Call(const Patience& patience) : patience_(patience) {}

  void* Begin(Operation& operation);
  bool Await(const Operation& operation, absl::Time until);
  bool AwaitWrite();
  void Credit(size_t bytes);

  const Patience patience_;
  Caller caller_;
  grpc::ServerContext context_;
  Stream stream_{&context_};
  Operation arrival_, end_, read_, write_, finish_;
  grpc::ByteBuffer incoming_;
  size_t writing_bytes_ = 0;  // From Write until AwaitWrite.
  bool is_reading_ = false;   // From ReadAhead until Read.
  bool is_exhausted_ = false;
  bool has_stalled_ = false;
  absl::Duration silence_;
  absl::Duration arrears_;
};

}  // namespace quantd::server
