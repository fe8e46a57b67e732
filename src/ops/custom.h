#pragma once

// Ops that a user defines. Their accesses are proved to be in bounds, or checked.

#include "ops/common.h"

namespace treadle::ops {

/// `axes` gives the shape. Each term is folded over `reduction` by `reducer`, from `init` if given; with no reducer,
/// the one term is the element. Returns a value for each term.
Values user_compute(GraphBuilder& g, const std::vector<Loop>& axes, std::vector<Loop> reduction, const Exprs& terms,
                    const std::variant<std::monostate, Op, std::shared_ptr<const Reducer>>& reducer, const Expr& init);

/// `outputs`, which were declared, start as zeros, and then `body` runs.
void user_loops(GraphBuilder& g, const Values& outputs, const Stmt& body);

}  // namespace treadle::ops
