#include "transform/hooks.h"

#include <algorithm>
#include <set>

#include "graph/replay.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle {
namespace {

Value hook(GraphBuilder& g, const Value& x, const std::shared_ptr<const Callee>& callee) {
  const Value copy = g.declare(x.name() + ".hooked", x.dtype(), x.shape());
  const std::vector<Loop> axes = make_loops("i", copy.shape());
  const Expr whole = view_argument(copy.buffer, Exprs(x.rank(), 0), copy.shape(), true);
  const Stage copying{copy.name(), axes, {}, store(copy.buffer, vars_of(axes), x(vars_of(axes)))};
  g.add_loops("hook", {copy}, {{copying, {"hook", {}, {}, evaluation(call(callee, DType::I32, {whole}))}}, {}});
  return copy;
}

/// The names that are closest to `wanted` by their common beginning and end.
std::vector<std::string> closest(const std::string& wanted, const std::set<std::string>& names) {
  std::vector<std::string> sorted(names.begin(), names.end());
  std::ranges::stable_sort(sorted, std::greater(), [&](const std::string& name) {
    return (std::ranges::mismatch(wanted, name).in1 - wanted.begin()) +
           (std::mismatch(wanted.rbegin(), wanted.rend(), name.rbegin(), name.rend()).first - wanted.rbegin());
  });
  sorted.resize(std::min<size_t>(sorted.size(), 8));
  return sorted;
}

void find_constants(const Graph& graph, Values& found) {
  const auto note = [&](const Value& value) {
    if (value.constant && std::ranges::count(found, value.buffer, &Value::buffer) == 0) found.push_back(value);
  };
  for (const Node& node : graph.nodes) std::ranges::for_each(node.inputs, note);
  for (const Output& output : graph.outputs) note(output.value);
}

}  // namespace

Graph with_hooks(const Graph& graph, const std::map<std::string, std::shared_ptr<const Callee>>& hooks) {
  if (hooks.empty()) return graph;
  GraphBuilder g;
  Replay replay(g);
  std::set<std::string> seen;
  replay.after = [&](GraphBuilder& builder, const Value& value) {
    seen.insert(value.name());
    return hooks.contains(value.name()) ? hook(builder, value, hooks.at(value.name())) : value;
  };
  Values sources = graph.inputs;
  for (const Value& input : graph.inputs)
    replay.bind_input(
        input, g.input(input.name(), input.dtype(), graph.pinned(input.shape()), graph.pinned(input.sparse_shape)));
  find_constants(graph, sources);
  for (const Value& source : sources) replay.replace(source, replay.after(g, replay.value(source)));
  replay.run(graph.nodes);
  for (const auto& [name, callee] : hooks) {
    if (!seen.contains(name))
      fail("hooks: the model computes no tensor {}; the closest names are {}", quote(name),
           join(closest(name, seen), quote));
  }

  std::vector<Output> outputs;
  for (const Output& output : graph.outputs) outputs.push_back({output.name, replay.value(output.value)});
  Graph hooked = g.finish(std::move(outputs));
  hooked.metadata = graph.metadata;
  hooked.defaulted_inputs = graph.defaulted_inputs;
  return hooked;
}

}  // namespace treadle
