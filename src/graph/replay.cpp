#include "graph/replay.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "ir/printer.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle {

Value Replay::add_input(const Value& old) {
  Exprs sizes = old.shape();
  sizes.insert(sizes.end(), old.sparse_shape.begin(), old.sparse_shape.end());
  for (const Expr& symbol : free_variables(sizes)) {
    Expr& known = input_symbols_[symbol->text];
    if (!known) known = variable(symbol->text, DType::I64, Sort::Size);
    variables_.set(symbol, known);
  }
  return values_[old.buffer] =
             g_->input(old.name(), old.dtype(), variables_(old.shape()), variables_(old.sparse_shape));
}

void Replay::bind_input(const Value& old, const Value& value) {
  for (int axis = 0; axis < std::min(old.rank(), value.rank()); ++axis) {
    const Expr& size = old.shape()[axis];
    if (size->op == Op::Var && variables_(size).is(size)) variables_.set(size, value.shape()[axis]);
  }
  replace(old, value);
}

void Replay::replace(const Value& old, const Value& value) {
  if (old.dtype() != value.dtype())
    fail("{} must be {}, but what stands for it is {}", quote(old.name()), str(old.dtype()), str(value.dtype()));
  const Exprs shape = variables_(old.shape());
  Expr fits = old.rank() == value.rank();
  for (int axis = 0; axis < old.rank() && !is_int(fits, 0); ++axis) fits = fits & eq(shape[axis], value.shape()[axis]);
  g_->require(fits, "{} must have the shape {}, but what stands for it has {}",
              {quote(old.name()), shape, value.shape()});
  values_[old.buffer] = g_->remember(value);
}

Value Replay::value(const Value& old) {
  if (const auto found = values_.find(old.buffer); found != values_.end()) return g_->remember(found->second);
  if (!old.constant && !captures) fail("the graph depends on {}, which is not among its inputs", quote(old.name()));
  return values_[old.buffer] = g_->remember(old);
}

/// Of one node of an expression, whose operands are translated already.
Expr Replay::translate(const Expr& e) const {
  if (e->op == Op::Var) return variables_(e);
  const auto found = e->buffer ? values_.find(e->buffer) : values_.end();
  if (found == values_.end()) return e;
  return e->op == Op::Load ? found->second(e->args) : address(found->second.buffer, e->args);
}

std::vector<Loop> Replay::renew(std::vector<Loop> loops) {
  for (Loop& loop : loops) {
    const Expr fresh = variable(loop.var->text);
    variables_.set(loop.var, fresh);
    loop.var = fresh;
  }
  return loops;
}

Values Replay::build_loops(const Node& node) {
  Loops loops = *node.as<Loops>();
  Values outputs;
  for (const Value& old : node.outputs) {
    outputs.push_back(values_[old.buffer] = g_->declare(names.contains(old.buffer) ? names.at(old.buffer) : old.name(),
                                                        old.dtype(), variables_(old.shape())));
    for (Stage& stage : loops.stages) stage.name = stage.name == old.name() ? outputs.back().name() : stage.name;
  }
  for (Buffer& temporary : loops.temporaries) {
    const Buffer old = temporary;
    values_[old] = {temporary = make_buffer(old->name, old->dtype, variables_(old->shape))};
  }
  const auto redirect = [&](const Access& a) {
    return values_.contains(a.buffer) ? Access{values_.at(a.buffer).buffer, a.indices} : a;
  };
  for (Stage& stage : loops.stages) {
    stage.loops = renew(stage.loops);
    stage = rewrite_accesses(rewrite_exprs(stage, [&](const Expr& e) { return translate(e); }), redirect);
  }
  g_->add_loops(node.op, outputs, std::move(loops));
  return outputs;
}

Values Replay::run_subgraph(const Graph& graph) {
  run(graph.nodes);
  Values results;
  for (const Output& output : graph.outputs) results.push_back(value(output.value));
  return results;
}

/// Each of `symbols` that is a dimension of an old value becomes that dimension of the new one.
void Replay::follow_symbols(const Exprs& symbols, const Values& old_values, const Values& values) {
  for (size_t i = 0; i < values.size(); ++i) {
    for (int axis = 0; axis < values[i].rank(); ++axis) {
      const Expr& size = old_values[i].shape()[axis];
      if (size->op == Op::Var && uses_any(size, symbols)) variables_.set(size, values[i].shape()[axis]);
    }
  }
}

Values Replay::build_branch(const Branch& branch, const Values& old_outputs) {
  const auto arm = [&](size_t index) {
    return [&, index](GraphBuilder& builder) {
      Replay inner = *this;
      inner.g_ = &builder;
      return inner.run_subgraph(*branch.arms[index]);
    };
  };
  Values outputs = g_->branch(variables_(branch.condition), arm(0), arm(1));
  follow_symbols(branch.symbols, old_outputs, outputs);
  return outputs;
}

Values Replay::build_repeat(const Repeat& repeat, const Values& old_outputs) {
  Values initial;
  for (const Value& old : repeat.initial) initial.push_back(value(old));
  const auto body = [&](GraphBuilder& builder, const Expr& iteration, const Values& carried) {
    Replay inner = *this;
    inner.g_ = &builder;
    inner.variables_.set(repeat.iteration, iteration);
    inner.follow_symbols(repeat.varying, repeat.body->inputs, carried);
    for (size_t i = 0; i < carried.size(); ++i) inner.replace(repeat.body->inputs[i], carried[i]);
    const Values results = inner.run_subgraph(*repeat.body);
    const auto middle = results.begin() + std::ssize(carried);
    return GraphBuilder::Iteration{
        {results.begin(), middle}, {middle, results.end()}, inner.variables_(repeat.proceeds)};
  };
  Values outputs = g_->repeat(variables_(repeat.limit), initial, body);
  follow_symbols(repeat.symbols, old_outputs, outputs);
  return outputs;
}

Values Replay::build(const Node& node) {
  const auto translated = [&](const Expr& e) { return translate(e); };
  if (const auto* old = node.as<Compute>()) {
    Compute compute = *old;
    compute.axes = renew(compute.axes);
    compute.reduction = renew(compute.reduction);
    return {g_->add_compute(node.op, rewrite_exprs(compute, translated))};
  }
  if (node.as<Loops>()) return build_loops(node);
  if (const auto* branch = node.as<Branch>()) return build_branch(*branch, node.outputs);
  if (const auto* repeat = node.as<Repeat>()) return build_repeat(*repeat, node.outputs);
  if (const auto* bind = node.as<Bind>()) {
    variables_.set(bind->symbol, g_->bind(bind->symbol->text, rewrite(bind->value, translated), bind->symbol->sort));
  } else {
    g_->require(variables_(node.as<Require>()->check));
  }
  return {};
}

void Replay::run(std::span<const Node> nodes) {
  const Origin outer_origin = g_->origin;
  const Attributes outer_attributes = g_->attributes;
  // An op may trust integers that it made itself as indices, so those pass through `after` only once it is done.
  Values waiting;
  uint64_t current_op = 0;
  const auto pass_on = [&](const Value& old) { values_[old.buffer] = after(*g_, values_.at(old.buffer)); };
  for (const Node& node : nodes) {
    if (!node.as<Require>() && std::exchange(current_op, node.origin.serial) != node.origin.serial)
      std::ranges::for_each(std::exchange(waiting, {}), pass_on);
    for (const Value& input : node.inputs) value(input);
    g_->origin = node.origin;
    g_->attributes = node.attributes;
    const uint64_t newest_before = variable("")->newest;
    Values results = node.origin.place.empty() ? build(node) : at_place(node.origin.place, [&] { return build(node); });
    for (size_t i = 0; i < results.size(); ++i) {
      const Buffer& old = node.outputs[i].buffer;
      const std::string& name = names.contains(old) ? names.at(old) : old->name;
      if (results[i].name() != name && std::ranges::count(results, results[i].buffer, &Value::buffer) == 1 &&
          results[i].buffer->serial > newest_before) {
        results[i] = g_->named(results[i], name);
      }
    }
    for (size_t i = 0; i < results.size(); ++i) {
      values_[node.outputs[i].buffer] = results[i];
      if (after) is_integer(results[i].dtype()) ? waiting.push_back(node.outputs[i]) : pass_on(node.outputs[i]);
    }
  }
  std::ranges::for_each(waiting, pass_on);
  g_->origin = outer_origin;
  g_->attributes = outer_attributes;
}

std::vector<SourceOp> source_ops(const Graph& graph) {
  std::vector<SourceOp> ops;
  std::unordered_map<Buffer, size_t> makers;
  std::unordered_set<Buffer> exported;
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    const Node& node = graph.nodes[i];
    if (ops.empty() || (!node.as<Require>() && node.origin.serial != ops.back().origin.serial))
      ops.push_back({i, i, node.origin, node.attributes});
    SourceOp& op = ops.back();
    op.end = i + 1;
    for (const Value& input : node.inputs) {
      if (makers.contains(input.buffer) && makers.at(input.buffer) == ops.size()) continue;
      exported.insert(input.buffer);
      if (std::ranges::count(op.inputs, input.buffer, &Value::buffer) == 0) op.inputs.push_back(input);
    }
    for (const Value& output : node.outputs) makers[op.outputs.emplace_back(output).buffer] = ops.size();
  }
  for (const Output& output : graph.outputs) exported.insert(output.value.buffer);
  for (SourceOp& op : ops)
    std::erase_if(op.outputs, [&](const Value& output) { return !exported.contains(output.buffer); });
  return ops;
}

}  // namespace treadle
