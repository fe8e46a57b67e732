#include "kernels/cpu/gemm/method.h"

#include <algorithm>

#include "arith/estimate.h"
#include "kernels/cpu/gemm/arithmetic.h"
#include "kernels/cpu/gemm/rounding.h"
#include "support/bytes.h"

namespace treadle {
namespace {

/// The error of int16 grows with the root of a group's length, and the cost of its scales is lost in one this long.
constexpr int64_t kLongestGroup = 512;

bool holds_integers(const MatrixInstruction& instruction, const Contraction& c, const ConstantOf& constant_of,
                    const Target& target) {
  const auto a = as_integer_factor(c.a, c);
  const auto b = as_integer_factor(c.b, c);
  return a && b && !instruction.sums_halves && size_of(a->codes->dtype) <= size_of(instruction.a) &&
         size_of(b->codes->dtype) <= size_of(instruction.b) &&
         (!instruction.saturates || seldom_saturates(c, constant_of, target.lanes()));
}

bool holds_floats(const MatrixInstruction& instruction, const Contraction& c) {
  const auto is_widened = [](const Expr& e, DType from) { return e->op == Op::Cast && e[0]->dtype == from; };
  const bool may_round =
      c.precision == Precision::BFloat16 && instruction.b == DType::BF16 && size_of(narrow_source(c.b)->dtype) > 1;
  // With few rows, the time goes into reading the weights, and packing the rows would only add to it.
  return likely_extent(count_of(c.rows)) >= 4 &&
         (may_round || (is_widened(c.a, instruction.a) && is_widened(c.b, instruction.b)));
}

/// Groups of at most `longest`, none of which straddles two of the model's own.
int64_t group_length(int64_t k, const std::optional<QuantizedOperand>& given, int64_t longest) {
  if (!given || given->group_length() == k) return round_up(ceil_divide(k, ceil_divide(k, longest)), kGroupUnit);
  int64_t length = longest;
  while (given->group_length() % length != 0) length -= kGroupUnit;
  return length;
}

/// Whether int16 products save more time than it takes to round a row and to scale its sums. The cycles are fitted to
/// the layers of many models on a Zen 3.
bool gains_by_int16(const Contraction& c, const MatrixInstruction& instruction, const Target& target) {
  const int64_t k = *as_int(count_of(c.reduced));
  const int64_t columns = likely_extent(c.column.extent);
  const int64_t saved = k * columns / (instruction.spare_registers > 0 ? 6 : 4);
  // A window is copied before it is rounded.
  const int64_t per_element = c.reduced.size() > 1 || k % kGroupUnit != 0 ? 8 : 3;
  const int64_t spent = (k * per_element) + (columns * 2) + (int64_t{120} * target.lanes());
  return saved > spent && (c.b_is_constant || likely_extent(count_of(c.rows)) >= 32);
}

/// Bytes cost more to round, and a smaller layer is too small a part of a model to be worth their error.
bool gains_by_int8(const Contraction& c) {
  return *as_int(count_of(c.reduced)) >= 128 && likely_extent(c.column.extent) >= 128;
}

/// A method that rounds the floats of `a` to integers.
std::optional<Method> choose_integers(const Contraction& c, const std::optional<QuantizedOperand>& given,
                                      const Target& target) {
  const int64_t k = as_int(count_of(c.reduced)).value_or(0);
  if (!is_integer(c.precision) || c.sums->dtype != DType::F32 || k == 0) return std::nullopt;
  if (c.precision == Precision::Int8 && c.b_is_constant && (given || gains_by_int8(c))) {
    for (MatrixInstruction each : dot_instructions()) {
      // Two products of 8-bit codes may saturate.
      const bool is_safe = !each.saturates || (each.sums_halves && (!given || given->bits < 8));
      if (each.k != 4 || !is_safe || !target.has(each)) continue;
      // The rows are signed, so an unsigned operand has to be the columns.
      each.takes_columns_first = true;
      const int64_t longest = each.sums_halves ? 32 : 64;
      return Method{
          .instruction = each, .group = given ? group_length(k, given, longest) : longest, .quantized = given};
    }
  }
  const MatrixInstruction* instruction = int16_instruction(target);
  if (!instruction || (!given && !gains_by_int16(c, *instruction, target))) return std::nullopt;
  return Method{.instruction = *instruction, .group = group_length(k, given, kLongestGroup), .quantized = given};
}

}  // namespace

Method choose_method(const Contraction& c, const ConstantOf& constant_of, const Target& target) {
  const auto given = c.b_is_constant ? match_quantized(c.b, c.reduced) : std::nullopt;
  if (auto method = choose_integers(c, given, target)) return std::move(*method);
  // In place, each panel would convert every 16-bit element of `a` again, and one at a time.
  const bool packs_rows =
      c.a->op == Op::Cast && is_half(c.a[0]->dtype) && likely_extent(c.column.extent) > int64_t{2} * target.lanes();
  MatrixInstruction best = multiply_add(c.sums->dtype);
  // Plain bytes need no groups.
  if (given && (given->bits < 8 || given->weight->has_load)) {
    const int64_t group = group_length(*as_int(count_of(c.reduced)), given, kLongestGroup / 4);
    return {.instruction = best, .packs_rows = packs_rows, .group = group, .quantized = given};
  }

  const auto cost = [](const MatrixInstruction& each) { return static_cast<double>(each.multiplies) / each.k; };
  for (const MatrixInstruction& each : dot_instructions()) {
    if (each.sum == best.sum && cost(each) < cost(best) && target.has(each) &&
        (is_float(each.sum) ? holds_floats(each, c) : holds_integers(each, c, constant_of, target)))
      best = each;
  }
  if (best.b != DType::F32) return {best};
  const bool rounds_weights =
      c.precision == Precision::BFloat16 && c.b_is_constant && size_of(narrow_source(c.b)->dtype) == 4;
  return {.instruction = best, .rounds_weights = rounds_weights, .packs_rows = packs_rows};
}

}  // namespace treadle
