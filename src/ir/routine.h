#pragma once

// A routine says what a stage computes in such a way that a generator can use another algorithm for it. Its operands
// are any expressions over its axes, which is how their producers fuse in. Its results are addresses.

#include <variant>

#include "ir/stmt.h"

namespace treadle {

struct Reducer;

/// A mask is packed into words of this many bits, and its true elements are counted by chunks of this many words.
constexpr int64_t kMaskWord = 64;
constexpr int64_t kMaskChunk = 128;
constexpr int64_t kMaskChunkBits = kMaskWord * kMaskChunk;

namespace routines {

/// Turns bools into bits, in row-major order.
struct PackMask {
  std::vector<Loop> axes;
  Expr condition;
  Expr words;   ///< Where the bits go.
  Expr counts;  ///< Where the number of set bits before each chunk goes, and then their total.
};

/// Copies the elements at which a mask is true, in row-major order.
struct Compact {
  std::vector<Loop> axes;
  Exprs values;
  Exprs results;  ///< The start of a run for each of `values`.
  Expr words;     ///< These two are the results of the mask's `PackMask`.
  Expr counts;
};

/// A running fold along the axis that is marked serial.
struct Scan {
  std::vector<Loop> axes;
  std::shared_ptr<const Reducer> reducer;
  Exprs terms;  ///< The tuple that joins the fold.
  Exprs results;
  Exprs outputs;  ///< What each result gets. The reducer's left variables stand for the fold so far.
};

/// The positions of the least keys along the last axis, in order. Of equal keys, the earlier comes first.
struct Rank {
  std::vector<Loop> axes;
  Expr key;  ///< An unsigned integer.
  Expr result;
  Expr count;  ///< How many positions are wanted.
};

/// Non-maximum suppression along the last axis.
struct Suppress {
  std::vector<Loop> axes;
  Exprs box;    ///< As `ops::suppresses` takes it.
  Expr result;  ///< A bool: whether the box is kept.
  Expr threshold;
  Expr most_kept;
  Expr candidates;  ///< How many places on the last axis hold a box.
};

/// A sum over one row of a sparse matrix, which is stored as compressed rows of blocks.
struct SparseRow {
  Loop block_row;
  Loop entry;  ///< A stored block.
  Loop row_in_block;
  Loop column_in_block;
  std::vector<Loop> columns;  ///< Of the whole matrix, as one or more axes.
  Expr first_entry;           ///< Of `block_row`.
  Expr block_column;          ///< Of `entry`.
  Expr weight;                ///< At a place in `entry`.
  Expr dense;                 ///< The other factor, at `columns`.
  Expr row;                   ///< The row of the matrix that this sum is over.
};

/// softmax(logit(q @ k.T)) @ v
struct Attention {
  std::vector<Loop> heads;  ///< With the batch.
  Loop query;
  Loop key;
  Loop head_dim;   ///< Of a query and a key.
  Loop value_dim;  ///< Of a value and a result.
  Expr q;
  Expr k;
  Expr v;
  Expr logit;  ///< A function of `score`, which applies the scale and any mask.
  Expr result;
  Expr score;               ///< A variable that stands for the dot product of a query and a key.
  bool zeroes_nan = false;  ///< Whether a row of NaN weights gives zeros.

  // Only kernels for CPUs know these. Each may be null, and is from 0 to its loop's extent.

  Expr query_count;  ///< How many queries a head has, if heads differ in that.
  /// A query attends to the keys from `first_key` up to `end_key`. Those of its head's other queries may be read too,
  /// so `logit` has to hide them.
  Expr first_key;
  Expr end_key;
};

}  // namespace routines

struct Routine {
  std::variant<routines::PackMask, routines::Compact, routines::Scan, routines::Rank, routines::Suppress,
               routines::SparseRow, routines::Attention>
      definition;

  template <class Kind>
  const Kind* as() const {
    return std::get_if<Kind>(&definition);
  }
};

/// The fields of a routine by their roles, for passes that treat all kinds alike.
struct RoutineFields {
  std::vector<Loop*> axes;
  std::vector<Expr*> operands;  ///< What it reads at each point of its axes.
  std::vector<Expr*> others;    ///< Its results and parameters.
};
RoutineFields fields_of(Routine& routine);

std::vector<Loop> axes_of(Routine routine);
Exprs operands_of(Routine routine);

}  // namespace treadle
