#include "schedule/schedule.h"

#include <nanobind/stl/tuple.h>

#include "arith/bounds_checks.h"
#include "compiler.h"
#include "graph/graph.h"
#include "ir/printer.h"
#include "ir/syntax.h"
#include "ir/verifier.h"
#include "lower/loop_report.h"
#include "schedule/partition.h"
#include "support/error.h"
#include "support/text.h"
#include "target/fleet.h"

namespace treadle::python {
namespace {

using namespace nb::literals;

/// An intrinsic with no code yet. `graph` is its description.
Intrinsic describe(const std::string& name, const Graph& graph) {
  std::vector<const Node*> nodes;
  for (const Node& node : graph.nodes) {
    if (!node.as<Require>()) nodes.push_back(&node);
  }
  if (nodes.size() != 1 || !nodes[0]->as<Compute>())
    fail("its description must be one td.compute over td.input tensors, with any reduction outermost");
  Intrinsic intrinsic{name, loops_of(*nodes[0]).stages[0], {nodes[0]->outputs[0].buffer}};
  for (const Value& input : graph.inputs) intrinsic.buffers.push_back(input.buffer);
  if (nodes[0]->inputs.size() != graph.inputs.size())
    fail("its description must read each of its inputs, and no constant");
  for (const Buffer& buffer : intrinsic.buffers) {
    Exprs strides;
    for (size_t axis = 0; axis < buffer->shape.size(); ++axis)
      strides.push_back(variable(fmt::format("{}.stride{}", buffer->name, axis)));
    intrinsic.views.push_back(make_strided_buffer(buffer->name, buffer->dtype, buffer->shape, strides));
  }
  return intrinsic;
}

Stmt checked_code(const Intrinsic& intrinsic, const Stmt& code, size_t views) {
  if (!code) return code;
  const std::vector<Buffer> buffers(intrinsic.views.begin(), intrinsic.views.begin() + static_cast<ptrdiff_t>(views));
  Kernel kernel = make_kernel(intrinsic.name, buffers, block({}));
  verify(with_body(kernel, code));
  return check_bounds(code, {}, "intrinsic " + quote(intrinsic.name));
}

}  // namespace

void bind_schedule(nb::module_& m) {
  nb::class_<Intrinsic>(m, "Intrinsic")
      .def("__init__", [](Intrinsic* self, const std::string& name,
                          const Graph& graph) { new (self) Intrinsic(describe(name, graph)); })
      .def_prop_ro("views", [](const Intrinsic& self) { return self.views; })
      .def(
          "set_code",
          [](Intrinsic& self, const Stmt& update, const Stmt& reset) {
            if (reset && !self.description.init) fail("only a reduction has a reset");
            self.update = checked_code(self, update, self.views.size());
            self.reset = checked_code(self, reset, 1);
          },
          "update"_a, "reset"_a.none());

  nb::class_<Schedule>(m, "Schedule")
      .def_prop_ro("name", [](const Schedule& s) { return to_python(s.kernel().name); })
      .def_prop_ro("attributes", [](const Schedule& s) { return s.kernel().attributes; })
      .def_prop_ro("stages",
                   [](const Schedule& s) {
                     nb::list stages;
                     for (const Stage& stage : s.kernel().stages) {
                       nb::list loops;
                       for (const Loop& loop : stage.loops)
                         loops.append(nb::make_tuple(Expr(loop.var), Expr(loop.extent),
                                                     syntax::kMarks[static_cast<int>(loop.mark)], loop.is_borrowed));
                       stages.append(
                           nb::make_tuple(to_python(stage.name), loops, free_buffers(block({stage.init, stage.body}))));
                     }
                     return stages;
                   })
      .def("copy", [](const Schedule& s) { return s; })
      .def("choose",
           [](Schedule& s, const std::string& name, const std::vector<std::string>& options) {
             return s.choices.pick_named(name, options, options.at(0));
           })
      .def("stage_named", &Schedule::stage_named)
      .def("split", &Schedule::split)
      .def("fuse", &Schedule::fuse)
      .def("reorder", &Schedule::reorder)
      .def("parallel", &Schedule::parallel)
      .def("vectorize", &Schedule::vectorize)
      .def("unroll", &Schedule::unroll)
      .def("bind",
           [](Schedule& s, const Expr& loop, const std::string& axis, bool is_atomic) {
             const auto* found = std::ranges::find(syntax::kLoopKinds, axis);
             const auto kind = static_cast<LoopKind>(found - syntax::kLoopKinds);
             if (!is_bound(kind))
               fail("bind({}, {}): an axis is blockIdx or threadIdx, and .x, .y or .z", loop->text, axis);
             s.bind(loop, kind, is_atomic);
           })
      .def("peel", &Schedule::peel)
      .def("decompose_reduction", &Schedule::decompose_reduction)
      .def("inline", &Schedule::inline_stage)
      .def("compute_at", &Schedule::compute_at)
      .def("reverse_compute_at", &Schedule::reverse_compute_at)
      .def("rfactor", &Schedule::rfactor)
      .def("tensorize",
           [](Schedule& s, const Expr& loop, const Intrinsic& intrinsic) {
             s.tensorize(loop, std::make_shared<const Intrinsic>(intrinsic));
           })
      .def(
          "stage",
          [](Schedule& s, size_t user, const std::string& buffer,
             const std::vector<std::tuple<size_t, int64_t, int64_t>>& digits, const std::optional<Expr>& loop) {
            std::vector<Schedule::Digit> layout;
            for (const auto& [axis, divisor, modulus] : digits) layout.push_back({axis, divisor, modulus});
            return s.stage(user, buffer, layout, loop.value_or(Expr()));
          },
          "user"_a, "buffer"_a, "layout"_a, "loop"_a.none())
      .def("report",
           [](const Schedule& s, const std::string& target) {
             const int lanes = find_target(fleet_of(target)[0]).lanes();
             return to_python(report_on_loops("Kernel " + quote(s.kernel().name), s.build(), lanes));
           })
      .def("build", &Schedule::build);

  m.def("partition_loops", partition_loops);
  m.def("peel_loop", peel_loop);
  m.def("simplify", [](const Stmt& s) { return simplify(s); });
}

}  // namespace treadle::python
