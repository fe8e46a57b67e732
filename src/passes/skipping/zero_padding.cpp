#include <algorithm>
#include <set>

#include "ir/printer.h"
#include "passes/skipping/editor.h"
#include "passes/skipping/skipping.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle {
namespace {

/// Whether an axis runs along the tokens of an input. Sizes alone cannot tell: a width may equal a pinned length.
bool runs_along_tokens(const Editor& editor, const Buffer& start, size_t start_axis, const Exprs& tokens) {
  std::vector<std::pair<Buffer, size_t>> open = {{start, start_axis}};
  std::set<std::pair<Buffer, size_t>> seen;
  while (!open.empty()) {
    const auto [buffer, axis] = open.back();
    open.pop_back();
    if (!seen.emplace(buffer, axis).second || editor.constant(buffer)) continue;
    const Node* node = editor.producer(buffer);
    if (!node && axis == 1 && editor.facts().proves_equal(buffer->shape[1], tokens[1])) return true;
    if (!node) continue;
    if (!node->as<Compute>()) {
      // Loops do not show where their axes come from.
      if (editor.facts().proves_equal(buffer->shape[axis], tokens[1])) return true;
      continue;
    }
    const Compute& compute = *node->as<Compute>();
    const Exprs reads = loads_in(compute);
    for (const Expr& read : reads) {
      for (size_t i = 0; i < read->args.size(); ++i) {
        if (!read[i]->has_load && uses(editor.facts().inside(compute.axes).simplify(read[i]), compute.axes[axis].var))
          open.emplace_back(read->buffer, i);
      }
    }
  }
  return false;
}

}  // namespace

Graph zero_padding(Graph graph, const std::string& name) {
  const auto found = std::ranges::find(graph.inputs, name, &Value::name);
  if (found == graph.inputs.end())
    fail("padding: the model has no input {}; its inputs are {}", quote(name),
         join(graph.inputs, [](const Value& input) { return quote(input.name()); }));
  const Value& mask = *found;
  if (mask.rank() != 2) fail("padding: {} must have the shape (batch, tokens), not {}", quote(name), str(mask.shape()));

  const Editor editor(graph);
  for (auto& [output, value] : graph.outputs) {
    if (value.rank() < 2 || !graph.facts.proves_equal({value.shape()[0], value.shape()[1]}, mask.shape()) ||
        (as_int(graph.facts.simplify(mask.shape()[1])).value_or(1) != 1 &&
         !runs_along_tokens(editor, value.buffer, 1, mask.shape())))
      continue;
    const std::vector<Loop> axes = make_loops("i", value.shape());
    const Expr is_token = ne(mask({axes[0].var, axes[1].var}), number(mask.dtype(), 0));
    const Value zeroed{make_buffer(output + ".masked", value.dtype(), value.shape())};
    graph.nodes.push_back(
        {"zero_padding",
         {mask, value},
         {zeroed},
         Compute{.axes = axes, .value = select(is_token, value(vars_of(axes)), number(value.dtype(), 0))},
         {output}});
    value = zeroed;
  }
  return graph;
}

}  // namespace treadle
