// The graph builder's nodes with subgraphs: branches and loops.

#include <algorithm>
#include <set>
#include <unordered_set>

#include "graph/builder.h"
#include "ir/printer.h"
#include "ir/visit.h"
#include "support/error.h"

namespace treadle {
namespace {

/// The values that a subgraph reads from around it.
void add_captured(const Graph& graph, Values& captured) {
  std::unordered_set<Buffer> own;
  const auto capture = [&](const Value& value) {
    if (!own.contains(value.buffer) && std::ranges::count(captured, value.buffer, &Value::buffer) == 0)
      captured.push_back(value);
  };
  for (const Value& input : graph.inputs) own.insert(input.buffer);
  for (const Node& node : graph.nodes) {
    std::ranges::for_each(node.inputs, capture);
    for (const Value& output : node.outputs) own.insert(output.buffer);
  }
  for (const Output& output : graph.outputs) capture(output.value);
}

Expr new_size() { return variable("size", DType::I64, Sort::Size); }

void require_carried_alike(const Values& before, const Values& after) {
  if (after.size() != before.size())
    fail("the loop carries {} values, but its body gives {}", before.size(), after.size());
  for (size_t i = 0; i < before.size(); ++i) {
    if (before[i].dtype() == after[i].dtype() && before[i].rank() == after[i].rank()) continue;
    fail("carried value {} must keep its dtype and rank, but goes from {} {} to {} {}", i, str(before[i].dtype()),
         str(before[i].shape()), str(after[i].dtype()), str(after[i].shape()));
  }
}

}  // namespace

Values GraphBuilder::branch(const Expr& condition, const Arm& then, const Arm& otherwise) {
  const Expr open = facts().simplify(condition);
  if (const auto known = as_int(open)) return (*known ? then : otherwise)(*this);

  const Origin place = origin;
  const auto take_only = [&](size_t arm, ErrorKind kind, const std::string& reason) {
    require(kind, arm == 0 ? open : ~open, "the {} branch is taken, but {}",
            {std::string_view(arm == 0 ? "else" : "then"), reason});
    Values results = (arm == 0 ? then : otherwise)(*this);
    origin = place;
    return results;
  };
  const uint64_t newest_outer = variable("")->newest;
  std::array<Graph, 2> arms;
  for (size_t arm = 2; arm-- > 0;) {
    GraphBuilder inner(this);
    inner.graph_.facts.assume(arm == 0 ? open : ~open);
    try {
      std::vector<Output> outputs;
      for (const Value& value : (arm == 0 ? then : otherwise)(inner)) outputs.push_back({"", value});
      arms[arm] = inner.finish(std::move(outputs));
    } catch (const Error& error) {
      return take_only(1 - arm, error.kind(), std::string("it cannot run: ") + error.what());
    }
  }
  const auto agree_in = [&](auto property) {
    return std::ranges::equal(arms[0].outputs, arms[1].outputs, [&](const Output& a, const Output& b) {
      return std::invoke(property, a.value) == std::invoke(property, b.value);
    });
  };
  if (!agree_in(&Value::dtype)) fail("the branches differ in the number or the dtypes of their results");
  if (!agree_in(&Value::rank))
    return take_only(0, ErrorKind::DynamicRank,
                     "its result has another rank than the then branch's, and ranks are fixed at compile time");
  return join_arms(open, std::move(arms), newest_outer);
}

Values GraphBuilder::join_arms(const Expr& condition, std::array<Graph, 2> arms, uint64_t newest_outer) {
  Branch branch{condition};
  Values outputs;
  for (size_t i = 0; i < arms[0].outputs.size(); ++i) {
    const Value& first = arms[0].outputs[i].value;
    Exprs shape = first.shape();
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis]->newest < newest_outer && same(shape[axis], arms[1].outputs[i].value.shape()[axis])) continue;
      shape[axis] = branch.symbols.emplace_back(new_size());
    }
    outputs.push_back(remember({make_buffer("if", first.dtype(), shape)}));
  }

  Values captured;
  for (size_t arm = 0; arm < 2; ++arm) {
    add_captured(arms[arm], captured);
    branch.arms[arm] = std::make_shared<const Graph>(std::move(arms[arm]));
  }
  graph_.nodes.push_back({"if", std::move(captured), outputs, std::move(branch), origin, attributes});
  return outputs;
}

/// Starts with the initial shapes, and builds the body again with a symbol for each dimension that it changes.
Repeat GraphBuilder::build_body(const Expr& limit, const Values& initial, const Body& body) {
  std::set<std::pair<size_t, int>> changing;
  while (true) {
    Repeat repeat{.limit = limit, .iteration = variable("iteration", DType::I64, Sort::Size), .initial = initial};
    GraphBuilder inner(this);
    inner.newest_input_symbol_ = repeat.iteration->newest;
    inner.graph_.facts.assume(repeat.iteration < limit);
    Values carried;
    for (size_t i = 0; i < initial.size(); ++i) {
      Exprs shape = initial[i].shape();
      for (int axis = 0; axis < initial[i].rank(); ++axis) {
        if (changing.contains({i, axis})) shape[axis] = repeat.varying.emplace_back(new_size());
      }
      carried.push_back(inner.input("carried", initial[i].dtype(), shape));
    }
    const Iteration result = body(inner, repeat.iteration, carried);
    require_carried_alike(carried, result.carried);

    const size_t known = changing.size();
    std::vector<Output> outputs;
    for (size_t i = 0; i < carried.size(); ++i) {
      outputs.push_back({"", result.carried[i]});
      for (int axis = 0; axis < carried[i].rank(); ++axis) {
        if (!inner.facts().proves_equal(carried[i].shape()[axis], result.carried[i].shape()[axis]))
          changing.insert({i, axis});
      }
    }
    if (changing.size() > known) continue;
    for (const Value& value : result.stacked) outputs.push_back({"", value});
    repeat.proceeds = inner.facts().simplify(result.proceeds);
    repeat.body = std::make_shared<const Graph>(inner.finish(std::move(outputs)));
    return repeat;
  }
}

Values GraphBuilder::repeat(const Expr& limit, const Values& initial, const Body& body) {
  Repeat repeat = build_body(facts().simplify(max(limit, 0)), initial, body);
  const Expr count = is_int(repeat.proceeds, 1) ? repeat.limit : repeat.symbols.emplace_back(new_size());
  Values outputs;
  for (const Output& output : repeat.body->outputs) {
    const bool is_carried = outputs.size() < initial.size();
    Exprs shape = (is_carried ? repeat.body->inputs[outputs.size()] : output.value).shape();
    for (Expr& size : shape) {
      if (size->newest >= repeat.iteration->newest) size = repeat.symbols.emplace_back(new_size());
    }
    if (!is_carried) shape.insert(shape.begin(), count);
    outputs.push_back(remember({make_buffer("loop", output.value.dtype(), shape)}));
  }
  Values inputs;
  for (const Value& value : initial) {
    if (std::ranges::count(inputs, value.buffer, &Value::buffer) == 0) inputs.push_back(value);
  }
  add_captured(*repeat.body, inputs);
  graph_.nodes.push_back({"loop", std::move(inputs), outputs, std::move(repeat), origin, attributes});
  return outputs;
}

}  // namespace treadle
