#pragma once

// The factor `b` as integer codes, with tables of what each group along K shares. Either the model gives the codes, or
// they are rounded here.

#include "kernels/cpu/gemm/arithmetic.h"
#include "kernels/cpu/gemm/rounding.h"

namespace treadle {

struct ColumnCodes {
  int bits = 0;
  bool is_signed = false;
  std::function<Expr(const Expr& position)> at;  ///< An int32 that fits that many bits, from its place along K.
  Expr code = variable("code", DType::I32, Sort::Data);
  Expr weight;      ///< The float, in terms of `code` and the loop over groups.
  CodeFormat rows;  ///< For a dot instruction: how the rows have to be rounded.

  // Only if the columns are rotated, as in rotation.h.
  Buffer balance;  ///< (batch, K): what the rows are multiplied by before their own rotation.
  Expr sign;       ///< Over the loops along K: a tiny float with the sign of the weight as it was, or zero.
};

/// Adds the tables to `arithmetic`, whose first loop of steps has to be that over the groups.
ColumnCodes column_codes(Arithmetic& arithmetic, const Contraction& c, const Method& method, int64_t panel_width);

}  // namespace treadle
