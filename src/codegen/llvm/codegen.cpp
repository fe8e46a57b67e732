#include "codegen/llvm/codegen.h"

#include <llvm-c/Analysis.h>
#include <llvm-c/ErrorHandling.h>
#include <llvm-c/Target.h>
#include <llvm-c/TargetMachine.h>
#include <llvm-c/Transforms/PassBuilder.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <map>
#include <mutex>
#include <set>

#include "codegen/llvm/builder.h"
#include "ir/visit.h"
#include "runtime/abi.h"
#include "support/error.h"
#include "support/file.h"
#include "support/fork_guard.h"
#include "support/text.h"

namespace treadle {
namespace {

/// Kernels arrive vectorized and unrolled, so this short list gives O3's speed in a quarter of its time.
constexpr const char* kPasses =
    "function(sroa,early-cse<memssa>,instcombine<no-verify-fixpoint>,simplifycfg,loop-mssa(licm),gvn)";

constexpr const char* kFewestPasses = "function(sroa,early-cse)";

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
  LLVMInitializeX86AsmParser();
  LLVMInitializeAArch64TargetInfo();
  LLVMInitializeAArch64Target();
  LLVMInitializeAArch64TargetMC();
  LLVMInitializeAArch64AsmPrinter();
  LLVMInitializeAArch64AsmParser();
}

/// The host program of a whole model is long, and each of its statements runs once for a kernel's worth of work. LLVM
/// takes ten times as long to optimize it, and its time grows with the square of the values that are alive at once. The
/// plain translation adds a few dozen cycles to each step.
bool is_worth_optimizing(const Kernel& kernel) {
  if (kernel.name != abi::kEntryName) return true;
  constexpr int64_t kMostStatements = 150;
  int64_t statements = 0;
  visit(kernel.body, [&](const Stmt&) { ++statements; });
  return statements <= kMostStatements;
}

/// Setting one up takes as long as compiling a small kernel, so each thread keeps its own.
LLVMTargetMachineRef target_machine(const Target& target, const std::string& features, bool optimizes) {
  static std::once_flag once;
  std::call_once(once, initialize_llvm);
  thread_local std::map<std::string, Owned<LLVMTargetMachineRef>> machines;
  const std::string key = fmt::format("{} {} {} {}", target.triple, target.cpu, features, optimizes);
  if (machines.contains(key)) return machines.at(key).get();
  LLVMTargetRef back_end = nullptr;
  char* message = nullptr;
  if (LLVMGetTargetFromTriple(target.triple.c_str(), &back_end, &message)) fail("LLVM: {}", take_message(message));
  LLVMTargetMachineRef machine = LLVMCreateTargetMachine(
      back_end, target.triple.c_str(), target.cpu.c_str(), features.c_str(),
      optimizes ? LLVMCodeGenLevelDefault : LLVMCodeGenLevelNone, LLVMRelocPIC, LLVMCodeModelDefault);
  return machines.try_emplace(key, machine, LLVMDisposeTargetMachine).first->second.get();
}

void optimize(LLVMModuleRef module, LLVMTargetMachineRef machine, const char* passes) {
  char* message = nullptr;
  const bool broken = LLVMVerifyModule(module, LLVMReturnStatusAction, &message);
  if (const std::string text = take_message(message); broken) bug("invalid LLVM IR: {}", text);
  const Owned<LLVMPassBuilderOptionsRef> options(LLVMCreatePassBuilderOptions(), LLVMDisposePassBuilderOptions);
  if (LLVMErrorRef error = LLVMRunPasses(module, passes, machine, options.get())) {
    bug("LLVM: {}", Owned<char*>(LLVMGetErrorMessage(error), LLVMDisposeErrorMessage).get());
  }
}

std::string generate(const Kernel& kernel, const Target& target, CodeFormat format, const std::string& features) {
  const ForkGuard guard;
  const bool optimizes = is_worth_optimizing(kernel);
  LLVMTargetMachineRef machine = target_machine(target, features, optimizes);
  const LlvmBuilder builder(kernel.name, target);
  LLVMSetTarget(builder.module(), target.triple.c_str());
  LLVMSetModuleDataLayout(builder.module(),
                          Owned<LLVMTargetDataRef>(LLVMCreateTargetDataLayout(machine), LLVMDisposeTargetData).get());
  emit_kernel(builder, kernel);
  optimize(builder.module(), machine, optimizes ? kPasses : kFewestPasses);
  if (format == CodeFormat::Llvm) return take_message(LLVMPrintModuleToString(builder.module()));

  char* message = nullptr;
  LLVMMemoryBufferRef buffer = nullptr;
  const LLVMCodeGenFileType type = format == CodeFormat::Object ? LLVMObjectFile : LLVMAssemblyFile;
  if (LLVMTargetMachineEmitToMemoryBuffer(machine, builder.module(), type, &message, &buffer))
    bug("LLVM: {}", take_message(message));
  const Owned<LLVMMemoryBufferRef> owned(buffer, LLVMDisposeMemoryBuffer);
  return {LLVMGetBufferStart(buffer), LLVMGetBufferSize(buffer)};
}

/// LLVM ends the process when it cannot select an intrinsic, so a child process tries first.
void try_in_child(const std::function<void()>& work, const std::string& intrinsics, const Target& target) {
  const Descriptor log(memfd_create("treadle-log", MFD_CLOEXEC));
  const pid_t child = log.get() < 0 ? -1 : fork();
  if (child == 0) {
    dup2(log.get(), STDERR_FILENO);
    // The exit handlers belong to the parent. The alarm ends a child that was born holding another thread's lock.
    LLVMInstallFatalErrorHandler([](const char* reason) { _exit(write_all(STDERR_FILENO, reason) ? 1 : 2); });
    for (int signal_number : {SIGSEGV, SIGABRT, SIGALRM}) std::signal(signal_number, SIG_DFL);
    alarm(60);
    try {
      work();
    } catch (const std::exception& error) {
      _exit(write_all(STDERR_FILENO, error.what()) ? 1 : 2);
    }
    _exit(0);
  }
  int status = 0;
  while (child > 0 && waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  if (child < 0) fail("cannot start a process to try {} in: {}", intrinsics, errno_text());
  std::string said(300, '\0');
  said.resize(std::max<ssize_t>(pread(log.get(), said.data(), said.size(), 0), 0));
  if (status == 0 && said.empty()) return;
  if (const size_t start = said.find("invalid LLVM IR: "); start != std::string::npos) said.erase(0, start);
  fail("LLVM cannot compile {} for {}; check the types, and name the CPU features that it needs ({})", intrinsics,
       target.name, said.substr(0, said.find('\n')));
}

}  // namespace

std::string generate_code(const Kernel& kernel, const Target& target, CodeFormat format) {
  std::set<std::string> intrinsics;
  visit_exprs(kernel.body, [&](const Expr& e) {
    if (!e->callee || e->callee->kind != Callee::Kind::Intrinsic) return;
    if (LLVMLookupIntrinsicID(e->text.data(), e->text.size()) == 0) fail("LLVM has no intrinsic {}", quote(e->text));
    intrinsics.insert(e->text);
  });
  std::set<std::string> features = features_needed(kernel, target);
  // Without this, LLVM splits each vpdpwssd in two to shorten its latency, which a tile hides anyway.
  if (features.contains("avx512vnni") || features.contains("avxvnni")) features.insert("fast-dpwssd");
  const std::string enabled = join(features, [](const std::string& feature) { return "+" + feature; }, ",");
  if (!intrinsics.empty())
    try_in_child([&] { generate(kernel, target, CodeFormat::Object, enabled); }, join(intrinsics), target);
  return generate(kernel, target, format, enabled);
}

std::string llvm_version() {
  unsigned major = 0;
  unsigned minor = 0;
  unsigned patch = 0;
  LLVMGetVersion(&major, &minor, &patch);
  return fmt::format("{}.{}.{}", major, minor, patch);
}

}  // namespace treadle
