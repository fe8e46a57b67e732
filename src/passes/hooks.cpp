#include "passes/hooks.h"

#include <algorithm>
#include <set>

#include "graph/replay.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle {
namespace {

/// The integers that some op trusts as indices, and that the graph does not check as it does those of a sparse input.
void find_unchecked_indices(const Graph& graph, std::set<std::string>& names) {
  std::set<Buffer> checked;
  for (const Node& node : graph.nodes) {
    for (const auto& inner : node.definition.bodies()) find_unchecked_indices(*inner, names);
    if (node.has(Trait::ChecksIndices)) checked.insert(node.inputs[0].buffer);
    if (!node.has(Trait::TrustsIndices)) continue;
    const auto note_loads = [&](const Expr& e) {
      for (const Expr& read : loads_in(e)) {
        if (!checked.contains(read->buffer)) names.insert(read->buffer->name);
      }
    };
    for (const Stage& stage : loops_of(node).stages) {
      visit(nest(stage), [&](const Stmt& s) {
        if (s->kind == StmtKind::For || s->kind == StmtKind::Let) note_loads(s->args[0]);
      });
      for (const auto& accesses : {reads_of(nest(stage)), writes_of(nest(stage))}) {
        for (const Access& access : accesses) std::ranges::for_each(access.indices, note_loads);
      }
    }
  }
}

/// If `may_change` is false the hook only looks, and everything goes on reading `x` itself.
Value hook(GraphBuilder& g, const Value& x, Callee callee, bool may_change) {
  callee.library = x.name();
  const Value copy = g.declare(x.name() + ".hooked", x.dtype(), x.shape());
  const std::vector<Loop> axes = make_loops("i", copy.shape());
  const Expr whole = view_argument(copy.buffer, Exprs(x.rank(), 0), copy.shape(), may_change);
  const Stage copying{copy.name(), axes, {}, store(copy.buffer, vars_of(axes), x(vars_of(axes)))};
  const Stmt calling = evaluation(call(std::make_shared<const Callee>(std::move(callee)), DType::I32, {whole}));
  g.add_loops({"hook", {Trait::Hook}}, {copy}, {{copying, {"hook", {}, {}, calling}}, {}});
  return may_change ? copy : x;
}

void find_constants(const Graph& graph, Values& found) {
  const auto note = [&](const Value& value) {
    if (value.constant && std::ranges::count(found, value.buffer, &Value::buffer) == 0) found.push_back(value);
  };
  for (const Node& node : graph.nodes) std::ranges::for_each(node.inputs, note);
  for (const Output& output : graph.outputs) note(output.value);
}

/// The tensors that some op has by value, where a change would not reach it.
void find_inlined(const Graph& graph, const Values& constants, std::set<std::string>& names) {
  for (const Node& node : graph.nodes) {
    for (const Value& output : node.outputs) {
      if (output.elements) names.insert(output.name());
    }
  }
  // A constant that was only renamed, as by ONNX's Identity, shares its flag with the original.
  std::map<const void*, uint64_t> newest;
  for (const Value& constant : constants)
    newest[constant.is_inlined.get()] = std::max(newest[constant.is_inlined.get()], constant.buffer->serial);
  for (const Value& constant : constants) {
    const auto& flag = constant.is_inlined;
    if (flag && (*flag || newest.at(flag.get()) > constant.buffer->serial)) names.insert(constant.name());
  }
}

}  // namespace

std::vector<std::string> closest_names(const std::string& wanted, const std::set<std::string>& names) {
  std::vector<std::string> sorted(names.begin(), names.end());
  std::ranges::stable_sort(sorted, std::greater(), [&](const std::string& name) {
    return (std::ranges::mismatch(wanted, name).in1 - wanted.begin()) +
           (std::mismatch(wanted.rbegin(), wanted.rend(), name.rbegin(), name.rend()).first - wanted.rbegin());
  });
  sorted.resize(std::min<size_t>(sorted.size(), 8));
  return sorted;
}

std::set<std::string> unchangeable_tensors(const Graph& graph) {
  Values constants;
  find_constants(graph, constants);
  std::set<std::string> names;
  find_inlined(graph, constants, names);
  find_unchecked_indices(graph, names);
  return names;
}

Graph with_hooks(const Graph& graph, const std::map<std::string, std::shared_ptr<const Callee>>& hooks) {
  if (hooks.empty()) return graph;
  Values sources = graph.inputs;
  find_constants(graph, sources);
  const std::set<std::string> fixed = unchangeable_tensors(graph);

  GraphBuilder g;
  Replay replay(g);
  std::set<std::string> seen;
  replay.after = [&](GraphBuilder& builder, const Value& value) {
    seen.insert(value.name());
    const auto found = hooks.find(value.name());
    return found == hooks.end() ? value : hook(builder, value, *found->second, !fixed.contains(value.name()));
  };
  for (const Value& input : graph.inputs)
    replay.bind_input(
        input, g.input(input.name(), input.dtype(), graph.pinned(input.shape()), graph.pinned(input.sparse_shape)));
  for (const Value& source : sources) replay.replace(source, replay.after(g, replay.value(source)));
  replay.run(graph.nodes);
  for (const auto& [name, callee] : hooks) {
    if (!seen.contains(name))
      fail(
          "hooks: the model computes no tensor {}; the closest names are {}. Scalar constants, and small tensors that "
          "follow from shapes, are a part of the ops that use them; to hook one, make it an input",
          quote(name), join(closest_names(name, seen), quote));
  }

  std::vector<Output> outputs;
  for (const Output& output : graph.outputs) outputs.push_back({output.name, replay.value(output.value)});
  Graph hooked = g.finish(std::move(outputs));
  hooked.metadata = graph.metadata;
  hooked.defaulted_inputs = graph.defaulted_inputs;
  return hooked;
}

}  // namespace treadle
