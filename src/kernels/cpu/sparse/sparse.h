#pragma once
// The parts of the generator for sparse products.

#include "ir/builder.h"
#include "kernels/match/sparse.h"
#include "schedule/choices.h"

namespace treadle {

/// With no more tokens, each is multiplied by itself, with gathers.
constexpr int64_t kMostVectorTokens = 2;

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

// tiling.cpp: the cost model, and the layout of constants.
SparseTiling choose_sparse_tiling(const SparseProduct& product, int64_t block_height, bool is_known,
                                  const Target& target, Choices& choices);
/// The block height that takes least time, and that time as a share of the dense product's. Unless `may_fill`, a block
/// holds no zero that is not stored.
std::pair<int64_t, double> choose_block_height(const SparseProduct& product, const KnownRows& rows, bool may_fill,
                                               const Target& target);
Visits plan_visits(const SparseProduct& product, const KnownRows& rows, const SparseTiling& tiling,
                   const Target& target);

// tiles.cpp
void multiply_tiles(Builder& b, const SparseProduct& product, const SparseTiling& tiling, const BlockRows& matrix);
/// `tables` has a buffer for each member of a `Visits`.
void multiply_tiles(Builder& b, const SparseProduct& product, const SparseTiling& tiling,
                    const std::vector<Buffer>& tables);
// vectors.cpp: for too few tokens to fill a vector.
void multiply_vectors(Builder& b, const SparseProduct& product, const BlockRows& matrix, const Target& target);

}  // namespace treadle
