#include "driver/interface.h"

#include <algorithm>
#include <numeric>

#include "driver/final_stores.h"
#include "ir/printer.h"
#include "passes/carried.h"
#include "passes/hooks.h"
#include "passes/skipping/editor.h"
#include "passes/skipping/skipping.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle {
namespace {

using Kind = StateUpdate::Kind;

/// What exporters would call the next value of an input.
std::vector<std::string> next_names(const std::string& input) {
  constexpr std::pair<std::string_view, std::string_view> kWords[] = {
      {"past_key_values", "present"}, {"past", "present"}, {"_in", "_out"}, {"in_", "out_"}};
  std::vector<std::string> names;
  for (const auto& [old, next] : kWords) {
    const size_t at = old.starts_with('_') ? input.rfind(old) : input.find(old);
    if (at != std::string::npos) names.push_back(std::string(input).replace(at, old.size(), next));
  }
  for (const char* word : {"new", "next"}) names.insert(names.end(), {word + ("_" + input), input + "_" + word});
  if (input.starts_with("state")) names.insert(names.end(), {input + "N", input + "_out"});
  if (input == "h" || input == "c" || input == "h0" || input == "c0") names.push_back(input.substr(0, 1) + "n");
  return names;
}

std::vector<StatePair> pairs_of(const Graph& graph, const CompileOptions& options) {
  std::vector<StatePair> pairs = options.state;
  for (const Value& input : options.finds_state ? graph.inputs : Values()) {
    for (const std::string& name : next_names(input.name())) {
      const auto is_taken = [&](const StatePair& pair) { return pair.input == input.name() || pair.output == name; };
      if (std::ranges::count(graph.outputs, name, &Output::name) > 0 && std::ranges::none_of(pairs, is_taken))
        pairs.push_back({input.name(), name});
    }
  }
  if (options.finds_state && pairs.empty())
    fail(
        "state: no input and output have names that pair them, as \"past.0.key\" and \"present.0.key\" do; name the "
        "pairs among the inputs {} and the outputs {}",
        join(graph.inputs, [](const Value& v) { return quote(v.name()); }),
        join(graph.outputs, [](const Output& o) { return quote(o.name); }));
  return pairs;
}

/// Takes the one with this name out of a graph's inputs or outputs.
template <class Item, class Name>
Item take(std::vector<Item>& items, const std::string& name, Name name_of, const char* role) {
  const auto found = std::ranges::find(items, name, name_of);
  if (found == items.end())
    fail("state: {0} is not among the model's {1}s, or is in two pairs; its other {1}s are {2}", quote(name), role,
         join(items, [&](const Item& item) { return quote(std::invoke(name_of, item)); }));
  Item item = std::move(*found);
  items.erase(found);
  return item;
}

void require_alike(const Value& past, const Output& next, const Facts& facts) {
  if (!past.sparse_shape.empty()) fail("state: {} is sparse", quote(past.name()));
  const auto may_fit = [&](const Expr& a, const Expr& b) {
    return !as_int(facts.simplify(a)) || !facts.proves(ne(a, b));
  };
  if (past.dtype() != next.value.dtype() || !std::ranges::equal(past.shape(), next.value.shape(), may_fit))
    fail("state: the output {} cannot be the next value of {}: one is {} {}, and the other {} {}", quote(next.name),
         quote(past.name()), str(next.value.dtype()), str(facts.simplify(next.value.shape())), str(past.dtype()),
         str(facts.simplify(past.shape())));
}

/// The input and the axis, among those that are no state, that a size is known to equal.
std::optional<std::pair<size_t, size_t>> equal_dimension(const Expr& size, const Graph& graph, size_t states) {
  for (size_t i = states; i < graph.inputs.size(); ++i) {
    const Exprs& shape = graph.inputs[i].shape();
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (graph.facts.proves_equal(shape[axis], size)) return std::pair(i - states, axis);
    }
  }
  return std::nullopt;
}

/// The length is that of the first tensor that grows. Another one has it too, unless it grows by a different input's
/// size, as the keys of a cross-attention do. If none is known to grow, it is the first size that starts from 0.
void find_length(Interface& interface) {
  const Graph& graph = interface.graph;
  Exprs given;
  for (const Value& input : graph.inputs) given.insert(given.end(), input.shape().begin(), input.shape().end());
  const size_t symbols = free_variables(given).size();
  Expr first;
  for (size_t i = 0; i < interface.states.size(); ++i) {
    if (!interface.states[i].update.grows) continue;
    const Expr added = graph.facts.simplify(graph.outputs[i].value.shape()[0] - graph.inputs[i].shape()[0]);
    if (!first) first = added;
    Exprs all = given;
    all.push_back(added);
    interface.states[i].has_length = graph.facts.proves_equal(added, first) || free_variables(all).size() > symbols;
  }
  for (size_t i = 0; i < interface.states.size() && !first; ++i) {
    const Exprs shape = graph.facts.simplify(graph.inputs[i].shape());
    for (size_t axis = 0; axis < shape.size() && interface.states[i].update.kind == Kind::Replaced; ++axis) {
      if (as_int(shape[axis]) || equal_dimension(shape[axis], graph, interface.states.size())) continue;
      interface.states[i].update.axis = static_cast<int>(axis);
      interface.states[i].has_length = true;
      return;
    }
  }
}

}  // namespace

Interface interface_of(const Graph& source, const CompileOptions& options) {
  Interface interface = place_final_stores(with_hooks(source, options.hooks), options);
  Graph& graph = interface.graph;
  const std::vector<StatePair> pairs = pairs_of(graph, options);
  Values pasts;
  std::vector<Output> nexts;
  for (const StatePair& pair : pairs) {
    pasts.push_back(take(graph.inputs, pair.input, &Value::name, "input"));
    nexts.push_back(take(graph.outputs, pair.output, &Output::name, "output"));
    require_alike(pasts.back(), nexts.back(), graph.facts);
  }
  if (options.padding) graph = zero_padding(std::move(graph), *options.padding);
  if (pairs.empty()) return interface;

  graph.inputs.insert(graph.inputs.begin(), pasts.begin(), pasts.end());
  graph.outputs.insert(graph.outputs.begin(), nexts.begin(), nexts.end());
  const std::vector<CarriedState> carried = prepare_state(graph, pairs.size(), options.precision == Precision::Int8);

  std::vector<size_t> order(pairs.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t i) { return std::max(carried[i].update.kind, Kind::Overwritten); });
  const Values inputs = graph.inputs;
  std::vector<Output> outputs;
  for (const size_t i : order) {
    graph.inputs[interface.states.size()] = inputs[i];
    interface.states.push_back({{pairs[i].input}, carried[i].update, false, false, pairs[i].initial});
    interface.carried += carried[i].update.kind < Kind::Replaced;
    if (carried[i].update.kind != Kind::Kept) outputs.push_back(graph.outputs[i]);
  }
  for (const size_t i : order) {
    if (carried[i].range) outputs.push_back({pairs[i].input + ".range", carried[i].range});
  }
  interface.state_outputs = outputs.size();
  outputs.insert(outputs.end(), graph.outputs.begin() + std::ssize(pairs), graph.outputs.end());
  graph.outputs = std::move(outputs);
  remove_dead_nodes(graph);
  find_length(interface);
  return interface;
}

std::vector<std::string> remarks_on_state(const Interface& interface, const Plan& plan) {
  int64_t in_place = 0;
  std::vector<std::string> copied;
  for (size_t i = 0; i < interface.states.size(); ++i) {
    if (interface.states[i].update.kind == Kind::Kept) continue;
    in_place += plan.program.carries_in_place(i);
    if (!plan.program.carries_in_place(i)) copied.push_back(interface.states[i].tensor.name);
  }
  std::vector<std::string> remarks;
  if (in_place > 0)
    remarks.push_back(fmt::format("State: each call updates {} in place.", count_words(in_place, "tensor")));
  if (!copied.empty())
    remarks.push_back(fmt::format("State: each call writes {} whole, such as {}.",
                                  count_words(std::ssize(copied), "tensor"), quote(copied[0])));
  return remarks;
}

void describe_state(Signature& signature, const Interface& interface, const Plan& plan) {
  const size_t count = interface.states.size();
  signature.states = interface.states;
  for (size_t i = 0; i < count; ++i) {
    StateInfo& state = signature.states[i];
    state.tensor = signature.inputs[i];
    state.is_in_place = i < interface.carried && plan.program.carries_in_place(i);
    // A size that another input settles goes by that one's name, which is how the first call finds it.
    for (size_t axis = 0; axis < state.tensor.shape.size(); ++axis) {
      const Expr& size = interface.graph.inputs[i].shape()[axis];
      if (const auto known = as_int(interface.graph.facts.simplify(size))) {
        state.tensor.shape[axis] = {*known, ""};
      } else if (const auto other = equal_dimension(size, interface.graph, count)) {
        state.tensor.shape[axis] = signature.inputs[count + other->first].shape[other->second];
      }
    }
  }
  signature.inputs.erase(signature.inputs.begin(), signature.inputs.begin() + std::ssize(interface.states));
  signature.outputs.erase(signature.outputs.begin(),
                          signature.outputs.begin() + static_cast<ptrdiff_t>(interface.state_outputs));
}

}  // namespace treadle
