#pragma once

// What passes ask about the values of a weight.

#include "graph/graph.h"

namespace treadle {

/// The constant matrix of a product, or its stack of them, if it is too large to stay in cache. Else null.
Value large_matrix_of(const Node& node);

/// The constant matrix that a node gathers from, along this axis. Else null.
Value gathered_matrix_of(const Node& node, int axis);

/// False if a tensor of float32 or of 16-bit floats has an infinity or a NaN.
bool is_finite(const Tensor& tensor);

/// A 16-bit float type that holds every element of a float32 tensor exactly, if there is one.
std::optional<DType> exact_half_type(const Tensor& tensor);

/// Makes a Compute node read `to` in place of `from`. `element` gets the indices of each old read.
void replace_input(Node& node, const Value& from, const Value& to, const std::function<Expr(const Exprs&)>& element);

}  // namespace treadle
