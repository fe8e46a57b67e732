#include "codegen/llvm/builder.h"

#include <llvm/Config/llvm-config.h>

#include <numeric>

#include "support/bytes.h"

namespace treadle {
namespace {

LLVMTypeRef function_type(LLVMTypeRef result, const LlvmValues& args) {
  std::vector<LLVMTypeRef> types;
  for (LlvmValue arg : args) types.push_back(LLVMTypeOf(arg));
  return LLVMFunctionType(result, types.data(), types.size(), 0);
}

LLVMAttributeRef attribute(LLVMContextRef context, const std::string& name, uint64_t value) {
  return LLVMCreateEnumAttribute(context, LLVMGetEnumAttributeKindForName(name.data(), name.size()), value);
}

bool is_vector(LlvmValue value) { return LLVMGetTypeKind(LLVMTypeOf(value)) == LLVMVectorTypeKind; }

}  // namespace

LlvmBuilder::LlvmBuilder(const std::string& name, Target target)
    : target_(std::move(target)),
      context_(LLVMContextCreate()),
      module_(LLVMModuleCreateWithNameInContext(name.c_str(), context_)),
      builder_(LLVMCreateBuilderInContext(context_)) {}

LlvmBuilder::~LlvmBuilder() {
  LLVMDisposeBuilder(builder_);
  LLVMDisposeModule(module_);
  LLVMContextDispose(context_);
}

LLVMTypeRef LlvmBuilder::vector_of(LLVMTypeRef element, int lanes) {
  return lanes == 1 ? element : LLVMVectorType(element, lanes);
}

LLVMTypeRef LlvmBuilder::type(DType dtype, int lanes) const {
  switch (dtype) {
    case DType::Pointer: return vector_of(LLVMPointerTypeInContext(context_, 0), lanes);
    case DType::Bool: return vector_of(LLVMInt1TypeInContext(context_), lanes);
    case DType::F32: return vector_of(LLVMFloatTypeInContext(context_), lanes);
    case DType::F64: return vector_of(LLVMDoubleTypeInContext(context_), lanes);
    default: return vector_of(LLVMIntTypeInContext(context_, 8 * size_of(dtype)), lanes);
  }
}

LLVMTypeRef LlvmBuilder::memory_type(DType dtype, int lanes) const {
  return type(dtype == DType::Bool ? DType::U8 : dtype, lanes);
}

LlvmValue LlvmBuilder::constant(DType dtype, Scalar value, int lanes) const {
  if (dtype == DType::Pointer) return LLVMConstNull(type(dtype, lanes));
  if (dtype == DType::F32 || dtype == DType::F64) return splat(LLVMConstReal(type(dtype), value.f), lanes);
  uint64_t bits = 0;
  write_scalar(dtype, &bits, 0, value);
  return splat(LLVMConstInt(type(dtype), bits, 0), lanes);
}

LlvmValue LlvmBuilder::splat(LlvmValue scalar, int lanes) const {
  if (lanes == 1) return scalar;
  LlvmValue empty = LLVMGetPoison(LLVMVectorType(LLVMTypeOf(scalar), lanes));
  LlvmValue first = LLVMBuildInsertElement(builder_, empty, scalar, integer(0), "");
  return LLVMBuildShuffleVector(builder_, first, empty, LLVMConstNull(type(DType::I32, lanes)), "");
}

LlvmValue LlvmBuilder::slice(LlvmValue vector, int first, int lanes) const {
  std::vector<int64_t> picks(lanes);
  std::iota(picks.begin(), picks.end(), first);
  return shuffle(vector, vector, picks);
}

LlvmValue LlvmBuilder::shuffle(LlvmValue a, LlvmValue b, const std::vector<int64_t>& picks) const {
  if (const int64_t lanes = LLVMGetVectorSize(LLVMTypeOf(a)); picks.size() == 1)
    return LLVMBuildExtractElement(builder_, picks[0] < lanes ? a : b, integer(picks[0] % lanes), "");
  LlvmValues mask;
  for (int64_t pick : picks) mask.push_back(integer(pick, DType::I32));
  return LLVMBuildShuffleVector(builder_, a, b, LLVMConstVector(mask.data(), mask.size()), "");
}

LlvmValue LlvmBuilder::select(LlvmValue condition, LlvmValue a, LlvmValue b) const {
  return LLVMBuildSelect(builder_, condition, a, b, "");
}

LlvmValue LlvmBuilder::element_pointer(DType dtype, LlvmValue base, LlvmValue index) const {
  return LLVMBuildGEP2(builder_, memory_type(dtype), base, &index, 1, "");
}

LlvmValue LlvmBuilder::stack_slot(LLVMTypeRef type) const {
  LLVMBasicBlockRef here = current_block();
  LLVMBasicBlockRef entry = LLVMGetEntryBasicBlock(LLVMGetBasicBlockParent(here));
  LLVMPositionBuilder(builder_, entry, LLVMGetFirstInstruction(entry));
  LlvmValue slot = LLVMBuildAlloca(builder_, type, "");
  LLVMSetAlignment(slot, kAlignment);
  move_to(here);
  return slot;
}

LlvmValue LlvmBuilder::call(LLVMTypeRef result, LlvmValue callee, LlvmValues args) const {
  return LLVMBuildCall2(builder_, function_type(result, args), callee, args.data(), args.size(), "");
}

LlvmValue LlvmBuilder::call(LLVMTypeRef result, const std::string& name, const LlvmValues& args) const {
  LlvmValue callee = LLVMGetNamedFunction(module_, name.c_str());
  return call(result, callee ? callee : LLVMAddFunction(module_, name.c_str(), function_type(result, args)), args);
}

LlvmValue LlvmBuilder::intrinsic(const std::string& name, std::vector<LLVMTypeRef> overloads, LlvmValues args) const {
  const unsigned id = LLVMLookupIntrinsicID(name.data(), name.size());
  LlvmValue callee = LLVMGetIntrinsicDeclaration(module_, id, overloads.data(), overloads.size());
  return LLVMBuildCall2(builder_, LLVMGlobalGetValueType(callee), callee, args.data(), args.size(), "");
}

LlvmValue LlvmBuilder::masked_access(const std::string& name, LLVMTypeRef type, LlvmValues args, size_t pointer,
                                     int alignment) const {
  // LLVM 22 moved the alignment from an operand to an attribute of the pointer.
  constexpr bool kIsOperand = LLVM_VERSION_MAJOR < 22;
  if (kIsOperand) args.insert(args.begin() + static_cast<ptrdiff_t>(pointer) + 1, integer(alignment, DType::I32));
  LlvmValue access = intrinsic(name, {type, LLVMTypeOf(args[pointer])}, args);
  if (!kIsOperand) LLVMAddCallSiteAttribute(access, pointer + 1, attribute(context_, "align", alignment));
  return access;
}

/// LLVM 22 miscompiles some masked loads whose mask is partly constant: on AVX2, a half with no lane on was read in
/// full. A fence keeps it from knowing anything about a mask, and is hoisted out of loops like any other value.
LlvmValue LlvmBuilder::opaque_mask(LlvmValue mask, int lanes) const {
  if (!mask) return integer(1, DType::Bool, lanes);
  LLVMTypeRef bits = type(DType::I32, lanes);
  LLVMTypeRef floats = type(DType::F32, lanes);
  LlvmValue fenced = intrinsic("llvm.arithmetic.fence", {floats},
                               {LLVMBuildBitCast(builder_, LLVMBuildSExt(builder_, mask, bits, ""), floats, "")});
  return LLVMBuildICmp(builder_, LLVMIntSLT, LLVMBuildBitCast(builder_, fenced, bits, ""), LLVMConstNull(bits), "");
}

LlvmValue LlvmBuilder::load(DType dtype, int lanes, LlvmValue pointer, LlvmValue mask) const {
  LLVMTypeRef stored = memory_type(dtype, lanes);
  LlvmValue value = nullptr;
  if (mask || is_vector(pointer)) {
    value = masked_access(is_vector(pointer) ? "llvm.masked.gather" : "llvm.masked.load", stored,
                          {pointer, opaque_mask(mask, lanes), LLVMConstNull(stored)}, 0, size_of(dtype));
  } else {
    value = LLVMBuildLoad2(builder_, stored, pointer, "");
    LLVMSetAlignment(value, size_of(dtype));
  }
  return dtype == DType::Bool ? LLVMBuildIsNotNull(builder_, value, "") : value;
}

void LlvmBuilder::store(DType dtype, int lanes, LlvmValue value, LlvmValue pointer, LlvmValue mask) const {
  if (dtype == DType::Bool) value = LLVMBuildZExt(builder_, value, memory_type(dtype, lanes), "");
  if (mask || is_vector(pointer)) {
    masked_access(is_vector(pointer) ? "llvm.masked.scatter" : "llvm.masked.store", LLVMTypeOf(value),
                  {value, pointer, opaque_mask(mask, lanes)}, 1, size_of(dtype));
  } else {
    LLVMSetAlignment(LLVMBuildStore(builder_, value, pointer), size_of(dtype));
  }
}

void LlvmBuilder::stream(LlvmValue vector, LlvmValue pointer, int bytes) const {
  // No fence follows: the locked instructions of the thread pool order these stores too.
  constexpr std::string_view kKind = "nontemporal";
  LlvmValue store = LLVMBuildStore(builder_, vector, pointer);
  LLVMSetAlignment(store, bytes);
  LLVMMetadataRef one = LLVMValueAsMetadata(integer(1, DType::I32));
  LLVMSetMetadata(store, LLVMGetMDKindIDInContext(context_, kKind.data(), kKind.size()),
                  LLVMMetadataAsValue(context_, LLVMMDNodeInContext2(context_, &one, 1)));
}

LLVMBasicBlockRef LlvmBuilder::new_block(const char* name) const {
  return LLVMAppendBasicBlockInContext(context_, LLVMGetBasicBlockParent(current_block()), name);
}

LlvmValue LlvmBuilder::opaque(LlvmValue integer) const {
  constexpr std::string_view kSameRegister = "=r,0";
  LLVMTypeRef type = LLVMTypeOf(integer);
  LLVMTypeRef signature = LLVMFunctionType(type, &type, 1, 0);
  LlvmValue nothing =
      LLVMGetInlineAsm(signature, "", 0, kSameRegister.data(), kSameRegister.size(), 0, 0, LLVMInlineAsmDialectATT, 0);
  LlvmValue result = LLVMBuildCall2(builder_, signature, nothing, &integer, 1, "");
  // It touches no memory and returns, so it keeps nothing else from moving.
  for (const std::string_view name : {"memory", "nounwind", "willreturn"}) {
    LLVMAddCallSiteAttribute(
        result, LLVMAttributeFunctionIndex,
        LLVMCreateEnumAttribute(context_, LLVMGetEnumAttributeKindForName(name.data(), name.size()), 0));
  }
  return result;
}

LlvmValue LlvmBuilder::begin_loop(LlvmValue first) const {
  LLVMBasicBlockRef before = current_block();
  LLVMBasicBlockRef head = new_block("loop");
  LLVMBuildBr(builder_, head);
  move_to(head);
  LlvmValue counter = LLVMBuildPhi(builder_, LLVMTypeOf(first), "");
  LLVMAddIncoming(counter, &first, &before, 1);
  return counter;
}

void LlvmBuilder::end_loop(LlvmValue counter, LlvmValue next, LlvmValue end, LLVMBasicBlockRef after) const {
  LLVMBasicBlockRef latch = current_block();
  LLVMAddIncoming(counter, &next, &latch, 1);
  LLVMBuildCondBr(builder_, LLVMBuildICmp(builder_, LLVMIntNE, next, end, ""), LLVMGetInstructionParent(counter),
                  after);
}

void LlvmBuilder::branch_rarely(LlvmValue condition, LLVMBasicBlockRef rare, LLVMBasicBlockRef usual) const {
  constexpr std::string_view kKind = "prof";
  constexpr std::string_view kName = "branch_weights";
  LLVMMetadataRef weights[] = {LLVMMDStringInContext2(context_, kName.data(), kName.size()),
                               LLVMValueAsMetadata(integer(1, DType::I32)),
                               LLVMValueAsMetadata(integer(100'000, DType::I32))};
  LLVMSetMetadata(LLVMBuildCondBr(builder_, condition, rare, usual),
                  LLVMGetMDKindIDInContext(context_, kKind.data(), kKind.size()),
                  LLVMMetadataAsValue(context_, LLVMMDNodeInContext2(context_, weights, std::size(weights))));
}

void LlvmBuilder::add_attribute(LlvmValue function, unsigned index, const std::string& name) const {
  LLVMAddAttributeAtIndex(function, index, attribute(context_, name, 0));
}

}  // namespace treadle
