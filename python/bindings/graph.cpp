#include "compiler.h"
#include "graph/replay.h"
#include "ir/printer.h"
#include "ir/syntax.h"
#include "ops/custom.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/table.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle::python {
namespace {

using namespace nb::literals;
using namespace ops;
using Axes = std::vector<std::pair<Expr, Expr>>;

std::vector<Loop> to_loops(const Axes& axes, LoopMark mark) {
  std::vector<Loop> loops;
  for (const auto& [var, extent] : axes) loops.push_back({var, extent, mark});
  return loops;
}

/// A symbol that nothing binds can only come from a mistake in Python, such as a loop variable that has leaked.
void require_closed(const Graph& graph, Exprs bound = {}) {
  for (const Value& input : graph.inputs) bound.insert(bound.end(), input.shape().begin(), input.shape().end());
  for (const Node& node : graph.nodes) {
    std::ranges::copy(bound_symbols(node), std::back_inserter(bound));
    if (const auto* repeat = node.as<Repeat>()) require_closed(*repeat->body, joined(bound, {repeat->iteration}));
    Stmts code;
    if (const auto* require = node.as<Require>()) code.push_back(invoke("", {require->check}));
    if (const auto* bind = node.as<Bind>()) code.push_back(invoke("", {bind->value}));
    for (const Stage& stage : node.as<Compute>() || node.as<Loops>() ? loops_of(node).stages : std::vector<Stage>())
      code.push_back(code_of(stage));
    for (const Expr& var : free_variables(block(code))) {
      if (std::ranges::count(bound, var.get(), &Expr::get) > 0) continue;
      fail("{}{}{} is neither one of its loops nor a dimension of the graph's inputs", node.origin.place,
           node.origin.place.empty() ? "" : ": ", quote(var->text));
    }
  }
}

/// A loop over the first axis of `sequences`, whose body is `fragments`. Its `inputs` stand for the carried values and
/// then a slice of each sequence, and its `outputs` are the next carried values and then those to stack.
/// With `stops_early`, the first carried value is a scalar bool, and the loop ends once the body makes it false.
Values repeat(GraphBuilder& g, const Expr& length, bool reverse, const Values& initial, const Values& sequences,
              const Values& inputs, const std::vector<const Graph*>& fragments, const Values& outputs,
              bool stops_early) {
  for (const Value& sequence : sequences) {
    g.require(sequence.rank() > 0 ? eq(sequence.shape()[0], length) : false,
              "it takes {} steps, but a sequence has the shape {}", {length, sequence.shape()});
  }

  Values results = g.repeat(length, initial, [&](GraphBuilder& inner, const Expr& iteration, const Values& carried) {
    Replay replay(inner);
    replay.captures = true;
    for (size_t i = 0; i < carried.size(); ++i) replay.replace(inputs[i], carried[i]);
    for (size_t i = 0; i < sequences.size(); ++i) {
      replay.replace(inputs[carried.size() + i],
                     slice_at(inner, sequences[i], reverse ? length - 1 - iteration : iteration));
    }
    for (const Graph* fragment : fragments) replay.run(fragment->nodes);
    GraphBuilder::Iteration next;
    for (const Value& output : outputs)
      (next.carried.size() < carried.size() ? next.carried : next.stacked).push_back(replay.value(output));
    if (stops_early) next.proceeds = inner.element(next.carried.at(0), 0);
    return next;
  });
  for (size_t i = initial.size(); reverse && i < results.size(); ++i) results[i] = flip(g, results[i], 0);
  return results;
}

/// Each arm is fragments, and their results.
using Arm = std::pair<std::vector<const Graph*>, Values>;

Values branch(GraphBuilder& g, const Expr& condition, const Arm& then, const Arm& otherwise) {
  const auto build = [](const Arm& arm) {
    return [&arm](GraphBuilder& inner) {
      Replay replay(inner);
      replay.captures = true;
      for (const Graph* fragment : arm.first) replay.run(fragment->nodes);
      Values results;
      for (const Value& output : arm.second) results.push_back(replay.value(output));
      return results;
    };
  };
  return g.branch(condition, build(then), build(otherwise));
}

Argument to_argument(nb::handle object) {
  if (object.is_none()) return {};
  if (nb::isinstance<Value>(object)) return {nb::cast<Value>(object)};
  if (nb::isinstance<Expr>(object)) return {nb::cast<Expr>(object)};
  if (nb::isinstance<nb::str>(object)) return {nb::cast<std::string>(object)};
  if (nb::isinstance<nb::float_>(object)) return {nb::cast<double>(object)};
  if (PyIndex_Check(object.ptr())) return {nb::cast<int64_t>(nb::int_(object))};
  if (!nb::isinstance<nb::list>(object) && !nb::isinstance<nb::tuple>(object))
    return {nb::cast<ReducerPointer>(object)};
  Argument::List items;
  for (const nb::handle item : object) items.push_back(to_argument(item));
  return {std::move(items)};
}

nb::object call_from_python(GraphBuilder& g, std::string_view name, const nb::list& arguments) {
  const Result result = call_op(g, name, to_argument(arguments).get<Argument::List>());
  return std::visit([](const auto& held) { return nb::cast(held, nb::rv_policy::copy); }, result);
}

/// The table, and the ops that take Python's own functions or statements.
void bind_ops(nb::class_<GraphBuilder>& builder) {
  builder.def("call_op", call_from_python)
      .def("elementwise",
           [](GraphBuilder& g, std::string name, const Values& operands,
              const std::function<Expr(const Exprs&)>& function) {
             return elementwise(g, std::move(name), operands, function);
           })
      .def("user_loops", user_loops);
  builder.def(
      "user_compute",
      [](GraphBuilder& g, const Axes& axes, const Axes& reduction, const Exprs& terms, const nb::handle& reducer,
         const std::optional<Expr>& init) {
        std::variant<std::monostate, Op, ReducerPointer> how;
        if (nb::isinstance<nb::str>(reducer)) {
          how = syntax::op_named(nb::cast<std::string_view>(reducer));
        } else if (!reducer.is_none()) {
          how = nb::cast<ReducerPointer>(reducer);
        }
        return user_compute(g, to_loops(axes, LoopMark::Independent), to_loops(reduction, LoopMark::Reduction), terms,
                            how, init.value_or(Expr()));
      },
      "axes"_a, "reduction"_a, "terms"_a, "reducer"_a.none(), "init"_a.none());
}

}  // namespace

void bind_graph(nb::module_& m) {
  const nb::class_<Handle<ReducerPointer>> opaque_reducer(m, "Reducer");
  m.def("reducer", [](Exprs left, Exprs right, Exprs combined, Exprs identity) {
    return std::make_shared<const Reducer>(
        Reducer{std::move(left), std::move(right), std::move(combined), std::move(identity)});
  });

  nb::class_<Value>(m, "Value")
      .def(nb::init<>())
      .def("__init__", [](Value* value, const Buffer& buffer) { new (value) Value{buffer}; })
      .def("__bool__", &Value::operator bool)
      .def_rw("sparse_shape", &Value::sparse_shape)
      .def_prop_ro("buffer", [](const Value& value) { return value.buffer; });

  nb::class_<GraphBuilder> builder(m, "Builder");
  builder
      .def("__init__",
           [](GraphBuilder* g, const std::string& op, const std::string& name) {
             new (g) GraphBuilder();
             g->origin = {name, name == op ? op : op + " " + quote(name), op, variable("")->newest};
           })
      .def("remember", &GraphBuilder::remember)
      .def("named", &GraphBuilder::named)
      .def("tag", &GraphBuilder::tag)
      .def("to_index", &GraphBuilder::to_index)
      .def("constant",
           [](GraphBuilder& g, nb::handle array, std::string name) {
             return g.constant(copy_to_tensor(borrow(array, false).view), std::move(name));
           })
      .def("element", &GraphBuilder::element)
      .def("require", [](GraphBuilder& g, const Expr& condition,
                         std::string_view message) { g.require(condition, escape_braces(message)); })
      .def("branch", branch)
      .def("repeat", repeat)
      .def("finish_fragment", &GraphBuilder::finish_fragment)
      .def("finish",
           [](GraphBuilder& g, const std::vector<std::pair<std::string, Value>>& named, const Attributes& metadata) {
             std::vector<Output> outputs;
             for (const auto& [name, value] : named) outputs.push_back({name, value});
             Graph graph = g.finish(std::move(outputs));
             graph.metadata = metadata;
             require_closed(graph);
             return graph;
           });
  bind_ops(builder);

  nb::class_<SourceOp>(m, "SourceOp")
      .def_prop_ro("op", [](const SourceOp& op) { return to_python(op.origin.op); })
      .def_prop_ro("name", [](const SourceOp& op) { return to_python(op.origin.name); })
      .def_ro("attributes", &SourceOp::attributes)
      .def_prop_ro(
          "inputs", [](const SourceOp& op) { return op.inputs; }, nb::rv_policy::copy)
      .def_prop_ro("outputs", [](const SourceOp& op) { return op.outputs; }, nb::rv_policy::copy);
  m.def("source_ops", source_ops);

  nb::class_<Replay>(m, "Replay")
      .def(nb::init<GraphBuilder&>(), nb::keep_alive<1, 2>())
      .def("rename", [](Replay& replay, const Value& old, const std::string& name) { replay.names[old.buffer] = name; })
      .def("move_to", &Replay::move_to, nb::keep_alive<1, 2>())
      .def("add_input", &Replay::add_input)
      .def("bind_input", &Replay::bind_input)
      .def("replace", &Replay::replace)
      .def("value", &Replay::value)
      .def("run", [](Replay& replay, const Graph& graph) { replay.run(graph.nodes); })
      .def("run_op", [](Replay& replay, const Graph& graph, const SourceOp& op) {
        replay.run(std::span(graph.nodes).subspan(op.first, op.end - op.first));
      });
}

}  // namespace treadle::python
