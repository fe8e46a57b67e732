#pragma once

// The words of the loop IR's text, shared by its printer and its parser.

#include <algorithm>
#include <string_view>

#include "ir/stmt.h"
#include "support/error.h"

namespace treadle::syntax {

struct Operator {
  Op op;
  std::string_view text;
  int arity;           ///< Zero if it varies.
  int precedence = 0;  ///< Of an infix operator; higher binds tighter. Zero for one written as a function.
};

// clang-format off
constexpr Operator kOperators[] = {
    {Op::Or, "|", 2, 1}, {Op::Xor, "^", 2, 2}, {Op::And, "&", 2, 3},
    {Op::Eq, "==", 2, 4}, {Op::Ne, "!=", 2, 4}, {Op::Lt, "<", 2, 4}, {Op::Le, "<=", 2, 4},
    {Op::Shl, "<<", 2, 5}, {Op::Shr, ">>", 2, 5}, {Op::Add, "+", 2, 6}, {Op::Sub, "-", 2, 6},
    {Op::Mul, "*", 2, 7}, {Op::Div, "/", 2, 7}, {Op::Mod, "%", 2, 7},
    {Op::Neg, "neg", 1}, {Op::Not, "not", 1}, {Op::Abs, "abs", 1}, {Op::Sqrt, "sqrt", 1}, {Op::Floor, "floor", 1},
    {Op::Ceil, "ceil", 1}, {Op::Round, "round", 1}, {Op::Exp, "exp", 1}, {Op::Log, "log", 1}, {Op::Tanh, "tanh", 1},
    {Op::Erf, "erf", 1}, {Op::Sin, "sin", 1}, {Op::Cos, "cos", 1},
    {Op::TruncDiv, "trunc_div", 2}, {Op::TruncMod, "trunc_mod", 2}, {Op::Pow, "pow", 2},
    {Op::Min, "min", 2}, {Op::Max, "max", 2}, {Op::Fma, "fma", 3}, {Op::Select, "select", 3}, {Op::If, "if_else", 3},
    {Op::Expm1, "expm1", 1}, {Op::Log1p, "log1p", 1}, {Op::Erfc, "erfc", 1}, {Op::LogGamma, "lgamma", 1},
    {Op::Sinh, "sinh", 1}, {Op::Cosh, "cosh", 1}, {Op::Asinh, "asinh", 1}, {Op::Acosh, "acosh", 1},
    {Op::Atanh, "atanh", 1}, {Op::Asin, "asin", 1}, {Op::Acos, "acos", 1}, {Op::Atan, "atan", 1},
    {Op::Tan, "tan", 1}, {Op::Atan2, "atan2", 2},
    {Op::PopCount, "popcount", 1}, {Op::TrailingZeros, "trailing_zeros", 1},
    {Op::Shuffle, "shuffle", 0}, {Op::PackBits, "pack_bits", 1}, {Op::Compress, "compress", 2},
    {Op::ReduceAdd, "reduce_add", 1}, {Op::ReduceMul, "reduce_mul", 1},
    {Op::ReduceMin, "reduce_min", 1}, {Op::ReduceMax, "reduce_max", 1},
};
// clang-format on

constexpr std::string_view text_of(Op op) { return std::ranges::find(kOperators, op, &Operator::op)->text; }

/// By its name in the text.
inline Op op_named(std::string_view name) {
  const auto* found = std::ranges::find(kOperators, name, &Operator::text);
  if (found == std::end(kOperators)) bug("no operation is named {}", name);
  return found->op;
}

/// In the order of their enums.
constexpr std::string_view kMarks[] = {"", "reduction", "serial"};
constexpr std::string_view kLoopKinds[] = {"",           "parallel",   "vectorized",  "unrolled",    "blockIdx.x",
                                           "blockIdx.y", "blockIdx.z", "threadIdx.x", "threadIdx.y", "threadIdx.z",
                                           "scanned"};
constexpr std::string_view kSorts[] = {"size", "index", "int64"};

/// A name that is one of these words is written in quotes.
constexpr std::string_view kKeywords[] = {"for",    "if",   "else",  "let",  "alloc",   "view",  "eval",
                                          "invoke", "true", "false", "when", "strides", "while", "atomic"};

constexpr bool is_digit(char c) { return c >= '0' && c <= '9'; }
constexpr bool starts_word(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; }
constexpr bool continues_word(char c) { return starts_word(c) || is_digit(c) || c == '.'; }

}  // namespace treadle::syntax
