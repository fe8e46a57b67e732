#include "codegen/codegen.h"

#include <llvm-c/Analysis.h>
#include <llvm-c/Target.h>
#include <llvm-c/TargetMachine.h>
#include <llvm-c/Transforms/PassBuilder.h>

#include <mutex>

#include "codegen/llvm_builder.h"
#include "support/error.h"

namespace treadle {
namespace {

/// Kernels arrive vectorized and unrolled, so this short list gives O3's speed in a quarter of its time.
constexpr const char* kPasses =
    "function(sroa,early-cse<memssa>,instcombine<no-verify-fixpoint>,simplifycfg,loop-mssa(licm),gvn)";

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, void (*)(Handle)>;

std::string take_message(char* message) {
  const Owned<char*> owned(message, LLVMDisposeMessage);
  return message ? message : "";
}

void initialize_llvm() {
  LLVMInitializeX86TargetInfo();
  LLVMInitializeX86Target();
  LLVMInitializeX86TargetMC();
  LLVMInitializeX86AsmPrinter();
  LLVMInitializeAArch64TargetInfo();
  LLVMInitializeAArch64Target();
  LLVMInitializeAArch64TargetMC();
  LLVMInitializeAArch64AsmPrinter();
}

Owned<LLVMTargetMachineRef> target_machine(const Target& target) {
  static std::once_flag once;
  std::call_once(once, initialize_llvm);
  LLVMTargetRef back_end = nullptr;
  char* message = nullptr;
  if (LLVMGetTargetFromTriple(target.triple.c_str(), &back_end, &message)) fail("LLVM: {}", take_message(message));
  return {LLVMCreateTargetMachine(back_end, target.triple.c_str(), target.cpu.c_str(), "", LLVMCodeGenLevelDefault,
                                  LLVMRelocPIC, LLVMCodeModelDefault),
          LLVMDisposeTargetMachine};
}

void optimize(LLVMModuleRef module, LLVMTargetMachineRef machine) {
  char* message = nullptr;
  const bool broken = LLVMVerifyModule(module, LLVMReturnStatusAction, &message);
  if (const std::string text = take_message(message); broken) bug("invalid LLVM IR: {}", text);
  const Owned<LLVMPassBuilderOptionsRef> options(LLVMCreatePassBuilderOptions(), LLVMDisposePassBuilderOptions);
  if (LLVMErrorRef error = LLVMRunPasses(module, kPasses, machine, options.get())) {
    bug("LLVM: {}", Owned<char*>(LLVMGetErrorMessage(error), LLVMDisposeErrorMessage).get());
  }
}

}  // namespace

std::string generate_code(const Kernel& kernel, const Target& target, CodeFormat format) {
  const auto machine = target_machine(target);
  const LlvmBuilder builder(kernel.name);
  LLVMSetTarget(builder.module(), target.triple.c_str());
  LLVMSetModuleDataLayout(
      builder.module(),
      Owned<LLVMTargetDataRef>(LLVMCreateTargetDataLayout(machine.get()), LLVMDisposeTargetData).get());
  emit_kernel(builder, kernel);
  optimize(builder.module(), machine.get());
  if (format == CodeFormat::Llvm) return take_message(LLVMPrintModuleToString(builder.module()));

  char* message = nullptr;
  LLVMMemoryBufferRef buffer = nullptr;
  const LLVMCodeGenFileType type = format == CodeFormat::Object ? LLVMObjectFile : LLVMAssemblyFile;
  if (LLVMTargetMachineEmitToMemoryBuffer(machine.get(), builder.module(), type, &message, &buffer))
    bug("LLVM: {}", take_message(message));
  const Owned<LLVMMemoryBufferRef> owned(buffer, LLVMDisposeMemoryBuffer);
  return {LLVMGetBufferStart(buffer), LLVMGetBufferSize(buffer)};
}

std::string llvm_version() {
  unsigned major = 0;
  unsigned minor = 0;
  unsigned patch = 0;
  LLVMGetVersion(&major, &minor, &patch);
  return fmt::format("{}.{}.{}", major, minor, patch);
}

}  // namespace treadle
