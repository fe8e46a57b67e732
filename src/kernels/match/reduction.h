#pragma once

// The form in which the generators find a reduction and its epilogue.

#include <optional>

#include "kernels/implementation.h"

namespace treadle {

/// The product in a stage of the form `sum = sum + x * y`, or null.
Expr summed_product(const Stage& stage);

/// Two stages: one that reduces into a temporary, and an elementwise one that reads each result in its place.
struct FusedReduction {
  std::vector<Loop> outer;
  std::vector<Loop> reduced;
  Expr start;
  Expr update;  ///< An Add, Mul, Min or Max of the result so far and a term.
  Buffer sums;
  Stmt epilogue;  ///< In terms of `outer`.

  const Expr& term() const { return update[1]; }
};
std::optional<FusedReduction> match_fused_reduction(const StagedKernel& staged);
/// One that sums products, from zero.
std::optional<FusedReduction> match_sum_of_products(const StagedKernel& staged);
/// One with a single reduced loop, whose length is data: a sum over a node's edges, or over a compressed row.
std::optional<FusedReduction> match_ragged_reduction(const StagedKernel& staged);
/// What such a length is taken to be, where work is divided among threads.
constexpr int64_t kTypicalLength = 16;
/// An epilogue that has `sum` in place of its element of `sums`.
Stmt with_sum(const Stmt& epilogue, const Buffer& sums, const Expr& sum);

/// Whether `factor` is made of constants and the variables of `loops` alone.
bool is_constant_over(const Expr& factor, std::span<const Loop> loops, const ConstantOf& constant_of);

}  // namespace treadle
