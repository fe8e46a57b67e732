#include "onnx/call.h"
#include "ops/creation.h"
#include "ops/movement.h"
#include "support/error.h"

namespace treadle::onnx {
namespace {

using namespace ops;

const GraphProto& graph_of(const Call& c, const char* name, size_t inputs, size_t outputs) {
  const auto& graph = c.attribute(name).graph;
  if (!graph) fail("the attribute \"{}\" must be a graph", name);
  if (graph->outputs.size() != outputs)
    fail("the {} has {} outputs, but the node needs {}", name, graph->outputs.size(), outputs);
  if (graph->inputs.size() < inputs)
    fail("the {} has {} inputs, but the node gives {}", name, graph->inputs.size(), inputs);
  return *graph;
}

Results import_if(const Call& c) {
  const auto arm = [&](const char* name) {
    return [&c, &graph = graph_of(c, name, 0, c.node.outputs.size())](GraphBuilder& inner) {
      return c.import_subgraph(inner, graph, {});
    };
  };
  return c.g.branch(cast(DType::Bool, c.scalar(0)), arm("then_branch"), arm("else_branch"));
}

Results import_loop(const Call& c) {
  Values initial;
  for (size_t i = 2; i < c.inputs.size(); ++i) initial.push_back(c[i]);
  if (c.node.outputs.size() < initial.size())
    fail("it carries {} values, but has {} outputs", initial.size(), c.node.outputs.size());
  const GraphProto& body = graph_of(c, "body", initial.size() + 2, c.node.outputs.size() + 1);
  Expr limit = c.optional(0) ? c.g.to_index(cast(DType::I64, c.scalar(0))) : kMaxSize;
  if (c.optional(1)) limit = c.g.to_index(select(cast(DType::Bool, c.scalar(1)), limit, 0));
  // With a count and no condition, the body's own condition is ignored.
  const bool has_condition = c.optional(1) || !c.optional(0);

  return c.g.repeat(limit, initial, [&](GraphBuilder& inner, const Expr& iteration, const Values& carried) {
    const auto scalar = [&](size_t input, const Expr& value) {
      const auto& declared = body.inputs[input].shape;
      return full(inner, Exprs(declared ? declared->size() : 0, 1), value);
    };
    Values inputs = {scalar(0, iteration), scalar(1, true)};
    inputs.insert(inputs.end(), carried.begin(), carried.end());
    const Values results = c.import_subgraph(inner, body, inputs);
    const auto middle = results.begin() + 1 + std::ssize(carried);
    const Expr proceeds = has_condition ? cast(DType::Bool, inner.element(reshape(inner, results[0], {}), 0)) : true;
    return GraphBuilder::Iteration{{results.begin() + 1, middle}, {middle, results.end()}, proceeds};
  });
}

constexpr Importer kImporters[] = {{"If", import_if}, {"Loop", import_loop}};

}  // namespace

std::span<const Importer> control_flow_importers() { return kImporters; }

}  // namespace treadle::onnx
