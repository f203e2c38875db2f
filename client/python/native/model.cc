#include "client/python/native/model.h"

#include "client/io/files.h"
#include "client/model/formats/compressed_tensors/quantized_source.h"
#include "client/model/formats/formats.h"
#include "client/model/formats/nnue/trainer.h"
#include "client/model/plan/calls.h"
#include "client/model/plan/resume.h"
#include "client/python/native/run_options.h"
#include "proto/scheme.h"
#include "proto/statistics.h"

namespace quantd::python {
namespace {

// Those that a run would make: each one's rule and unit, and whether it reads a Gram matrix.
std::vector<std::pair<std::string, bool>> CallsOf(const PyModel& self, const std::string& options) {
  const client::Job job = PreparedJob(self.model, options);
  std::vector<std::pair<std::string, bool>> calls;
  const client::Layers layers = Unwrap(client::LayersOf(job.model));
  const client::Calls all = Unwrap(client::Calls::Of(job.selection, layers, job.units));
  for (size_t number = 0; number < all.size(); ++number) {
    v1::QuantizeRequest::Start call = all[number];
    call.clear_tensors();
    calls.emplace_back(JsonOf(call, /*defaults=*/false),
                       !NeededStatistics::Of(call.rule()).empty());
  }
  return calls;
}

}  // namespace

Model PyModel::Through(Callbacks& callbacks) const {
  Model bound = model;
  for (const auto& entry : loaders) {
    const auto declared = std::cref(model.tensors.at(entry.first));
    const auto load = std::cref(entry.second.load);
    TensorSource& source = bound.tensors[entry.first];
    source.read = std::bind_front(&Callbacks::Read, &callbacks, declared, load);
    if (entry.second.lends)
      source.SetLender(std::bind_front(&Callbacks::Lend, &callbacks, declared, load));
  }
  return bound;
}

void BindModel(nb::module_& module) {
  nb::class_<PyModel>(module, "Model")
      .def(nb::init<>())
      .def_static("open", [](const std::string& path) { return PyModel{Unwrap(OpenModel(path))}; })
      .def("add",
           [](PyModel& self, const std::string& name, const std::string& dtype, const Shape& shape,
              const Load& load, bool lends) {
             self.model.tensors[name] = {TypeNamed(dtype), shape, nullptr};
             self.loaders[name] = {load, lends};
           })
      .def("nnue_bounds",
           [](const PyModel& self) {
             std::vector<std::tuple<std::string, std::string, std::string, int64_t, double, double>>
                 all;
             for (const formats::TrainerBound& bound : Unwrap(formats::TrainerBounds(self.model))) {
               all.emplace_back(bound.tensor, JsonOf(bound.method, /*defaults=*/false),
                                bound.factorizer, bound.rows, bound.min, bound.max);
             }
             return all;
           })
      .def("matched_layers",
           [](const PyModel& self, const std::string& options) {
             const client::Job job = PreparedJob(self.model, options);
             // Each with a number that it shares with the layers of the same rule.
             std::map<const v1::Rule*, size_t> numbers;
             std::map<std::string, size_t> layers;
             for (const auto& [name, rule] : job.selection.rules)
               layers[name] = numbers.try_emplace(rule.get(), numbers.size()).first->second;
             return layers;
           })
      .def("prepared_layers",
           [](const PyModel& self, const std::string& options) {
             Names names;
             const client::Job job = PreparedJob(self.model, options);
             for (const auto& entry : Unwrap(client::LayersOf(job.model)))
               names.emplace_back(entry.first);
             return names;
           })
      .def("calls", CallsOf)
      .def("restore_floats",
           [](PyModel& self) { return Unwrap(formats::RestoreFloats(self.model)); })
      .def_prop_rw(
          "files", [](const PyModel& self) { return self.model.files; },
          [](PyModel& self, const Names& files) {
            self.model.files = files;
            self.model.is_decoded = true;  // Python has read them.
          })
      .def_prop_ro("metadata", [](const PyModel& self) { return self.model.metadata; })
      .def("stamps",
           [](const PyModel& self) { return Unwrap(formats::IdentityOfFiles(self.model.files)); })
      .def("names",
           [](const PyModel& self) {
             Names names;
             for (const auto& entry : self.model.tensors) names.push_back(entry.first);
             return names;
           })
      .def("header",
           [](const PyModel& self, const std::string& name) {
             const TensorSource& source = self.model.tensors.at(name);
             return std::pair(std::string(DTypeName(source.dtype)), source.shape);
           })
      .def("read",
           [](const PyModel& self, const std::string& name) {
             const TensorSource& source = self.model.tensors.at(name);
             Tensor tensor{source.dtype, source.shape};
             tensor.data.resize(Unwrap(ByteSize(source.dtype, source.shape)));
             Check(source.read(0, tensor.data));
             return ToPython(std::move(tensor));
           })
      .def("encodings",
           [](const PyModel& self) { return JsonListOf(self.model.encodings, /*defaults=*/false); })
      .def("set_encodings", [](PyModel& self, const Names& encodings) {
        for (const std::string& json : encodings)
          ParseInto(json, self.model.encodings.emplace_back());
      });
}

}  // namespace quantd::python
