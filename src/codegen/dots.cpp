// The dot products of 32-bit words: in one instruction where the target has it, and else spelled out.

#include "codegen/codegen.h"
#include "codegen/llvm_builder.h"
#include "ir/visit.h"

namespace treadle {
namespace {

/// Empty if the target has none for it.
std::string extension_for(Op op, const Target& target) {
  for (const std::string& name : target.extensions) {
    if ((op == Op::DotBytes && name.ends_with("vnni")) || (op == Op::DotBFloat16 && name.ends_with("bf16")) ||
        (op == Op::DotSignedBytes && name == "dotprod"))
      return name;
  }
  return "";
}

/// LLVM's releases differ in how they type these operands, so each is cast to what the declaration says.
LlvmValue call_intrinsic(const LlvmBuilder& b, const std::string& name, LlvmValues args) {
  const unsigned id = LLVMLookupIntrinsicID(name.data(), name.size());
  LlvmValue callee = LLVMGetIntrinsicDeclaration(b.module(), id, nullptr, 0);
  for (unsigned i = 0; i < args.size(); ++i)
    args[i] = LLVMBuildBitCast(b, args[i], LLVMTypeOf(LLVMGetParam(callee, i)), "");
  return b.intrinsic(name, {}, args);
}

LlvmValue spell_out(const LlvmBuilder& b, Op op, int lanes, const LlvmValues& args) {
  const auto word = [&](int64_t value) { return b.integer(value, DType::I32, lanes); };
  const auto shifted = [&](size_t operand, int left) {
    return LLVMBuildShl(b, LLVMBuildBitCast(b, args[operand], b.type(DType::I32, lanes), ""), word(left), "");
  };
  LlvmValue sum = args[0];
  LLVMTypeRef type = LLVMTypeOf(sum);
  for (int left : {0, 16}) {
    if (op == Op::DotBFloat16) {
      const auto half = [&](size_t operand) {
        return LLVMBuildBitCast(b, LLVMBuildAnd(b, shifted(operand, left), word(-65536), ""), type, "");
      };
      sum = b.intrinsic("llvm.fma", {type}, {half(1), half(2), sum});
      continue;
    }
    const auto term = [&](int bits) {
      const auto shift_left_factor = op == Op::DotSignedBytes ? LLVMBuildAShr : LLVMBuildLShr;
      return LLVMBuildMul(b, shift_left_factor(b, shifted(1, bits), word(24), ""),
                          LLVMBuildAShr(b, shifted(2, bits), word(24), ""), "");
    };
    LlvmValue pair = LLVMBuildAdd(b, term(left), term(left + 8), "");
    if (op == Op::DotBytesSaturating)
      pair = b.intrinsic("llvm.smin", {type}, {b.intrinsic("llvm.smax", {type}, {pair, word(-32768)}), word(32767)});
    sum = LLVMBuildAdd(b, sum, pair, "");
  }
  return sum;
}

}  // namespace

LlvmValue emit_dot(const LlvmBuilder& b, const Expr& e, const LlvmValues& args) {
  if (e->op == Op::DotSignedBytes) {
    if (e->lanes != 4 || !b.target().has_signed_byte_dots) return spell_out(b, e->op, e->lanes, args);
    LLVMTypeRef bytes = b.type(DType::I8, 16);
    return b.intrinsic("llvm.aarch64.neon.sdot", {LLVMTypeOf(args[0]), bytes},
                       {args[0], LLVMBuildBitCast(b, args[1], bytes, ""), LLVMBuildBitCast(b, args[2], bytes, "")});
  }
  const bool is_wide = b.target().cpu == "x86-64-v4";
  if (!b.target().triple.starts_with("x86") || e->lanes != (is_wide ? 16 : 8))
    return spell_out(b, e->op, e->lanes, args);
  if (e->op == Op::DotBytesSaturating) {
    LlvmValue pairs =
        call_intrinsic(b, is_wide ? "llvm.x86.avx512.pmaddubs.w.512" : "llvm.x86.avx2.pmadd.ub.sw", {args[1], args[2]});
    return LLVMBuildAdd(b, args[0],
                        call_intrinsic(b, is_wide ? "llvm.x86.avx512.pmaddw.d.512" : "llvm.x86.avx2.pmadd.wd",
                                       {pairs, b.integer(1, DType::I16, 2 * e->lanes)}),
                        "");
  }
  if (extension_for(e->op, b.target()).empty()) return spell_out(b, e->op, e->lanes, args);
  const std::string name = e->op == Op::DotBytes ? "llvm.x86.avx512.vpdpbusd." : "llvm.x86.avx512bf16.dpbf16ps.";
  return call_intrinsic(b, name + std::to_string(e->lanes * 32), args);
}

std::set<std::string> features_needed(const Kernel& kernel, const Target& target) {
  std::set<std::string> features;
  visit_exprs(kernel.body, [&](const Expr& e) {
    if (e->callee) features.insert(e->callee->features.begin(), e->callee->features.end());
    if (e->op >= Op::DotBytes && e->op <= Op::DotBFloat16) features.insert(extension_for(e->op, target));
    // Lowering computes float16 in float32. With this, LLVM narrows the operations whose result stays the same.
    if (e->dtype == DType::F16 && target.has_half_arithmetic) features.insert("fullfp16");
  });
  features.erase("");
  return features;
}

}  // namespace treadle
