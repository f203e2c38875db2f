#pragma once

#include <map>
#include <string>

#include "client/python/native/bridge.h"
#include "client/python/native/callbacks.h"
#include "quantd/model.h"

namespace quantd::python {

struct PyModel {
  struct Loader {
    nb::object load;
    bool lends = false;
  };

  // The model, with its lazy tensors read through `callbacks`.
  Model Through(Callbacks& callbacks) const;

  Model model;
  std::map<std::string, Loader> loaders = {};
};

// Adds `Model`, whose tensors are a file's or are loaded by Python.
void BindModel(nb::module_& module);

}  // namespace quantd::python
