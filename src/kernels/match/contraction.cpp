#include "kernels/match/contraction.h"

#include <algorithm>

#include "arith/facts.h"
#include "ir/picks.h"
#include "ir/visit.h"
#include "kernels/match/strides.h"

namespace treadle {
namespace {

/// Narrower groups leave most lanes of a vector idle, and do better with the default schedule.
constexpr int64_t kNarrowestGroup = 4;

/// A product's factors, with the column cut into groups within which `a` does not change.
struct Factors {
  Expr a;
  Expr b;
  Loop group;
  Loop column;
  Substitution regroup;
};

std::optional<Factors> find_factors(const Expr& term, const Loop& column) {
  if (term->op != Op::Mul || term->has_check || term->has_call) return std::nullopt;
  for (const auto& [a, b] : {std::pair(term[0], term[1]), std::pair(term[1], term[0])}) {
    if (!a->has_load || !b->has_load || !uses(b, column.var)) continue;
    if (!uses(a, column.var)) return Factors{a, b, {variable("group"), 1}, column, {}};
    int64_t width = 0;
    visit(a,
          [&](const Expr& e) { width = e->op == Op::Div && e[0].is(column.var) ? as_int(e[1]).value_or(0) : width; });
    if (width < kNarrowestGroup || !is_int(column.extent % width, 0)) continue;
    const Loop loops[] = {{variable("group"), column.extent / width}, {variable("column"), width}};
    const Substitution regroup(column.var, loops[0].var * width + loops[1].var);
    const Expr grouped = Facts().inside(loops).simplify(regroup(a));
    if (!uses(grouped, loops[1].var)) return Factors{grouped, regroup(b), loops[0], loops[1], regroup};
  }
  return std::nullopt;
}

/// Cuts a reduced loop that `a` divides, as it does when it is a flattened view, into loops that need no division.
void split_divided_loops(Contraction& c, std::vector<Loop>& all_loops) {
  for (size_t i = 0; i < c.reduced.size(); ++i) {
    const Loop whole = c.reduced[i];
    int64_t divisor = 0;
    for (const Expr& offset : offsets_in(c.a, all_loops)) {
      visit(offset, [&](const Expr& e) {
        if ((e->op == Op::Div || e->op == Op::Mod) && e[0].is(whole.var))
          divisor = std::max(divisor, as_int(e[1]).value_or(0));
      });
    }
    if (divisor < 2 || !is_int(whole.extent % divisor, 0) || is_int(whole.extent, divisor)) continue;
    const Loop parts[] = {{variable("k"), whole.extent / divisor, whole.mark}, {variable("k"), divisor, whole.mark}};
    all_loops.insert(all_loops.end(), parts, parts + 2);
    const Substitution split(whole.var, parts[0].var * divisor + parts[1].var);
    c.a = Facts().inside(parts).simplify(split(c.a));
    c.b = split(c.b);
    c.reduced[i] = parts[0];
    c.reduced.push_back(parts[1]);
  }
}

/// Orders the reduced loops as `a` lies in memory, and merges those that follow on from each other there.
void arrange_reduced_loops(Contraction& c, std::vector<Loop> all_loops) {
  split_divided_loops(c, all_loops);
  Exprs offsets = offsets_in(c.a, all_loops);
  // Such as that of a zero point.
  std::erase_if(offsets, [&](const Expr& offset) { return !uses_any(offset, vars_of(c.reduced)); });
  if (!offsets.empty()) c.reduced = sorted_by_stride(c.reduced, offsets.back());
  for (size_t i = c.reduced.size() - 1; i > 0; --i) {
    const Loop outer = c.reduced[i - 1];
    const Loop inner = c.reduced[i];
    if (!is_contiguous(outer, inner, offsets_in(c.a, all_loops))) continue;
    const Loop merged{variable("k"), outer.extent * inner.extent, LoopMark::Reduction};
    const Substitution split({outer.var, inner.var}, {merged.var / inner.extent, merged.var % inner.extent});
    c.a = split(c.a);
    c.b = split(c.b);
    c.reduced[i - 1] = merged;
    c.reduced.erase(c.reduced.begin() + static_cast<ptrdiff_t>(i));
    all_loops.push_back(merged);
  }
}

/// Makes the stack of matrices the one batch loop, if `b` depends on the rows only through their picks.
void take_picks(Contraction& c, const std::vector<Loop>& rows) {
  const auto picked = match_picked_matrix(c.b);
  if (!picked || size_of(c.sums->dtype) != 4 || uses_any(picked->factor, vars_of(rows)) ||
      uses(picked->pick, c.column.var) || uses_any(picked->pick, vars_of(c.reduced)))
    return;
  c.b = Facts().inside({&picked->matrix, 1}).simplify(picked->factor);
  c.pick = picked->pick;
  c.batch = {picked->matrix};
}

std::optional<Contraction> match(const StagedKernel& staged, const ConstantOf& constant_of, bool takes_picks) {
  const auto sum = match_sum_of_products(staged);
  const auto factors = sum ? find_factors(sum->term(), sum->outer.back()) : std::nullopt;
  const Stage& summing = staged.stages[0];
  if (!factors || !is_box(summing.loops) || count_of(summing.loops)->has_load) return std::nullopt;

  Contraction c{.column = factors->column,
                .reduced = sum->reduced,
                .a = factors->a,
                .b = factors->b,
                .sums = sum->sums,
                .epilogue = factors->regroup(sum->epilogue),
                .precision = staged.precision};
  std::vector<Loop> outer = sum->outer;
  outer.pop_back();
  if (takes_picks && is_int(factors->group.extent, 1)) take_picks(c, outer);
  for (const Loop& loop : outer) (uses(c.b, loop.var) ? c.batch : c.rows).push_back(loop);
  if (!is_int(factors->group.extent, 1)) c.batch.push_back(factors->group);
  outer = summing.loops;
  outer.push_back(factors->group);
  arrange_reduced_loops(c, outer);
  if (c.reduced.size() > 1 && !as_ints(extents_of(c.reduced))) return std::nullopt;

  std::vector<Loop> of_b = c.batch;
  of_b.push_back(c.column);
  of_b.insert(of_b.end(), c.reduced.begin(), c.reduced.end());
  c.b_is_constant = is_constant_over(c.b, of_b, constant_of);
  // Packing `b` on every call repays only if several rows use it.
  const auto rows = as_int(count_of(c.rows));
  if (!c.b_is_constant && (c.rows.empty() || (c.pick && rows && rows <= as_int(count_of(c.batch)))))
    return std::nullopt;
  return c;
}

}  // namespace

bool is_contraction_term(const Expr& term, const Loop& column) { return find_factors(term, column).has_value(); }

std::optional<Contraction> match_contraction(const StagedKernel& staged, const ConstantOf& constant_of) {
  return match(staged, constant_of, false);
}

std::optional<Contraction> match_any_contraction(const StagedKernel& staged, const ConstantOf& constant_of) {
  return match(staged, constant_of, true);
}

}  // namespace treadle
