#pragma once

// How a kernel can compute some of its rows alone, and which rows of an operand it then reads.

#include <optional>
#include <unordered_map>

#include "arith/interval.h"
#include "ir/stage.h"

namespace treadle {

/// The axes of a buffer that a kernel's first loops run along: that of the images if there is one, then the rows'.
using RowAxes = std::vector<size_t>;

/// A kernel whose stages all start with the same loops, and touch only their own row of what the kernel writes.
struct RowWise {
  Exprs extents;  ///< Of those loops.
  std::unordered_map<Buffer, RowAxes> written;

  const Expr& rows() const { return extents.back(); }
};
std::optional<RowWise> match_row_wise(const StagedKernel& staged, size_t loops);

/// Row `r` reads the rows from `r * stride + reach.low` to `r * stride + reach.high`, of its own image.
struct RowReads {
  int64_t stride = 1;
  Interval reach;
};
std::optional<RowReads> match_row_reads(const StagedKernel& staged, const Buffer& operand, const RowAxes& axes);

}  // namespace treadle
