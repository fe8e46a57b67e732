#pragma once

// The rounding error of a running sum of floats grows with the number of its terms. So a long sum is taken in short
// runs. After each run, the partial sum moves into a total, and what that addition rounds away stays behind to start
// the next run. This is Kahan's summation with a run for each term: the error is that of one run, at any length.

#include "ir/builder.h"

namespace treadle {

/// How a sum is cut up, in steps of one accumulator.
struct SumRuns {
  int64_t longest_uncut = 0;
  int64_t length = 0;
};

/// For a sum that waits on its loads, which hide the work between runs.
constexpr SumRuns kPlainRuns{256, 32};
/// For a tile of sums of products, which keeps the arithmetic units busy.
constexpr SumRuns kTileRuns{4096, 256};

/// Whether a sum with this many steps is, or at run time may be, too long to leave uncut.
inline bool may_be_long(const Expr& steps, const SumRuns& runs) {
  return as_int(steps).value_or(runs.longest_uncut + 1) > runs.longest_uncut;
}

/// Cuts each long sum of float32 or float64 into runs. A sum is a loop marked as a reduction, in which some buffer is
/// only ever added to, at places that the loop does not move. A sum whose length is known only at run time gets both
/// forms. If `runs` is not given, it follows from the shape of each sum.
Stmt cut_long_sums(const Stmt& code, const std::optional<SumRuns>& runs = {});

/// The two numbers whose exact sum is `total + part`: the nearest float, and the rest. The rest of an infinity or a NaN
/// is zero.
struct Carried {
  Expr total;
  Expr rest;
};
Carried carry(Builder& b, const Expr& total, const Expr& part);

}  // namespace treadle
