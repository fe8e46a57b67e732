#include <algorithm>

#include "ir/visit.h"
#include "ops/elementwise.h"
#include "transform/passes.h"
#include "transform/uses.h"

namespace treadle {
namespace {

/// The node of this op that makes the only input of `node`, maybe by way of a conversion.
const Node* source_of(const Node* node, std::string_view op, const Uses& uses) {
  if (!node || node->inputs.size() != 1 || !node->as<Compute>()) return nullptr;
  const Node* source = uses.producer(node->inputs[0]);
  if (source && source->op == "astype" && op == "sum" && is_half(source->outputs[0].dtype()))
    return source_of(source, op, uses);
  return source && source->op == op && source->as<Compute>() && source->inputs.size() == 1 ? source : nullptr;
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
      select(eq(ones(i), 1.0) & (rest(i) < 1.0), ops::log1p(rest(i)), apply(Op::Log, {ones(i) + rest(i)}));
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
    const Node* sum = node.op == "log" ? source_of(&node, "sum", uses) : nullptr;
    const Node* exp = source_of(sum, "exp", uses);
    const auto is_plain = [](const Expr& term) { return (term->op == Op::Cast ? term[0] : term)->op == Op::Load; };
    if (exp && is_plain(sum->as<Compute>()->value) && exp->inputs[0].dtype() == node.outputs[0].dtype() &&
        same(exp->inputs[0].shape(), exp->outputs[0].shape())) {
      std::ranges::move(refined(node, *sum, *exp), std::back_inserter(nodes));
    } else {
      rewrite_subgraphs(nodes.emplace_back(node), refine_log_sums);
    }
  }
  graph.nodes = std::move(nodes);
  remove_dead_nodes(graph);
  return graph;
}

}  // namespace treadle
