#include "client/python/native/partial_output.h"

#include "client/io/files.h"
#include "client/model/plan/resume.h"
#include "client/model/plan/stepwise_output.h"
#include "client/python/native/client.h"
#include "client/python/native/model.h"
#include "client/python/native/run_options.h"
#include "kernels/base/status.h"

namespace quantd::python {
namespace {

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

}  // namespace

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

}  // namespace quantd::python
