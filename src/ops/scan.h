#pragma once

#include "ops/common.h"

namespace treadle::ops {

/// Running sums along an axis. An exclusive sum leaves out its own element.
Value cumsum(GraphBuilder& g, const Value& x, int64_t axis, bool exclusive, bool reverse);

}  // namespace treadle::ops
