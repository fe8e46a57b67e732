#include "passes/skipping/packing.h"

#include <algorithm>
#include <numeric>

#include "ir/builder.h"
#include "ir/picks.h"
#include "ops/common.h"

namespace treadle {

Packing::Packing(Editor& editor, const Node& model, const Expr& groups, const Expr& rows)
    : group{variable("group"), editor.facts().simplify(groups)},
      row{variable("row"), editor.facts().simplify(rows)},
      editor_(editor),
      model_(model),
      facts_(editor.facts().inside(std::array{group, row})) {}

const RowLayout* Packing::layout_of(const Buffer& buffer) const {
  const auto found = layouts_.find(buffer);
  return found == layouts_.end() ? nullptr : &found->second;
}

void Packing::set_layout(const Buffer& buffer, const Digit& of_group, const Digit& of_row) {
  if (auto layout = RowLayout::of(buffer->shape, of_group, of_row, facts_))
    layouts_.emplace(buffer, std::move(*layout));
}

bool Packing::reads_row(const Expr& read, const Loop& at, const Facts& facts) {
  if (editor_.constant(read->buffer) || !uses(read, at.var)) return false;
  const auto stays = [&](const RowLayout& layout) {
    const RowLayout::Place place = layout.locate(read->args, facts);
    return place.row.is(at.var) && same(place.group, current_group());
  };
  if (const RowLayout* known = layout_of(read->buffer)) return stays(*known);
  const auto of_group = digit_moved_by(group, read->args);
  const auto of_row = digit_moved_by(at, read->args);
  const auto layout =
      of_group && of_row ? RowLayout::of(read->buffer->shape, *of_group, *of_row, facts_) : std::nullopt;
  return layout && stays(*layout) && layouts_.emplace(read->buffer, *layout).second;
}

/// A product stays fast if its rows share one matrix, or pick theirs from a stack of constant ones.
bool Packing::shares_matrices(const Compute& product) {
  const Facts facts = facts_.inside(product.axes).inside(product.reduction);
  return product.axes.empty() || std::ranges::all_of(product.value->args, [&](const Expr& factor) {
           const Exprs reads = loads_in(factor);
           if (match_picked_matrix(factor)) return !uses_any(match_picked_matrix(factor)->factor, {group.var, row.var});
           if (!uses(factor, product.axes.back().var) || !uses_any(factor, {group.var, row.var})) return true;
           if (std::ranges::any_of(reads, [&](const Expr& read) { return reads_row(read, row, facts); })) return true;
           const Loop& picker = uses(factor, row.var) ? row : group;
           return !(uses(factor, row.var) && uses(factor, group.var)) && as_int(picker.extent) &&
                  std::ranges::none_of(reads, [&](const Expr& read) { return !editor_.is_early(read->buffer); });
         });
}

const Compute* Packing::for_one_row(const Node& node) {
  const RowLayout* layout = is_plain(node) ? layout_of(node.outputs[0].buffer) : nullptr;
  if (!layout) return nullptr;
  const auto [entry, is_new] = opened_.try_emplace(&node);
  if (is_new) {
    const Compute& whole = editor_.flat(node);
    const std::vector<Loop> rest = make_loops("i", layout->rest_shape());
    const Substitution at(vars_of(whole.axes), layout->indices_at({current_group(), row.var, vars_of(rest)}));
    Compute compute = rewrite_exprs(whole, [&](const Expr& e) { return e->op == Op::Var ? at(e) : e; });
    compute.axes = rest;
    compute.value = simplify_term(compute, facts_.inside(rest).inside(compute.reduction));
    if (!node.has(Trait::Contraction) || shares_matrices(compute)) entry->second = std::move(compute);
  }
  return entry->second ? &*entry->second : nullptr;
}

void Packing::keep(const Expr& is_kept, const std::string& name) {
  const Expr flag = editor_.tabulate(model_, "is_kept", cast(DType::I32, is_kept), std::array{group, row});
  const Expr all = editor_.facts().simplify(group.extent * row.extent);
  slots_ = {make_buffer("slots", DType::I64, {all + 1})};
  groups_ = {make_buffer("groups", DType::I64, {all})};
  rows_ = {make_buffer("rows", DType::I64, {all})};
  Builder b;
  const Expr next = b.cell("next", 0);
  b.loop("group", group.extent, LoopMark::Serial, [&](const Expr& i) {
    b.loop("row", row.extent, LoopMark::Serial, [&](const Expr& j) {
      // A row that is dropped is overwritten by the next, which saves a branch.
      const Expr slot = b.let("slot", next);
      b.set(slot_of(i, j), slot);
      b.set(groups_({slot}), i);
      b.set(rows_({slot}), j);
      b.set(next, slot + cast(DType::I64, Substitution({group.var, row.var}, {i, j})(flag)));
    });
  });
  b.set(slots_({all}), next);
  editor_.add(model_, "pack_rows", {slots_, groups_, rows_}, {{{.name = "slots", .body = b.finish()}}, {}});
  count_ = editor_.add_size(model_, name, slots_({all}), all);
}

Value Packing::add_packed(const Node& model, const OpKind& op, Compute compute, const Loop& slot,
                          const std::string& name) {
  const auto looked_up = [&](const Value& table, const Loop& loop) {
    const bool picks = !compute.reduction.empty() && as_int(loop.extent);
    return picks ? as_pick(table({slot.var}), loop.extent) : table({slot.var});
  };
  const Substitution at({group.var, row.var}, {looked_up(groups_, group), looked_up(rows_, row)});
  compute = rewrite_exprs(compute, [&](const Expr& e) { return e->op == Op::Var ? at(e) : e; });
  compute.axes.insert(compute.axes.begin(), slot);
  if (!compute.order.empty()) {
    compute.order.resize(compute.axes.size());
    std::iota(compute.order.begin(), compute.order.end(), 0);
  }
  return editor_.add(model, op, std::move(compute), name);
}

const Value& Packing::gathered(const Buffer& buffer) {
  Value& copy = copies_[buffer];
  if (copy) return copy;
  const RowLayout& layout = *layout_of(buffer);
  const std::vector<Loop> rest = make_loops("i", layout.rest_shape());
  const Expr element = load(buffer, layout.indices_at({current_group(), row.var, vars_of(rest)}));
  return copy = add_packed(model_, "pack", {.axes = rest, .value = element, .order = {0}}, {variable("slot"), count_},
                           buffer->name + ".packed");
}

Expr Packing::with_packed_reads(const Expr& e, const Loop& at, const Expr& slot, const Facts& facts, bool gathers) {
  return rewrite(e, [&](const Expr& read) {
    if (read->op != Op::Load || !(gathers || is_packed(read->buffer)) || !layout_of(read->buffer) ||
        !reads_row(read, at, facts))
      return read;
    const Value& packed = is_packed(read->buffer) ? packed_.at(read->buffer) : gathered(read->buffer);
    return packed(ops::joined({slot}, layout_of(read->buffer)->locate(read->args, facts).rest));
  });
}

void Packing::pack(const Node& node) {
  const Compute& opened = *for_one_row(node);
  const Facts facts = facts_.inside(opened.axes).inside(opened.reduction);
  const Loop slot{variable("slot"), count_};
  const Compute compute = rewrite_exprs(opened, [&](const Expr& e) {
    return e->op == Op::Load ? with_packed_reads(e, row, slot.var, facts, node.has(Trait::Contraction)) : e;
  });
  packed_[node.outputs[0].buffer] = add_packed(node, general_kind(node), compute, slot, node.outputs[0].name());
}

void Packing::unpack_into(const Node& node, const Exprs& reads) {
  Compute compute = editor_.flat(node);
  const Facts facts = editor_.facts().inside(compute.axes).inside(compute.reduction);
  const Expr old = compute.value;
  compute.value = rewrite(old, [&](const Expr& read) {
    if (read->op != Op::Load || !is_packed(read->buffer) ||
        std::ranges::none_of(reads, [&](const Expr& each) { return same(each, read); }))
      return read;
    const RowLayout::Place place = layout_of(read->buffer)->locate(read->args, facts);
    const Expr slot = slot_of(place.group, place.row);
    const Expr element = packed_.at(read->buffer)(ops::joined({slot}, place.rest));
    return if_else(slot < slot_of(place.group, place.row + 1), element, number(read->dtype, 0));
  });
  if (compute.value.is(old)) return;
  // The rows of a product are gathered once, and not for each of its columns.
  const auto is_column = [&](const Loop& axis) { return !is_int(axis.extent, 1) && !uses(old[0], axis.var); };
  if (node.has(Trait::Contraction) && !compute.value[0].is(old[0]) && std::ranges::any_of(compute.axes, is_column)) {
    compute.value = editor_.tabulate(node, "rows", compute.value[0], loops_in(compute)) * compute.value[1];
  }
  editor_.redefine(node, general_kind(node), compute);
}

}  // namespace treadle
