#include "kernels/match/reduction.h"

#include <algorithm>

#include "ir/visit.h"

namespace treadle {

Expr summed_product(const Stage& stage) {
  const Stmt& update = stage.body;
  if (!stage.init || update->kind != StmtKind::Store || update->args[0]->op != Op::Add) return {};
  const Expr& sum = update->args[0];
  return sum[0]->buffer == update->buffer && sum[1]->op == Op::Mul ? sum[1] : Expr();
}

std::optional<FusedReduction> match_fused_reduction(const StagedKernel& staged) {
  if (staged.stages.size() != 2 || staged.temporaries.size() != 1) return std::nullopt;
  const Stage& folding = staged.stages[0];
  const Stage& finishing = staged.stages[1];
  if (!folding.init || folding.body->kind != StmtKind::Store || folding.body->buffer != staged.temporaries[0] ||
      finishing.init)
    return std::nullopt;
  FusedReduction fold{loops_marked(folding, LoopMark::Independent), loops_marked(folding, LoopMark::Reduction),
                      folding.init->args[0], folding.body->args[0], staged.temporaries[0]};
  const Op op = fold.update->op;
  if ((op != Op::Add && op != Op::Mul && op != Op::Min && op != Op::Max) || fold.update[0]->buffer != fold.sums ||
      reads_buffer(fold.term(), fold.sums) || fold.outer.empty() || fold.reduced.empty() ||
      !same(extents_of(fold.outer), extents_of(finishing.loops)))
    return std::nullopt;
  fold.epilogue = Substitution(vars_of(finishing.loops), vars_of(fold.outer))(finishing.body);
  const auto reads_own_sum = [&](const Access& read) {
    return read.buffer != fold.sums || same(read.indices, indices_of(folding.body));
  };
  const auto is_empty = [](const Loop& loop) { return is_int(loop.extent, 0); };
  if (!std::ranges::all_of(reads_of(fold.epilogue), reads_own_sum) || std::ranges::any_of(folding.loops, is_empty))
    return std::nullopt;
  return fold;
}

std::optional<FusedReduction> match_sum_of_products(const StagedKernel& staged) {
  auto sum = match_fused_reduction(staged);
  return sum && summed_product(staged.stages[0]) && same(sum->start, number(sum->start->dtype, 0)) ? sum : std::nullopt;
}

std::optional<FusedReduction> match_ragged_reduction(const StagedKernel& staged) {
  auto fold = match_fused_reduction(staged);
  if (!fold || fold->reduced.size() != 1 || !fold->reduced[0].extent->has_load || !is_box(fold->outer))
    return std::nullopt;
  return fold;
}

Stmt with_sum(const Stmt& epilogue, const Buffer& sums, const Expr& sum) {
  return rewrite_exprs(epilogue, [&](const Expr& e) { return e->buffer == sums ? sum : e; });
}

bool is_constant_over(const Expr& factor, std::span<const Loop> loops, const ConstantOf& constant_of) {
  return std::ranges::all_of(loads_in(factor), [&](const Expr& read) { return constant_of(read->buffer); }) &&
         free_variables(nest(loops, invoke("", {factor}))).empty();
}

}  // namespace treadle
