#pragma once

// What the op families share: axes, broadcasting and operand checks.

#include <string_view>

#include "graph/builder.h"

namespace treadle::ops {

using Ints = std::vector<int64_t>;
using Indices = const Exprs&;

/// An axis in [0, rank), from one that may count from the end.
int normalize_axis(int64_t axis, int rank);
/// For each of `rank` axes, whether it is in `axes`. Naming one twice is an `Error`.
std::vector<bool> axis_mask(const Ints& axes, int rank);
/// first, first + 1, ..., end - 1.
Ints axis_range(int64_t first, int64_t end);

/// The axes of an (N, C, ...) tensor, with the channels innermost.
std::vector<int> channels_last_order(int rank);

/// `exprs[first, end)`; negative positions count from the end.
Exprs part(const Exprs& exprs, int first, std::optional<int> end = {});
Exprs joined(Exprs first, const Exprs& second);
Exprs replaced(Exprs exprs, int position, const Expr& e);

/// NumPy's rule. Where the facts cannot decide it, a check at run time does.
Exprs broadcast_shapes(GraphBuilder& g, const Exprs& a, const Exprs& b);
/// The indices into an operand of shape `from` for the element `at` of a result of shape `to`.
Exprs broadcast_indices(const GraphBuilder& g, const Exprs& from, const Exprs& to, Indices at);
/// Requires that `x` broadcasts to `shape` without enlarging it.
void require_broadcastable(GraphBuilder& g, const Value& x, const Exprs& shape);

/// Adds a node that a generator can take as `routine`. Its definition is `body`, inside `loops`.
void add_routine(GraphBuilder& g, const OpKind& op, const Values& outputs, std::vector<Loop> loops, const Stmt& body,
                 Routine routine);

/// The stage that fills a declared value with zeros.
Stage zero_stage(const Value& value);

/// A Compute that is stored, with its axes in this order; by default row-major.
Value table(GraphBuilder& g, const OpKind& op, const Exprs& shape, const std::function<Expr(Indices)>& element,
            std::vector<int> order = {});

/// Requires exactly this shape.
void require_shape(GraphBuilder& g, const Value& x, const Exprs& shape);
void require_rank(const Value& x, int rank);
void require_integer(const Value& x);
void require_same_dtype(const Values& values);
void require_float(const Value& x);
/// A number or a bool, and not a code that only converts.
void require_comparable(const Value& x);
void require_numeric(const Value& x);
void require_rank_at_least(const Value& x, int rank);

}  // namespace treadle::ops
