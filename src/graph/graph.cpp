#include "graph/graph.h"

#include <algorithm>
#include <unordered_set>

#include "ir/printer.h"
#include "ir/sharing.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle {

Stage stage_of(const Compute& compute, const Buffer& output) {
  const Exprs at = vars_of(compute.axes);
  Stage stage{.name = output->name, .loops = compute.axes, .routine = compute.routine};
  if (compute.reduction.empty()) {
    stage.body = name_shared_parts(store(output, at, compute.value));
    return stage;
  }
  stage.loops.insert(stage.loops.end(), compute.reduction.begin(), compute.reduction.end());
  stage.reducer = compute.custom ? compute.custom : Reducer::of(compute.reducer, output->dtype);
  stage.init = store(output, at, compute.init ? compute.init : stage.reducer->identity[0]);
  stage.body = name_shared_parts(stage.reducer->update({output}, at, {compute.value}));
  return stage;
}

Stmt code_of(const Compute& compute) {
  Exprs parts = {compute.value};
  if (compute.init) parts.push_back(compute.init);
  if (compute.custom) parts.push_back(compute.custom->combined[0]);
  return block({nest(compute.reduction, invoke("", parts)), code_of(compute.routine)});
}

Exprs loads_in(const Compute& compute) {
  Exprs loads;
  visit_exprs(code_of(compute), [&](const Expr& e) {
    if (e->op == Op::Load) loads.push_back(e);
  });
  return loads;
}

Compute rewrite_exprs(Compute compute, const ExprRewriter& rewriter) {
  for (std::vector<Loop>* loops : {&compute.axes, &compute.reduction}) {
    for (Loop& loop : *loops) loop.extent = rewrite(loop.extent, rewriter);
  }
  compute.value = rewrite(compute.value, rewriter);
  if (compute.init) compute.init = rewrite(compute.init, rewriter);
  const Stage rest = rewrite_exprs(Stage{.reducer = compute.custom, .routine = compute.routine}, rewriter);
  compute.custom = rest.reducer;
  compute.routine = rest.routine;
  return compute;
}

Loops loops_of(const Node& node) {
  if (const auto* compute = node.as<Compute>()) return {{stage_of(*compute, node.outputs[0].buffer)}, {}};
  return std::get<Loops>(node.definition);
}

int joined_axis(const Node& concatenation) {
  // Its first choice is between two ranges of that axis. A part that comes twice is one input, so it has no one place.
  const Compute& compute = *concatenation.as<Compute>();
  if (compute.value->op != Op::If || loads_in(compute.value).size() != concatenation.inputs.size()) return -1;
  const auto axis =
      std::ranges::find_if(compute.axes, [&](const Loop& loop) { return uses(compute.value[0], loop.var); });
  return axis == compute.axes.end() ? -1 : static_cast<int>(axis - compute.axes.begin());
}

Exprs bound_symbols(const Node& node) {
  if (const auto* bind = node.as<Bind>()) return {bind->symbol};
  if (const auto* branch = node.as<Branch>()) return branch->symbols;
  if (const auto* repeat = node.as<Repeat>()) return repeat->symbols;
  return {};
}

bool has_effects(const Node& node) {
  for (const auto& graph : node.definition.bodies()) {
    if (std::ranges::any_of(graph->nodes, [](const Node& inner) { return has_effects(inner); })) return true;
  }
  const auto* loops = node.as<Loops>();
  return loops && std::ranges::any_of(loops->stages, [](const Stage& stage) { return has_effects(code_of(stage)); });
}

void remove_dead_nodes(Graph& graph) {
  std::unordered_set<Buffer> live;
  for (const Output& output : graph.outputs) live.insert(output.value.buffer);
  std::vector<Node> kept;
  for (size_t i = graph.nodes.size(); i-- > 0;) {
    Node& node = graph.nodes[i];
    const auto is_live = [&](const Value& value) { return live.contains(value.buffer); };
    if (!node.as<Require>() && bound_symbols(node).empty() && !has_effects(node) &&
        std::ranges::none_of(node.outputs, is_live))
      continue;
    for (const Value& input : node.inputs) live.insert(input.buffer);
    kept.push_back(std::move(node));
  }
  std::ranges::reverse(kept);
  graph.nodes = std::move(kept);
}

Substitution resolve(const Pins& pins, const Values& inputs) {
  Exprs dimensions;
  for (const Value& input : inputs) dimensions.insert(dimensions.end(), input.shape().begin(), input.shape().end());
  const Exprs symbols = free_variables(dimensions);

  Substitution sizes;
  for (const auto& [name, size] : pins.dims) {
    const auto symbol = std::ranges::find(symbols, name, [](const Expr& s) { return s->text; });
    if (symbol == symbols.end()) {
      fail("the model has no dimension named {}; its symbolic dimensions are {}", quote(name),
           symbols.empty() ? "none" : join(symbols, [](const Expr& s) { return quote(s->text); }));
    }
    if (size < 0 || size > kMaxSize) fail("dimension {} cannot have the size {}", quote(name), size);
    sizes.set(*symbol, size);
  }
  for (const auto& [name, shape] : pins.shapes) {
    const auto input = std::ranges::find(inputs, name, &Value::name);
    if (input == inputs.end()) {
      fail("the model has no input {}; its inputs are {}", quote(name),
           join(inputs, [](const Value& v) { return quote(v.name()); }));
    }
    at_place("input " + quote(name), [&] { element_count(shape); });
    const Exprs before = sizes(input->shape());
    for (size_t axis = 0; axis < std::min(shape.size(), before.size()); ++axis) {
      if (before[axis]->op == Op::Var) sizes.set(before[axis], shape[axis]);
    }
    if (as_ints(sizes(input->shape())) != shape)
      fail("input {}: the shape {} does not fit {}", quote(name), str(shape), str(before));
  }
  return sizes;
}

Graph pin(Graph graph, const Pins& pins) {
  graph.pinned = resolve(pins, graph.inputs);
  for (const Value& input : graph.inputs) {
    for (const Expr& size : input.shape()) graph.facts.assume(eq(size, graph.pinned(size)));
  }
  return graph;
}

}  // namespace treadle
