#pragma once

#include "ir/stmt.h"

namespace treadle {

struct Reducer;

/// A mask is packed into words of this many bits, and its true elements are counted by chunks of this many words.
constexpr int64_t kMaskWord = 64;
constexpr int64_t kMaskChunk = 128;
constexpr int64_t kMaskChunkBits = kMaskWord * kMaskChunk;

/// What a stage computes, said so that a generator can do it by another algorithm. The operands are any expressions
/// over the axes, which is how their producers fuse in. The results are addresses.
struct Routine {
  enum class Kind : uint8_t {
    /// The operand is a bool. The results are its words, in row-major order, and how many bits are set before each
    /// chunk, and in all.
    PackMask,
    /// Each operand, at the positions where a mask is true, goes to the run that starts at its result. The parameters
    /// are the results of that mask's `PackMask`.
    Compact,
    /// Folds the operands with `reducer`, in order, along the axis that is marked serial. At each element, each result
    /// gets its parameter, in which the reducer's left variables stand for the fold so far.
    Scan,
    /// The operand is an unsigned key. Along the last axis, the result gets the positions of the least keys, in order,
    /// the earlier of equals first. The parameter says how many.
    Rank,
    /// Non-maximum suppression along the last axis. The operands are a box's members, as `ops::suppresses` takes them.
    /// The parameters are the threshold, the most boxes to keep, and the count of candidates. The result is a bool.
    Suppress,
    /// Of a sum over a sparse row. The axes are a row of blocks, a stored block, the row and the column in a block, and
    /// then the columns of the whole matrix as one or more axes. The operands are the first block of a row, a block's
    /// column, a weight, and the dense factor. The parameter is the sum's own row of the matrix.
    SparseProduct,
    /// Softmax over the keys of some function of queries times keys, times values. The axes are any number of heads,
    /// then the query, the key, the depth, and the width of a value. The operands are the query, the key, the value and
    /// the logit. The parameters are the variable for the score in the logit, and whether a row of NaN gives zeros.
    Attention,
  };

  Kind kind = Kind::Scan;
  std::vector<Loop> axes;
  Exprs operands;
  Exprs results;
  Exprs parameters;
  std::shared_ptr<const Reducer> reducer;
};

}  // namespace treadle
