#include <algorithm>

#include "kernels/base/status.h"
#include "proto/statistics.h"
#include "proto/wire.h"
#include "server/rpc/calls.h"
#include "server/sessions/ingest.h"

namespace quantd::server {
namespace {

// A client that is not paced sends on while its batch waits for memory. Behind a proxy that blocks
// its whole connection, with the calls that hold the memory. So it queues before it may send.
constexpr int64_t kUnpacedRoomBytes = 2 * wire::kStreamOverheadBytes;
constexpr absl::Duration kUnpacedWait = absl::Milliseconds(500);

// An open Observe stream.
class ObserveCall {
 public:
  ObserveCall(Ingest& ingest, const Caller& caller, Messages& stream, bool is_paced)
      : ingest_(ingest),
        caller_(caller),
        stream_(stream),
        is_paced_(is_paced),
        acknowledged_(ingest.status().committed()) {}

  absl::Status Run() {
    for (;;) {
      RETURN_IF_ERROR(AwaitMessage(/*is_idle=*/true));
      v1::ObserveRequest request;
      if (!stream_.Read(request)) return Commit(/*asked=*/false, /*finish=*/false);
      RETURN_IF_ERROR(Credit());
      RETURN_IF_ERROR(Handle(request));
    }
  }

 private:
  // Meanwhile commits when that is due, and tells the client of news.
  absl::Status AwaitMessage(bool is_idle) {
    do {
      const bool must_leave = caller_.draining.stop_requested() && !told_to_leave_;
      if (must_leave || absl::Now() >= ingest_.CommitDue()) {
        RETURN_IF_ERROR(Commit(/*asked=*/must_leave, /*finish=*/false));
      }
      RETURN_IF_ERROR(Acknowledge(/*asked=*/false));
    } while (!stream_.Await(ingest_.CommitDue(), is_idle));
    return absl::OkStatus();
  }

  absl::Status Credit() {
    const int64_t consumed = stream_.bytes_read() - opening_bytes_;
    if (!is_paced_ || consumed - credit_.consumed().bytes() < wire::kConsumedStepBytes)
      return absl::OkStatus();
    credit_.mutable_consumed()->set_bytes(consumed);
    return Sent(stream_.Write(credit_));
  }

  absl::Status Add(const v1::Batch& batch) {
    if (!batch.parts().empty()) last_key_ = batch.parts().rbegin()->key();
    v1::ObserveRequest data;
    Payload payload;
    return ingest_.Add(batch, [&]() -> absl::StatusOr<Ingest::Data> {
      if (!payload.is_spent()) return Ingest::Data{payload.Take()};
      RETURN_IF_ERROR(AwaitMessage(/*is_idle=*/false));
      if (!payload.Read(stream_, data, std::mem_fn(&v1::ObserveRequest::data)) || !data.has_data())
        return absl::OutOfRangeError("no more data");
      RETURN_IF_ERROR(Credit());
      return Ingest::Data{payload.Take(), payload.size()};
    });
  }

  absl::Status Handle(const v1::ObserveRequest& request) {
    switch (request.message_case()) {
      case v1::ObserveRequest::kBatch:
        return Add(request.batch());
      case v1::ObserveRequest::kAskBounds:
        return ingest_.SendBounds(request.ask_bounds(), [this](const SharedBytes& page) {
          return Sent(stream_.WriteSerialized(page));
        });
      case v1::ObserveRequest::kFlush:
        return Commit(/*asked=*/true, /*finish=*/false);
      case v1::ObserveRequest::kFinish:
        return Commit(/*asked=*/true, /*finish=*/true);
      case v1::ObserveRequest::kData:
        if (request.data().empty()) return absl::OkStatus();
        return Invalid(
            "%s: %d bytes came beyond those that its batch declares; correct its type, shape or "
            "data",
            wire::KeyLabel(last_key_), request.data().size());
      default:
        return Invalid("only ask_bounds, batch, data, flush and finish may follow `open`");
    }
  }

  absl::Status Commit(bool asked, bool finish) {
    RETURN_IF_ERROR(ingest_.Commit(finish));
    return Acknowledge(asked);
  }

  // If that was asked for, or if there is news.
  absl::Status Acknowledge(bool asked) {
    const int64_t committed = ingest_.status().committed();
    if (std::exchange(acknowledged_, committed) == committed && !asked) return absl::OkStatus();
    v1::ObserveResponse response;
    *response.mutable_ack() = ingest_.status();
    told_to_leave_ = caller_.draining.stop_requested();
    response.set_draining(told_to_leave_);
    return Sent(stream_.Write(response));
  }

  Ingest& ingest_;
  const Caller& caller_;
  Messages& stream_;
  const bool is_paced_;
  const int64_t opening_bytes_ = stream_.bytes_read();
  v1::ObserveResponse credit_;
  v1::EntryKey last_key_;
  int64_t acknowledged_;
  bool told_to_leave_ = false;
};

}  // namespace

absl::Status ServeObserve(Resources& resources, const Caller& caller, Messages& stream) {
  v1::ObserveRequest first;
  if (!stream.Read(first) || !first.has_open()) {
    return Invalid("the first message must be `open`; name the session and the writer");
  }
  const bool is_paced = first.open().paced();
  const bool may_block_a_proxy = stream.is_proxy_safe() && !is_paced;
  if (may_block_a_proxy) {
    const int64_t room = std::min(kUnpacedRoomBytes, resources.memory.capacity());
    RETURN_IF_ERROR(resources.memory.Reserve(room, caller).status());
  }
  ASSIGN_OR_RETURN(const auto ingest, Ingest::Open(resources, caller, first.open()));
  if (may_block_a_proxy) ingest->LimitWaits(kUnpacedWait);
  v1::ObserveRequest().Swap(&first);
  v1::ObserveResponse response;
  *response.mutable_opened() = ingest->status();
  response.set_gives_bounds(true);
  RETURN_IF_ERROR(Sent(stream.Write(response)));
  absl::Status status = ObserveCall(*ingest, caller, stream, is_paced).Run();
  if (absl::IsInvalidArgument(status)) ingest->Discard();
  return status;
}

}  // namespace quantd::server
