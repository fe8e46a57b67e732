// Going back from the outputs, each axis of a value is read either whole, or through one selection that all its readers
// share: a slice, a position, or a position for each index of another axis. A node whose result is read through a
// selection reads its own operands through one. Then, going forward, each product or attention that gains by that
// computes only what is selected, and so do the nodes after it.

#include <fmt/core.h>

#include <algorithm>
#include <ranges>

#include "arith/estimate.h"
#include "passes/skipping/editor.h"
#include "passes/skipping/skipping.h"

namespace treadle {
namespace {

/// The `count` places that are read on one axis. Null for the whole axis.
struct Selection {
  Expr count;
  Expr index;  ///< In terms of the standard variable of each axis. That of its own counts the places.

  explicit operator bool() const { return static_cast<bool>(count); }
};
using Selections = std::vector<Selection>;

/// A node's loops and the expressions over them, whether it is a Compute or an attention.
struct Reader {
  std::vector<Loop> loops;
  Exprs operands;
};

class Narrower {
 public:
  explicit Narrower(Graph graph) : editor_(std::move(graph)) {}

  Graph run(Remarks& remarks) {
    const Graph& graph = editor_.graph();
    for (const Output& output : graph.outputs) read_whole(output.value);
    for (const Node& node : graph.nodes | std::views::reverse) note_reads(node);
    for (const Node& node : graph.nodes) rewrite_node(node);
    if (last_)
      remarks.push_back(fmt::format("Unread rows: skipped in {} and {}, up to {}.", count_words(products_, "product"),
                                    count_words(attentions_, "attention"), place_of(*last_)));
    return editor_.finish();
  }

 private:
  static bool is_rewritable(const Node& node) {
    const auto* compute = node.as<Compute>();
    return compute ? is_plain(node) && !compute->init && is_box(compute->reduction) &&
                         !uses_any(count_of(compute->reduction), vars_of(compute->axes))
                   : is_attention(node);
  }

  static Reader reader_of(const Node& node) {
    if (is_attention(node)) return {axes_of(*routine_of(node)), operands_of(*routine_of(node))};
    const Compute& compute = *node.as<Compute>();
    return {loops_in(compute), {compute.value}};
  }

  Expr position(size_t axis) const { return editor_.standard_loops({0}, axis)[0].var; }
  void read_whole(const Value& value) { selections_[value.buffer] = Selections(value.rank()); }

  /// The one loop that an index uses, a null loop if it uses none, or nothing if it uses several.
  static std::optional<Loop> moving_loop(const Expr& index, const Reader& reader) {
    Loop moving;
    for (const Loop& loop : reader.loops) {
      if (!uses(index, loop.var)) continue;
      if (moving.var) return std::nullopt;
      moving = loop;
    }
    return moving;
  }

  /// What a read selects on an axis, and its index among the selected places.
  std::pair<Selection, Expr> selection_in(const Expr& read, size_t axis, const Reader& reader) const {
    const Expr& index = read[axis];
    const Expr size = editor_.facts().simplify(read->buffer->shape[axis]);
    const std::optional<Loop> loop = is_int(size, 1) ? std::nullopt : moving_loop(index, reader);
    if (!loop || (loop->var && index.is(loop->var) && same(loop->extent, size))) return {};
    // The selected rows are computed even if this read never runs, so the index has to be valid in any case.
    const bool is_checked = index->op == Op::Check && std::ranges::none_of(reader.operands, has_guarded_load);
    Facts facts = editor_.facts();
    loop->var ? facts.enter(*loop) : facts.assume(size > 0);
    if (!is_checked && (index->has_load || !facts.proves((index >= 0) & (index < size)))) return {};
    const Expr one = is_checked ? 1 : editor_.facts().simplify(min(size, 1));
    if (!loop->var) return {{one, index}, 0};
    for (size_t other = 0; is_checked && other < read->args.size(); ++other) {
      if (other != axis && editor_.resolve(read[other], facts).is(loop->var) &&
          editor_.facts().proves_equal(loop->extent, read->buffer->shape[other]))
        return {{one, Substitution(loop->var, position(other))(index)}, 0};
    }
    // Indices from data may repeat, so there may be more of them than rows.
    const bool is_bounded = !is_checked || as_int(loop->extent) || facts.proves(loop->extent <= size);
    // A list of positions that has a length of its own is most often short.
    const bool is_list = is_checked && !as_int(loop->extent) && !same(loop->extent, size);
    if (!is_bounded || (!is_list && estimate(loop->extent) * 4 > estimate(size) * 3)) return {};
    return {{loop->extent, Substitution(loop->var, position(axis))(index)}, loop->var};
  }

  /// A product keeps its columns, and an attention all but its queries, so that their weights and keys stay as they
  /// are.
  static bool can_narrow(const Node& node, int axis) {
    if (is_attention(node)) return axis == node.outputs[0].rank() - 2;
    const Compute& compute = *node.as<Compute>();
    return !node.has(Trait::Contraction) || !uses(compute.value[1], compute.axes[axis].var);
  }

  /// The node over the places that are read of its result.
  Reader narrowed(const Node& node, Selections& own) const {
    Reader reader = reader_of(node);
    Substitution to_own;
    for (size_t axis = 0; axis < own.size(); ++axis) {
      if (!can_narrow(node, static_cast<int>(axis))) own[axis] = {};
      to_own.set(position(axis), reader.loops[axis].var);
    }
    Substitution selected;
    for (size_t axis = 0; axis < own.size(); ++axis) {
      if (!own[axis]) continue;
      reader.loops[axis].extent = own[axis].count;
      selected.set(reader.loops[axis].var, to_own(own[axis].index));
    }
    reader.operands = selected(reader.operands);
    return reader;
  }

  void note_reads(const Node& node) {
    if (!is_rewritable(node) || !selections_.contains(node.outputs[0].buffer)) {
      for (const Value& input : node.inputs) read_whole(input);
      return;
    }
    Reader reader = narrowed(node, selections_.at(node.outputs[0].buffer));
    for (Loop& loop : reader.loops) loop.extent = editor_.facts().simplify(loop.extent);
    for (const Loop& loop : reader.loops) {
      if (is_int(loop.extent, 1)) reader.operands = Substitution(loop.var, 0)(reader.operands);
    }
    const auto is_plain_index = [&](const Expr& index) { return index->op == Op::Var; };
    std::optional<Facts> facts;
    for (Expr& operand : reader.operands) {
      operand = rewrite(operand, [&](const Expr& read) {
        if (read->op != Op::Load || editor_.is_early(read->buffer) || std::ranges::all_of(read->args, is_plain_index))
          return read;
        if (!facts) facts = editor_.facts().inside(reader.loops);
        Exprs indices = read->args;
        for (Expr& index : indices) index = index->has_check ? index : facts->simplify(index);
        return load(read->buffer, indices);
      });
    }
    for (const Expr& operand : reader.operands) {
      for (const Expr& read : loads_in(operand)) {
        if (!editor_.is_early(read->buffer)) note_read(read, reader);
      }
    }
    readers_.emplace(&node, std::move(reader));
  }

  void note_read(const Expr& read, const Reader& reader) {
    const auto [entry, is_first] = selections_.try_emplace(read->buffer, read->args.size());
    for (size_t axis = 0; axis < read->args.size(); ++axis) {
      Selection& known = entry->second[axis];
      if (!is_first && !known) continue;
      const Selection own = selection_in(read, axis, reader).first;
      known = is_first || (own && same(own.count, known.count) && same(own.index, known.index)) ? own : Selection();
    }
  }

  void rewrite_node(const Node& node) {
    if (!readers_.contains(&node)) return;
    const Value& result = node.outputs[0];
    const bool is_selected = std::ranges::any_of(selections_.at(result.buffer), &Selection::operator bool);
    const bool follows = std::ranges::any_of(node.inputs, [&](const Value& v) { return narrow_.contains(v.buffer); });
    const bool gains = is_selected && (node.has(Trait::MatrixProduct) || is_attention(node));
    if (!follows && !gains) return;

    const Reader& given = readers_.at(&node);
    Reader reader = given;
    for (Expr& operand : reader.operands) operand = with_narrow_reads(operand, given);
    if (is_attention(node)) {
      write_attention(node, reader, is_selected);
    } else {
      write_compute(node, reader, is_selected);
    }
    if (gains) ++(is_attention(node) ? attentions_ : products_);
    if (gains) last_ = &node;
  }

  Expr with_narrow_reads(const Expr& e, const Reader& reader) const {
    return rewrite(e, [&](const Expr& read) {
      if (read->op != Op::Load || !narrow_.contains(read->buffer)) return read;
      Exprs indices = read->args;
      for (size_t axis = 0; axis < indices.size(); ++axis) {
        if (!selections_.at(read->buffer)[axis]) continue;
        indices[axis] = selection_in(read, axis, reader).second;
        if (!indices[axis]) return read;
      }
      return narrow_.at(read->buffer)(indices);
    });
  }

  void write_compute(const Node& node, const Reader& reader, bool is_selected) {
    Compute compute = *node.as<Compute>();
    std::copy_n(reader.loops.begin(), compute.axes.size(), compute.axes.begin());
    compute.value = reader.operands[0];
    // A generator takes no factor that checks an index.
    if (node.has(Trait::Contraction) && compute.value[0]->has_check)
      compute.value = editor_.tabulate(node, "rows", compute.value[0], reader.loops) * compute.value[1];
    if (!is_selected) return editor_.redefine(node, general_kind(node), compute);
    narrow_[node.outputs[0].buffer] = editor_.add(node, general_kind(node), compute, node.outputs[0].name());
  }

  void write_attention(const Node& node, const Reader& reader, bool is_selected) {
    Routine routine = *routine_of(node);
    const RoutineFields fields = fields_of(routine);
    for (size_t i = 0; i < fields.axes.size(); ++i) *fields.axes[i] = reader.loops[i];
    for (size_t i = 0; i < fields.operands.size(); ++i) *fields.operands[i] = reader.operands[i];
    routines::Attention a = *routine.as<routines::Attention>();
    if (!is_selected) return editor_.redefine(node, node.op, loops_for(a));
    // The queries may be a part of one product with the keys. As a node of their own, they show which tokens it needs.
    a.q = editor_.tabulate(node, "rows", a.q, reader.loops);
    Exprs shape = node.outputs[0].shape();
    shape.end()[-2] = a.query.extent;
    const Value result = narrow_[node.outputs[0].buffer] = {make_buffer(node.outputs[0].name(), DType::F32, shape)};
    a.result = address(result.buffer, a.result->args);
    editor_.add(node, node.op, {result}, loops_for(a));
  }

  Editor editor_;
  std::unordered_map<Buffer, Selections> selections_;
  std::unordered_map<const Node*, Reader> readers_;
  std::unordered_map<Buffer, Value> narrow_;
  int64_t products_ = 0;
  int64_t attentions_ = 0;
  const Node* last_ = nullptr;
};

}  // namespace

Graph skip_unread_rows(Graph graph, Remarks& remarks) {
  for (Node& node : graph.nodes)
    node.definition.rewrite_bodies([&](Graph inner) { return skip_unread_rows(std::move(inner), remarks); });
  const auto may_gain = [](const Node& node) { return node.has(Trait::MatrixProduct) || is_attention(node); };
  return std::ranges::any_of(graph.nodes, may_gain) ? Narrower(std::move(graph)).run(remarks) : graph;
}

}  // namespace treadle
