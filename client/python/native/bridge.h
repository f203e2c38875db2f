// What every binding needs: the GIL, Ctrl-C, fork, errors and arrays.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "google/protobuf/message.h"
#include "quantd/call_options.h"
#include "quantd/tensor.h"

namespace quantd::python {

namespace nb = nanobind;

using Names = std::vector<std::string>;
using Timeout = std::optional<double>;  // In seconds.
using BytesIn = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using BytesOut = nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>;
// The type's name, the shape and the bytes.
using TensorIn = std::tuple<std::string, Shape, BytesIn>;
using TensorOut = std::tuple<std::string, Shape, BytesOut>;

// Raises the status as one of quantd._errors.
void Check(const absl::Status& status);

template <class T>
T Unwrap(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

// Once the interpreter is ending, taking the GIL unwinds a daemon thread, which
// aborts the process if that crosses a destructor. These park the thread instead.
void WithoutGil(absl::FunctionRef<void()> work);
void WithGil(absl::FunctionRef<void()> work);  // `work` must not throw.

// Runs `work` without the GIL. On the main thread, a signal whose handler raises
// cancels it. Raises in a child of the process that first called this.
void RunBlocking(Timeout timeout, const std::function<void(const CallOptions&)>& work);

// As RunBlocking, for work that returns a Status or a StatusOr.
template <class Work>
auto Call(Timeout timeout, const Work& work) {
  std::invoke_result_t<Work, const CallOptions&> result;
  RunBlocking(timeout, [&](const CallOptions& call) { result = work(call); });
  if constexpr (std::is_same_v<decltype(result), absl::Status>) {
    Check(result);
  } else {
    return Unwrap(std::move(result));
  }
}

// Shares an object whose destructor waits for threads. That runs without the GIL,
// and never in a forked child, where the threads do not exist.
template <class T>
std::shared_ptr<T> Share(std::unique_ptr<T> object) {
  return std::shared_ptr<T>(object.release(), [owner = getpid()](T* doomed) {
    if (getpid() != owner) return;
    const auto destroy = [doomed] { delete doomed; };
    PyGILState_Check() != 0 ? WithoutGil(destroy) : destroy();
  });
}

DType TypeNamed(const std::string& name);
TensorView ViewOf(const TensorIn& tensor);
BytesOut ToArray(std::vector<std::byte> bytes);
TensorOut ToPython(Tensor tensor);
// Copies what any DLPack producer holds on the CPU.
TensorOut FromDlpack(const nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>& array);

// With 64-bit integers as numbers, which Python can hold.
std::string JsonOf(const google::protobuf::Message& message, bool defaults = true);

template <class Message>
std::string JsonListOf(const std::vector<Message>& messages, bool defaults = true) {
  std::string list;
  for (const Message& message : messages)
    list += (list.empty() ? "" : ",") + JsonOf(message, defaults);
  return "[" + list + "]";
}

void ParseInto(const std::string& json, google::protobuf::Message& message);

}  // namespace quantd::python
