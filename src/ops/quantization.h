#pragma once

// Tensors of small integers that stand for (integer - zero) * scale.

#include "ops/common.h"

namespace treadle::ops {

/// The scale and the zero point each have one element; or one for each position on `axis`; or with a `block`, the
/// tensor's own shape, but for one element per block on that axis. The zero point may be absent.
struct Quantization {
  Value scale;
  Value zero;
  int64_t axis = 1;
  int64_t block = 0;
  bool saturates = true;  ///< Of 8-bit floats.

  /// For the op table.
  auto fields() { return std::tie(scale, zero, axis, block); }
};

/// Rounds to nearest even, and saturates. The division is in `precision`.
Value quantize(GraphBuilder& g, const Value& x, const Quantization& q, DType dtype, DType precision = DType::F32);

Value dequantize(GraphBuilder& g, const Value& x, const Quantization& q, DType dtype = DType::F32);

/// To uint8, by the range of `x` and 0. Returns the integers, the scale and the zero point.
Values quantize_dynamically(GraphBuilder& g, const Value& x);

/// `x` minus zero points that broadcast to it, in int32. They may be absent.
Value centred(GraphBuilder& g, const Value& x, const Value& zero);

/// `sums` times `factor`, which broadcasts to them, rounded and shifted to the dtype of the one `zero`.
Value requantize(GraphBuilder& g, const Value& sums, const Value& factor, const Value& zero);

}  // namespace treadle::ops
