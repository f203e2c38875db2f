#pragma once

#include <list>
#include <mutex>
#include <variant>

#include "client/python/native/bridge.h"
#include "quantd/client.h"

namespace quantd::python {

using OnProgress = std::optional<nb::typed<nb::callable, void(int64_t, int64_t)>>;

// A tensor in a GPU's memory: its type's name, its shape, its address, and what keeps it alive.
using TensorOnGpu = std::tuple<std::string, Shape, uintptr_t, nb::object>;
using Loaded = std::variant<TensorIn, TensorOnGpu>;
// Loads a tensor, and leaves it on a GPU only if that is the one named.
using Load = nb::typed<nb::callable, Loaded(std::optional<int>)>;

// Calls back into Python from the library's threads. The first exception ends the
// run, and is raised again once that has returned. Create and destroy it with the GIL.
class Callbacks {
 public:
  // No more than `concurrency` tensors stay loaded.
  explicit Callbacks(int concurrency) : concurrency_(concurrency) {}

  Progress Reporting(const OnProgress& progress);

  // Reads from the tensor that `load` returns. No two loads run at once.
  absl::Status Read(const TensorSource& declared, const nb::object& load, int64_t offset,
                    MutableBytes out);
  // Likewise lends it. It stays loaded while the loan lasts.
  absl::StatusOr<Loan> Lend(const TensorSource& declared, const nb::object& load,
                            std::optional<int> gpu);

  template <class Work>
  auto Call(Timeout timeout, const Work& work) {
    std::invoke_result_t<Work, const CallOptions&> result;
    RunBlocking(timeout, [&](const CallOptions& call) {
      try {
        result = work(call);
      } catch (const Raised&) {
        result = absl::AbortedError("Python raised an exception");
      }
    });
    if (thrown_) std::rethrow_exception(thrown_);
    return result;
  }

 private:
  // Ends the run from a callback that can return no status.
  struct Raised : std::exception {};
  struct Kept {
    const nb::object* from;
    TensorIn tensor;
    TensorView view;
    bool spent = false;  // Its last byte has been read.
  };

  absl::Status Run(const std::function<void()>& callback);

  const int concurrency_;
  std::exception_ptr thrown_;  // Guarded by the GIL.
  std::mutex mutex_;
  std::list<Kept> loaded_;  // The last that was read comes first.
};

}  // namespace quantd::python
