#include "kernels/cpu/gemm/row_offsets.h"

#include <algorithm>

#include "arith/facts.h"

namespace treadle {

RowOffsets::RowOffsets(const Contraction& c, const Loop& row, int64_t most_rows)
    : c_(c), row_(row), most_rows_(most_rows) {}

Expr RowOffsets::offset_of_row(const Expr& part) {
  Exprs at(c_.rows.size(), 0);
  if (!at.empty()) at.back() = row_.var;
  const Substitution innermost(vars_of(c_.rows), at);
  const Substitution linear(row_.var, linearize(vars_of(c_.rows), extents_of(c_.rows)));
  if (Polynomial(part - linear(innermost(part))).terms().empty()) return innermost(part);

  auto list = std::ranges::find_if(lists_, [&](const auto& known) { return same(known.first, part); });
  if (list == lists_.end()) list = lists_.emplace(list, part, make_buffer("offsets", DType::I64, {most_rows_}));
  return load(list->second, {row_.var - first_});
}

Stmt RowOffsets::flatten(const Stmt& code) {
  const Facts facts = Facts().inside(c_.batch).inside(c_.rows).inside({&c_.column, 1});
  const std::vector<Buffer> outer = free_buffers(code);
  const Stmt flat = rewrite_accesses(code, [&](const Access& access) {
    const Buffer& whole = access.buffer;
    const Expr offset = offset_in(whole, access.indices);
    if (whole == c_.sums || !uses_any(offset, vars_of(c_.rows)) || offset->has_load || offset->has_check ||
        std::ranges::count(outer, whole) == 0)
      return access;
    // A term belongs to the row if it has a row's variable, and besides only what is fixed for a task.
    Exprs fixed = free_variables(invoke("", {product(whole->shape), product(whole->strides), count_of(c_.rows)}));
    for (const Loop& loop : c_.rows) fixed.push_back(loop.var);
    const Polynomial all(facts.simplify(offset));
    Polynomial of_row;
    for (const Term& term : all.terms()) {
      const auto is_fixed = [&](const Expr& var) { return std::ranges::count(fixed, var.get(), &Expr::get) > 0; };
      if (uses_any(product(term.atoms), vars_of(c_.rows)) && std::ranges::all_of(free_variables(term.atoms), is_fixed))
        of_row = of_row + Polynomial(term);
    }
    auto view = std::ranges::find(views_, whole, &std::pair<Buffer, Buffer>::first);
    if (view == views_.end())
      view = views_.emplace(view, whole, make_buffer(whole->name, whole->dtype, {product(whole->shape)}));
    return Access{view->second, {offset_of_row(of_row.expr()) + (all - of_row).expr()}};
  });
  return at_position(c_.rows, row_.var)(flat);
}

bool RowOffsets::moves_with_rows(const Buffer& buffer) const {
  return std::ranges::count(views_, buffer, &std::pair<Buffer, Buffer>::second) > 0;
}

Stmt RowOffsets::named(Builder& b, const Stmt& code) const {
  std::unordered_map<Buffer, Expr> names;
  return rewrite_exprs(code, [&](const Expr& e) {
    if (!e->buffer || std::ranges::count(lists_, e->buffer, &std::pair<Expr, Buffer>::second) == 0) return e;
    Expr& name = names[e->buffer];
    return name ? name : name = b.index("offset", e);
  });
}

void RowOffsets::open(Builder& b, const Expr& first, const Expr& count) const {
  for (const auto& [whole, flat] : views_) b.add(view(flat, address(whole, Exprs(whole->shape.size(), 0))));
  if (lists_.empty()) return;
  b.add(let(first_, first));
  for (const auto& [part, list] : lists_) b.add(alloc(list));
  Exprs counters;
  for (const Expr& index : delinearize(first, extents_of(c_.rows))) counters.push_back(b.cell("pixel", index));
  b.loop("listed", count, LoopMark::Serial, [&](const Expr& i) {
    Exprs at;
    for (const Expr& counter : counters) at.push_back(b.index("pixel", counter));
    for (const auto& [part, list] : lists_) b.store(list, {i}, Substitution(vars_of(c_.rows), at)(part));
    Expr steps = b.let("has_next", first + i + 1 < row_.extent);
    for (size_t axis = at.size(); axis-- > 0;) {
      const Expr next = b.let("next", at[axis] + cast(DType::I64, steps));
      steps = axis == 0 ? false : b.let("wraps", eq(next, c_.rows[axis].extent));
      b.set(counters[axis], select(steps, 0, next));
    }
  });
}

}  // namespace treadle
