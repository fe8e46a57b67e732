#pragma once

// Products of a sparse matrix and a dense factor: matrix products in either order, and convolutions.

#include "kernels/match/reduction.h"

namespace treadle {

/// sums[token, feature] = the sum over k of matrix[feature, k] * dense[token, k]
struct SparseProduct {
  std::vector<Loop> tokens;
  Loop feature;
  std::vector<Loop> reduced;  ///< In row-major order, they number the matrix's columns.
  Expr dense;
  bool feature_is_innermost = false;  ///< In the result.
  Buffer sums;
  Stmt epilogue;
  /// Only for a dense matrix whose zeros are skipped: whether it has one here. Such a zero still makes NaN of an
  /// infinity or a NaN in `dense`, so where there is one of those, the terms that were skipped are added after all.
  std::function<Expr(const Expr& feature, const Expr& column)> has_zero;

  Expr token_count() const { return count_of(tokens); }
  Stmt epilogue_with(const Expr& sum) const { return with_sum(epilogue, sums, sum); }
};

/// A matrix as compressed rows of blocks, in memory.
struct BlockRows {
  int64_t height = 1;
  int64_t width = 1;
  std::function<Expr(const Expr& row)> start;
  std::function<Expr(const Expr& entry)> column;
  std::function<Expr(const Expr& entry, const Expr& row, const Expr& column)> weight;
};

/// `sum` as a product by a matrix whose rows go with the loop `feature`.
SparseProduct sparse_product_of(const FusedReduction& sum, const Expr& feature, std::vector<Loop> reduced,
                                const Expr& dense);

/// For stages of which the first has a `routines::SparseRow`.
std::optional<std::pair<SparseProduct, BlockRows>> match_sparse_tensor(const StagedKernel& staged,
                                                                       const FusedReduction& sum);

}  // namespace treadle
