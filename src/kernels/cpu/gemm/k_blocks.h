#pragma once

#include <algorithm>

#include "ir/stage.h"
#include "ir/visit.h"
#include "kernels/cpu/vectors.h"

namespace treadle {

/// The loops along K, cut into blocks. One loop is cut into chunks; those outside it step from block to block, and
/// those inside it run whole in each.
class KBlocks {
 public:
  KBlocks(const std::vector<Loop>& loops, int64_t most_steps) {
    size_t cut = loops.size() - 1;
    int64_t inner_steps = 1;
    // A little over the limit is better than a second block.
    const auto fits = [&](const Loop& loop) {
      return as_int(loop.extent) && *as_int(loop.extent) * inner_steps <= most_steps * 5 / 4;
    };
    for (; cut > 0 && fits(loops[cut]); --cut) inner_steps *= loops[cut].extent->value.i;
    outer_.assign(loops.begin(), loops.begin() + static_cast<ptrdiff_t>(cut));
    inner_.assign(loops.begin() + static_cast<ptrdiff_t>(cut), loops.end());
    const Expr& extent = inner_[0].extent;
    const int64_t longest = std::max<int64_t>(most_steps / inner_steps, 1);
    // An empty sum still takes one block, which makes it zero.
    chunks_ = fits(inner_[0]) ? 1 : max(ceil_div(extent, longest), 1);
    chunk_ = as_int(extent) ? ceil_div(extent, chunks_) : longest;
    steps_ = chunk_->value.i * inner_steps;
  }

  Expr count() const { return count_of(outer_) * chunks_; }
  /// The most steps in a block.
  int64_t steps() const { return steps_; }

  struct Block {
    std::vector<Loop> loops;
    Expr step;        ///< Counts the iterations of `loops`.
    Substitution at;  ///< Gives the original loops' variables in terms of `loops`.
  };

  Block block(const Expr& index) const {
    Exprs extents = extents_of(outer_);
    extents.push_back(chunks_);
    const Exprs at = delinearize(index, extents);
    Block block{inner_, {}, Substitution(vars_of(outer_), at)};
    const Expr first = is_int(chunks_, 1) ? 0 : at.back() * chunk_;
    const Expr& whole = inner_[0].extent;
    block.loops[0] = {variable("k"), piece_of(whole, first, chunk_), LoopMark::Reduction};
    block.at.set(inner_[0].var, first + block.loops[0].var);
    block.step = linearize(vars_of(block.loops), extents_of(block.loops));
    return block;
  }

 private:
  std::vector<Loop> outer_;
  std::vector<Loop> inner_;
  Expr chunk_;
  Expr chunks_;
  int64_t steps_ = 0;
};

}  // namespace treadle
