// quantd._native: the C++ client, with messages as JSON and tensors as bytes.
// The package's Python wraps it in the interface that users see.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <cstdlib>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "client/io/files.h"
#include "client/model/formats/compressed_tensors/assets.h"
#include "client/model/formats/compressed_tensors/quantized_source.h"
#include "client/model/formats/formats.h"
#include "client/model/formats/nnue/trainer.h"
#include "client/model/plan/calls.h"
#include "client/model/plan/model_runs.h"
#include "client/model/plan/resume.h"
#include "client/model/plan/stepwise_output.h"
#include "client/python/native/bridge.h"
#include "client/python/native/callbacks.h"
#include "client/python/native/current_gpu.h"
#include "client/python/native/ranges.h"
#include "client/python/native/run_options.h"
#include "client/python/native/schemes.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/scheme.h"
#include "proto/statistics.h"
#include "proto/wire.h"
#include "quantd/client.h"
#include "quantd/report.h"
#include "server/server.h"

namespace quantd::python {
namespace {

using Names = std::vector<std::string>;
using Embedded = std::shared_ptr<server::EmbeddedServer>;

v1::EntryKey::Role RoleNamed(const std::string& name) { return Unwrap(wire::RoleNamed(name)); }

using MaybeRole = std::optional<std::string>;

BatchOptions BatchOf(const MaybeRole& role, const Names& aliases, ObserverOptions observer = {}) {
  return {role ? std::optional(RoleNamed(*role)) : std::nullopt, aliases, std::move(observer)};
}

v1::Report ParseReport(const std::string& json) {
  v1::Report report;
  ParseInto(json, report);
  return report;
}

// Calls `visit` on each array, in the order that the Python side lists them.
template <class State, class Visit>
void VisitArrays(State& s, const Visit& visit) {
  std::apply([&](auto&... arrays) { (visit(arrays), ...); },
             std::tie(s.rows, s.min, s.max, s.sum, s.sum_squares, s.block_min, s.block_max,
                      s.histogram, s.gram));
}

struct PyModel {
  // Those that a run would make: each one's rule and unit, and whether it reads a Gram matrix.
  std::vector<std::pair<std::string, bool>> Calls(const std::string& options) const {
    const client::Job job = PreparedJob(model, options);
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

  // The model, with its lazy tensors read through `callbacks`.
  Model Through(Callbacks& callbacks) const {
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

  struct Loader {
    nb::object load;
    bool lends = false;
  };

  Model model;
  std::map<std::string, Loader> loaders = {};
};

struct PyResult {
  // Takes what the sink holds, if it is in memory.
  PyResult(std::string report_json, ModelSink& sink) : report(std::move(report_json)) {
    auto* memory = dynamic_cast<MemorySink*>(&sink);
    if (memory == nullptr) return;
    encodings = JsonListOf(memory->model().encodings, /*defaults=*/false);
    for (auto& [name, tensor] : memory->tensors())
      tensors.append(nb::make_tuple(name, ToPython(std::move(tensor))));
  }

  std::string report, encodings = "[]";
  nb::typed<nb::list, std::tuple<std::string, TensorOut>> tensors = nb::list();
};

// Members are destroyed in reverse, so an embedded server outlasts its users.
struct PyWriter {
  std::shared_ptr<Writer> Open() const {
    if (writer == nullptr) Check(Unready("the writer is closed; open another"));
    return writer;
  }

  Embedded embedded;
  std::shared_ptr<Writer> writer;
  std::string last_status = {};
};

struct PySession {
  Embedded embedded;
  std::shared_ptr<Session> session;
};

struct PyClient {
  PyClient(const std::optional<std::string>& address, double connect_timeout, double retry_for,
           const std::optional<std::string>& store, const std::optional<std::string>& backend,
           std::optional<int64_t> memory_budget, const Credentials& credentials) {
    ClientOptions options{absl::Seconds(connect_timeout), absl::Seconds(retry_for)};
    if (address) options.credentials = credentials.WithEnvironment();
    if (address && (store || backend || memory_budget)) {
      Check(
          Invalid("store, backend and memory_budget are for an embedded server; leave them out, or "
                  "the address"));
    }
    client = Share(
        std::make_unique<Client>(Call({}, [&](const CallOptions& call) -> absl::StatusOr<Client> {
          if (address) return Client::Connect(*address, options, call);
          ASSIGN_OR_RETURN(auto started, server::EmbeddedServer::Start(
                                             {.store = store.value_or(""),
                                              .backend = backend.value_or("auto"),
                                              .memory_budget = memory_budget.value_or(0),
                                              .choose_gpu = CallersGpu},
                                             call.deadline, call.stop));
          embedded = Share(std::move(started));
          return Client(embedded->InProcessChannel(), options, embedded->direct_calls());
        })));
    const std::string warning = embedded != nullptr ? embedded->StoreWarning() : "";
    if (!warning.empty() && PyErr_WarnEx(PyExc_UserWarning, warning.c_str(), 2) != 0)
      throw nb::python_error();
  }

  absl::StatusOr<v1::Report> Run(const PySession* session, const Model& model,
                                 const v1::Recipe& recipe, ModelSink& sink,
                                 const QuantizeOptions& options) const {
    return session != nullptr ? session->session->Quantize(model, recipe, sink, options)
                              : client->Quantize(model, recipe, sink, options);
  }

  PyResult Quantize(const PySession* session, const PyModel& source, const std::string& json,
                    const OnProgress& progress, Timeout timeout) const {
    const v1::RunOptions given = ParseOptions(json);
    const v1::Recipe recipe = RecipeOf(given);
    const auto sink = SinkOf(given);
    QuantizeOptions options = QuantizeOptionsOf(given);
    Callbacks callbacks(options.concurrency);
    const Model model = source.Through(callbacks);
    options.progress = callbacks.Reporting(progress);
    const v1::Report report = Unwrap(callbacks.Call(timeout, [&](const CallOptions& call) {
      options.call = call;
      return Run(session, model, recipe, *sink, options);
    }));
    return {JsonOf(report), *sink};
  }

  PyResult Dequantize(const PyModel& source, const std::optional<std::string>& output,
                      const std::optional<std::string>& dtype, std::optional<int> given_concurrency,
                      const OnProgress& progress, Timeout timeout) const {
    const auto sink = Unwrap(NewFloatSink(output.value_or(""), source.model));
    const int concurrency = given_concurrency.value_or(kDefaultConcurrency);
    Callbacks callbacks(concurrency);
    const Model model = source.Through(callbacks);
    DequantizeOptions options{.progress = callbacks.Reporting(progress),
                              .concurrency = concurrency};
    if (dtype) options.dtype = TypeNamed(*dtype);
    v1::Report report;
    options.on_done = [&](const Dequantized& done) {
      report.mutable_warnings()->Add(done.warnings.begin(), done.warnings.end());
    };
    Check(callbacks.Call(timeout, [&](const CallOptions& call) {
      options.call = call;
      return client->Dequantize(model, *sink, options);
    }));
    return {JsonOf(report), *sink};
  }

  Embedded embedded;
  std::shared_ptr<Client> client;
};

class PyPartialOutput {
 public:
  PyPartialOutput(const std::string& json, const formats::Identity& identity, bool restart) {
    const v1::RunOptions given = ParseOptions(json);
    const QuantizeOptions options = QuantizeOptionsOf(given);
    // The sink has the output's path in its usual form.
    const auto destination = SinkOf(given)->destination();
    work_ = Unwrap(
        formats::WorkFolder::Open(destination ? destination->path : given.output(), restart));
    Check(work_->Require(identity));
    Check(work_->Require(client::IdentityOf(
        RecipeOf(given), options.units.value_or(std::vector<v1::Unit>()), options)));
  }

  std::string Folder() const { return Work().scratch(); }

  Names Notes() const {
    Names notes;
    for (const v1::Checkpoint& checkpoint : Work().earlier()) notes.push_back(checkpoint.note());
    return notes;
  }

  void Begin(const PyClient& client, const PySession* session, const PyModel& source,
             const std::string& json) {
    v1::RunOptions given = ParseOptions(json);
    given.set_dry_run(true);
    given.clear_min_sqnr();
    const v1::Recipe recipe = RecipeOf(given);
    QuantizeOptions options = QuantizeOptionsOf(given);
    source_ = source;
    const Model model = source_.Through(callbacks_);
    std::unique_ptr<ModelSink> sink = SinkOf(given);
    formats::WorkFolder& work = Work();
    output_ = Unwrap(callbacks_.Call({}, [&](const CallOptions& call) {
      options.call = call;
      return client::StepwiseOutput::Begin(std::move(sink), work, [&](ModelSink& planner) {
        return client.Run(session, model, recipe, planner, options).status();
      });
    }));
  }

  void Write(const PyModel& source) const {
    client::StepwiseOutput& output = Output();
    Callbacks callbacks(1);
    const Model part = source.Through(callbacks);
    Check(callbacks.Call({}, [&](const CallOptions& call) { return output.Write(part, call); }));
  }

  void Checkpoint(const std::string& note) const {
    Call({}, [&, &output = Output()](const CallOptions&) { return output.Checkpoint(note); });
  }

  void Commit() {
    Check(callbacks_.Call(
        {}, [&output = Output()](const CallOptions& call) { return output.Commit(call); }));
    Close(/*keep=*/false);
  }

  void Close(bool keep) {
    if (work_ != nullptr && !keep) work_->Discard();
    output_ = nullptr;
    work_ = nullptr;
    source_ = {};
  }

 private:
  formats::WorkFolder& Work() const {
    if (work_ == nullptr) Check(Unready("the output is closed; open it again"));
    return *work_;
  }
  client::StepwiseOutput& Output() const {
    if (output_ == nullptr) Check(Unready("the output is not begun, or is closed"));
    return *output_;
  }

  std::unique_ptr<formats::WorkFolder> work_;
  PyModel source_;
  Callbacks callbacks_{1};
  std::unique_ptr<client::StepwiseOutput> output_;
};

void BindPartialOutput(nb::module_& module) {
  nb::class_<PyPartialOutput>(module, "PartialOutput")
      .def(nb::init<const std::string&, const formats::Identity&, bool>())
      .def_prop_ro("folder", &PyPartialOutput::Folder)
      .def_prop_ro("notes", &PyPartialOutput::Notes)
      .def("begin", &PyPartialOutput::Begin, nb::arg("client"), nb::arg("session").none(),
           nb::arg("model"), nb::arg("options"))
      .def("write", &PyPartialOutput::Write)
      .def("checkpoint", &PyPartialOutput::Checkpoint)
      .def("commit", &PyPartialOutput::Commit)
      .def("close", &PyPartialOutput::Close, nb::arg("keep"));
  module.def("check_room", [](const std::string& path, int64_t bytes) {
    Check(formats::CheckRoom(path, bytes));
  });
}

void BindModels(nb::module_& module) {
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
      .def("calls", &PyModel::Calls)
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
  nb::class_<PyResult>(module, "Result")
      .def_ro("report", &PyResult::report)
      .def_ro("encodings", &PyResult::encodings)
      .def_ro("tensors", &PyResult::tensors);
}

void BindWriter(nb::module_& module) {
  using Observer = std::tuple<int, bool, Shape, int64_t, int64_t, bool>;
  nb::class_<PyWriter>(module, "Writer")
      .def("observe",
           [](const PyWriter& self, const std::string& layer, const MaybeRole& role,
              const Names& aliases, const TensorIn& batch, const Observer& observer,
              Timeout timeout) {
             const BatchOptions options =
                 BatchOf(role, aliases, std::make_from_tuple<ObserverOptions>(observer));
             const TensorView view = ViewOf(batch);
             Call(timeout, [&, writer = self.Open()](const CallOptions& call) {
               return writer->Observe(layer, view, options, call);
             });
           })
      .def("observe_statistics",
           [](const PyWriter& self, const std::string& layer, const MaybeRole& role,
              const Names& aliases, const std::vector<BytesIn>& arrays, int channel_axis,
              const Shape& tensor_shape, const Shape& block_shape, Timeout timeout) {
             Statistics statistics;
             size_t next = 0;
             VisitArrays(statistics, [&](auto& array) {
               const BytesIn& given = arrays.at(next++);
               array.resize(given.size() / sizeof array[0]);
               std::copy_n(given.data(), std::span(array).size_bytes(),
                           reinterpret_cast<uint8_t*>(array.data()));
             });
             statistics.spec = {std::ssize(statistics.rows), channel_axis, !statistics.sum.empty(),
                                tensor_shape, block_shape};
             statistics.spec.histogram = !statistics.histogram.empty();
             statistics.spec.gram = !statistics.gram.empty();
             const BatchOptions options = BatchOf(role, aliases);
             Call(timeout, [&, writer = self.Open()](const CallOptions& call) {
               return writer->Observe(layer, statistics, options, call);
             });
           })
      .def("flush",
           [](const PyWriter& self, bool finish, Timeout timeout) {
             Call(timeout, [&, writer = self.Open()](const CallOptions& call) {
               return finish ? writer->Finish(call) : writer->Flush(call);
             });
           })
      .def("close",
           [](PyWriter& self) {
             if (self.writer != nullptr)
               self.last_status = JsonOf(std::exchange(self.writer, nullptr)->status());
           })
      .def("status", [](const PyWriter& self) {
        return self.writer != nullptr ? JsonOf(self.writer->status()) : self.last_status;
      });
}

// Binds a method that lists messages.
template <class Message>
auto Listing(absl::StatusOr<std::vector<Message>> (Session::*list)(const CallOptions&) const,
             bool defaults = true) {
  return [=](const PySession& self) {
    return JsonListOf(
        Call({}, [&](const CallOptions& call) { return ((*self.session).*list)(call); }), defaults);
  };
}

void BindSession(nb::module_& module) {
  using Self = const PySession&;
  using Text = const std::string&;
  nb::class_<PySession>(module, "Session")
      .def("name", [](Self self) { return self.session->name(); })
      .def("open_writer",
           [](Self self, Text name, bool raw, bool tolerate, int64_t max_bytes,
              double flush_interval, Timeout timeout) {
             const WriterOptions options{.name = name,
                                         .raw = raw,
                                         .max_buffered_bytes = max_bytes,
                                         .flush_interval = absl::Seconds(flush_interval),
                                         .tolerate_rejections = tolerate};
             Writer writer = Call(timeout, [&](const CallOptions& call) {
               return self.session->OpenWriter(options, call);
             });
             return PyWriter{self.embedded, Share(std::make_unique<Writer>(std::move(writer)))};
           })
      .def("statistics",
           [](Self self, Text layer, Text role) {
             const Statistics statistics =
                 Call({}, [&, key = RoleNamed(role)](const CallOptions& call) {
                   return self.session->GetStatistics(layer, key, call);
                 });
             std::vector<BytesOut> arrays;
             VisitArrays(statistics, [&](const auto& array) {
               const Bytes bytes = std::as_bytes(std::span(array));
               arrays.push_back(ToArray({bytes.begin(), bytes.end()}));
             });
             const StatisticsSpec& spec = statistics.spec;
             return std::tuple(arrays, spec.channel_axis, spec.tensor_shape, spec.block_shape);
           })
      .def("delete_statistics",
           [](Self self, Text layer, Text role) {
             Call({}, [&, key = RoleNamed(role)](const CallOptions& call) {
               return self.session->DeleteStatistics(layer, key, call);
             });
           })
      .def("entries", Listing(&Session::ListEntries))
      .def("writers", Listing(&Session::ListWriters))
      .def("units", Listing(&Session::ListUnits, /*defaults=*/false))
      .def("set_units",
           [](Self self, Text json, Timeout timeout) {
             Call(timeout, [&, units = ParseUnits(json)](const CallOptions& call) {
               return self.session->SetUnits(units, call);
             });
           })
      .def("abandon_writer",
           [](Self self, Text name) {
             Call({},
                  [&](const CallOptions& call) { return self.session->AbandonWriter(name, call); });
           })
      .def("summary",
           [](Self self) {
             return JsonOf(
                 Call({}, [&](const CallOptions& call) { return self.session->GetSummary(call); }));
           })
      .def("delete", [](Self self) {
        Call({}, [&](const CallOptions& call) { return self.session->Delete(call); });
      });
}

void BindClient(nb::module_& module) {
  using Self = const PyClient&;
  using MaybeText = const std::optional<std::string>&;
  using Text = std::string;
  nb::class_<Credentials>(module, "Credentials")
      .def(nb::init<bool, Text, Text, Text, Text, Text, Text, bool>());
  nb::class_<PyClient>(module, "Client")
      .def(nb::init<MaybeText, double, double, MaybeText, MaybeText, std::optional<int64_t>,
                    const Credentials&>())
      .def_prop_ro("is_embedded", [](Self self) { return self.embedded != nullptr; })
      .def("open_session",
           [](Self self, const std::string& name, std::optional<bool> ragged,
              std::optional<int32_t> writers, std::optional<double> ttl) {
             v1::SessionOptions options;
             if (ragged) options.set_ragged(*ragged);
             if (writers) options.set_expected_writers(*writers);
             if (ttl) *options.mutable_ttl() = wire::ToProto(absl::Seconds(*ttl));
             Session session = Call({}, [&](const CallOptions& call) {
               return self.client->OpenSession(name, options, call);
             });
             return PySession{self.embedded, Share(std::make_unique<Session>(std::move(session)))};
           })
      .def("sessions",
           [](Self self) {
             return JsonListOf(Call(
                 {}, [&](const CallOptions& call) { return self.client->ListSessions(call); }));
           })
      .def("info",
           [](Self self) {
             return JsonOf(Call(
                 {}, [&](const CallOptions& call) { return self.client->GetServerInfo(call); }));
           })
      .def("quantize", &PyClient::Quantize, nb::arg("session").none(), nb::arg("model"),
           nb::arg("options"), nb::arg("progress").none(), nb::arg("timeout").none())
      .def("dequantize", &PyClient::Dequantize, nb::arg("model"), nb::arg("output").none(),
           nb::arg("dtype").none(), nb::arg("concurrency").none(), nb::arg("progress").none(),
           nb::arg("timeout").none())
      .def("clip_weights", [](Self self, const std::string& layer, const std::string& options,
                              const std::vector<TensorIn>& tensors) {
        v1::Nnue nnue;
        ParseInto(options, nnue);
        const TensorView weight = ViewOf(tensors.at(0));
        const auto extra = tensors.size() > 1 ? std::optional(ViewOf(tensors[1])) : std::nullopt;
        auto clipped = Call({}, [&](const CallOptions& call) {
          return self.client->ClipWeights(layer, nnue, weight, extra, call);
        });
        return std::pair(ToPython(std::move(clipped.weight)), JsonOf(clipped.clipping));
      });
}

}  // namespace
}  // namespace quantd::python

// NOLINTNEXTLINE(performance-unnecessary-value-param)
NB_MODULE(_native, module) {
  namespace python = quantd::python;
  // Clients often live until the interpreter ends.
  nanobind::set_leak_warnings(false);
  module.attr("__version__") = QUANTD_VERSION;
  python::BindModels(module);
  python::BindWriter(module);
  python::BindSession(module);
  python::BindClient(module);
  python::BindPartialOutput(module);
  python::BindRanges(module);
  python::BindSchemes(module);
  module.def("from_dlpack", python::FromDlpack);
  module.def("trim_heap", [] {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
  });
  module.def("format_of", [](const std::string& output, const std::string& name) {
    return python::Unwrap(quantd::ChooseFormat(output, name)).name;
  });
  module.def("recipe_of", [](const std::string& options) {
    return quantd::ToJson(python::RecipeOf(python::ParseOptions(options)));
  });
  module.def("is_asset", quantd::formats::IsAsset);
  module.def("load_units", [](const std::string& path) {
    std::vector<std::string> texts;
    for (const auto& unit : python::Unwrap(quantd::LoadUnits(path)))
      texts.push_back(quantd::ToJson(unit));
    return texts;
  });
  module.def("report_text",
             [](const std::string& json) { return quantd::ReportText(python::ParseReport(json)); });
  module.def("evaluation_text", [](const std::string& json) {
    quantd::v1::Evaluation evaluation;
    python::ParseInto(json, evaluation);
    return quantd::EvaluationText(evaluation);
  });
  module.def("report_summary", [](const std::string& json) {
    return quantd::ReportSummary(python::ParseReport(json));
  });
  module.def("finished_report", [](const std::string& json, std::optional<double> min_sqnr) {
    quantd::v1::Report report = python::ParseReport(json);
    quantd::client::FinishReport(report);
    if (min_sqnr) python::Check(quantd::CheckSqnr(report, *min_sqnr));
    return python::JsonOf(report);
  });
  module.def("report_html",
             [](const std::string& json) { return quantd::ReportHtml(python::ParseReport(json)); });
}
