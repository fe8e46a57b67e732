// treadle._compiler: everything that needs LLVM.

#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "driver/compile.h"
#include "driver/limits.h"
#include "shared.h"

namespace treadle::python {
namespace {

using Unlocked = nb::call_guard<nb::gil_scoped_release>;

/// Lets Ctrl-C stop a compile between its steps.
CompileOptions options_for(const std::string& target) {
  return {target, [](std::string_view, size_t, size_t) {
            const nb::gil_scoped_acquire locked;
            if (PyErr_CheckSignals() != 0) throw nb::python_error();
          }};
}

nb::list run_interpreter(const Graph& graph, const nb::list& arrays) {
  std::vector<Tensor> inputs;
  for (nb::handle array : arrays) inputs.push_back(copy_to_tensor(borrow(array, false).view));
  nb::list results;
  for (const Tensor& result : interpret(graph, inputs))
    results.append(to_python(copy_to_tensor(TensorView::of(result))));
  return results;
}

}  // namespace

NB_MODULE(_compiler, m) {
  nb::module_::import_("treadle._runtime");
  translate_errors();

  nb::class_<Pins>(m, "Pins").def(
      nb::init<std::map<std::string, int64_t>, std::map<std::string, std::vector<int64_t>>>());

  nb::class_<OnnxSource>(m, "OnnxSource")
      .def_static("from_path",
                  [](const nb::bytes& path) { return OnnxSource{.path = std::string(path.c_str(), path.size())}; })
      .def_static("from_bytes",
                  [](const nb::bytes& data) { return OnnxSource{.bytes = Bytes::copy({data.c_str(), data.size()})}; })
      .def(
          "import_graph", [](const OnnxSource& source, const Pins& pins) { return import_onnx(source, {pins, {}}); },
          Unlocked())
      .def(
          "compile",
          [](const OnnxSource& source, const Pins& pins, const std::vector<std::string>& fed_defaults,
             const std::string& target) { return compile(source, {pins, fed_defaults}, options_for(target)); },
          Unlocked());

  nb::class_<Graph>(m, "Graph")
      .def("pin", pin)
      .def(
          "compile", [](const Graph& graph, const std::string& target) { return compile(graph, options_for(target)); },
          Unlocked())
      .def("show", [](const Graph& graph, const std::string& target,
                      const std::string& stage) { return to_python(show(graph, options_for(target), stage)); })
      .def("interpret", run_interpreter);

  m.def("supported_ops", onnx::supported_ops);
  m.def("measure_peak_flops", measure_peak_flops, Unlocked());
  m.def("measure_bandwidth", measure_bandwidth, Unlocked());
}

}  // namespace treadle::python
