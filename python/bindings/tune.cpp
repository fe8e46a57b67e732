// Records cross to Python as their lines, so that they can travel to other machines.

#include "compiler.h"
#include "fork.h"
#include "tune/search.h"

namespace treadle::python {
namespace {

using namespace nb::literals;
using tune::Bench;
using tune::Search;

void create_bench(Bench* self, const Graph& graph, const CompileOptions& options, std::optional<int64_t> threads,
                  const nb::list& arrays, std::optional<double> timeout) {
  tune::BenchOptions own{threads, {}, timeout, fork_python};
  for (nb::handle array : arrays) own.inputs.emplace_back(copy_to_tensor(borrow(array, false).view));
  const nb::gil_scoped_release unlocked;
  new (self) Bench(graph, options, std::move(own));
}

}  // namespace

void bind_tune(nb::module_& m) {
  nb::class_<Bench>(m, "Bench")
      .def("__init__", create_bench, "graph"_a, "options"_a, "threads"_a.none(), "inputs"_a, "timeout"_a.none())
      .def_prop_ro("knobs",
                   [](const Bench& self) {
                     std::map<std::string, std::map<std::string, std::vector<std::string>>> all;
                     for (const auto& [key, tunable] : self.tunables()) {
                       for (const Knob& knob : tunable.usual.knobs) all[key][knob.name] = knob.options;
                     }
                     return all;
                   })
      .def_prop_ro("threads", &Bench::threads)
      .def(
          "run", [](Bench& self, const std::string& trial) { return to_lines(self.run(parse_records(trial))); },
          Unlocked());
  nb::class_<Search>(m, "Search")
      .def(
          "__init__",
          [](Search* self, const Bench& bench, const nb::bytes& path, double seconds) {
            new (self) Search(bench, as_string(path), seconds, warn);
          },
          nb::keep_alive<1, 2>())
      .def("next", [](Search& self) { return to_lines(self.next()); })
      .def("report", [](Search& self, const std::string& trial,
                        const std::string& results) { self.report(parse_records(trial), parse_records(results)); })
      .def_prop_ro("speed_up", &Search::speed_up)
      .def_prop_ro("status", &Search::status);
  m.def("parse_duration", tune::parse_duration);
  m.def("reread_records", [](const std::string& text) { return to_lines(parse_records(text)); });
  m.def("this_cpu", this_cpu);
}

}  // namespace treadle::python
