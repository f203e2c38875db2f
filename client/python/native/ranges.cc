#include "client/python/native/ranges.h"

#include <cmath>

#include "client/python/native/bridge.h"
#include "kernels/backend.h"
#include "kernels/base/status.h"
#include "kernels/blocking.h"
#include "kernels/codecs/elements.h"

namespace quantd::python {
namespace {

// The first row and the number of rows.
using Runs = std::vector<std::pair<int64_t, int64_t>>;
// The minima, then the maxima.
using Bounds = nb::ndarray<float, nb::shape<2, -1>, nb::c_contig, nb::device::cpu>;

class Ranges {
 public:
  explicit Ranges(int threads) : backend_(Share(kernels::NewCpuBackend(threads))) {}

  void Measure(const TensorIn& tensor, const Runs& runs, const Bounds& bounds) const {
    const TensorView matrix = ViewOf(tensor);
    const auto cols = static_cast<int64_t>(bounds.shape(1));
    Check(matrix.Validate());
    if (!IsQuantizable(matrix.dtype) || matrix.shape.size() != 2 || matrix.shape[1] != cols ||
        cols == 0) {
      Check(Invalid("%s %s is not a float matrix of %d columns", DTypeName(matrix.dtype),
                    ShapeString(matrix.shape), cols));
    }
    for (const auto& [first, rows] : runs) {
      if (first < 0 || rows < 1 || rows > matrix.shape[0] - first)
        Check(Invalid("%d rows from %d are not in %s", rows, first, ShapeString(matrix.shape)));
    }
    const auto stream = Unwrap(backend_->NewStream(0));
    float* low = bounds.data();
    std::fill_n(low, cols, INFINITY);
    std::fill_n(low + cols, cols, -INFINITY);
    WithoutGil([&] {
      for (const auto& [first, rows] : runs) {
        const kernels::Source source{
            kernels::ElementAt(matrix.data.data(), matrix.dtype, first * cols), matrix.dtype,
            kernels::Blocking::Columns(rows, cols).layout()};
        stream->Run(kernels::RangeOp{source, low, low + cols});
      }
    });
  }

 private:
  std::shared_ptr<kernels::Backend> backend_;
};

}  // namespace

void BindRanges(nb::module_& module) {
  nb::class_<Ranges>(module, "Ranges").def(nb::init<int>()).def("measure", &Ranges::Measure);
}

}  // namespace quantd::python
