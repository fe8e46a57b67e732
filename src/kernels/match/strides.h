#pragma once

// How loops move through memory.

#include "ir/stage.h"

namespace treadle {

/// The simplified offset of every load and store in `code`, which runs inside `loops`.
Exprs offsets_in(const Stmt& code, std::span<const Loop> loops);
inline Exprs offsets_in(const Expr& e, std::span<const Loop> loops) { return offsets_in(invoke("", {e}), loops); }

/// A guess at how far `offset` moves when `loop` takes a step.
int64_t estimate_stride(const Expr& offset, const Loop& loop);

/// The loops, with the one that moves `offset` least innermost.
std::vector<Loop> sorted_by_stride(std::vector<Loop> loops, const Expr& offset);

/// Whether, for each offset, a step of `outer` is a whole run of `inner`, so that the two can be one loop at no cost.
bool is_contiguous(const Loop& outer, const Loop& inner, const Exprs& offsets);

/// Whether `code`, which runs inside `loops`, sees two of them only as one of their joint length, so that the inner can
/// run on past its end.
bool are_one_run(const Loop& outer, const Loop& inner, const Stmt& code, std::span<const Loop> loops);
inline bool are_one_run(const Loop& outer, const Loop& inner, const Stmt& code) {
  const Loop both[] = {outer, inner};
  return are_one_run(outer, inner, code, both);
}

/// The load that a stage only copies or converts, or null.
Expr copied_load(const Stage& stage);

}  // namespace treadle
