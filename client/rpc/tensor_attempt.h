// What an attempt at a tensor call does with the server's replies, however they travel.
#pragma once

#include <exception>
#include <mutex>
#include <tuple>

#include "absl/functional/function_ref.h"
#include "client/model/plan/tensor_service.h"
#include "kernels/base/status.h"
#include "proto/wire.h"

namespace quantd::client {

inline absl::Status BrokenProtocol(const char* what) {
  return Error(absl::StatusCode::kInternal, "the server %s; check that it is a quantd server",
               what);
}

// Keeps what goes wrong in the caller's own code apart from the service's failures. Whatever its
// code, that is no outage, and an exception belongs on the caller's thread. Thread-safe.
class CallersFailure {
 public:
  // Aborted, which ends the attempt for good, if `work` fails or throws.
  absl::Status Run(absl::FunctionRef<absl::Status()> work) {
    absl::Status status;
    std::exception_ptr thrown;
    try {
      status = work();
    } catch (...) {
      thrown = std::current_exception();
    }
    if (status.ok() && !thrown) return status;
    const std::lock_guard lock(mutex_);
    if (status_.ok() && !thrown_) std::tie(status_, thrown_) = std::tie(status, thrown);
    return absl::AbortedError("the caller failed");
  }

  // Once the call has ended: returns or throws the first.
  absl::Status Check() const {
    if (thrown_) std::rethrow_exception(thrown_);
    return status_;
  }

 private:
  std::mutex mutex_;
  absl::Status status_;
  std::exception_ptr thrown_;
};

// One thread may read the inputs while another does the rest.
template <class Start, class Response>
class TensorAttempt {
 public:
  TensorAttempt(const Start& start, const TensorTraffic& traffic, CallersFailure& caller,
                Replies<Response>& replies)
      : start_(start), traffic_(traffic), caller_(caller), replies_(replies) {}

  const Start& start() const { return start_; }
  const v1::Admission& admission() const { return replies_.admitted.admission(); }

  absl::Status Admit(Response& response) {
    if (!response.has_admitted()) return BrokenProtocol("did not admit the call");
    replies_.admitted = std::move(*response.mutable_admitted());
    RETURN_IF_ERROR(CheckAdmission(*replies_.admitted.mutable_admission()));
    for (const v1::TensorHeader& output : admission().outputs()) {
      ASSIGN_OR_RETURN(sizes_.emplace_back(), wire::ByteSize(output));
    }
    received_.resize(sizes_.size());
    is_complete_ = start_.dry_run();
    return absl::OkStatus();
  }

  // Runs `use` on a declared tensor's source.
  absl::Status WithSource(int tensor, absl::FunctionRef<absl::Status(const TensorSource&)> use) {
    return caller_.Run([&] {
      const absl::Status status = use(*traffic_.sources[tensor]);
      return status.ok() ? status : Within(wire::TensorLabel(start_.tensors(tensor)), status);
    });
  }

  absl::Status TellProgress(int64_t sent) {
    return caller_.Run([&] {
      if (traffic_.sent) traffic_.sent(sent);
      return absl::OkStatus();
    });
  }

  absl::Status Receive(int output, Bytes data) {
    if (output < 0 || output >= std::ssize(sizes_) ||
        std::ssize(data) > sizes_[output] - received_[output]) {
      return BrokenProtocol("sent more than it declared");
    }
    const int64_t offset = std::exchange(received_[output], received_[output] + std::ssize(data));
    return caller_.Run([&] { return traffic_.receive(output, offset, data); });
  }

  void TakeResult(Response& response) {
    replies_.result = std::move(*response.mutable_result());
    is_complete_ = received_ == sizes_;
  }

  // For a call that has ended with OK.
  absl::Status CheckComplete() const {
    return is_complete_ ? absl::OkStatus() : BrokenProtocol("ended the call early");
  }

 private:
  absl::Status CheckAdmission(v1::Admission& given) const {
    for (const int input : given.inputs()) {
      if (input < 0 || input >= start_.tensors_size())
        return BrokenProtocol("asked for an undeclared tensor");
    }
    const v1::Admission* expected = traffic_.expected;
    if (expected == nullptr) return absl::OkStatus();
    given.set_reserved_bytes(expected->reserved_bytes());  // That alone may differ.
    if (given.SerializeAsString() == expected->SerializeAsString()) return absl::OkStatus();
    return Unready(
        "the service planned other outputs than before; check that its replicas run one version");
  }

  const Start& start_;
  const TensorTraffic& traffic_;
  CallersFailure& caller_;
  Replies<Response>& replies_;
  std::vector<int64_t> sizes_;  // Of the outputs.
  std::vector<int64_t> received_;
  bool is_complete_ = false;
};

}  // namespace quantd::client
