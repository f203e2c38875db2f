#pragma once

#include <nanobind/nanobind.h>

namespace quantd::python {

// Adds `PartialOutput`, which a run that goes block by block writes, and can resume.
void BindPartialOutput(nanobind::module_& module);

}  // namespace quantd::python
