#include "client/python/native/session.h"

#include "client/python/native/run_options.h"
#include "kernels/base/status.h"
#include "proto/statistics.h"
#include "proto/wire.h"

namespace quantd::python {
namespace {

v1::EntryKey::Role RoleNamed(const std::string& name) { return Unwrap(wire::RoleNamed(name)); }

using MaybeRole = std::optional<std::string>;

BatchOptions BatchOf(const MaybeRole& role, const Names& aliases, ObserverOptions observer = {}) {
  return {role ? std::optional(RoleNamed(*role)) : std::nullopt, aliases, std::move(observer)};
}

// Calls `visit` on each array, in the order that the Python side lists them.
template <class State, class Visit>
void VisitArrays(State& s, const Visit& visit) {
  std::apply([&](auto&... arrays) { (visit(arrays), ...); },
             std::tie(s.rows, s.min, s.max, s.sum, s.sum_squares, s.block_min, s.block_max,
                      s.histogram, s.gram));
}

struct PyWriter {
  std::shared_ptr<Writer> Open() const {
    if (writer == nullptr) Check(Unready("the writer is closed; open another"));
    return writer;
  }

  Embedded embedded;
  std::shared_ptr<Writer> writer;
  std::string last_status = {};
};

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

}  // namespace

void BindSession(nb::module_& module) {
  BindWriter(module);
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

}  // namespace quantd::python
