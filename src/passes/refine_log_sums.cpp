#include <algorithm>

#include "graph/uses.h"
#include "ir/visit.h"
#include "ops/scalar.h"
#include "passes/passes.h"

namespace treadle {
namespace {

/// `e` without the conversions between floats around it.
Expr unconverted(const Expr& e) { return e->op == Op::Cast && is_float(e[0]->dtype) ? unconverted(e[0]) : e; }

/// Whether `read` is the element of the node's only input at the node's own indices.
bool is_own_element(const Expr& read, const Node& node) {
  if (read->op != Op::Load || node.inputs.size() != 1 || !same(node.inputs[0].shape(), node.outputs[0].shape()))
    return false;
  const std::vector<Loop>& axes = node.as<Compute>()->axes;
  return std::ranges::equal(read->args, axes, [](const Expr& index, const Loop& axis) {
    return index.is(axis.var) || (is_int(axis.extent, 1) && is_int(index, 0));
  });
}

bool may_replace(const Node* node) { return node && !node->has(Trait::AsWritten) && !node->has(Trait::UserDefined); }

/// Whether a node applies this function to each element.
bool applies(const Node* node, Op function) {
  if (!may_replace(node) || !node->has(Trait::Elementwise)) return false;
  const Expr value = unconverted(node->as<Compute>()->value);
  return value->op == function && is_own_element(unconverted(value[0]), *node);
}

/// The sum of elements that is the input of `log`, maybe rounded to 16 bits on the way.
const Node* sum_before(const Node& log, const Uses& uses) {
  const Node* source = uses.producer(log.inputs[0]);
  if (may_replace(source) && source->has(Trait::Elementwise) && is_half(source->outputs[0].dtype()) &&
      is_own_element(unconverted(source->as<Compute>()->value), *source))
    source = uses.producer(source->inputs[0]);
  const bool is_sum = may_replace(source) && folds_by(*source, Op::Add) && source->inputs.size() == 1;
  return is_sum && unconverted(source->as<Compute>()->value)->op == Op::Load ? source : nullptr;
}

std::vector<Node> refined(const Node& log, const Node& sum, const Node& exp) {
  const Compute& adding = *sum.as<Compute>();
  const Value& x = exp.inputs[0];
  const Expr power = cast(adding.value->dtype, x(loads_in(adding.value)[0]->args));
  std::vector<Node> nodes;
  const auto total = [&](const Expr& term) {
    Compute compute = adding;
    compute.value = term;
    const Value result{make_buffer("sum", term->dtype, sum.outputs[0].shape())};
    nodes.push_back({"sum", {x}, {result}, compute, sum.origin, sum.attributes});
    return result;
  };
  const Value ones = total(cast(power->dtype, eq(power, 0.0)));
  const Value rest = total(select(eq(power, 0.0), 0.0, apply(Op::Exp, {power})));
  const std::vector<Loop> axes = make_loops("i", rest.shape());
  const Exprs i = vars_of(axes);
  const Expr value =
      select(eq(ones(i), 1.0) & (rest(i) < 1.0), ops::scalar::log1p(rest(i)), apply(Op::Log, {ones(i) + rest(i)}));
  nodes.push_back({"log",
                   {ones, rest},
                   log.outputs,
                   Compute{.axes = axes, .value = cast(log.outputs[0].dtype(), value)},
                   log.origin,
                   log.attributes});
  return nodes;
}

}  // namespace

Graph refine_log_sums(Graph graph) {
  const Uses uses(graph);
  std::vector<Node> nodes;
  for (const Node& node : graph.nodes) {
    const Node* sum = applies(&node, Op::Log) ? sum_before(node, uses) : nullptr;
    const Node* exp = sum ? uses.producer(sum->inputs[0]) : nullptr;
    if (applies(exp, Op::Exp) && exp->inputs[0].dtype() == node.outputs[0].dtype()) {
      std::ranges::move(refined(node, *sum, *exp), std::back_inserter(nodes));
    } else {
      nodes.emplace_back(node).definition.rewrite_bodies(refine_log_sums);
    }
  }
  graph.nodes = std::move(nodes);
  remove_dead_nodes(graph);
  return graph;
}

}  // namespace treadle
