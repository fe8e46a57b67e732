#include <algorithm>

#include "onnx/call.h"
#include "onnx/nodes.h"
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

void require_tensors(const Call& c, const Values& results) {
  if (std::ranges::any_of(results, [&](const Value& result) { return c.shared.containers.find(result); }))
    fail("it cannot stack or scan a sequence or an optional");
}

/// The sequence that both arms of an If only append to, to make one of its outputs; or null.
const Container* extended_by_both(const Call& c, const std::array<const GraphProto*, 2>& arms, size_t output) {
  const auto first = find_appended(*arms[0], output);
  const auto second = first ? find_appended(*arms[1], output) : std::nullopt;
  if (!second || first->sequence != second->sequence || first->items.size() + second->items.size() == 0) return nullptr;
  const Container* found = c.shared.containers.find(c.import_subgraph(c.g, {.outputs = {{first->sequence}}}, {})[0]);
  return found && !found->is_optional ? found : nullptr;
}

/// The results of an arm. For each of `extended` that is not null, that is a sequence of only the items it appends.
Values import_arm(const Call& c, GraphBuilder& g, GraphProto arm, const std::vector<const Container*>& extended) {
  std::vector<size_t> ends = {extended.size()};
  for (size_t i = 0; i < extended.size(); ++i) {
    const auto appended = extended[i] ? find_appended(arm, i) : std::nullopt;
    for (const std::string& item : appended.value_or(Appended()).items) arm.outputs.push_back({item});
    ends.push_back(arm.outputs.size());
  }
  Values results = c.import_subgraph(g, arm, {});
  for (size_t i = 0; i < extended.size(); ++i) {
    const auto items = std::span(results).first(ends[i + 1]).subspan(ends[i]);
    if (extended[i])
      results[i] = c.shared.containers.add(Container::of({items.begin(), items.end()}, extended[i]->dtype));
  }
  results.resize(extended.size());
  return results;
}

Results import_if(const Call& c) {
  Containers& all = c.shared.containers;
  const size_t count = c.node.outputs.size();
  const std::array graphs = {&c.graph("then_branch", 0, count), &c.graph("else_branch", 0, count)};
  const Expr condition = c.g.facts().simplify(cast(DType::Bool, c.scalar(0)));
  if (const auto known = as_int(condition)) return c.import_subgraph(c.g, *graphs[1 - *known], {});
  // An arm copies its results. So what it appends to a sequence is appended after the If, where a loop does it in
  // place.
  std::vector<const Container*> extended(count);
  for (size_t i = 0; i < count; ++i) extended[i] = extended_by_both(c, graphs, i);
  Values kinds;
  const auto arm = [&](size_t index) {
    return [&, index](GraphBuilder& inner) {
      const Values results = import_arm(c, inner, *graphs[index], extended);
      if (kinds.empty()) kinds = results;
      for (size_t i = 0; i < kinds.size(); ++i) kinds[i] = either(all, results[i], kinds[i]);
      return all.flatten(inner, results);
    };
  };
  Values parts = c.g.branch(condition, arm(0), arm(1));
  Values results = all.gather(kinds, parts);
  for (size_t i = 0; i < count; ++i) {
    if (extended[i]) results[i] = all.add(extended[i]->extended(c.g, *all.find(results[i])));
  }
  return results;
}

/// One of the values that a Loop carries.
struct Carried {
  Containers& all;
  Value initial;
  /// A sequence that the body only erases from keeps its data. It is carried as its layout and the rows in use, so that
  /// erasing at either end copies nothing.
  bool only_shrinks = false;

  /// Whether `value`, which the body gives, can be carried in this form.
  bool admits(const Value& value) const {
    const Container* next = all.find(value);
    return !only_shrinks || (next && !next->is_optional && next->data.buffer == all.find(initial)->data.buffer);
  }

  Values parts(GraphBuilder& g, const Value& value) const {
    if (!only_shrinks) return all.flatten(g, {value});
    const Container& sequence = *all.find(value);
    return {sequence.layout, vector_of(g, {sequence.first, sequence.length()})};
  }

  /// The reverse, for a value of the kind of `model`. It takes them from the front of `parts`.
  Value gather(GraphBuilder& g, const Value& model, Values& parts) const {
    if (!only_shrinks) return all.gather({model}, parts)[0];
    Container sequence = *all.find(initial);
    sequence.layout = parts[0];
    sequence.first = g.bind_size("size", parts[1]({0}), parts[0].shape()[0]);
    sequence.count = g.bind_size("size", parts[1]({1}), parts[0].shape()[0] - sequence.first);
    parts.erase(parts.begin(), parts.begin() + 2);
    return all.add(std::move(sequence));
  }
};

/// Thrown from a loop's body, if that turns out to do more to a sequence than erase from it.
struct CarriesTooLittle : std::exception {};

Values build_loop(const Call& c, const GraphProto& body, const Expr& limit, std::vector<Carried>& carried) {
  const auto flatten = [&](GraphBuilder& g, const Values& values) {
    Values parts;
    for (size_t i = 0; i < carried.size(); ++i)
      std::ranges::copy(carried[i].parts(g, values[i]), std::back_inserter(parts));
    return parts;
  };
  Values initial;
  for (const Carried& value : carried) initial.push_back(value.initial);
  Values last;
  Values parts = c.g.repeat(limit, flatten(c.g, initial), [&](GraphBuilder& inner, const Expr& iteration, Values own) {
    const auto scalar = [&](size_t input, const Expr& value) {
      const auto& declared = body.inputs[input].shape;
      return full(inner, Exprs(declared ? declared->size() : 0, 1), value);
    };
    Values inputs = {scalar(0, iteration), scalar(1, true)};
    for (const Carried& value : carried) inputs.push_back(value.gather(inner, value.initial, own));
    const Values results = c.import_subgraph(inner, body, inputs);
    const auto middle = results.begin() + 1 + std::ssize(carried);
    last.assign(results.begin() + 1, middle);
    bool carries_enough = true;
    for (size_t i = 0; i < carried.size(); ++i) {
      if (!carried[i].admits(last[i])) carries_enough = carried[i].only_shrinks = false;
    }
    if (!carries_enough) throw CarriesTooLittle();
    require_tensors(c, {results[0]});
    require_tensors(c, {middle, results.end()});
    // The body's condition counts even if the node has none of its own: that is how a `for` with a `break` is written.
    const Expr proceeds = cast(DType::Bool, inner.element(reshape(inner, results[0], {}), 0));
    return GraphBuilder::Iteration{flatten(inner, last), {middle, results.end()}, proceeds};
  });
  Values results;
  for (size_t i = 0; i < carried.size(); ++i) results.push_back(carried[i].gather(c.g, last[i], parts));
  results.insert(results.end(), parts.begin(), parts.end());
  return results;
}

Results import_loop(const Call& c) {
  Containers& all = c.shared.containers;
  const size_t count = std::max<size_t>(c.inputs.size(), 2) - 2;
  if (c.node.outputs.size() < count) fail("it carries {} values, but has {} outputs", count, c.node.outputs.size());
  const GraphProto& body = c.graph("body", count + 2, c.node.outputs.size() + 1);
  std::vector<Carried> carried;
  for (size_t input = 2; input < count + 2; ++input) {
    Value initial = c[input];
    if (const auto& declared = body.inputs[input].shape; all.find(initial) && declared)
      initial = either(all, initial, all.add({.rank = static_cast<int>(declared->size())}));
    const Container* sequence = all.find(initial);
    const bool may_shrink = sequence && !sequence->is_optional && !is_int(sequence->length(), 0);
    carried.push_back({all, may_shrink ? all.add(sequence->compacted(c.g)) : initial, may_shrink});
  }
  Expr limit = c.optional(0) ? c.size(0) : kMaxSize;
  if (c.optional(1)) limit = c.g.to_index(select(cast(DType::Bool, c.scalar(1)), limit, 0));
  while (true) {
    try {
      return build_loop(c, body, limit, carried);
    } catch (const CarriesTooLittle&) {
      continue;
    }
  }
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
