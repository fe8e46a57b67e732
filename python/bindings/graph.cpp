#include "compiler.h"
#include "graph/replay.h"
#include "ir/printer.h"
#include "ops/compaction.h"
#include "ops/creation.h"
#include "ops/custom.h"
#include "ops/elementwise.h"
#include "ops/gather.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "ops/nms.h"
#include "ops/normalization.h"
#include "ops/reduction.h"
#include "ops/roi.h"
#include "ops/scan.h"
#include "ops/sort.h"
#include "ops/sparse.h"
#include "ops/window.h"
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
Values repeat(GraphBuilder& g, const Expr& length, bool reverse, const Values& initial, const Values& sequences,
              const Values& inputs, const std::vector<const Graph*>& fragments, const Values& outputs) {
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

void bind_ops(nb::class_<GraphBuilder>& builder) {
  nb::class_<Window>(builder, "Window")
      .def("__init__", [](Window* w, Ints size, Ints strides, Ints dilations, Ints pads, bool ceil_mode) {
        new (w) Window{std::move(size), std::move(strides),        std::move(dilations),
                       std::move(pads), Window::Padding::Explicit, ceil_mode};
      });
  nb::class_<RoiBins>(builder, "RoiBins").def(nb::init<int64_t, int64_t, double, bool>());
  nb::class_<RoiSampling>(builder, "RoiSampling").def(nb::init<int64_t, bool, bool>());

  builder.def("elementwise", elementwise).def("full", full).def("arange", arange);
  builder.def("reshape", reshape)
      .def("squeeze", squeeze, "x"_a, "axes"_a.none())
      .def("expand_dims", expand_dims)
      .def("transpose", transpose);
  builder.def("expand", expand)
      .def("tile", tile)
      .def("split", split)
      .def("concatenate", concatenate)
      .def("triangle", triangle);
  builder.def("take_at", take_at).def("gather_elements", gather_elements).def("gather_nd", gather_nd);
  builder.def("nonzero", nonzero).def("mask_indices", mask_indices).def("masked_select", masked_select);
  builder.def("compress", compress)
      .def("repeat_slices", repeat_slices)
      .def("topk", topk)
      .def("unique", unique)
      .def("nms", nms);
  builder.def("cumsum", cumsum).def("cumprod", cumprod).def("associative_scan", associative_scan);
  nb::class_<Sparse>(builder, "Sparse").def(nb::init<Value, Value, Value, Exprs>());
  builder.def("check_sparse", check_sparse).def("transpose_sparse", transpose_sparse).def("to_dense", to_dense);
  builder.def("sparse_matmul", sparse_matmul).def("sparse_conv", sparse_conv);
  // An empty name means no reducer.
  const auto reducer = [](std::string_view op) { return op.empty() ? std::nullopt : std::optional(op_named(op)); };
  builder.def("scatter_elements",
              [=](GraphBuilder& g, const Value& x, const Value& indices, const Value& updates, int64_t axis,
                  std::string_view op) { return scatter_elements(g, x, indices, updates, axis, reducer(op)); });
  builder.def("scatter_nd", [=](GraphBuilder& g, const Value& x, const Value& indices, const Value& updates,
                                std::string_view op) { return scatter_nd(g, x, indices, updates, reducer(op)); });
  builder
      .def("mean", mean)

      .def("sum_pool", sum_pool)
      .def("max_pool", max_pool)
      .def("max_pool_positions", max_pool_positions)
      .def("average_pool", average_pool);
  builder.def("softmax", softmax)
      .def("log_softmax", log_softmax)
      .def("standardize", standardize)
      .def("layer_norm", layer_norm)
      .def("batch_norm", batch_norm);
  builder.def("gelu", gelu).def("roi_pool", roi_pool).def("roi_align", roi_align).def("user_loops", user_loops);
  builder.def("slice",
              [](GraphBuilder& g, const Value& x, int64_t axis, const Expr& start, const Expr& end, const Expr& step) {
                return slice(g, x, {{axis, g.to_index(start), g.to_index(end), g.to_index(step)}});
              });
  // An empty dtype means none.
  builder.def("matmul", [](GraphBuilder& g, const Value& a, const Value& b, std::string_view sum_dtype) {
    return matmul(g, a, b, parse_dtype(sum_dtype));
  });
  builder.def("conv", [](GraphBuilder& g, const Value& x, const Value& weight, const Value& bias, const Window& window,
                         int64_t groups, std::string_view sum_dtype) {
    return conv(g, x, weight, bias, window, groups, parse_dtype(sum_dtype));
  });
  builder.def("pad", [](GraphBuilder& g, const Value& x, const Exprs& before, const Exprs& after, const Expr& fill,
                        int mode) { return pad(g, x, before, after, fill, static_cast<PadMode>(mode)); });
  builder.def("reduce", [](GraphBuilder& g, std::string_view op, const Value& x, const Ints& axes, bool keep) {
    return reduce(g, op_named(op), x, axes, keep);
  });
  builder.def("arg_extremum", [](GraphBuilder& g, std::string_view op, const Value& x, int64_t axis, bool keep) {
    return arg_extremum(g, op_named(op), x, axis, keep, false);
  });
  builder.def(
      "user_compute",
      [](GraphBuilder& g, const Axes& axes, const Axes& reduction, const Exprs& terms, const nb::handle& reducer,
         const std::optional<Expr>& init) {
        std::variant<std::monostate, Op, ReducerPointer> how;
        if (nb::isinstance<nb::str>(reducer)) {
          how = op_named(nb::cast<std::string_view>(reducer));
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
      .def("from_sizes", vector_of)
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
