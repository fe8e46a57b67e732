#pragma once

#include "arith/facts.h"

namespace treadle {

/// Makes a user's code safe to run: each load, store and view is proved to be in bounds, or gets a check. One that is
/// sure to run and sure to be out of bounds is an `Error` now. Messages at run time start with `place`.
///
/// Where an index is linear in the loops around it, the check is of its whole range, and does not vary within them. So
/// they still vectorize and tensorize.
Stmt check_bounds(const Stmt& code, const Facts& facts, const std::string& place);

/// An index without the checks that `check_bounds` put on its terms.
Polynomial without_checks(const Expr& index);

}  // namespace treadle
