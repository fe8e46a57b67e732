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

/// Whether `size` is `part`, or comes from broadcasting that with other sizes.
bool is_made_of(const Expr& size, const Expr& part, const Facts& facts) {
  if (size->op == Op::Select) return is_made_of(size[1], part, facts) || is_made_of(size[2], part, facts);
  return facts.proves_equal(size, part);
}

/// Whether `size` is the count of `tokens`. An exporter may give each input its own name for that, and then only a
/// broadcast's check relates them.
bool counts_tokens(const Graph& graph, const Expr& size, const Expr& tokens) {
  bool is_related = is_made_of(size, tokens, graph.facts);
  for (const Node& node : graph.nodes) {
    if (is_related || !node.as<Require>()) continue;
    visit(node.as<Require>()->check[0], [&](const Expr& e) {
      if (e->op != Op::Eq || as_int(e[0]) || as_int(e[1])) return;
      for (const size_t side : {0, 1})
        is_related |= is_made_of(e[side], tokens, graph.facts) && is_made_of(e[1 - side], size, graph.facts);
    });
  }
  return is_related;
}

/// Whether a tensor starts with a batch and its tokens: those of the mask, or of another input with the mask's tokens.
bool has_row_for_each_token(const Graph& graph, const Value& value, const Value& mask) {
  if (value.rank() < 2) return false;
  const Expr& tokens = mask.shape()[1];
  return std::ranges::any_of(graph.inputs, [&](const Value& input) {
    return input.rank() >= 2 && is_made_of(value.shape()[0], input.shape()[0], graph.facts) &&
           is_made_of(value.shape()[1], input.shape()[1], graph.facts) &&
           counts_tokens(graph, input.shape()[1], tokens) &&
           (input.buffer == mask.buffer || !counts_tokens(graph, input.shape()[0], tokens));
  });
}

/// Makes each call check that an output has the mask's size on an axis, unless that is known.
void require_size_of_mask(Graph& graph, const Output& output, const Value& mask, size_t axis) {
  const Exprs sizes = graph.facts.simplify({mask.shape()[axis], output.value.shape()[axis]});
  if (graph.facts.proves_equal(sizes[0], sizes[1])) return;
  const std::string message = fmt::format("padding: {} has the size {{}} on axis {}, but the output {} has {{}}",
                                          escape_braces(quote(mask.name())), axis, escape_braces(quote(output.name)));
  graph.nodes.insert(graph.nodes.begin(),
                     {"require", {}, {}, Require{checked(eq(sizes[0], sizes[1]), 0, message, sizes)}});
  graph.facts.assume(eq(sizes[0], sizes[1]));
}

}  // namespace

Graph zero_padding(Graph graph, const std::string& name) {
  const auto found = std::ranges::find(graph.inputs, name, &Value::name);
  if (found == graph.inputs.end())
    fail("padding: the model has no input {}; its inputs are {}", quote(name),
         join(graph.inputs, [](const Value& input) { return quote(input.name()); }));
  const Value& mask = *found;
  if (mask.rank() != 2) fail("padding: {} must have the shape (batch, tokens), not {}", quote(name), str(mask.shape()));

  std::vector<Output*> by_token;
  const Editor editor(graph);
  for (Output& output : graph.outputs) {
    const bool is_pinned = as_int(graph.facts.simplify(mask.shape()[1])).value_or(1) != 1;
    if (has_row_for_each_token(graph, output.value, mask) &&
        (!is_pinned || runs_along_tokens(editor, output.value.buffer, 1, mask.shape())))
      by_token.push_back(&output);
  }
  const bool is_one_for_all = graph.facts.proves_equal(mask.shape()[0], 1);
  for (Output* each : by_token) {
    if (!is_one_for_all) require_size_of_mask(graph, *each, mask, 0);
    require_size_of_mask(graph, *each, mask, 1);
    auto& [output, value] = *each;
    const std::vector<Loop> axes = make_loops("i", value.shape());
    const Expr is_token = ne(mask({is_one_for_all ? 0 : axes[0].var, axes[1].var}), number(mask.dtype(), 0));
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
