#pragma once

// LLVM is used through its C API, which is stable across the supported releases and quick to compile against.

#include <llvm-c/Core.h>

#include <string>
#include <vector>

#include "ir/expr.h"
#include "target/target.h"

namespace treadle {

using LlvmValue = LLVMValueRef;
using LlvmValues = std::vector<LlvmValue>;

/// Owns a module and an insertion point in it, and knows how the IR's types look there: a bool is an i1 in a register
/// and a byte in memory, and 16-bit floats are i16.
class LlvmBuilder {
 public:
  LlvmBuilder(const std::string& name, Target target);
  LlvmBuilder(const LlvmBuilder&) = delete;
  LlvmBuilder& operator=(const LlvmBuilder&) = delete;
  ~LlvmBuilder();

  operator LLVMBuilderRef() const { return builder_; }
  LLVMContextRef context() const { return context_; }
  LLVMModuleRef module() const { return module_; }
  const Target& target() const { return target_; }

  LLVMTypeRef type(DType dtype, int lanes = 1) const;
  LLVMTypeRef memory_type(DType dtype, int lanes = 1) const;
  static LLVMTypeRef vector_of(LLVMTypeRef element, int lanes);

  LlvmValue constant(DType dtype, Scalar value, int lanes = 1) const;
  LlvmValue integer(int64_t value, DType dtype = DType::I64, int lanes = 1) const {
    return constant(dtype, {.i = value}, lanes);
  }
  LlvmValue splat(LlvmValue scalar, int lanes) const;
  /// The lanes from `first` on.
  LlvmValue slice(LlvmValue vector, int first, int lanes) const;
  /// One pick gives a scalar.
  LlvmValue shuffle(LlvmValue a, LlvmValue b, const std::vector<int64_t>& picks) const;
  LlvmValue select(LlvmValue condition, LlvmValue a, LlvmValue b) const;
  LlvmValue element_pointer(DType dtype, LlvmValue base, LlvmValue index) const;
  /// Stack memory, in the current function's entry block.
  LlvmValue stack_slot(LLVMTypeRef type) const;

  LlvmValue call(LLVMTypeRef result, LlvmValue callee, LlvmValues args) const;
  /// Calls a function by name, and declares it first if need be.
  LlvmValue call(LLVMTypeRef result, const std::string& name, const LlvmValues& args) const;
  LlvmValue intrinsic(const std::string& name, std::vector<LLVMTypeRef> overloads, LlvmValues args) const;

  /// Stores a vector, which is aligned to its size, without reading its line into the caches.
  void stream(LlvmValue vector, LlvmValue pointer, int bytes) const;
  /// `pointer` is one pointer for consecutive elements, or a vector of them. `mask` may be null.
  LlvmValue load(DType dtype, int lanes, LlvmValue pointer, LlvmValue mask) const;
  void store(DType dtype, int lanes, LlvmValue value, LlvmValue pointer, LlvmValue mask) const;

  LLVMBasicBlockRef new_block(const char* name) const;
  LLVMBasicBlockRef current_block() const { return LLVMGetInsertBlock(builder_); }
  void move_to(LLVMBasicBlockRef block) const { LLVMPositionBuilderAtEnd(builder_, block); }
  /// The same value, of which LLVM knows nothing.
  LlvmValue opaque(LlvmValue integer) const;
  /// Starts a loop that runs at least once, and returns its counter.
  LlvmValue begin_loop(LlvmValue first) const;
  /// Goes round again with the counter at `next`, unless that equals `end`.
  void end_loop(LlvmValue counter, LlvmValue next, LlvmValue end, LLVMBasicBlockRef after) const;
  /// A branch whose condition hardly ever holds, so that any spills go to its `rare` side.
  void branch_rarely(LlvmValue condition, LLVMBasicBlockRef rare, LLVMBasicBlockRef usual) const;
  void add_attribute(LlvmValue function, unsigned index, const std::string& name) const;

 private:
  LlvmValue opaque_mask(LlvmValue mask, int lanes) const;
  LlvmValue masked_access(const std::string& name, LLVMTypeRef type, LlvmValues args, size_t pointer,
                          int alignment) const;

  Target target_;
  LLVMContextRef context_;
  LLVMModuleRef module_;
  LLVMBuilderRef builder_;
};

/// An operation on values that are already computed: a cast, arithmetic, a comparison, or one of the vector forms.
LlvmValue emit_operation(const LlvmBuilder& b, const Expr& e, const LlvmValues& args);
/// Div or Mod of two int64 that are not negative.
LlvmValue emit_natural_division(const LlvmBuilder& b, Op op, LlvmValue x, LlvmValue y);

/// `Op::Compress`, with the best instruction that the target has for it.
LlvmValue emit_compress(const LlvmBuilder& b, const Expr& e, LlvmValue vector, LlvmValue bits);

/// An `Op::Dot` that the target has as an instruction.
LlvmValue emit_dot(const LlvmBuilder& b, const Expr& e, const LlvmValues& args);

struct Kernel;
/// Adds a lowered kernel, and a function for each of its parallel loops, to the builder's module.
void emit_kernel(const LlvmBuilder& b, const Kernel& kernel);

}  // namespace treadle
