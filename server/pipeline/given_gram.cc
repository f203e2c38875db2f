#include "server/pipeline/given_gram.h"

#include <cmath>

#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "kernels/codecs/elements.h"
#include "proto/statistics.h"

namespace quantd::server {

using kernels::TriangleSize;

absl::StatusOr<Input> TakeGram(Plan& plan, const std::string& layer, const std::string& role) {
  ASSIGN_OR_RETURN(Input gram, plan.TakeStatistics(layer, role));
  const int64_t width = WidthOfGram(gram);
  if (gram.dtype != DType::kF32 ||
      (gram.shape != Shape{width, width} && gram.shape != Shape{TriangleSize(width)})) {
    return Invalid("%s is %s %s; send a square matrix in F32, or its lower triangle row by row",
                   gram.Label(), DTypeName(gram.dtype), ShapeString(gram.shape));
  }
  RETURN_IF_ERROR(Within(gram.Label(), StatisticsSpec{.width = width, .gram = true}.Validate()));
  plan.Hold(4 * TriangleSize(width) + 32 * width, Memory::kHost);
  return gram;
}

int64_t WidthOfGram(const Input& gram) {
  if (gram.shape.size() == 2) return gram.shape[0];
  return static_cast<int64_t>(std::sqrt(2 * static_cast<double>(gram.elements)));
}

absl::StatusOr<ReceivedGram> ReceiveGram(Exchange& io, const Input& gram) {
  const int64_t width = WidthOfGram(gram);
  ReceivedGram received;
  received.packed.resize(TriangleSize(width));
  for (int64_t i = 0; i < width; ++i) {
    const int64_t length = gram.shape.size() == 2 ? width : i + 1;
    ASSIGN_OR_RETURN(const Bytes sent, io.inputs.Next(4 * length, {}));
    float* row = &received.packed[TriangleSize(i)];
    for (int64_t j = 0; j <= i; ++j) {
      row[j] = kernels::LoadFloat(sent.data(), DType::kF32, j);
      if (kernels::IsFinite(row[j]) && (j < i || row[j] >= 0)) continue;
      return Invalid("%s holds %g at [%d, %d], as no Gram matrix does; send X^T X of finite inputs",
                     gram.Label(), row[j], i, j);
    }
    received.diagonal.push_back(row[i]);
  }
  return received;
}

}  // namespace quantd::server
