// Nodes are taken in order. A node may only join the latest group among those that it reads from, so groups run in the
// order in which they were opened and can never form a cycle.

#include "plan/grouping.h"

#include <algorithm>
#include <unordered_set>

#include "arith/estimate.h"
#include "graph/uses.h"
#include "kernels/match/contraction.h"
#include "kernels/match/strides.h"
#include "ops/compaction.h"
#include "plan/border.h"

namespace treadle {
namespace {

using Kind = FusionGroup::Kind;

// These bound the size of a kernel, which keeps compile time linear in the size of the graph.
constexpr uint32_t kLargestInlined = 160;
constexpr size_t kMostMembers = 48;
constexpr size_t kMostLoads = 512;         ///< Of a group.
constexpr int kMostInlinedFunctions = 16;  ///< Each of exp and its like becomes a deep polynomial.
constexpr size_t kMostInlinedParts = 15;   ///< Of a concatenation. The runs of a long one have more, and stay apart.

/// Whether computing an element again costs about as much as loading it: a fill, a cast or a padding.
bool is_cheap(const Expr& value) {
  if (value->has_check || value->has_call) return false;
  if (!value->has_load) return value->size <= 16;
  if (value->op == Op::If) return !value[0]->has_load && value[2]->op == Op::Const && is_view(value[1]);
  return value->op == Op::Cast && is_view(value[0]);
}

/// How deeply the functions such as exp are nested.
int nested_functions(const Expr& e) {
  int deepest = 0;
  for (const Expr& arg : e->args) deepest = std::max(deepest, nested_functions(arg));
  return deepest + (e->op >= Op::Exp && e->op <= Op::Cos ? 1 : 0);
}

Expr count_steps(const Compute& compute) { return count_of(compute.axes) * count_of(compute.reduction); }

/// Whether the first `count` indices of `read` are the member's own first axes.
bool reads_in_place(const Expr& read, const Compute& compute, size_t count) {
  if (read->args.size() < count || compute.axes.size() < count) return false;
  for (size_t axis = 0; axis < count; ++axis) {
    const Loop& own = compute.axes[axis];
    if (!read[axis].is(own.var) && !(is_int(own.extent, 1) && is_int(read[axis], 0))) return false;
  }
  return true;
}

bool has_shape(const FusedNode& member, const Exprs& shape, bool as_prefix = false) {
  Exprs own = extents_of(member.compute.axes);
  if (as_prefix && own.size() > shape.size()) own.resize(shape.size());
  return same(own, shape);
}

bool is_row_major(const FusedNode& member) {
  return treadle::is_row_major(member.loop_order, extents_of(member.compute.axes));
}

/// How a routine reads a buffer. Attention evaluates each factor only over the axes that it uses.
Compute reader_in(Routine routine, const Buffer& buffer) {
  Compute reader{.value = 0, .routine = std::make_shared<const Routine>(routine)};
  if (auto* a = std::get_if<routines::Attention>(&routine.definition)) {
    const auto keep_for = [&](Loop& axis, const Exprs& factors) {
      if (std::ranges::none_of(factors, [&](const Expr& factor) { return reads_buffer(factor, buffer); }))
        axis.extent = 1;
    };
    keep_for(a->query, {a->q, a->logit});
    keep_for(a->key, {a->k, a->v, a->logit});
    keep_for(a->head_dim, {a->q, a->k});
    keep_for(a->value_dim, {a->v});
    // The sequences of a packed batch share its tokens, whose number is unknown.
    for (Loop* axis : a->query_count ? std::vector{&a->query, &a->key} : std::vector<Loop*>()) {
      if (!is_int(axis->extent, 1)) axis->extent = variable("tokens", DType::I64, Sort::Size);
      a->heads[0].extent = 1;
    }
  }
  reader.axes = axes_of(routine);
  return reader;
}

/// Whether it is a built-in op's own loops, into which views can be written.
bool takes_views(const Node& node) { return routine_of(node) || node.has(Trait::Scatter) || node.has(Trait::Append); }

bool conflict(const Attributes& a, const Attributes& b) {
  return std::ranges::any_of(
      a, [&](const auto& entry) { return b.contains(entry.first) && b.at(entry.first) != entry.second; });
}

class Grouper {
 public:
  Grouper(const Graph& graph, const Layouts& layouts, const Values& carried)
      : graph_(graph), layouts_(layouts), uses_(graph) {
    for (const Value& value : carried) growing_.insert(value.buffer);
  }

  std::vector<FusionGroup> run() {
    for (const Node& node : graph_.nodes) {
      if (node.as<Compute>()) {
        if (!add_in_place(node) && !pad_in_place(node)) add(node, expand(node));
      } else {
        add_single(expand_loops(node), sources_of(node));
      }
    }
    return std::move(groups_);
  }

 private:
  struct Home {
    size_t group = 0;
    size_t nest = 0;
  };

  std::vector<std::string> sources_of(const Node& node) const {
    std::vector<std::string> sources;
    for (const Value& input : node.inputs) {
      if (inlined_.contains(input.buffer))
        std::ranges::copy(inlined_.at(input.buffer).sources, std::back_inserter(sources));
    }
    std::ranges::sort(sources);
    sources.erase(std::unique(sources.begin(), sources.end()), sources.end());
    sources.push_back(node.origin.name);
    return sources;
  }

  ExprRewriter inliner() const {
    return [this](const Expr& e) {
      const auto producer = e->op == Op::Load ? inlined_.find(e->buffer) : inlined_.end();
      if (producer == inlined_.end()) return e;
      return Substitution(vars_of(producer->second.compute.axes), e->args)(producer->second.compute.value);
    };
  }

  std::shared_ptr<const Routine> simplified(const std::shared_ptr<const Routine>& given) const {
    if (!given) return given;
    Routine routine = with_new_axes(*given);
    const RoutineFields fields = fields_of(routine);
    for (Loop* axis : fields.axes) axis->extent = graph_.facts.simplify(axis->extent);
    // The axes of a product do not nest, so one that is empty says nothing about the others.
    const bool is_product = routine.as<routines::SparseRow>() || routine.as<routines::Attention>();
    const Facts facts = is_product ? graph_.facts : graph_.facts.inside(axes_of(routine));
    for (Expr* operand : fields.operands) *operand = facts.simplify(*operand);
    return std::make_shared<const Routine>(std::move(routine));
  }

  Node expand_loops(Node node) const {
    if (!takes_views(node)) return node;
    Stmts code;
    for (Stage& stage : std::get<Loops>(node.definition).stages) {
      stage = rewrite_exprs(stage, inliner());
      stage.routine = simplified(stage.routine);
      code.insert(code.end(), {code_of(stage), code_of(stage.routine)});
    }
    node.inputs.clear();
    for (const Buffer& buffer : free_buffers(block(code))) {
      if (std::ranges::count(node.outputs, buffer, &Value::buffer) == 0) node.inputs.push_back({buffer});
    }
    return node;
  }

  void add_single(const Node& node, std::vector<std::string> sources) {
    for (const Value& output : node.outputs) homes_[output.buffer] = {groups_.size(), 0};
    groups_.push_back({.attributes = node.attributes, .node = node, .sources = std::move(sources)});
    // Nothing moves up across a binding or a check, which it may rely on.
    if (!node.as<Loops>()) first_open_ = groups_.size();
  }

  /// Whether a part that has been computed could as well have been written into the whole.
  bool can_place(const Value& part, const Value& whole) const {
    const auto home = homes_.find(part.buffer);
    if (home == homes_.end() || home->second.group < first_open_) return false;
    // A user's function or intrinsic may be given a pointer into it.
    const auto needs_dense = [](const Node* consumer) {
      return has_effects(*consumer) || consumer->has(Trait::AsWritten);
    };
    const FusionGroup& group = groups_[home->second.group];
    return (group.kind != Kind::Single || group.node->as<Compute>()) && !placed_.contains(part.buffer) &&
           !uses_.is_output(part) && layouts_.at(part.buffer).storage == layouts_.at(whole.buffer).storage &&
           !uses_.producer(part)->has(Trait::AsWritten) && std::ranges::none_of(uses_.consumers(part), needs_dense);
  }

  /// Whether enough of a concatenation's parts can be placed.
  bool gains_in_place(const Node& node) const {
    const Value& whole = node.outputs[0];
    const int innermost = layouts_.at(whole.buffer).storage.back();
    int64_t saved = 0;
    for (const Value& part : node.inputs) {
      // Parts that share cache lines would be written a few elements at a time.
      if (innermost == joined_axis(node) && estimate(part.shape()[innermost]) < 16) return false;
      saved += can_place(part, whole) ? estimate(product(part.shape())) : 0;
    }
    return saved > 0 && saved * 4 >= estimate(product(whole.shape()));
  }

  /// A concatenation of mostly such parts does no work, beyond a copy of each of the others. One that appends to what a
  /// loop carries has the same form, so that `update_in_place` can drop the copy of the carried value.
  bool add_in_place(const Node& given) {
    if (!given.has(Trait::Concatenation) || given.has(Trait::AsWritten) || joined_axis(given) < 0) return false;
    Node node = given;
    const Value& whole = node.outputs[0];
    const Layout& layout = layouts_.at(whole.buffer);
    if (growing_.contains(node.inputs[0].buffer) &&
        is_int(product(ops::part(whole.shape(), 0, joined_axis(node))), 1)) {
      growing_.insert(whole.buffer);
    } else if (!gains_in_place(node)) {
      return false;
    }
    std::vector<Exprs> corners;
    Expr start = 0;
    for (Value& part : node.inputs) {
      if (!can_place(part, whole)) {
        const std::vector<Loop> axes = make_loops("i", graph_.facts.simplify(part.shape()));
        const Expr element = graph_.facts.inside(axes).simplify(rewrite(part(vars_of(axes)), inliner()));
        part = {make_buffer(part.name() + ".copy", part.dtype(), part.shape())};
        open(Kind::Elementwise, node,
             {part.buffer, {.axes = axes, .value = element}, layout.loops, "copy", sources_of(node)});
      }
      corners.push_back(ops::replaced(Exprs(whole.rank(), 0), joined_axis(given), start));
      start = start + graph_.facts.simplify(part.shape()[joined_axis(given)]);
    }
    add_whole(std::move(node), std::move(corners));
    return true;
  }

  /// Adds a node whose result is made up of its inputs, which are computed in their places.
  void add_whole(Node node, std::vector<Exprs> corners) {
    for (const Value& part : node.inputs) placed_.insert(part.buffer);
    homes_[node.outputs[0].buffer] = {groups_.size(), 0};
    groups_.push_back({.node = std::move(node), .corners = std::move(corners)});
  }

  /// A product reads its padding from memory. So the image is computed inside its border, and only that is filled.
  bool pad_in_place(const Node& node) {
    const Value& whole = node.outputs[0];
    const Node* consumer = uses_.sole_consumer(whole);
    if (!node.has(Trait::Padding) || node.has(Trait::AsWritten) || !consumer || consumer->has(Trait::AsWritten) ||
        !is_contraction(*consumer) || node.inputs.size() != 1 || !can_place(node.inputs[0], whole))
      return false;
    // Measured: the copy of a smaller image stays in cache, and costs less than the gaps between its rows do.
    constexpr int64_t kLeastBytes = 1 << 20;
    if (as_int(product(whole.shape()) * size_of(whole.dtype())).value_or(kLeastBytes) < kLeastBytes) return false;
    std::optional<Border> border = border_of(node, layouts_.at(whole.buffer).storage, graph_.facts);
    if (!border) return false;
    add_single(border->fill, {node.origin.name});
    Node assembled = node;
    std::ranges::copy(border->fill.outputs, std::back_inserter(assembled.inputs));
    add_whole(std::move(assembled), std::move(border->corners));
    return true;
  }

  /// A member that reads at the coordinates from a `nonzero` becomes a compaction of its own.
  bool add_as_compaction(const Node& node, const FusedNode& member) {
    if (node.has(Trait::Scheduled)) return false;
    for (const Expr& read : loads_in(member.compute.value)) {
      const auto home = homes_.find(read->buffer);
      const std::optional<Node>& producer = home == homes_.end() ? std::nullopt : groups_[home->second.group].node;
      const Routine* coordinates = producer && producer->has(Trait::Coordinates) ? routine_of(*producer) : nullptr;
      const auto stage = coordinates ? ops::as_compaction(member.compute, member.result,
                                                          *coordinates->as<routines::Compact>(), graph_.facts)
                                     : std::nullopt;
      if (!stage) continue;
      add_single(expand_loops({"compact", {}, node.outputs, Loops{{*stage}, {}}, node.origin, node.attributes}),
                 member.sources);
      return true;
    }
    return false;
  }

  FusedNode expand(const Node& node) const {
    const Buffer& result = node.outputs[0].buffer;
    FusedNode member{result, rewrite_exprs(*node.as<Compute>(), inliner()), layouts_.at(result).loops, node.op,
                     sources_of(node)};
    Compute& compute = member.compute;
    compute.routine = simplified(compute.routine);
    const Expr whole = compute.value;
    for (std::vector<Loop>* loops : {&compute.axes, &compute.reduction}) {
      for (Loop& loop : *loops) loop.extent = graph_.facts.simplify(loop.extent);
    }
    const Facts facts = graph_.facts.inside(compute.axes).inside(compute.reduction);
    // The factors of a product stay apart, where the contraction generator looks for them.
    compute.value = !compute.reduction.empty() && whole->op == Op::Mul
                        ? facts.simplify(whole[0]) * facts.simplify(whole[1])
                        : facts.simplify(whole);
    return member;
  }

  static bool is_contraction(const Compute& compute, const std::vector<int>& order) {
    if (compute.reduction.empty() || compute.reducer != Op::Add || compute.custom) return false;
    if (compute.routine) return true;
    const auto column =
        std::find_if(order.rbegin(), order.rend(), [&](int axis) { return !is_int(compute.axes[axis].extent, 1); });
    return column != order.rend() && is_contraction_term(compute.value, compute.axes[*column]);
  }

  bool is_contraction(const Node& node) const {
    return node.as<Compute>() && is_contraction(*node.as<Compute>(), layouts_.at(node.outputs[0].buffer).loops);
  }

  bool may_inline(const Node& node, const FusedNode& member) const {
    const auto accepts = [&](const Node* consumer) {
      return (consumer->as<Compute>() || takes_views(*consumer)) &&
             (node.attributes.empty() || node.attributes == consumer->attributes);
    };
    const Value& result = node.outputs[0];
    if (node.has(Trait::Scheduled) ||
        (node.has(Trait::Concatenation) && loads_in(*node.as<Compute>()).size() > kMostInlinedParts))
      return false;
    return member.compute.reduction.empty() && member.compute.order.empty() &&
           member.compute.value->size <= kLargestInlined &&
           nested_functions(member.compute.value) <= kMostInlinedFunctions && !uses_.is_output(result) &&
           std::ranges::all_of(uses_.consumers(result), accepts);
  }

  /// Converting bytes again for each elementwise reader costs less than storing them as floats.
  bool is_better_narrow(const Node& node) const {
    return node.has(Trait::Dequantize) &&
           std::ranges::all_of(uses_.consumers(node.outputs[0]), [](const Node* consumer) {
             return consumer->has(Trait::Elementwise) && !consumer->has(Trait::Padding);
           });
  }

  /// Whether inlining the node repeats no work that matters.
  bool is_free_to_inline(const Node& node, const FusedNode& member) const {
    const Value& result = node.outputs[0];
    if (std::ranges::any_of(uses_.consumers(result), [&](const Node* consumer) { return is_contraction(*consumer); }))
      return false;
    if (is_cheap(member.compute.value)) return true;
    const Node* consumer = uses_.sole_consumer(result);
    if (!consumer || (!consumer->as<Compute>() && !routine_of(*consumer))) return false;
    const Routine* routine = routine_of(*consumer);
    const Compute reader = routine ? reader_in(*routine, result.buffer) : *consumer->as<Compute>();
    Exprs reads = loads_in(reader);
    std::erase_if(reads, [&](const Expr& read) { return read->buffer != result.buffer; });
    return std::ranges::all_of(reads, [&](const Expr& read) { return same(read, reads[0]); }) &&
           estimate(count_steps(reader)) <= estimate(count_steps(*node.as<Compute>()));
  }

  /// The group that the member could join, if it fits.
  FusionGroup* candidate_for(const Node& node, const FusedNode& member) {
    std::optional<size_t> latest;
    for (const Expr& read : loads_in(member.compute)) {
      if (homes_.contains(read->buffer)) latest = std::max(latest.value_or(0), homes_.at(read->buffer).group);
    }
    if (!latest || *latest < first_open_ || !member.compute.order.empty()) return nullptr;
    FusionGroup& group = groups_[*latest];
    size_t members = 0;
    size_t loads = 0;
    for (const LoopNest& nest : group.nests) {
      members += nest.size();
      for (const FusedNode& other : nest) loads += loads_in(other.compute).size();
    }
    const bool is_full = members >= kMostMembers || loads >= kMostLoads;
    return group.kind == Kind::Single || is_full || conflict(node.attributes, group.attributes) ? nullptr : &group;
  }

  /// Whether the member's reads of the group's nests from `first_nest` on agree with its first `count` axes.
  bool reads_in_place_from(const FusionGroup& group, size_t first_nest, const FusedNode& member, size_t count) const {
    return std::ranges::all_of(loads_in(member.compute), [&](const Expr& read) {
      const auto home = homes_.find(read->buffer);
      return home == homes_.end() || &groups_[home->second.group] != &group || home->second.nest < first_nest ||
             reads_in_place(read, member.compute, count);
    });
  }

  bool continues(const FusionGroup& group, size_t first_nest, const FusedNode& member) const {
    return has_shape(member, extents_of(group.nests.back()[0].compute.axes)) &&
           reads_in_place_from(group, first_nest, member, member.compute.axes.size());
  }

  /// Whether the member can run row by row with the group.
  bool shares_rows(const FusionGroup& group, const Exprs& rows, const FusedNode& member) const {
    // One thread takes a whole row, so there must be enough rows, or little work.
    const auto is_light = [](const FusedNode& m) {
      return as_int(count_steps(m.compute)).value_or(kMaxSize) <= (16 << 10);
    };
    const bool has_many_rows = estimate(product(rows)) >= 8;
    const auto fits = [&](const FusedNode& m) {
      return has_shape(m, rows, true) && is_row_major(m) &&
             (has_many_rows || is_light(m) || !m.compute.reduction.empty() || same(rows, without_trailing_ones(m)));
    };
    return fits(member) && fits(group.nests.back()[0]) && reads_in_place_from(group, 0, member, rows.size());
  }

  static Exprs without_trailing_ones(const FusedNode& member) {
    Exprs shape = extents_of(member.compute.axes);
    while (!shape.empty() && is_int(shape.back(), 1)) shape.pop_back();
    return shape;
  }

  /// Whether a reduction walks along memory.
  bool reduces_rows(const FusedNode& member) const {
    for (const Expr& read : loads_in(member.compute)) {
      if (!uses_any(read, vars_of(member.compute.reduction))) continue;
      const auto layout = layouts_.find(read->buffer);
      const Buffer stored = make_buffer("", read->dtype, read->buffer->shape,
                                        layout == layouts_.end() ? std::vector<int>() : layout->second.storage);
      return is_row_major(member) && std::ranges::any_of(member.compute.reduction, [&](const Loop& loop) {
               return !is_int(loop.extent, 1) && estimate_stride(offset_in(stored, read->args), loop) == 1;
             });
    }
    return false;
  }

  void join(FusionGroup& group, const Node& node, FusedNode member, bool opens_nest) {
    if (opens_nest) group.nests.emplace_back();
    group.attributes.insert(node.attributes.begin(), node.attributes.end());
    homes_[member.result] = {static_cast<size_t>(&group - groups_.data()), group.nests.size() - 1};
    group.nests.back().push_back(std::move(member));
  }

  void open(Kind kind, const Node& node, FusedNode member) {
    FusionGroup& group = groups_.emplace_back(FusionGroup{.kind = kind, .rows = without_trailing_ones(member)});
    join(group, node, std::move(member), true);
  }

  void add_reduction(const Node& node, FusedNode member) {
    const bool is_segment = count_of(member.compute.reduction)->has_load;
    if (is_segment || is_contraction(member.compute, member.loop_order) || !reduces_rows(member)) {
      open(Kind::Reduction, node, std::move(member));
      return;
    }
    const Exprs rows = without_trailing_ones(member);
    FusionGroup* group = candidate_for(node, member);
    if (group && (group->kind == Kind::Elementwise || (group->kind == Kind::Rows && same(group->rows, rows))) &&
        shares_rows(*group, rows, member)) {
      group->kind = Kind::Rows;
      group->rows = rows;
      join(*group, node, std::move(member), true);
    } else {
      open(Kind::Rows, node, std::move(member));
    }
  }

  void add(const Node& node, FusedNode member) {
    if (!member.compute.reduction.empty()) {
      add_reduction(node, std::move(member));
      return;
    }
    // A mere view of the coordinates is better inlined, into a gather that may follow.
    if (!(is_view(member.compute.value) && may_inline(node, member)) && add_as_compaction(node, member)) return;
    FusionGroup* group = candidate_for(node, member);
    if (group && !(group->kind == Kind::Rows ? shares_rows(*group, group->rows, member) : continues(*group, 0, member)))
      group = nullptr;

    // Next to a reduction, a node costs nothing. It still goes into the next one if only that reads it.
    const Node* consumer = uses_.sole_consumer(node.outputs[0]);
    const bool feeds_reduction = consumer && consumer->has(Trait::Reduction);
    const bool is_better_joined =
        group && (group->kind == Kind::Reduction || (group->kind == Kind::Rows && !feeds_reduction));
    // Reflected padding is a view, but its index costs far more than a step of a product.
    const bool is_plain_view = is_view(member.compute.value) && !node.has(Trait::Padding);
    if (may_inline(node, member) &&
        (is_plain_view || is_better_narrow(node) || (!is_better_joined && is_free_to_inline(node, member)))) {
      inlined_[member.result] = member;
    } else if (group) {
      const bool opens_nest =
          !group->nests.back()[0].compute.reduction.empty() || !continues(*group, group->nests.size() - 1, member);
      join(*group, node, std::move(member), opens_nest);
    } else {
      open(Kind::Elementwise, node, std::move(member));
    }
  }

  const Graph& graph_;
  const Layouts& layouts_;
  Uses uses_;
  std::vector<FusionGroup> groups_;
  size_t first_open_ = 0;
  std::unordered_map<Buffer, FusedNode> inlined_;
  std::unordered_map<Buffer, Home> homes_;
  std::unordered_set<Buffer> placed_;
  std::unordered_set<Buffer> growing_;  ///< What a loop carries, and what appends to that.
};

}  // namespace

std::vector<FusionGroup> group_nodes(const Graph& graph, const Layouts& layouts, const Values& carried) {
  return Grouper(graph, layouts, carried).run();
}

}  // namespace treadle
