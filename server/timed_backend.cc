#include "absl/cleanup/cleanup.h"
#include "kernels/wrappers.h"
#include "server/backends.h"
#include "server/scheduling/fibers.h"

namespace quantd::server {
namespace {

// The CPU works in Run, and a GPU until Await returns.
class TimedStream final : public kernels::ForwardingStream {
 public:
  TimedStream(std::unique_ptr<Stream> stream, Metrics& metrics)
      : ForwardingStream(std::move(stream)), metrics_(metrics) {}

  void Run(const kernels::Op& op) override {
    OnThreadStack([&] { Time([&] { ForwardingStream::Run(op); }); });
  }
  absl::Status Await(int pending) override {
    return Time([&] { return ForwardingStream::Await(pending); });
  }

 private:
  template <class Work>
  std::invoke_result_t<Work> Time(const Work& work) {
    const absl::Cleanup count = [this, started = absl::Now()] {
      metrics_.CountKernels(absl::Now() - started);
    };
    return work();
  }

  Metrics& metrics_;
};

}  // namespace

std::unique_ptr<kernels::Backend> ForCalls(std::unique_ptr<kernels::Backend> backend,
                                           Metrics& metrics) {
  return kernels::WrapStreams(std::move(backend), [&metrics](auto stream, int64_t /*bytes*/) {
    return std::make_unique<TimedStream>(std::move(stream), metrics);
  });
}

}  // namespace quantd::server
