// An emitter for each row of the table in target/instructions.cpp. Lowering has spelled out every dot product that the
// target lacks, so these see only whole vectors.

#include <algorithm>

#include "codegen/llvm/builder.h"
#include "codegen/llvm/codegen.h"
#include "ir/dot.h"
#include "ir/visit.h"
#include "support/error.h"

namespace treadle {
namespace {

struct Operands {
  LlvmValue sum;
  LlvmValue a;
  LlvmValue b;
  int lanes;

  /// The end of the name of an intrinsic that comes in several widths.
  std::string bits() const { return std::to_string(lanes * 32); }
};

/// LLVM's releases differ in how they type these operands, so each is cast to what the declaration says.
LlvmValue call_intrinsic(const LlvmBuilder& b, const std::string& name, LlvmValues args) {
  const unsigned id = LLVMLookupIntrinsicID(name.data(), name.size());
  LlvmValue callee = LLVMGetIntrinsicDeclaration(b.module(), id, nullptr, 0);
  for (unsigned i = 0; i < args.size(); ++i)
    args[i] = LLVMBuildBitCast(b, args[i], LLVMTypeOf(LLVMGetParam(callee, i)), "");
  return b.intrinsic(name, {}, args);
}

LlvmValue emit_vpdpbusd(const LlvmBuilder& b, const Operands& x) {
  return call_intrinsic(b, "llvm.x86.avx512.vpdpbusd." + x.bits(), {x.sum, x.a, x.b});
}

LlvmValue emit_vdpbf16ps(const LlvmBuilder& b, const Operands& x) {
  return call_intrinsic(b, "llvm.x86.avx512bf16.dpbf16ps." + x.bits(), {x.sum, x.a, x.b});
}

LlvmValue emit_vpmaddwd(const LlvmBuilder& b, const Operands& x) {
  const char* name = x.lanes == 16 ? "llvm.x86.avx512.pmaddw.d.512" : "llvm.x86.avx2.pmadd.wd";
  return LLVMBuildAdd(b, x.sum, call_intrinsic(b, name, {x.a, x.b}), "");
}

LlvmValue emit_vpdpwssd(const LlvmBuilder& b, const Operands& x) {
  return call_intrinsic(b, "llvm.x86.avx512.vpdpwssd." + x.bits(), {x.sum, x.a, x.b});
}

/// In 16-bit lanes.
LlvmValue sums_of_byte_pairs(const LlvmBuilder& b, const Operands& x) {
  return call_intrinsic(b, x.lanes == 16 ? "llvm.x86.avx512.pmaddubs.w.512" : "llvm.x86.avx2.pmadd.ub.sw", {x.a, x.b});
}

LlvmValue emit_vpmaddubsw(const LlvmBuilder& b, const Operands& x) {
  return emit_vpmaddwd(b, {x.sum, sums_of_byte_pairs(b, x), b.integer(1, DType::I16, 2 * x.lanes), x.lanes});
}

LlvmValue emit_vpmaddubsw_in_halves(const LlvmBuilder& b, const Operands& x) {
  LlvmValue pairs = sums_of_byte_pairs(b, x);
  LlvmValue halves = LLVMBuildAdd(b, LLVMBuildBitCast(b, x.sum, LLVMTypeOf(pairs), ""), pairs, "");
  return LLVMBuildBitCast(b, halves, LLVMTypeOf(x.sum), "");
}

LlvmValue emit_sdot(const LlvmBuilder& b, const Operands& x) {
  LLVMTypeRef bytes = b.type(DType::I8, 16);
  return b.intrinsic("llvm.aarch64.neon.sdot", {LLVMTypeOf(x.sum), bytes},
                     {x.sum, LLVMBuildBitCast(b, x.a, bytes, ""), LLVMBuildBitCast(b, x.b, bytes, "")});
}

struct Emitter {
  std::string_view instruction;
  LlvmValue (*emit)(const LlvmBuilder&, const Operands&);
};

constexpr Emitter kEmitters[] = {
    {"dot_bytes", emit_vpdpbusd},
    {"dot_signed_bytes", emit_sdot},
    {"dot_bytes_saturating", emit_vpmaddubsw},
    {"dot_bytes_in_halves", emit_vpmaddubsw_in_halves},
    {"dot_int16_fused", emit_vpdpwssd},
    {"dot_int16", emit_vpmaddwd},
    {"dot_bfloat16", emit_vdpbf16ps},
};

}  // namespace

LlvmValue emit_dot(const LlvmBuilder& b, const Expr& e, const LlvmValues& args) {
  const auto* emitter = std::ranges::find(kEmitters, e->text, &Emitter::instruction);
  if (emitter == std::end(kEmitters)) bug("the instruction {} has no emitter", e->text);
  return emitter->emit(b, {args[0], args[1], args[2], e->lanes});
}

std::set<std::string> features_needed(const Kernel& kernel, const Target& target) {
  std::set<std::string> features;
  visit_exprs(kernel.body, [&](const Expr& e) {
    if (e->callee) features.insert(e->callee->features.begin(), e->callee->features.end());
    if (e->op == Op::Dot) features.insert(target.feature_for(instruction_of(e)).value_or(""));
    // Lowering computes float16 in float32. With this, LLVM narrows the operations whose result stays the same.
    if (e->dtype == DType::F16 && target.extensions.contains("fullfp16")) features.insert("fullfp16");
  });
  features.erase("");
  return features;
}

}  // namespace treadle
