#pragma once

// Exporters compute shapes with ordinary tensor ops. Evaluating those ops' definitions symbolically turns each element
// of such a tensor back into an expression over dimensions.

#include "graph/graph.h"

namespace treadle {

/// The element at a row-major position, if it is a constant or tracked; else null. It marks a constant as inlined.
Expr known_element(const Value& value, int64_t position);

/// Every element of a small Compute over `inputs`, null where one depends on data. Nothing if it is not small.
std::optional<Exprs> track(const Compute& compute, const Values& inputs, const Facts& facts);

}  // namespace treadle
