// quantd._native: the C++ client, with messages as JSON and tensors as bytes.
// The package's Python wraps it in the interface that users see.
#include <cstdlib>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "client/model/formats/compressed_tensors/assets.h"
#include "client/model/formats/formats.h"
#include "client/model/plan/model_runs.h"
#include "client/python/native/client.h"
#include "client/python/native/model.h"
#include "client/python/native/partial_output.h"
#include "client/python/native/ranges.h"
#include "client/python/native/run_options.h"
#include "client/python/native/schemes.h"
#include "quantd/report.h"

namespace quantd::python {
namespace {

v1::Report ParseReport(const std::string& json) {
  v1::Report report;
  ParseInto(json, report);
  return report;
}

}  // namespace
}  // namespace quantd::python

// NOLINTNEXTLINE(performance-unnecessary-value-param)
NB_MODULE(_native, module) {
  namespace python = quantd::python;
  // Clients often live until the interpreter ends.
  nanobind::set_leak_warnings(false);
  module.attr("__version__") = QUANTD_VERSION;
  python::BindModel(module);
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
