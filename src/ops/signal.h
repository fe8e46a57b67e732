#pragma once

#include "ops/common.h"

namespace treadle::ops {

/// The discrete Fourier transform along an axis, which is first cut or padded to `length`. The last axis holds a real
/// number, or the two parts of a complex one. A one-sided transform keeps half its result; its inverse is real.
/// It is computed in `working`, float32 or float64.
Value dft(GraphBuilder& g, const Value& x, int64_t axis, const Expr& length, bool is_inverse, bool is_one_sided,
          DType working = DType::F64);

/// The window that is the sum of `coefficients[k] * cos(2 pi k n / period)`.
Value cosine_window(GraphBuilder& g, const Expr& size, bool is_periodic, const std::vector<double>& coefficients,
                    DType dtype);

/// (length / 2 + 1, bands): triangles whose corners are evenly spaced on the mel scale.
Value mel_weights(GraphBuilder& g, const Expr& bands, const Expr& length, const Expr& rate, const Expr& low,
                  const Expr& high, DType dtype);

}  // namespace treadle::ops
