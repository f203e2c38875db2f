#include "client/python/native/bridge.h"

#include <future>

#include "client/io/json.h"
#include "client/python/native/current_gpu.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"

namespace quantd::python {
namespace {

void CheckNotForked() {
  static const pid_t first = getpid();
  if (getpid() == first) return;
  Check(
      Unready("quantd cannot be used in a process that was forked after its first use, since its "
              "threads and "
              "connections are not there; start workers with the \"spawn\" method"));
}

void OrPark(absl::FunctionRef<void()> step) {
  try {
    step();
  } catch (...) {
    for (;;) pause();
  }
}

bool OnMainThread() {
  static const auto main_thread =
      nb::cast<uint64_t>(nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  return PyThread_get_thread_ident() == main_thread;
}

}  // namespace

void Check(const absl::Status& status) {
  if (status.ok()) return;
  const nb::object error =
      nb::module_::import_("quantd._errors")
          .attr("from_status")(absl::StatusCodeToString(status.code()),
                               IsUtf8(status.message()) ? std::string(status.message())
                                                        : Printable(status.message()));
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

void WithoutGil(absl::FunctionRef<void()> work) {
  PyThreadState* state = PyEval_SaveThread();
  std::exception_ptr thrown;
  try {
    work();
  } catch (...) {
    thrown = std::current_exception();
  }
  OrPark([state] { PyEval_RestoreThread(state); });
  if (thrown) std::rethrow_exception(thrown);
}

void WithGil(absl::FunctionRef<void()> work) {
  OrPark([work] {
    const PyGILState_STATE state = PyGILState_Ensure();
    work();
    PyGILState_Release(state);
  });
}

void RunBlocking(Timeout timeout, const std::function<void(const CallOptions&)>& work) {
  CheckNotForked();
  const bool has_cuda = NoteCallersGpu();
  std::stop_source stop;
  const CallOptions call{timeout ? absl::Now() + absl::Seconds(*timeout) : absl::InfiniteFuture(),
                         stop.get_token()};
  if (!OnMainThread() && !has_cuda) return WithoutGil([&] { work(call); });
  // Python runs signal handlers only on the main thread, and an embedded server would change
  // its thread's current GPU. So the work needs another.
  std::future<void> done = std::async(std::launch::async, [&] { work(call); });
  const auto finishes_soon = [&] {
    bool ready = false;
    WithoutGil(
        [&] { ready = done.wait_for(std::chrono::milliseconds(50)) == std::future_status::ready; });
    return ready;
  };
  while (!finishes_soon()) {
    if (PyErr_CheckSignals() == 0) continue;
    nb::python_error interrupt;
    stop.request_stop();
    while (!finishes_soon()) continue;
    throw std::move(interrupt);
  }
  done.get();
}

DType TypeNamed(const std::string& name) {
  const std::optional<DType> dtype = ParseDType(name);
  if (!dtype)
    Check(Invalid("the type %s is unknown; use a name of safetensors, such as BF16", Quote(name)));
  return dtype.value();
}

TensorView ViewOf(const TensorIn& tensor) {
  const auto& [type, shape, data] = tensor;
  return {TypeNamed(type), shape, std::as_bytes(std::span(data.data(), data.size()))};
}

BytesOut ToArray(std::vector<std::byte> bytes) {
  bytes.reserve(1);  // An array needs an address even if it is empty.
  auto* owned = new std::vector<std::byte>(std::move(bytes));
  const nb::capsule owner(
      owned, [](void* doomed) noexcept { delete static_cast<std::vector<std::byte>*>(doomed); });
  return {owned->data(), {owned->size()}, owner};
}

TensorOut ToPython(Tensor tensor) {
  return {DTypeName(tensor.dtype), tensor.shape, ToArray(std::move(tensor.data))};
}

TensorOut FromDlpack(const nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>& array) {
  constexpr const char* kKinds[] = {"I", "U", "F", "?", "BF", "C"};  // By DLPack's codes.
  const nb::dlpack::dtype type = array.dtype();
  const std::string name = type == nb::dtype<bool>() ? "BOOL"
                           : type.code < std::size(kKinds)
                               ? kKinds[type.code] + std::to_string(type.bits)
                               : "DLPack " + std::to_string(type.code);
  const auto* data = static_cast<const std::byte*>(array.data());
  return ToPython({TypeNamed(name),
                   {array.shape_ptr(), array.shape_ptr() + array.ndim()},
                   {data, data + array.nbytes()}});
}

std::string JsonOf(const google::protobuf::Message& message, bool defaults) {
  return formats::FromMessage(message, defaults).dump();
}

void ParseInto(const std::string& json, google::protobuf::Message& message) {
  Check(formats::ToMessage(Unwrap(formats::ParseJson(json, /*comments=*/false)), message));
}

}  // namespace quantd::python
