// Only AVX-512 has an instruction that compresses a vector. Elsewhere a table gives the permutation for each mask:
// LLVM's own fallback goes through memory lane by lane, which is slower than scalar code.

#include <algorithm>

#include "codegen/llvm/builder.h"
#include "support/error.h"

namespace treadle {
namespace {

/// For each mask, `width` bytes that number the parts to pick, where a lane has `parts` of them.
LlvmValue permutation_table(const LlvmBuilder& b, int lanes, int parts, int width) {
  const std::string name = fmt::format("compress.{}.{}.{}", lanes, parts, width);
  if (LlvmValue known = LLVMGetNamedGlobal(b.module(), name.c_str())) return known;
  std::string bytes;
  for (int mask = 0; mask < 1 << lanes; ++mask) {
    for (int part = 0; part < lanes * parts; ++part) {
      if (mask >> (part / parts) & 1) bytes += static_cast<char>(part);
    }
    bytes.resize(static_cast<size_t>(mask + 1) * width);
  }
  LlvmValue contents = LLVMConstStringInContext(b.context(), bytes.data(), bytes.size(), 1);
  LlvmValue table = LLVMAddGlobal(b.module(), LLVMTypeOf(contents), name.c_str());
  LLVMSetInitializer(table, contents);
  LLVMSetGlobalConstant(table, 1);
  LLVMSetLinkage(table, LLVMPrivateLinkage);
  LLVMSetAlignment(table, 64);
  return table;
}

LlvmValue look_up(const LlvmBuilder& b, LlvmValue bits, int lanes, int parts, int width) {
  LlvmValue mask = LLVMBuildAnd(b, bits, b.integer((1 << lanes) - 1), "");
  LlvmValue offset = LLVMBuildMul(b, mask, b.integer(width), "");
  return b.load(DType::U8, width, b.element_pointer(DType::U8, permutation_table(b, lanes, parts, width), offset),
                nullptr);
}

}  // namespace

LlvmValue emit_compress(const LlvmBuilder& b, const Expr& e, LlvmValue vector, LlvmValue bits) {
  const DType dtype = e->dtype;
  const int lanes = e->lanes;
  if (lanes <= 8 && e[0]->op == Op::Ramp && is_int(e[0][0], 0) && is_int(e[0][1], 1))
    return LLVMBuildZExtOrBitCast(b, look_up(b, bits, lanes, 1, lanes), LLVMTypeOf(vector), "");
  const int size = size_of(dtype);
  const auto as = [&](LlvmValue value, LLVMTypeRef type) { return LLVMBuildBitCast(b, value, type, ""); };
  if (lanes * size == 64 && size >= 4) {
    LlvmValue mask =
        as(LLVMBuildTrunc(b, bits, LLVMIntTypeInContext(b.context(), lanes), ""), b.type(DType::Bool, lanes));
    // Merging into the operand, not into zeros, avoids a false dependency on AMD's cores.
    return b.intrinsic("llvm.x86.avx512.mask.compress", {LLVMTypeOf(vector)}, {vector, vector, mask});
  }
  if (lanes * size == 32 && size >= 4) {
    LLVMTypeRef words = b.type(DType::I32, 8);
    LlvmValue picks = LLVMBuildZExt(b, look_up(b, bits, lanes, size / 4, 8), words, "");
    return as(b.intrinsic("llvm.x86.avx2.permd", {}, {as(vector, words), picks}), LLVMTypeOf(vector));
  }
  if (lanes * size > 16 || lanes > 8 || dtype == DType::Bool) bug("cannot compress {} lanes of {}", lanes, str(dtype));
  std::vector<int64_t> widening(16);
  for (int i = 0; i < 16; ++i) widening[i] = i % (lanes * size);
  LlvmValue bytes = as(vector, b.type(DType::U8, lanes * size));
  const LlvmValues args = {b.shuffle(bytes, bytes, widening), look_up(b, bits, lanes, size, 16)};
  LlvmValue picked = b.target().triple.starts_with("aarch64")
                         ? b.intrinsic("llvm.aarch64.neon.tbl1", {b.type(DType::U8, 16)}, args)
                         : b.intrinsic("llvm.x86.ssse3.pshuf.b.128", {}, args);
  return as(b.slice(picked, 0, lanes * size), LLVMTypeOf(vector));
}

}  // namespace treadle
