#include <lld/Common/Driver.h>
#include <llvm/Support/CrashRecoveryContext.h>
#include <llvm/Support/raw_ostream.h>

#include <csignal>
#include <filesystem>
#include <future>
#include <mutex>

#include "codegen/llvm/codegen.h"
#include "support/error.h"
#include "support/file.h"
#include "support/fork_guard.h"
#include "support/signal_handlers.h"

LLD_HAS_DRIVER(elf)

namespace treadle {
namespace {

/// lld works on named files only.
class ScratchFolder {
 public:
  ScratchFolder() {
    for (const std::string& parent : {environment("TMPDIR"), std::string("/tmp"), std::string("/dev/shm")}) {
      path_ = parent + "/treadle-XXXXXX";
      if (!parent.empty() && mkdtemp(path_.data())) return;
    }
    fail("cannot create a temporary folder to link in ({}); set TMPDIR to a writable folder", errno_text());
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  std::string path(const std::string& name) const { return path_ + "/" + name; }

  std::string write(const std::string& name, const std::string& bytes) const {
    write_file(path(name), {bytes}, Durability::Cached);
    return path(name);
  }

 private:
  std::string path_;
};

/// lld installs signal handlers to clean up after itself, and leaves them there. One of them swallows SIGUSR1.
class KeptSignalHandlers {
 public:
  KeptSignalHandlers() {
    for (int number = 1; number < kSignals; ++number) sigaction(number, nullptr, &handlers_[number]);
  }
  KeptSignalHandlers(const KeptSignalHandlers&) = delete;
  KeptSignalHandlers& operator=(const KeptSignalHandlers&) = delete;
  ~KeptSignalHandlers() {
    for (int number = 1; number < kSignals; ++number) {
      struct sigaction now{};
      sigaction(number, nullptr, &now);
      if (now.sa_handler != handlers_[number].sa_handler) sigaction(number, &handlers_[number], nullptr);
    }
  }

 private:
  static constexpr int kSignals = 32;
  SignalHandlersLock lock_;
  struct sigaction handlers_[kSignals] = {};
};

/// lld keeps its input sections and their relocations in thread-local arenas, which only the end of the thread frees.
int link_on_new_thread(const std::vector<const char*>& argv, llvm::raw_ostream& log) {
  const auto run = [&] {
    // LLVM may swap in a signal stack from the heap, which AddressSanitizer would try to unmap as the thread ends.
    stack_t signal_stack{};
    sigaltstack(nullptr, &signal_stack);
    const lld::Result result = lld::lldMain(argv, log, log, {{lld::Gnu, &lld::elf::link}});
    sigaltstack(&signal_stack, nullptr);
    return result.retCode;
  };
  // A process that may start no more threads links on this one.
  return std::async(std::launch::async | std::launch::deferred, run).get();
}

void run_lld(const std::vector<std::string>& arguments) {
  std::vector<const char*> argv = {"ld.lld", "-shared", "--threads=1", "--no-mmap-output-file", "-z", "noexecstack"};
  for (const std::string& argument : arguments) argv.push_back(argument.c_str());
  std::string log;
  llvm::raw_string_ostream stream(log);
  // lld keeps its state in globals, and calls exit on a fatal error unless crash recovery is on.
  static std::mutex mutex;
  const ForkGuard guard;
  const std::scoped_lock lock(mutex);
  const KeptSignalHandlers handlers;
  llvm::CrashRecoveryContext::Enable();
  const int status = link_on_new_thread(argv, stream);
  llvm::CrashRecoveryContext::Disable();
  if (status != 0) fail("linking failed: {}", log);
}

}  // namespace

std::string link(std::span<const std::string> objects, const Target& target) {
  const ScratchFolder folder;
  // Code may call the C math library. Linking against an empty one of that name makes the loader bring in the real one.
  const std::string empty =
      folder.write("empty.o", generate_code({.name = "treadle_empty", .body = block({})}, target));
  run_lld({empty, "-soname", "libm.so.6", "-o", folder.path("libm.so")});

  std::vector<std::string> arguments = {"-o", folder.path("model.so"), "-Bsymbolic", folder.path("libm.so")};
  for (const std::string& object : objects)
    arguments.push_back(folder.write(fmt::format("{}.o", arguments.size()), object));
  run_lld(arguments);
  return std::string(read_file(folder.path("model.so")).view());
}

}  // namespace treadle
