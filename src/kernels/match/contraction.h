#pragma once

// One generator for every sum of products in which both factors are reused: matrix products and convolutions.

#include <optional>

#include "kernels/match/reduction.h"

namespace treadle {

/// sums[batch, row, column] = the sum over k of a[batch, row, k] * b[batch, k, column]
///
/// `a` and `b` are any expressions over those loops, so strides, windows and casts need no special cases.
struct Contraction {
  std::vector<Loop> batch;
  std::vector<Loop> rows;
  Loop column;                ///< Innermost in the result.
  std::vector<Loop> reduced;  ///< Together they are K. They are in the order in which `a` lies in memory.
  Expr a;
  Expr b;
  bool b_is_constant = false;
  Buffer sums;
  Stmt epilogue;  ///< Runs once for each element, and reads its sum from `sums`.
  Precision precision = Precision::Float32;
  Expr pick;  ///< If not null, each row is multiplied by only one batch of `b`, which has this number.
};

/// Whether `term` is a product in which one factor is the same for a whole run of `column`.
bool is_contraction_term(const Expr& term, const Loop& column);

std::optional<Contraction> match_contraction(const StagedKernel& staged, const ConstantOf& constant_of);
/// The same, but it also takes a product whose rows pick their matrices, as ir/picks.h describes.
std::optional<Contraction> match_any_contraction(const StagedKernel& staged, const ConstantOf& constant_of);

}  // namespace treadle
