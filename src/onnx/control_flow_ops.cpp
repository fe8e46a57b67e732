#include <algorithm>

#include "onnx/call.h"
#include "ops/creation.h"
#include "ops/movement.h"
#include "support/error.h"

namespace treadle::onnx {
namespace {

using namespace ops;

/// What either of two values may be: it knows what both know.
Value either(Containers& all, const Value& a, const Value& b) {
  if (!all.find(a) != !all.find(b))
    fail("a tensor stands in one case where a sequence or an optional does in the other");
  if (!all.find(a)) return a;
  Container result = *all.find(a);
  result.is_optional |= all.find(b)->is_optional;
  result.rank = result.rank < 0 ? all.find(b)->rank : result.rank;
  return all.add(result);
}

Results import_if(const Call& c) {
  Containers& all = c.shared.containers;
  const GraphProto* graphs[] = {&c.graph("then_branch", 0, c.node.outputs.size()),
                                &c.graph("else_branch", 0, c.node.outputs.size())};
  const Expr condition = c.g.facts().simplify(cast(DType::Bool, c.scalar(0)));
  if (const auto known = as_int(condition)) return c.import_subgraph(c.g, *graphs[1 - *known], {});
  Values kinds;
  const auto arm = [&](size_t index) {
    return [&, index](GraphBuilder& inner) {
      const Values results = c.import_subgraph(inner, *graphs[index], {});
      if (kinds.empty()) kinds = results;
      for (size_t i = 0; i < kinds.size(); ++i) kinds[i] = either(all, results[i], kinds[i]);
      return all.flatten(inner, results);
    };
  };
  Values parts = c.g.branch(condition, arm(0), arm(1));
  return all.gather(kinds, parts);
}

void require_tensors(const Call& c, const Values& results) {
  if (std::ranges::any_of(results, [&](const Value& result) { return c.shared.containers.find(result); }))
    fail("it cannot stack or scan a sequence or an optional");
}

Results import_loop(const Call& c) {
  Containers& all = c.shared.containers;
  Values initial;
  for (size_t i = 2; i < c.inputs.size(); ++i) initial.push_back(c[i]);
  if (c.node.outputs.size() < initial.size())
    fail("it carries {} values, but has {} outputs", initial.size(), c.node.outputs.size());
  const GraphProto& body = c.graph("body", initial.size() + 2, c.node.outputs.size() + 1);
  for (size_t i = 0; i < initial.size(); ++i) {
    if (const auto& declared = body.inputs[i + 2].shape; all.find(initial[i]) && declared)
      initial[i] = either(all, initial[i], all.add({.rank = static_cast<int>(declared->size())}));
  }
  Expr limit = c.optional(0) ? c.size(0) : kMaxSize;
  if (c.optional(1)) limit = c.g.to_index(select(cast(DType::Bool, c.scalar(1)), limit, 0));
  // With a count and no condition, the body's own condition is ignored.
  const bool has_condition = c.optional(1) || !c.optional(0);
  Values last;
  Values parts =
      c.g.repeat(limit, all.flatten(c.g, initial), [&](GraphBuilder& inner, const Expr& iteration, Values carried) {
        const auto scalar = [&](size_t input, const Expr& value) {
          const auto& declared = body.inputs[input].shape;
          return full(inner, Exprs(declared ? declared->size() : 0, 1), value);
        };
        Values inputs = {scalar(0, iteration), scalar(1, true)};
        std::ranges::copy(all.gather(initial, carried), std::back_inserter(inputs));
        const Values results = c.import_subgraph(inner, body, inputs);
        const auto middle = results.begin() + 1 + std::ssize(initial);
        last.assign(results.begin() + 1, middle);
        require_tensors(c, {middle, results.end()});
        const Expr proceeds =
            has_condition ? cast(DType::Bool, inner.element(reshape(inner, results[0], {}), 0)) : true;
        return GraphBuilder::Iteration{all.flatten(inner, last), {middle, results.end()}, proceeds};
      });
  Values results = all.gather(last, parts);
  results.insert(results.end(), parts.begin(), parts.end());
  return results;
}

/// `operands` are the states, and then `count` sequences along their first axes.
Values scan(const Call& c, GraphBuilder& g, const Values& operands, int64_t count,
            const std::function<Values(GraphBuilder&, const Values&)>& step) {
  const auto first = operands.end() - count;
  for (auto sequence = first; sequence != operands.end(); ++sequence) {
    require_rank_at_least(*sequence, 1);
    g.require(eq(sequence->shape()[0], first->shape()[0]), "{} cannot scan {} and {} together",
              {c.node.op, first->shape(), sequence->shape()});
  }
  return g.repeat(first->shape()[0], {operands.begin(), first},
                  [&](GraphBuilder& inner, const Expr& at, Values inputs) {
                    for (auto sequence = first; sequence != operands.end(); ++sequence)
                      inputs.push_back(slice_at(inner, *sequence, at));
                    const Values results = step(inner, inputs);
                    require_tensors(c, results);
                    const auto middle = results.begin() + (first - operands.begin());
                    return GraphBuilder::Iteration{{results.begin(), middle}, {middle, results.end()}};
                  });
}

Results import_scan(const Call& c) {
  const bool has_batch = c.opset < 9;
  if (has_batch && c.optional(0)) fail("sequence lengths are not supported; upgrade the model to opset 9");
  Values operands;
  for (size_t i = has_batch ? 1 : 0; i < c.inputs.size(); ++i) operands.push_back(c[i]);
  const int64_t count = c.integer("num_scan_inputs");
  const int64_t states = std::ssize(operands) - std::max<int64_t>(count, 0);
  if (count < 1 || states < 0 || states > std::ssize(c.node.outputs))
    fail("it cannot scan {} of its {} inputs", count, operands.size());
  const GraphProto& body = c.graph("body", operands.size(), c.node.outputs.size());
  const auto option = [&](const char* name, size_t i) { return i < c.integers(name).size() ? c.integers(name)[i] : 0; };
  const auto run = [&](GraphBuilder& g, Values inputs) {
    for (int64_t i = 0; i < count; ++i) {
      Value& x = inputs[states + i] = move_axis(g, inputs[states + i], option("scan_input_axes", i), 0);
      if (option(has_batch ? "directions" : "scan_input_directions", i) != 0) x = flip(g, x, 0);
    }
    Values results = scan(c, g, inputs, count,
                          [&](GraphBuilder& inner, const Values& own) { return c.import_subgraph(inner, body, own); });
    for (size_t i = 0; states + i < results.size(); ++i) {
      Value& y = results[states + i];
      y = move_axis(g, option("scan_output_directions", i) != 0 ? flip(g, y, 0) : y, 0, option("scan_output_axes", i));
    }
    return results;
  };
  return has_batch ? scan(c, c.g, operands, std::ssize(operands), run) : run(c.g, operands);
}

constexpr Importer kImporters[] = {{"If", import_if}, {"Loop", import_loop, true}, {"Scan", import_scan}};

}  // namespace

std::span<const Importer> control_flow_importers() { return kImporters; }

}  // namespace treadle::onnx
