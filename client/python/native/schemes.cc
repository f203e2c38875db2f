#include "client/python/native/schemes.h"

#include "client/io/json.h"
#include "proto/scheme.h"

namespace quantd::python {
namespace {

// As JSON, with the fields of quantd._scheme.WeightScheme.
std::string SchemeOf(const std::string& per_block, const std::string& dtype, const Shape& shape,
                     int input_axis) {
  v1::PerBlock options;
  ParseInto(per_block, options);
  const Scheme scheme = Unwrap(Scheme::Of(options));
  const kernels::Blocking blocking = Unwrap(scheme.BlockingOf(shape, input_axis));
  const kernels::ScaleRule rule = scheme.RuleFor(TypeNamed(dtype), blocking);
  return nlohmann::json{{"format", v1::NumberFormat_Name(options.format())},
                        {"code_min", scheme.grid().min},
                        {"code_max", scheme.grid().max},
                        {"block", blocking.block()},
                        {"divisor", rule.divisor},
                        {"low_divisor", rule.low_divisor},
                        {"is_signed", rule.is_signed},
                        {"min_scale", rule.min_scale},
                        {"asymmetric", rule.asymmetric},
                        {"zero_point", rule.zero_point},
                        {"scale_type", std::string(DTypeName(rule.type))},
                        {"multiplier_bits", rule.multiplier_bits},
                        {"truncate", rule.truncate},
                        {"is_per_tensor", scheme.is_per_tensor()}}
      .dump();
}

}  // namespace

void BindSchemes(nb::module_& module) { module.def("scheme_of", SchemeOf); }

}  // namespace quantd::python
