#include "client/python/native/client.h"

#include "client/model/formats/formats.h"
#include "client/python/native/current_gpu.h"
#include "client/python/native/model.h"
#include "client/python/native/run_options.h"
#include "kernels/base/status.h"
#include "proto/wire.h"
#include "server/server.h"

namespace quantd::python {
namespace {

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

PyResult Quantize(const PyClient& self, const PySession* session, const PyModel& source,
                  const std::string& json, const OnProgress& progress, Timeout timeout) {
  const v1::RunOptions given = ParseOptions(json);
  const v1::Recipe recipe = RecipeOf(given);
  const auto sink = SinkOf(given);
  QuantizeOptions options = QuantizeOptionsOf(given);
  Callbacks callbacks(options.concurrency);
  const Model model = source.Through(callbacks);
  options.progress = callbacks.Reporting(progress);
  const v1::Report report = Unwrap(callbacks.Call(timeout, [&](const CallOptions& call) {
    options.call = call;
    return self.Run(session, model, recipe, *sink, options);
  }));
  return {JsonOf(report), *sink};
}

PyResult Dequantize(const PyClient& self, const PyModel& source,
                    const std::optional<std::string>& output,
                    const std::optional<std::string>& dtype, std::optional<int> given_concurrency,
                    const OnProgress& progress, Timeout timeout) {
  const auto sink = Unwrap(NewFloatSink(output.value_or(""), source.model));
  const int concurrency = given_concurrency.value_or(kDefaultConcurrency);
  Callbacks callbacks(concurrency);
  const Model model = source.Through(callbacks);
  DequantizeOptions options{.progress = callbacks.Reporting(progress), .concurrency = concurrency};
  if (dtype) options.dtype = TypeNamed(*dtype);
  v1::Report report;
  options.on_done = [&](const Dequantized& done) {
    report.mutable_warnings()->Add(done.warnings.begin(), done.warnings.end());
  };
  Check(callbacks.Call(timeout, [&](const CallOptions& call) {
    options.call = call;
    return self.client->Dequantize(model, *sink, options);
  }));
  return {JsonOf(report), *sink};
}

}  // namespace

PyClient::PyClient(const std::optional<std::string>& address, double connect_timeout,
                   double retry_for, const std::optional<std::string>& store,
                   const std::optional<std::string>& backend, std::optional<int64_t> memory_budget,
                   const Credentials& credentials) {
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
        ASSIGN_OR_RETURN(auto started,
                         server::EmbeddedServer::Start({.store = store.value_or(""),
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

absl::StatusOr<v1::Report> PyClient::Run(const PySession* session, const Model& model,
                                         const v1::Recipe& recipe, ModelSink& sink,
                                         const QuantizeOptions& options) const {
  return session != nullptr ? session->session->Quantize(model, recipe, sink, options)
                            : client->Quantize(model, recipe, sink, options);
}

void BindClient(nb::module_& module) {
  using Self = const PyClient&;
  using MaybeText = const std::optional<std::string>&;
  using Text = std::string;
  nb::class_<PyResult>(module, "Result")
      .def_ro("report", &PyResult::report)
      .def_ro("encodings", &PyResult::encodings)
      .def_ro("tensors", &PyResult::tensors);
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
      .def("quantize", Quantize, nb::arg("session").none(), nb::arg("model"), nb::arg("options"),
           nb::arg("progress").none(), nb::arg("timeout").none())
      .def("dequantize", Dequantize, nb::arg("model"), nb::arg("output").none(),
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

}  // namespace quantd::python
