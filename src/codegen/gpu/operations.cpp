// Each operation must agree with ir/evaluate.cpp, and none may be undefined.

#include "codegen/gpu/operations.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "ir/syntax.h"
#include "support/error.h"

namespace treadle {
namespace {

bool fits_int32(Interval range) { return range.low > INT32_MIN && range.high < INT32_MAX; }

std::string converted(std::string_view type, const std::string& text) { return fmt::format("(({}){})", type, text); }

std::string infix(Op op, const std::string& a, const std::string& b) {
  return fmt::format("({} {} {})", a, syntax::text_of(op), b);
}

class Speller {
 public:
  Speller(const Expr& e, std::vector<CValue> args, const Facts& facts, DeviceKind dialect,
          const std::function<CValue(DType, const CValue&)>& named)
      : e_(e),
        args_(std::move(args)),
        facts_(facts),
        dialect_(dialect),
        named_(named),
        operand_(e->args.back()->dtype) {}

  CValue run() {
    const bool should_be_narrow = e_->dtype == DType::I64 && fits_int32(facts_.range(e_));
    if (const auto index = on_indices(should_be_narrow)) return *index;
    const std::string text = spell();
    return {should_be_narrow ? converted("i32", text) : text, should_be_narrow};
  }

 private:
  /// An operand, in the type that the IR gives it.
  std::string x(size_t i) const { return args_[i].is_narrow ? converted("i64", args_[i].text) : args_[i].text; }
  void name_operands() {
    for (size_t i = 0; i < args_.size(); ++i) args_[i] = named_(e_[i]->dtype, args_[i]);
  }
  std::string as_result(const std::string& text) const { return converted(c_type(e_->dtype), text); }
  std::string as_unsigned(const std::string& text) const {
    return converted(size_of(operand_) == 8 ? "u64" : "u32", text);
  }

  /// Arithmetic that cannot overflow is left signed, so that the compiler may fold it into addresses.
  std::optional<CValue> on_indices(bool should_be_narrow) {
    if (operand_ != DType::I64) return std::nullopt;
    const bool are_narrow =
        std::all_of(args_.begin() + (e_->op == Op::Select), args_.end(), [](const CValue& v) { return v.is_narrow; });
    const auto plain = [&](size_t i) {
      return are_narrow && (should_be_narrow || e_->dtype == DType::Bool) ? args_[i].text : x(i);
    };
    const auto result = [&](const std::string& text, bool is_narrow) {
      return CValue{is_narrow == should_be_narrow ? text : converted(should_be_narrow ? "i32" : "i64", text),
                    should_be_narrow};
    };
    if (is_comparison(e_->op)) return CValue{infix(e_->op, plain(0), plain(1))};
    switch (e_->op) {
      case Op::Add:
      case Op::Sub:
      case Op::Mul:
        if (e_->may_wrap && !facts_.range(e_).is_finite()) return std::nullopt;
        return result(infix(e_->op, plain(0), plain(1)), are_narrow && should_be_narrow);
      case Op::Min:
      case Op::Max:
        name_operands();
        return result(fmt::format("({0} {2} {1} ? {0} : {1})", plain(0), plain(1), e_->op == Op::Min ? '<' : '>'),
                      are_narrow && should_be_narrow);
      case Op::Select:
        return result(fmt::format("({} ? {} : {})", args_[0].text, plain(1), plain(2)), are_narrow && should_be_narrow);
      case Op::Div:
      case Op::Mod: {
        const int64_t least = facts_.range(e_[1]).low;
        if (facts_.range(e_[0]).low < 0 || least < 0) return std::nullopt;
        if (least == 0) name_operands();
        const char* type = are_narrow ? "u32" : "u64";
        const std::string a = converted(type, args_[0].text);
        const std::string b = converted(type, args_[1].text);
        std::string text = infix(e_->op, a, least == 0 ? fmt::format("({0} + ({0} == 0))", b) : b);
        // The division stays outside the choice, where it can be hoisted out of loops.
        if (least == 0)
          text = fmt::format("({} == 0 ? {} : {})", b, e_->op == Op::Div ? "0" : a, named_(DType::U64, {text}).text);
        return CValue{converted(should_be_narrow ? "i32" : "i64", text), should_be_narrow};
      }
      default: return std::nullopt;
    }
  }

  std::string spell() {
    if (e_->op == Op::Cast) return cast_to(e_->dtype);
    if (e_->op == Op::Bitcast) return same_bits();
    if (e_->op == Op::Select) return as_result(fmt::format("({} ? {} : {})", x(0), x(1), x(2)));
    if (is_comparison(e_->op)) return compared(e_->op, x(0), x(1));
    if (e_->op == Op::Min || e_->op == Op::Max) {
      name_operands();
      const std::string wins = e_->op == Op::Min ? compared(Op::Lt, x(1), x(0)) : compared(Op::Lt, x(0), x(1));
      const std::string is_nan = is_float(operand_) ? " || " + compared(Op::Ne, x(1), x(1)) : "";
      return as_result(fmt::format("({}{} ? {} : {})", wins, is_nan, x(1), x(0)));
    }
    return is_float(operand_) ? on_floats() : as_result(on_integers());
  }

  // A device may lack float64, so the prelude has macros for all that is done with it.

  std::string compared(Op op, const std::string& a, const std::string& b) const {
    return operand_ == DType::F64 ? fmt::format("compare_f64({}, {}, {})", a, syntax::text_of(op), b) : infix(op, a, b);
  }

  /// Of a float that is in the range of the integer.
  std::string truncated(DType to) const {
    if (operand_ != DType::F64) return converted(c_type(to), x(0));
    return converted(c_type(to), fmt::format("{}_of_f64({})", to == DType::U64 ? "u64" : "i64", x(0)));
  }

  std::string function(std::string_view name) const {
    if (operand_ == DType::F64) return fmt::format("F64({})", name);
    return std::string(name) + (dialect_ == DeviceKind::Cuda && operand_ == DType::F32 ? "f" : "");
  }

  std::string same_bits() const {
    const auto is_real = [](DType t) { return t == DType::F32 || t == DType::F64; };
    const std::string bits = is_real(operand_) ? fmt::format("bits_of_{}({})", c_type(operand_), x(0)) : x(0);
    return is_real(e_->dtype) ? fmt::format("{}_of_bits({})", c_type(e_->dtype), as_unsigned(bits)) : as_result(bits);
  }

  std::string cast_to(DType to) {
    if (operand_ == DType::F16) return fmt::format("from_half({})", x(0));
    if (to == DType::F16) return fmt::format("to_half({})", x(0));
    if (to == DType::Bool) return compared(Op::Ne, x(0), "0");
    if (to == DType::F64)
      return fmt::format("f64_of_{}({})",
                         is_float(operand_)       ? "f32"
                         : operand_ == DType::U64 ? "u64"
                                                  : "i64",
                         args_[0].text);
    if (to == DType::F32 && operand_ == DType::F64) return fmt::format("f32_of_f64({})", x(0));
    if (!is_float(operand_) || is_float(to)) return as_result(args_[0].text);
    name_operands();
    const DType via = size_of(to) == 8 || to == DType::U32 ? DType::I64 : DType::I32;
    const auto real = [&](double value) { return c_constant(number(operand_, value)).text; };
    const std::string fits =
        compared(Op::Lt, fmt::format("{}({})", function("fabs"), x(0)), real(via == DType::I64 ? 0x1p63 : 0x1p31));
    std::string text = fmt::format("({} ? {} : {})", fits, truncated(via), c_constant(Expr(via, lowest(via))).text);
    if (to == DType::U64) {
      text = fmt::format("({} && {} ? {} : (u64){})", compared(Op::Le, real(0x1p63), x(0)),
                         compared(Op::Lt, x(0), real(0x1p64)), truncated(to), text);
    }
    return as_result(text);
  }

  std::string on_floats() const {
    const bool is_double = operand_ == DType::F64;
    if (e_->op == Op::Neg) return fmt::format("{}{})", is_double ? "negate_f64(" : "(-", x(0));
    if (e_->op >= Op::Add && e_->op <= Op::Div) {
      constexpr std::string_view kVerbs[] = {"add", "subtract", "multiply", "divide"};
      const std::string_view verb = kVerbs[static_cast<int>(e_->op) - static_cast<int>(Op::Add)];
      return is_double ? fmt::format("{}_f64({}, {})", verb, x(0), x(1)) : infix(e_->op, x(0), x(1));
    }
    if (e_->op > Op::Fma) bug("a GPU has no code for {}", syntax::text_of(e_->op));
    const std::string_view name = e_->op == Op::Abs        ? "fabs"
                                  : e_->op == Op::Round    ? "rint"
                                  : e_->op == Op::TruncMod ? "fmod"
                                                           : syntax::text_of(e_->op);
    std::string operands = x(0);
    for (size_t i = 1; i < args_.size(); ++i) operands += ", " + x(i);
    return fmt::format("{}({})", function(name), operands);
  }

  std::string divide() {
    const bool wants_quotient = e_->op == Op::Div || e_->op == Op::TruncDiv;
    const bool rounds_down = is_signed(operand_) && (e_->op == Op::Div || e_->op == Op::Mod);
    if (const int64_t by = as_int(e_[1]).value_or(0); rounds_down && by > 0 && std::has_single_bit<uint64_t>(by))
      return wants_quotient ? fmt::format("({} >> {})", x(0), std::countr_zero<uint64_t>(by))
                            : fmt::format("({} & {})", x(0), by - 1);
    name_operands();
    const auto local = [&](const std::string& text) { return named_(operand_, {as_result(text)}).text; };
    const std::string negates = is_signed(operand_) ? fmt::format("({} == -1)", x(1)) : "0";
    const std::string by = local(fmt::format("({0} == 0 || {1} ? 1 : {0})", x(1), negates));
    std::string quotient = local(infix(Op::Div, x(0), by));
    std::string remainder = local(fmt::format("({} - {} * {})", x(0), quotient, by));
    if (rounds_down) {
      const std::string is_too_high = fmt::format("({0} != 0 && ({0} ^ {1}) < 0)", remainder, by);
      quotient = fmt::format("({} ? {} - 1 : {})", is_too_high, quotient, quotient);
      remainder = fmt::format("({0} ? {1} + {2} : {1})", is_too_high, remainder, by);
    }
    if (!wants_quotient) return fmt::format("({} == 0 ? {} : {})", x(1), x(0), remainder);
    return fmt::format("({} == 0 ? 0 : {} ? {} : {})", x(1), negates, as_result("(0 - " + as_unsigned(x(0)) + ")"),
                       quotient);
  }

  std::string on_integers() {
    const int width = 8 * size_of(operand_);
    const auto ones_in = [&](const std::string& bits) {
      return fmt::format("count_bits((u64)((u64){} << {}))", bits, 64 - width);
    };
    switch (e_->op) {
      case Op::Neg: return fmt::format("(0 - {})", as_unsigned(x(0)));
      case Op::Not: return fmt::format("({}{})", operand_ == DType::Bool ? '!' : '~', x(0));
      case Op::Abs: name_operands(); return fmt::format("({0} < 0 ? 0 - {1} : {1})", x(0), as_unsigned(x(0)));
      case Op::PopCount: return ones_in(x(0));
      case Op::TrailingZeros: name_operands(); return ones_in(fmt::format("(~{0} & ({0} - 1))", as_unsigned(x(0))));
      case Op::Add:
      case Op::Sub:
      case Op::Mul: return infix(e_->op, as_unsigned(x(0)), as_unsigned(x(1)));
      case Op::Fma: return fmt::format("({} * {} + {})", as_unsigned(x(0)), as_unsigned(x(1)), as_unsigned(x(2)));
      case Op::Div:
      case Op::Mod:
      case Op::TruncDiv:
      case Op::TruncMod: return divide();
      case Op::And:
      case Op::Or:
      case Op::Xor: return infix(e_->op, x(0), x(1));
      case Op::Shl:
      case Op::Shr:
        return infix(e_->op, e_->op == Op::Shl ? as_unsigned(x(0)) : x(0), fmt::format("({} & {})", x(1), width - 1));
      default: bug("a GPU has no code for operation {} on integers", static_cast<int>(e_->op));
    }
  }

  const Expr& e_;
  std::vector<CValue> args_;
  const Facts& facts_;
  DeviceKind dialect_;
  const std::function<CValue(DType, const CValue&)>& named_;
  DType operand_;
};

}  // namespace

std::string_view c_type(DType dtype) {
  constexpr std::string_view kNames[] = {"",    "bool", "i8",  "i16", "i32", "i64", "u8",
                                         "u16", "u32",  "u64", "u16", "u16", "f32", "f64"};
  if (dtype == DType::Pointer) bug("a GPU kernel holds a pointer in a variable");
  return is_tiny(dtype) ? "u8" : kNames[static_cast<int>(dtype)];
}

CValue c_constant(const Expr& e) {
  const DType dtype = e->dtype;
  if (dtype == DType::Bool) return {e->value.i ? "true" : "false"};
  if (dtype == DType::I64 && fits_int32(Interval::point(e->value.i)))
    return {e->value.i < 0 ? fmt::format("({})", e->value.i) : std::to_string(e->value.i), true};
  const bool is_real = dtype == DType::F32 || dtype == DType::F64;
  if (dtype == DType::F32 && std::isfinite(e->value.f)) return {fmt::format("({:a}f)", e->value.f)};
  uint64_t bits = 0;
  write_scalar(dtype, &bits, 0, e->value);
  const std::string digits = fmt::format("{:#x}u{}", bits, size_of(dtype) == 8 ? "l" : "");
  return {is_real ? fmt::format("{}_of_bits({})", c_type(dtype), digits) : converted(c_type(dtype), digits)};
}

CValue c_operation(const Expr& e, std::vector<CValue> args, const Facts& facts, DeviceKind dialect,
                   const std::function<CValue(DType, const CValue&)>& named) {
  return Speller(e, std::move(args), facts, dialect, named).run();
}

}  // namespace treadle
