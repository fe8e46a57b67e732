#pragma once

// The form in which generators find a quantized weight, however a file or a front end spelled it.

#include <optional>

#include "arith/facts.h"

namespace treadle {

/// A factor that is an affine function of small integers, whose coefficients stay the same over a group along K.
struct QuantizedOperand {
  Loop group;  ///< The position along K is `group.var * member.extent + member.var`. The last group may be short.
  Loop member;
  Expr source;   ///< The integers, as the factor's definition has them.
  Expr codes;    ///< The same as int32, shifted to start from 0.
  int bits = 8;  ///< That a code needs: 2, 4 or 8.
  Expr code = variable("code", DType::I32, Sort::Data);
  Expr weight;  ///< The factor, in terms of `code` and `group.var`.

  int64_t group_length() const { return member.extent->value.i; }
};

/// Unless a group is all of K, its length is a multiple of this.
constexpr int64_t kGroupUnit = 16;

std::optional<QuantizedOperand> match_quantized(const Expr& factor, std::span<const Loop> reduced);

/// (code - zero) * scale + offset, in float32. An `offset` of null stands for none.
struct Affine {
  Expr zero;
  Expr scale;
  Expr offset;
};
/// The coefficients of a matched `weight`, apart from any rounding to 16-bit floats.
Affine affine_form(const Expr& weight, const Expr& code);

/// Bounds of an integer expression that may unpack bits.
Interval range_of_bits(const Expr& e);

}  // namespace treadle
