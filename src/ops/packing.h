#pragma once

// Small codes, packed into words from the lowest bit up.

#include "ops/common.h"

namespace treadle::ops {

/// Each `group` codes are the digits of one number in base `radix`, the first lowest.
struct Packing {
  int64_t radix = 2;
  int64_t group = 1;
};

Value pack(GraphBuilder& g, const Value& codes, int64_t axis, const Packing& packing, DType word);
Value unpack(GraphBuilder& g, const Value& words, int64_t axis, const Packing& packing, const Expr& count);

/// One code, as an int32, from bytes that hold their codes along the last axis and from the lowest bit up.
Expr code_at(const Value& bytes, int64_t bits, Indices i);

/// Weights in one of GGUF's formats with blocks of 32: q4_0, q4_1, q5_0, q5_1 or q8_0.
Value dequantize_blocks(GraphBuilder& g, const Value& bytes, std::string_view format, const Exprs& shape, DType dtype);

}  // namespace treadle::ops
