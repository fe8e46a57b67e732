#pragma once

// Random numbers. They are new each time that an op runs. With a seed, they follow the same sequence in every model
// that is loaded.

#include "ops/common.h"

namespace treadle::ops {

/// In [0, 1), as a float32 or a float64.
Value uniform(GraphBuilder& g, const Exprs& shape, DType dtype, std::optional<double> seed);

/// With mean 0 and variance 1, as a float32 or a float64.
Value normal(GraphBuilder& g, const Exprs& shape, DType dtype, std::optional<double> seed);

/// `count` draws of a column for each row, with chances in proportion to the exponentials of `logits`.
Value multinomial(GraphBuilder& g, const Value& logits, const Expr& count, std::optional<double> seed);

}  // namespace treadle::ops
