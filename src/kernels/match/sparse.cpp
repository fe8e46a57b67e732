#include "kernels/match/sparse.h"

#include <algorithm>

#include "ir/visit.h"

namespace treadle {

SparseProduct sparse_product_of(const FusedReduction& sum, const Expr& feature, std::vector<Loop> reduced,
                                const Expr& dense) {
  SparseProduct product{sum.outer, {},          std::move(reduced), dense, sum.outer.back().var.is(feature),
                        sum.sums,  sum.epilogue};
  const auto found = std::ranges::find(product.tokens, feature.get(), [](const Loop& loop) { return loop.var.get(); });
  product.feature = *found;
  product.tokens.erase(found);
  if (product.tokens.empty()) product.tokens = make_loops("token", {1});
  return product;
}

std::optional<std::pair<SparseProduct, BlockRows>> match_sparse_tensor(const StagedKernel& staged,
                                                                       const FusedReduction& sum) {
  const Routine& routine = *staged.stages[0].routine;
  const routines::SparseRow& r = *routine.as<routines::SparseRow>();
  const auto is_empty = [](const Loop& loop) { return is_int(loop.extent, 0); };
  if (r.row->op != Op::Var || std::ranges::any_of(axes_of(routine), is_empty)) return std::nullopt;

  BlockRows matrix{*as_int(r.row_in_block.extent), *as_int(r.column_in_block.extent)};
  matrix.start = [r](const Expr& row) { return Substitution(r.block_row.var, row)(r.first_entry); };
  matrix.column = [r](const Expr& entry) { return Substitution(r.entry.var, entry)(r.block_column); };
  matrix.weight = [r](const Expr& entry, const Expr& row, const Expr& column) {
    return Substitution({r.entry.var, r.row_in_block.var, r.column_in_block.var}, {entry, row, column})(r.weight);
  };
  return std::pair(sparse_product_of(sum, r.row, r.columns, r.dense), matrix);
}

}  // namespace treadle
