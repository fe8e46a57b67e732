// The IR's operations as LLVM instructions. Each must agree with ir/evaluate.cpp, and none may be undefined.

#include <algorithm>
#include <bit>

#include "codegen/llvm/builder.h"
#include "ir/syntax.h"
#include "support/error.h"

namespace treadle {
namespace {

/// Emits operations on values of one type.
class Operations {
 public:
  Operations(const LlvmBuilder& builder, DType dtype, int lanes) : b_(builder), dtype_(dtype), lanes_(lanes) {}

  LlvmValue apply(Op op, const LlvmValues& x) const {
    if (is_comparison(op)) return compare(op, x[0], x[1]);
    return is_float(dtype_) ? on_floats(op, x) : on_integers(op, x);
  }

  LlvmValue cast_to(DType to, LlvmValue x) const {
    LLVMTypeRef type = b_.type(to, lanes_);
    LLVMTypeRef half = LlvmBuilder::vector_of(LLVMHalfTypeInContext(b_.context()), lanes_);
    if (dtype_ == DType::F16) return LLVMBuildFPExt(b_, LLVMBuildBitCast(b_, x, half, ""), type, "");
    if (to == DType::F16) return LLVMBuildBitCast(b_, LLVMBuildFPTrunc(b_, x, half, ""), type, "");
    if (to == DType::Bool) return compare(Op::Ne, x, LLVMConstNull(LLVMTypeOf(x)));
    if (is_float(dtype_)) return is_float(to) ? LLVMBuildFPCast(b_, x, type, "") : float_to_integer(to, x);
    if (is_float(to)) return LLVMBuildCast(b_, is_signed(dtype_) ? LLVMSIToFP : LLVMUIToFP, x, type, "");
    return LLVMBuildIntCast2(b_, x, type, is_signed(dtype_), "");
  }

  /// Floor division by a positive power of two.
  LlvmValue divide_by_shifting(Op op, LlvmValue x, uint64_t divisor) const {
    if (op == Op::Mod) return binary(LLVMAnd, x, integer(static_cast<int64_t>(divisor - 1)));
    return on_integers(Op::Shr, {x, integer(std::countr_zero(divisor))});
  }

 private:
  LlvmValue binary(LLVMOpcode op, LlvmValue x, LlvmValue y) const { return LLVMBuildBinOp(b_, op, x, y, ""); }
  LlvmValue integer(int64_t value) const { return b_.integer(value, dtype_, lanes_); }
  LlvmValue real(double value) const { return b_.constant(dtype_, {.f = value}, lanes_); }
  LlvmValue intrinsic(const char* name, const LlvmValues& x) const { return b_.intrinsic(name, {LLVMTypeOf(x[0])}, x); }

  LlvmValue compare(Op op, LlvmValue x, LlvmValue y) const {
    constexpr LLVMRealPredicate kFloat[] = {LLVMRealOEQ, LLVMRealUNE, LLVMRealOLT, LLVMRealOLE};
    constexpr LLVMIntPredicate kSigned[] = {LLVMIntEQ, LLVMIntNE, LLVMIntSLT, LLVMIntSLE};
    constexpr LLVMIntPredicate kUnsigned[] = {LLVMIntEQ, LLVMIntNE, LLVMIntULT, LLVMIntULE};
    const int which = static_cast<int>(op) - static_cast<int>(Op::Eq);
    if (is_float(dtype_)) return LLVMBuildFCmp(b_, kFloat[which], x, y, "");
    return LLVMBuildICmp(b_, is_signed(dtype_) ? kSigned[which] : kUnsigned[which], x, y, "");
  }

  LlvmValue float_to_integer(DType to, LlvmValue x) const {
    const DType via = size_of(to) == 8 || to == DType::U32 ? DType::I64 : DType::I32;
    LLVMTypeRef wide = b_.type(via, lanes_);
    LlvmValue in_range = compare(Op::Lt, intrinsic("llvm.fabs", {x}), real(via == DType::I64 ? 0x1p63 : 0x1p31));
    LlvmValue result = b_.select(in_range, LLVMBuildFPToSI(b_, x, wide, ""), b_.constant(via, lowest(via), lanes_));
    if (to == DType::U64) {
      LlvmValue is_high = binary(LLVMAnd, compare(Op::Le, real(0x1p63), x), compare(Op::Lt, x, real(0x1p64)));
      result = b_.select(is_high, LLVMBuildFPToUI(b_, x, wide, ""), result);
    }
    return LLVMBuildIntCast2(b_, result, b_.type(to, lanes_), 1, "");
  }

  /// Calls the C library, lane by lane.
  LlvmValue library(std::string name, const LlvmValues& x) const {
    if (dtype_ == DType::F32) name += "f";
    if (lanes_ == 1) return b_.call(b_.type(dtype_), name, x);
    LlvmValue result = LLVMGetPoison(b_.type(dtype_, lanes_));
    for (int lane = 0; lane < lanes_; ++lane) {
      LlvmValues args;
      for (LlvmValue arg : x) args.push_back(b_.slice(arg, lane, 1));
      result = LLVMBuildInsertElement(b_, result, b_.call(b_.type(dtype_), name, args), b_.integer(lane), "");
    }
    return result;
  }

  LlvmValue extremum(Op op, LlvmValue x, LlvmValue y) const {
    LlvmValue result = b_.select(op == Op::Min ? compare(Op::Lt, y, x) : compare(Op::Lt, x, y), y, x);
    if (!is_float(dtype_)) return result;
    // With `y` itself as the NaN, LLVM merges the selects, and updates memory by a masked store: slow on AMD's AVX2.
    return b_.select(compare(Op::Ne, y, y), binary(LLVMFAdd, y, y), result);
  }

  LlvmValue on_floats(Op op, const LlvmValues& x) const {
    switch (op) {
      case Op::Neg: return LLVMBuildFNeg(b_, x[0], "");
      case Op::Abs: return intrinsic("llvm.fabs", x);
      case Op::Sqrt: return intrinsic("llvm.sqrt", x);
      case Op::Floor: return intrinsic("llvm.floor", x);
      case Op::Ceil: return intrinsic("llvm.ceil", x);
      case Op::Round: return intrinsic("llvm.roundeven", x);
      case Op::TruncMod: return library("fmod", x);
      case Op::Add: return binary(LLVMFAdd, x[0], x[1]);
      case Op::Sub: return binary(LLVMFSub, x[0], x[1]);
      case Op::Mul: return binary(LLVMFMul, x[0], x[1]);
      case Op::Div: return binary(LLVMFDiv, x[0], x[1]);
      case Op::Min:
      case Op::Max: return extremum(op, x[0], x[1]);
      case Op::Fma: return intrinsic("llvm.fma", x);
      default: return library(std::string(syntax::text_of(op)), x);  // They have the names of their functions in C.
    }
  }

  /// The hardware traps on a divisor of 0, and on the lowest number over -1, so it is given neither.
  LlvmValue divide(Op op, LlvmValue x, LlvmValue y) const {
    const bool has_sign = is_signed(dtype_);
    LlvmValue by_zero = compare(Op::Eq, y, integer(0));
    LlvmValue by_minus_one = has_sign ? compare(Op::Eq, y, integer(-1)) : b_.integer(0, DType::Bool, lanes_);
    LlvmValue divisor = b_.select(binary(LLVMOr, by_zero, by_minus_one), integer(1), y);
    LlvmValue quotient = binary(has_sign ? LLVMSDiv : LLVMUDiv, x, divisor);
    LlvmValue remainder = binary(LLVMSub, x, binary(LLVMMul, quotient, divisor));
    if (has_sign && (op == Op::Div || op == Op::Mod)) {
      LlvmValue signs_differ = compare(Op::Lt, binary(LLVMXor, remainder, divisor), integer(0));
      LlvmValue too_high = binary(LLVMAnd, signs_differ, compare(Op::Ne, remainder, integer(0)));
      quotient = b_.select(too_high, binary(LLVMSub, quotient, integer(1)), quotient);
      remainder = b_.select(too_high, binary(LLVMAdd, remainder, divisor), remainder);
    }
    if (op == Op::Mod || op == Op::TruncMod) return b_.select(by_zero, x, remainder);
    return b_.select(by_zero, integer(0), b_.select(by_minus_one, LLVMBuildNeg(b_, x, ""), quotient));
  }

  LlvmValue on_integers(Op op, const LlvmValues& x) const {
    const auto shift = [&](LLVMOpcode code) {
      return binary(code, x[0], binary(LLVMAnd, x[1], integer((8 * size_of(dtype_)) - 1)));
    };
    switch (op) {
      case Op::Neg: return LLVMBuildNeg(b_, x[0], "");
      case Op::Not: return LLVMBuildNot(b_, x[0], "");
      case Op::PopCount: return intrinsic("llvm.ctpop", x);
      case Op::TrailingZeros: return intrinsic("llvm.cttz", {x[0], b_.integer(0, DType::Bool)});
      case Op::Abs: return b_.select(compare(Op::Lt, x[0], integer(0)), LLVMBuildNeg(b_, x[0], ""), x[0]);
      case Op::Add: return binary(LLVMAdd, x[0], x[1]);
      case Op::Sub: return binary(LLVMSub, x[0], x[1]);
      case Op::Mul: return binary(LLVMMul, x[0], x[1]);
      case Op::Div:
      case Op::Mod:
      case Op::TruncDiv:
      case Op::TruncMod: return divide(op, x[0], x[1]);
      case Op::Min:
      case Op::Max: return extremum(op, x[0], x[1]);
      case Op::And: return binary(LLVMAnd, x[0], x[1]);
      case Op::Or: return binary(LLVMOr, x[0], x[1]);
      case Op::Xor: return binary(LLVMXor, x[0], x[1]);
      case Op::Shl: return shift(LLVMShl);
      case Op::Shr: return shift(is_signed(dtype_) ? LLVMAShr : LLVMLShr);
      case Op::Fma: return binary(LLVMAdd, binary(LLVMMul, x[0], x[1]), x[2]);
      default: bug("no code for operation {} on integers", static_cast<int>(op));
    }
  }

  const LlvmBuilder& b_;
  DType dtype_;
  int lanes_;
};

LlvmValue emit_ramp(const LlvmBuilder& b, const Expr& e, LlvmValue base, LlvmValue stride) {
  LlvmValues steps;
  for (int lane = 0; lane < e->lanes; ++lane) steps.push_back(b.integer(lane, e->dtype));
  LlvmValue offsets = LLVMBuildMul(b, b.splat(stride, e->lanes), LLVMConstVector(steps.data(), e->lanes), "");
  return LLVMBuildAdd(b, b.splat(base, e->lanes), offsets, "");
}

LlvmValue emit_pack_bits(const LlvmBuilder& b, const Expr& e, LlvmValue mask) {
  LlvmValue bits = LLVMBuildBitCast(b, mask, LLVMIntTypeInContext(b.context(), e[0]->lanes), "");
  return LLVMBuildZExtOrBitCast(b, bits, b.type(DType::U64), "");
}

/// Folds the vector in halves. Its lanes are a power of two.
LlvmValue emit_reduction(const LlvmBuilder& b, const Expr& e, LlvmValue x) {
  constexpr Op kSteps[] = {Op::Add, Op::Mul, Op::Min, Op::Max};
  const Op step = kSteps[static_cast<int>(e->op) - static_cast<int>(Op::ReduceAdd)];
  for (int half = e[0]->lanes / 2; half >= 1; half /= 2) {
    x = Operations(b, e->dtype, half).apply(step, {b.slice(x, 0, half), b.slice(x, half, half)});
  }
  return x;
}

}  // namespace

LlvmValue emit_natural_division(const LlvmBuilder& b, Op op, LlvmValue x, LlvmValue y) {
  return Operations(b, DType::U64, 1).apply(op, {x, y});
}

LlvmValue emit_operation(const LlvmBuilder& b, const Expr& e, const LlvmValues& args) {
  if (e->op >= Op::ReduceAdd) return emit_reduction(b, e, args[0]);
  const Operations operations(b, e[0]->dtype, e->lanes);
  switch (e->op) {
    case Op::Cast: return operations.cast_to(e->dtype, args[0]);
    case Op::Bitcast:
      if (e[0]->dtype == DType::Pointer) return LLVMBuildPtrToInt(b, args[0], b.type(e->dtype), "");
      return LLVMBuildBitCast(b, args[0], b.type(e->dtype, e->lanes), "");
    case Op::Select: return b.select(args[0], args[1], args[2]);
    case Op::Ramp: return emit_ramp(b, e, args[0], args[1]);
    case Op::Shuffle: return b.shuffle(args[0], args[1], *as_ints({e->args.begin() + 2, e->args.end()}));
    case Op::PackBits: return emit_pack_bits(b, e, args[0]);
    case Op::Compress: return emit_compress(b, e, args[0], args[1]);
    case Op::Dot: return emit_dot(b, e, args);
    case Op::Broadcast: return b.splat(args[0], e->lanes);
    case Op::Div:
    case Op::Mod:
      if (const int64_t by = as_int(e[1]->op == Op::Broadcast ? e[1][0] : e[1]).value_or(0);
          by > 0 && (by & (by - 1)) == 0) {
        return operations.divide_by_shifting(e->op, args[0], by);
      }
      [[fallthrough]];
    default: return operations.apply(e->op, args);
  }
}

}  // namespace treadle
