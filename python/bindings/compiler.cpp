// treadle._compiler: everything that needs LLVM.

#include "compiler.h"

#include "cli/cli.h"
#include "driver/cache.h"
#include "driver/sources.h"
#include "graph/picture.h"
#include "target/fleet.h"
#include "target/target.h"
#include "tune/peaks.h"

namespace treadle::python {
namespace {

using namespace nb::literals;

void create_options(CompileOptions* self, const std::string& target, const std::function<Schedule(Schedule)>& schedule,
                    const std::vector<std::string>& scheduled,
                    const std::vector<std::pair<std::string, std::function<Stmt(Kernel)>>>& passes,
                    const std::map<std::string, CalleePointer>& hooks, const std::string& precision,
                    const std::string& weights, const std::vector<std::string>& cuda_homes) {
  const auto between_steps = [](std::string_view, size_t, size_t) { check_signals(); };
  CompileOptions options{target, between_steps, {}, {scheduled.begin(), scheduled.end()}, {}, hooks};
  options.cuda_homes = cuda_homes;
  options.note = warn;
  set_precision(options, precision, weights);
  new (self) CompileOptions(std::move(options));
  if (schedule) self->schedule = [schedule](Schedule& s) { s = schedule(s); };
  for (const auto& [name, run] : passes) self->passes.push_back({name, run});
}

/// The image, and for each of its externals the Python object that it calls, if it has one.
nb::tuple compile_graph(const Graph& graph, const CompileOptions& options) {
  const Compiled compiled = [&] {
    const nb::gil_scoped_release unlocked;
    return with_progress(options, [&](const CompileOptions& shown) { return compile(graph, shown); });
  }();
  nb::list functions;
  for (const CalleePointer& callee : compiled.callees)
    functions.append(callee->object ? nb::borrow(static_cast<PyObject*>(callee->object.get())) : nb::none());
  return nb::make_tuple(Image(compiled.image), functions);
}

nb::list run_interpreter(const Graph& graph, const nb::list& arrays) {
  std::vector<Tensor> inputs;
  for (nb::handle array : arrays) inputs.push_back(copy_to_tensor(borrow(array, false).view));
  nb::list results;
  for (const Tensor& result : interpret(graph, inputs))
    results.append(to_python(copy_to_tensor(TensorView::of(result))));
  return results;
}

int run_command(const std::vector<nb::bytes>& words, const std::vector<std::string>& cuda_homes) {
  std::vector<const char*> arguments;
  for (const nb::bytes& word : words) arguments.push_back(word.c_str());
  return cli::main(static_cast<int>(arguments.size()), arguments.data(), cuda_homes);
}

}  // namespace

void warn(const std::string& text) {
  const nb::gil_scoped_acquire locked;
  // The warning names the first line outside this package, which is the user's.
  const auto is_ours = [](nb::handle frame) {
    const std::string module = nb::str(frame.attr("f_globals").attr("get")("__name__", "")).c_str();
    return module == "treadle" || module.starts_with("treadle.");
  };
  int level = 1;
  for (nb::object frame = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
       frame.is_valid() && !frame.is_none() && is_ours(frame); frame = frame.attr("f_back"))
    ++level;
  nb::module_::import_("warnings").attr("warn")(to_python(text), nb::arg("stacklevel") = level);
}

NB_MODULE(_compiler, m) {
  nb::module_::import_("treadle._runtime");
  nb::set_leak_warnings(false);
  translate_errors();
  bind_ir(m);
  bind_graph(m);
  bind_schedule(m);
  bind_onnx(m);
  bind_tune(m);

  nb::class_<Pins>(m, "Pins").def(
      nb::init<std::map<std::string, int64_t>, std::map<std::string, std::vector<int64_t>>>());
  nb::class_<CompileOptions>(m, "Options")
      .def("__init__", create_options, "target"_a, "schedule"_a.none(), "scheduled"_a, "passes"_a, "hooks"_a,
           "precision"_a = "float32", "weights"_a = "", "cuda_homes"_a = std::vector<std::string>())
      .def_rw("padding", &CompileOptions::padding)
      .def_rw("finds_state", &CompileOptions::finds_state)
      .def("add_state", [](CompileOptions& self, const std::string& input, const std::string& output,
                           const nb::bytes& initial) { self.state.push_back({input, output, as_string(initial)}); })
      .def("add_final_stores",
           [](CompileOptions& self, const std::string& tensor, const std::function<Expr(Expr, Exprs)>& change) {
             self.final_stores.push_back({tensor, change});
           })
      .def("use_records", [](CompileOptions& self, const nb::bytes& path) { use_records(self, as_string(path)); });

  nb::class_<Graph>(m, "Graph")
      .def_prop_ro(
          "inputs", [](const Graph& graph) { return graph.inputs; }, nb::rv_policy::copy)
      .def_prop_ro("outputs",
                   [](const Graph& graph) {
                     nb::list outputs;
                     for (const Output& output : graph.outputs)
                       outputs.append(nb::make_tuple(to_python(output.name), Value(output.value)));
                     return outputs;
                   })
      .def_rw("metadata", &Graph::metadata)
      .def("pin", pin)
      .def("compile", compile_graph)
      .def("lower", &lower_to_loops)
      .def(
          "show",
          [](const Graph& graph, const CompileOptions& options, const std::string& stage, bool with_checks) {
            return to_python(show(graph, options, stage, with_checks));
          },
          nb::arg(), nb::arg(), nb::arg("with_checks") = false)
      .def("picture", [](const Graph& graph) { return picture_of(graph); })
      .def("interpret", run_interpreter);

  m.def(
      "sources_of", [](const OnnxSource& source) { return source.path ? sources_of(source, read(source)) : Sources(); },
      Unlocked());
  m.def("cache_key", [](const CompileOptions& options, const std::string& source) {
    return Cache::from_environment().is_enabled() ? cache_key(options, source) : "";
  });
  m.def("find_in_cache", [](const std::string& key) { return Cache::from_environment().find(key); }, Unlocked());
  m.def(
      "store_in_cache", [](const std::string& key, const Image& image) { Cache::from_environment().store(key, image); },
      Unlocked());
  m.def("run_command", run_command);
  m.def("has_gpu", [](const std::string& target) { return find_target(fleet_of(target)[0]).has_gpu(); });
  m.def("measure_peak_flops", measure_peak_flops, Unlocked());
  m.def("measure_bandwidth", measure_bandwidth, Unlocked());
}

}  // namespace treadle::python
