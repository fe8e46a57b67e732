#pragma once

// A block's tile of a matrix product. Slices of both factors pass through shared memory, and each thread keeps a small
// tile of sums in registers. The next slices are on their way while these are multiplied.

#include "kernels/gpu/blocks.h"
#include "kernels/match/strides.h"

namespace treadle::gpu {

struct TileShape {
  int64_t across = 16;  ///< The threads along a row.
  int64_t own_rows = 4;
  int64_t own_columns = 4;
  int64_t slice = 16;  ///< Steps along K.

  int64_t down() const { return kThreads / across; }
  int64_t rows() const { return down() * own_rows; }
  int64_t columns() const { return across * own_columns; }
  /// Of a thread's own row or column in the tile. Up to four are neighbours, which one load from shared memory gets.
  Expr row(const Expr& thread, const Expr& i) const;
  Expr column(const Expr& thread, const Expr& j) const;
};

struct Factor {
  /// Takes a row or column of the tile, and a step along K, which is in range.
  std::function<Expr(const Expr& index, const Expr& step)> element;
  bool runs_along_k = false;  ///< In memory.
};

class TileProduct {
 public:
  /// Inside a block loop.
  TileProduct(Builder& b, const TileShape& shape, DType dtype);

  /// Memory for sums, by thread, own row and own column.
  Buffer allocate(const std::string& name) const;
  /// Runs `body` for each of a thread's sums, with the indices of it.
  void each_sum(const Expr& thread, const std::function<void(const Exprs&)>& body) const;
  void clear(const Buffer& sums) const;
  void add(const Buffer& sums, const Expr& length, const Factor& left, const Factor& right) const;

 private:
  Builder& b_;
  TileShape shape_;
  DType dtype_;
  std::array<Buffer, 2> slices_;
};

/// Whether a factor, which runs inside `loops`, lies in memory along `k` rather than along `other`.
inline bool runs_along_k(const Expr& factor, const Loop& k, const Loop& other, std::span<const Loop> loops) {
  const Exprs offsets = offsets_in(factor, loops);
  return !offsets.empty() && estimate_stride(offsets.back(), k) < estimate_stride(offsets.back(), other);
}

}  // namespace treadle::gpu
