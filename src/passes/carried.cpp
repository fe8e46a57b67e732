#include "passes/carried.h"

#include <algorithm>

#include "graph/uses.h"
#include "ir/builder.h"
#include "ops/common.h"
#include "support/limits.h"

namespace treadle {
namespace {

using Kind = StateUpdate::Kind;

Exprs with_first(Exprs items, int axis) {
  std::rotate(items.begin(), items.begin() + axis, items.begin() + axis + 1);
  return items;
}

/// The node that defines `value` by its stored form.
Node view_of(const Value& value, const Value& stored, int axis, const Origin& origin) {
  const std::vector<Loop> axes = make_loops("i", value.shape());
  const Expr element = cast(value.dtype(), stored(with_first(vars_of(axes), axis)));
  return {"view", {stored}, {value}, Compute{.axes = axes, .value = element}, origin};
}

Value stored_form(const Value& value, int axis, DType dtype) {
  return {make_buffer(value.name(), dtype, with_first(value.shape(), axis))};
}

/// Those of `candidates` that the code reads.
Values read_by(const Stmt& code, const Values& candidates) {
  const std::vector<Buffer> buffers = free_buffers(code);
  Values values;
  std::ranges::copy_if(candidates, std::back_inserter(values),
                       [&](const Value& value) { return std::ranges::count(buffers, value.buffer) > 0; });
  return values;
}

/// A node whose result is an old value up to some row.
struct Append {
  int axis = 0;
  Expr start;  ///< That row. It may depend on data, and on the other axes.
  Expr old;    ///< The read of the old value.
};

class Preparer {
 public:
  explicit Preparer(Graph& graph) : graph_(graph), facts_(graph.facts), uses_(graph) {}

  CarriedState prepare_state(size_t i, bool may_halve) {
    const Value past = graph_.inputs[i];
    const Value next = source_of(graph_.outputs[i].value);
    if (next.buffer == past.buffer) return {{Kind::Kept}};
    const Node* node = uses_.producer(next);
    if (!node || added_.contains(node)) return {};
    if (const auto append = match_append(*node, past))
      return rewrite_append(i, *node, *append, may_halve && past.dtype() == DType::F32 && only_products_read(next));
    return node->has(Trait::Scatter) ? prepare_scatter(i, *node) : CarriedState();
  }

  /// Returns the axis that is now outermost, or 0 if nothing has changed.
  int prepare_loop(size_t i) {
    const Node* node = uses_.producer(source_of(graph_.outputs[i].value));
    const auto append = node && !added_.contains(node) ? match_append(*node, graph_.inputs[i]) : std::nullopt;
    if (!append || is_int(product(ops::part(graph_.inputs[i].shape(), 0, append->axis)), 1)) return 0;
    return rewrite_append(i, *node, *append, false).update.axis;
  }

  void finish() {
    // The first nodes check the sizes of the inputs.
    const auto checked = std::ranges::find_if(graph_.nodes, [](const Node& node) { return !node.as<Require>(); });
    std::vector<Node> nodes(graph_.nodes.begin(), checked);
    nodes.insert(nodes.end(), views_.begin(), views_.end());
    for (const Node& node : std::ranges::subrange(checked, graph_.nodes.end())) {
      const std::vector<Node> own = added_.contains(&node) ? added_.at(&node) : std::vector{node};
      nodes.insert(nodes.end(), own.begin(), own.end());
    }
    graph_.nodes = std::move(nodes);
  }

 private:
  bool is_own_element(const Expr& read, const std::vector<Loop>& axes) const {
    return read->op == Op::Load && read->args.size() == axes.size() &&
           facts_.inside(axes).proves_equal(read->args, vars_of(axes));
  }

  /// Goes back through the nodes that change nothing.
  Value source_of(Value value) const {
    for (const Node* node = uses_.producer(value); node; node = uses_.producer(value = node->inputs[0])) {
      const bool is_same = node->has(Trait::View) && !node->has(Trait::AsWritten) && node->inputs.size() == 1 &&
                           is_own_element(node->as<Compute>()->value, node->as<Compute>()->axes) &&
                           facts_.proves_equal(node->inputs[0].shape(), value.shape());
      if (!is_same) break;
    }
    return value;
  }

  bool reads_in_place(const Node& node, const Expr& read, const std::vector<Loop>& axes, const Value& past) const {
    return is_own_element(read, axes) &&
           source_of(*std::ranges::find(node.inputs, read->buffer, &Value::buffer)).buffer == past.buffer;
  }

  /// Whether it is like the keys and values of an attention.
  bool only_products_read(const Value& value, int depth = 0) const {
    constexpr int kLongestChain = 12;
    if (uses_.consumers(value).empty()) return depth > 0 && source_of(value).buffer != value.buffer;
    return std::ranges::all_of(uses_.consumers(value), [&](const Node* node) {
      return node->has(Trait::MatrixProduct) || (node->has(Trait::Elementwise) && depth < kLongestChain &&
                                                 only_products_read(node->outputs[0], depth + 1));
    });
  }

  /// A concatenation has this form, and so does a cache whose rows from some position on are written again.
  std::optional<Append> match_append(const Node& node, const Value& past) const {
    if (!node.has(Trait::Elementwise) || node.has(Trait::AsWritten)) return std::nullopt;
    const Compute& compute = *node.as<Compute>();
    Exprs limits;
    Expr old = compute.value;
    for (; old->op == Op::If && old[0]->op == Op::Lt && old[0][0]->dtype == DType::I64; old = Expr(old[1]))
      limits.push_back(old[0][1] - old[0][0]);
    const Exprs reads = loads_in(compute.value);
    if (limits.empty() || !reads_in_place(node, old, compute.axes, past) ||
        std::ranges::count(reads, old->buffer, [](const Expr& read) { return read->buffer; }) != 1)
      return std::nullopt;

    const Exprs& shape = node.outputs[0].shape();
    for (int axis = 0; axis < past.rank(); ++axis) {
      const Expr& row = compute.axes[axis].var;
      Expr start = past.shape()[axis];
      for (const Expr& limit : limits) start = min(start, Polynomial(limit + row).expr());
      if (!uses(start, row) && facts_.proves(shape[axis] >= past.shape()[axis]) &&
          facts_.proves_equal(ops::replaced(shape, axis, 0), ops::replaced(past.shape(), axis, 0)))
        return Append{axis, facts_.simplify(start), old};
    }
    return std::nullopt;
  }

  /// `first` and `end` are in terms of `loops`.
  static Node range_of(const Node& model, const Expr& first, const Expr& end, std::vector<Loop> loops) {
    std::erase_if(loops, [&](const Loop& loop) { return !uses(first, loop.var); });
    Compute range{make_loops("i", {2}), make_loops("k", extents_of(loops), LoopMark::Reduction), Op::Min};
    range.value = Substitution(vars_of(loops), vars_of(range.reduction))(select(eq(range.axes[0].var, 0), first, -end));
    const Value result{make_buffer("range", DType::I64, {2})};
    return {"range", read_by(code_of(range), model.inputs), {result}, range, model.origin};
  }

  CarriedState prepare_scatter(size_t i, const Node& node) {
    const std::vector<Stage>& stages = node.as<Loops>()->stages;
    const Stmt& update = stages.back().body;
    if (stages.size() != 2 || stages[0].body->kind != StmtKind::Store || update->kind != StmtKind::Store ||
        !reads_in_place(node, stages[0].body->args[0], stages[0].loops, graph_.inputs[i]))
      return {};
    const Exprs at = indices_of(update);
    const auto row = std::ranges::find_if(at, [](const Expr& index) { return index->op != Op::Var && !as_int(index); });
    if (row == at.end()) return {};
    const std::vector<Node>& nodes = added_[&node] = {range_of(node, *row, *row + 1, stages.back().loops), node};
    graph_.outputs[i].value = node.outputs[0];
    return {{Kind::Overwritten, static_cast<int>(row - at.begin())}, nodes[0].outputs[0]};
  }

  /// The stage that writes the rows from the append's start on.
  Stage write_rows(const Compute& compute, const Append& append, const Value& stored, bool is_at_end) const {
    const Expr& end = stored.shape()[0];
    const Exprs old_vars = with_first(vars_of(compute.axes), append.axis);
    std::vector<Loop> loops = make_loops("i", stored.shape());
    Exprs at = vars_of(loops);
    const Expr start = Substitution(old_vars, at)(append.start);
    const Expr first = is_at_end ? start : variable("first", DType::I64, Sort::Size);
    loops[0] = {variable("row"), facts_.simplify(end - first)};
    at[0] = first + loops[0].var;

    const Expr kept = cast(append.old->dtype, stored(old_vars));
    Expr value = rewrite(compute.value, [&](const Expr& e) { return same(e, append.old) ? kept : e; });
    value = facts_.inside(loops).simplify(Substitution(old_vars, at)(value));
    if (stored.dtype() != value->dtype) {
      const Expr is_finite = apply(Op::Abs, {value}) < identity_of(Op::Min, value->dtype);
      value = cast(stored.dtype(), select(is_finite, clamp(value, -kLargestHalf, kLargestHalf), value));
    }
    const Stmt write = store(stored.buffer, at, value);
    if (is_at_end) return {"append", loops, {}, write};

    // Each batch may have a start of its own.
    const auto inner = std::ranges::stable_partition(loops, [&](const Loop& loop) { return uses(start, loop.var); });
    loops.back().kind = LoopKind::Vectorized;
    return {"append", {loops.begin(), inner.begin()}, {}, block({let(first, max(start, 0)), nest(inner, write)})};
  }

  CarriedState rewrite_append(size_t i, const Node& node, const Append& append, bool halves) {
    const Compute& compute = *node.as<Compute>();
    const Value past = graph_.inputs[i];
    const DType dtype = halves ? DType::F16 : past.dtype();
    const Value before = graph_.inputs[i] = stored_form(past, append.axis, dtype);
    const Value after = graph_.outputs[i].value = stored_form(node.outputs[0], append.axis, dtype);
    views_.push_back(view_of(past, before, append.axis, node.origin));

    const bool is_at_end = !append.start->has_load && facts_.proves_equal(append.start, before.shape()[0]);
    std::vector<Node>& nodes = added_[&node];
    if (!is_at_end) nodes.push_back(range_of(node, append.start, kMaxSize, compute.axes));
    const std::vector<Loop> all = make_loops("i", before.shape());
    const Stage copy{"append.copy", all, {}, store(after.buffer, vars_of(all), before(vars_of(all)))};
    const Stage write = write_rows(compute, append, after, is_at_end);
    Values inputs = read_by(code_of(write), node.inputs);
    inputs.push_back(before);
    nodes.push_back(
        {{"append", {Trait::Append}}, inputs, {after}, Loops{{copy, write}, {}}, node.origin, node.attributes});
    nodes.push_back(view_of(node.outputs[0], after, append.axis, node.origin));
    return {{is_at_end ? Kind::Appended : Kind::Overwritten, append.axis, true, halves},
            is_at_end ? Value() : nodes[0].outputs[0]};
  }

  Graph& graph_;
  const Facts& facts_;
  Uses uses_;
  std::vector<Node> views_;                                   ///< Of the inputs that are stored in another form.
  std::unordered_map<const Node*, std::vector<Node>> added_;  ///< What takes the place of a node.
};

/// The loop, with the nodes that turn its values to their stored forms before it, and back after it.
std::vector<Node> prepare_loop(Node node) {
  auto& repeat = std::get<Repeat>(node.definition);
  Graph body = *repeat.body;
  Preparer preparer(body);
  std::vector<Node> before;
  std::vector<Node> after;
  for (size_t i = 0; i < repeat.initial.size(); ++i) {
    const int axis = preparer.prepare_loop(i);
    if (axis == 0) continue;
    const Value initial = repeat.initial[i];
    const std::vector<Loop> axes = make_loops("i", with_first(initial.shape(), axis));
    Exprs at = vars_of(axes);
    std::rotate(at.begin(), at.begin() + 1, at.begin() + axis + 1);
    repeat.initial[i] = node.inputs.emplace_back(stored_form(initial, axis, initial.dtype()));
    before.push_back(
        {"view", {initial}, {repeat.initial[i]}, Compute{.axes = axes, .value = initial(at)}, node.origin});
    const Value result = node.outputs[i];
    node.outputs[i] = stored_form(result, axis, result.dtype());
    after.push_back(view_of(result, node.outputs[i], axis, node.origin));
  }
  if (before.empty()) return {node};
  preparer.finish();
  remove_dead_nodes(body);
  repeat.body = std::make_shared<const Graph>(std::move(body));
  before.push_back(std::move(node));
  before.insert(before.end(), after.begin(), after.end());
  return before;
}

}  // namespace

std::vector<CarriedState> prepare_state(Graph& graph, size_t count, bool may_halve) {
  Preparer preparer(graph);
  std::vector<CarriedState> states;
  for (size_t i = 0; i < count; ++i) states.push_back(preparer.prepare_state(i, may_halve));
  preparer.finish();
  return states;
}

Graph prepare_loops(Graph graph) {
  std::vector<Node> nodes;
  for (Node& node : graph.nodes) {
    node.definition.rewrite_bodies(prepare_loops);
    if (node.as<Repeat>()) {
      std::ranges::move(prepare_loop(std::move(node)), std::back_inserter(nodes));
    } else {
      nodes.push_back(std::move(node));
    }
  }
  graph.nodes = std::move(nodes);
  return graph;
}

}  // namespace treadle
