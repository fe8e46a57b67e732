#pragma once
// Products of a sparse matrix and a dense factor: matrix products in either order, and convolutions.

#include "ir/builder.h"
#include "kernels/contraction.h"
#include "kernels/kernels.h"

namespace treadle {

/// With no more tokens, each is multiplied by itself, with gathers.
constexpr int64_t kMostVectorTokens = 2;

/// sums[token, feature] = the sum over `depth` of matrix[feature, depth] * dense[token, depth]
struct SparseProduct {
  std::vector<Loop> tokens;
  Loop feature;
  std::vector<Loop> depth;  ///< In row-major order, they number the matrix's columns.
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

/// Of a group whose first stage has a routine. The matrix refers to that.
std::optional<std::pair<SparseProduct, BlockRows>> match_sparse_tensor(const StagedKernel& group, const Anchored& sum);

/// A matrix that is known at compile time. Each row's columns rise.
struct Entry {
  int64_t column = 0;
  double weight = 0;
};
using KnownRows = std::vector<std::vector<Entry>>;
int64_t count_entries(const KnownRows& rows);

/// The sums that stay in registers are `groups` times `rows` features by `vectors` of tokens.
struct SparseTiling {
  int lanes = 1;
  int vectors = 1;
  int rows = 1;       ///< Neighbours, which share their columns.
  int groups = 1;     ///< Each has its own columns.
  int64_t chunk = 1;  ///< The features of a task.

  int64_t tokens() const { return int64_t{vectors} * lanes; }
};

/// A known matrix as a list of visits for each chunk of features. A visit takes some steps for a tile of rows, in each
/// of which every group has an offset into the packed tokens, and a weight for each row.
struct Visits {
  Tensor chunks;  ///< The first visit of each, and the end.
  Tensor visits;  ///< For each, its first step and the groups' first rows; then the end of the steps.
  Tensor offsets;
  Tensor weights;
};

// sparse_plan.cpp: the cost model, and the layout of constants.
SparseTiling choose_sparse_tiling(const SparseProduct& product, int64_t block_height, bool is_known,
                                  const Target& target, Choices& choices);
/// The block height that takes least time, and that time as a share of the dense product's. Unless `may_fill`, a block
/// holds no zero that is not stored.
std::pair<int64_t, double> choose_block_height(const SparseProduct& product, const KnownRows& rows, bool may_fill,
                                               const Target& target);
Visits plan_visits(const SparseProduct& product, const KnownRows& rows, const SparseTiling& tiling,
                   const Target& target);

// sparse_generator.cpp
void multiply_tiles(Builder& b, const SparseProduct& product, const SparseTiling& tiling, const BlockRows& matrix);
/// `tables` has a buffer for each member of a `Visits`.
void multiply_tiles(Builder& b, const SparseProduct& product, const SparseTiling& tiling,
                    const std::vector<Buffer>& tables);
// sparse_vectors.cpp: for too few tokens to fill a vector.
void multiply_vectors(Builder& b, const SparseProduct& product, const BlockRows& matrix, const Target& target);

}  // namespace treadle
