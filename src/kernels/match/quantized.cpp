#include "kernels/match/quantized.h"

#include <algorithm>
#include <bit>
#include <set>

#include "ir/visit.h"

namespace treadle {
namespace {

/// Whether arithmetic on small integers in this type never wraps.
bool is_roomy(DType dtype) { return is_float(dtype) || (is_signed(dtype) && size_of(dtype) >= 4); }

/// The operand through which alone `e` depends on `var`, if `e` is an affine function of it.
std::optional<size_t> affine_operand(const Expr& e, const Expr& var) {
  if (!is_roomy(e->dtype)) return std::nullopt;
  if (e->op == Op::Cast) return is_float(e->dtype) || is_integer(e[0]->dtype) ? std::optional(0) : std::nullopt;
  if ((e->op != Op::Add && e->op != Op::Sub && e->op != Op::Mul) || uses(e[0], var) == uses(e[1], var))
    return std::nullopt;
  if (uses(e[0], var)) return 0;
  return e->op == Op::Sub ? std::nullopt : std::optional(1);
}

/// Fills in the codes of `q`, and returns `e` in terms of `q.code`. Null if it has no such form.
Expr in_terms_of_code(const Expr& e, QuantizedOperand& q) {
  if (const auto operand = affine_operand(e, q.member.var)) {
    Exprs args = e->args;
    args[*operand] = in_terms_of_code(args[*operand], q);
    return args[*operand] ? with_args(e, args) : Expr();
  }
  if (!is_integer(e->dtype) || !e->has_load) return {};
  const Interval range = range_of_bits(e);
  if (range.low < -128 || range.high > 255 || range.high - range.low > 255) return {};
  q.source = e;
  q.codes = cast(DType::I32, e) - range.low;
  q.bits = range.high - range.low < 4 ? 2 : range.high - range.low < 16 ? 4 : 8;
  return cast(is_roomy(e->dtype) ? e->dtype : DType::I32, q.code + range.low);
}

}  // namespace

std::optional<QuantizedOperand> match_quantized(const Expr& factor, std::span<const Loop> reduced) {
  const int64_t k = as_int(count_of(reduced)).value_or(0);
  if (k < kGroupUnit || factor->dtype != DType::F32 || factor->has_check) return std::nullopt;
  const Loop position{variable("position"), k};
  const Expr along_k = Facts().inside({&position, 1}).simplify(at_position(reduced, position.var)(factor));
  std::set<int64_t, std::greater<>> lengths = {k};
  visit(along_k, [&](const Expr& e) {
    const int64_t divisor = e->op == Op::Div && uses(e[0], position.var) ? as_int(e[1]).value_or(0) : 0;
    if (divisor > 0 && divisor < k && divisor % kGroupUnit == 0) lengths.insert(divisor);
  });
  for (const int64_t length : lengths) {
    const Loop loops[] = {{variable("group"), ceil_div(k, length)}, {variable("member"), length}};
    QuantizedOperand q{loops[0], loops[1]};
    const Substitution grouped(position.var, q.group.var * length + q.member.var);
    q.weight = in_terms_of_code(Facts().inside(loops).simplify(grouped(along_k)), q);
    if (q.weight) return q;
  }
  return std::nullopt;
}

Affine affine_form(const Expr& weight, const Expr& code) {
  if (weight.is(code)) return {number(DType::F32, 0), number(DType::F32, 1), {}};
  const size_t operand = *affine_operand(weight, code);
  Affine form = affine_form(weight[operand], code);
  if (weight->op == Op::Cast) return form;
  const Expr term = cast(DType::F32, weight[1 - operand]);
  const bool is_unscaled = same(form.scale, number(DType::F32, 1));
  if (weight->op == Op::Mul)
    return {form.zero, is_unscaled ? term : form.scale * term, form.offset ? form.offset * term : Expr()};
  const Expr added = weight->op == Op::Add ? term : -term;
  if (is_unscaled) return {form.zero - added, form.scale, {}};
  return {form.zero, form.scale, form.offset ? form.offset + added : added};
}

Interval range_of_bits(const Expr& e) {
  const Interval whole = Facts().range(variable("any", e->dtype, Sort::Data));
  if (e->op == Op::Const) return Facts().range(e);
  if (e->op == Op::Load || e->args.empty() || !is_integer(e[0]->dtype)) return whole;
  const auto fitting = [&](const Interval& own) {
    return own.low >= whole.low && own.high <= whole.high ? own : whole;
  };
  const Interval a = range_of_bits(e[0]);
  if (e->op == Op::Cast) return fitting(a);
  if (e->args.size() != 2) return whole;
  const Interval b = range_of_bits(e[1]);
  const int64_t shift = as_int(e[1]).value_or(-1);
  const bool shifts = shift >= 0 && shift < std::min(bits_of(e->dtype), 32) && a.is_finite();
  switch (e->op) {
    case Op::And: return b.low >= 0 ? Interval{0, b.high} : a.low >= 0 ? Interval{0, a.high} : whole;
    case Op::Or:
      if (a.low < 0 || b.low < 0 || !a.is_finite() || !b.is_finite()) return whole;
      return {0, static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(a.high | b.high) + 1) - 1)};
    case Op::Shl: return shifts ? fitting(a * Interval::point(int64_t{1} << shift)) : whole;
    case Op::Shr: return shifts ? Interval{a.low >> shift, a.high >> shift} : whole;
    case Op::Min: return {std::min(a.low, b.low), std::min(a.high, b.high)};
    case Op::Max: return {std::max(a.low, b.low), std::max(a.high, b.high)};
    default: return whole;
  }
}

}  // namespace treadle
