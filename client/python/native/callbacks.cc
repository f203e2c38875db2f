#include "client/python/native/callbacks.h"

#include <algorithm>
#include <bit>

#include "kernels/base/status.h"

namespace quantd::python {
namespace {

absl::Status CheckAsDeclared(const TensorSource& declared, const TensorView& view) {
  if (view.dtype == declared.dtype && view.shape == declared.shape) return view.Validate();
  return Invalid("it was declared as %s %s, but loaded as %s %s; correct the LazyTensor",
                 DTypeName(declared.dtype), ShapeString(declared.shape), DTypeName(view.dtype),
                 ShapeString(view.shape));
}

TensorView ViewOnGpu(const TensorOnGpu& tensor) {
  const auto& [type, shape, address, owner] = tensor;
  const DType dtype = TypeNamed(type);
  return {dtype, shape,
          Bytes(std::bit_cast<const std::byte*>(address), Unwrap(ByteSize(dtype, shape)))};
}

}  // namespace

absl::Status Callbacks::Run(const std::function<void()>& callback) {
  bool failed = false;
  WithGil([&] {
    try {
      if (!thrown_) callback();
    } catch (const std::exception&) {
      thrown_ = std::current_exception();
    }
    failed = thrown_ != nullptr;
  });
  return failed ? absl::AbortedError("Python raised an exception") : absl::OkStatus();
}

Progress Callbacks::Reporting(const OnProgress& progress) {
  if (!progress) return nullptr;
  return [this, &report = *progress](int64_t done, int64_t total) {
    if (!Run([&] { report(done, total); }).ok()) throw Raised();
  };
}

absl::Status Callbacks::Read(const TensorSource& declared, const nb::object& load, int64_t offset,
                             MutableBytes out) {
  const std::lock_guard lock(mutex_);
  if (const auto known = std::ranges::find(loaded_, &load, &Kept::from); known != loaded_.end()) {
    loaded_.splice(loaded_.begin(), loaded_, known);
  } else {
    RETURN_IF_ERROR(Run([&] {
      loaded_.remove_if([](const Kept& each) { return each.spent; });
      if (std::ssize(loaded_) >= concurrency_ && !loaded_.empty()) loaded_.pop_back();
      const auto tensor = nb::cast<TensorIn>(load(nb::none()));
      loaded_.push_front({&load, tensor, ViewOf(tensor)});
    }));
  }
  const TensorView& view = loaded_.front().view;
  RETURN_IF_ERROR(CheckAsDeclared(declared, view));
  loaded_.front().spent = offset + out.size() == view.data.size();
  std::copy_n(view.data.begin() + offset, out.size(), out.begin());
  return absl::OkStatus();
}

absl::StatusOr<Loan> Callbacks::Lend(const TensorSource& declared, const nb::object& load,
                                     std::optional<int> gpu) {
  const std::lock_guard lock(mutex_);
  Loan loan;
  TensorView view;
  RETURN_IF_ERROR(Run([&] {
    const auto drop = [](const Loaded* doomed) { WithGil([doomed] { delete doomed; }); };
    const std::shared_ptr<const Loaded> tensor(new Loaded(nb::cast<Loaded>(load(gpu))), drop);
    const auto* on_gpu = std::get_if<TensorOnGpu>(tensor.get());
    view = on_gpu != nullptr ? ViewOnGpu(*on_gpu) : ViewOf(std::get<TensorIn>(*tensor));
    loan = {view.data, on_gpu != nullptr, tensor};
  }));
  RETURN_IF_ERROR(CheckAsDeclared(declared, view));
  return loan;
}

}  // namespace quantd::python
