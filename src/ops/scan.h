#pragma once

#include "ops/common.h"

namespace treadle::ops {

/// The running fold of tuples along an axis, by any associative function. It needs no identity.
Values associative_scan(GraphBuilder& g, const Values& xs, const std::shared_ptr<const Reducer>& combine, int64_t axis,
                        bool reverse);

/// Running sums and products. An exclusive one leaves out its own element.
Value cumsum(GraphBuilder& g, const Value& x, int64_t axis, bool exclusive, bool reverse);
Value cumprod(GraphBuilder& g, const Value& x, int64_t axis, bool exclusive, bool reverse);

/// The running logarithm of the sum of exponentials.
Value log_cumsum_exp(GraphBuilder& g, const Value& x, int64_t axis);

/// How a scan carries its fold over long distances: as `combine` does, but a float32 sum in float64.
std::shared_ptr<const Reducer> carry_of(const std::shared_ptr<const Reducer>& combine);
/// `values`, in the dtypes that a reducer works on.
Exprs operands_for(const Reducer& reducer, Exprs values);

}  // namespace treadle::ops
