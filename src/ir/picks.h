#pragma once

// A product in which each row picks its matrix from a stack, as the tokens of a mixture of experts do.

#include <optional>

#include "ir/stage.h"

namespace treadle {

/// A loaded index that is known to be below `count`, in the form that shows that to `match_picked_matrix`.
Expr as_pick(const Expr& index, const Expr& count);

struct PickedMatrix {
  Expr pick;    ///< The number of a row's matrix.
  Loop matrix;  ///< Over the stack.
  Expr factor;  ///< With the variable of that loop in place of `pick`.
};
std::optional<PickedMatrix> match_picked_matrix(const Expr& factor);

}  // namespace treadle
