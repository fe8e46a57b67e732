#include "blocks.h"

#include <dlfcn.h>
#include <ucontext.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <memory>
#include <sstream>
#include <thread>
#include <vector>

namespace emulation {
namespace {

constexpr size_t kStack = 96 << 10;
constexpr int kEnded = -1;

struct Fiber {
  ucontext_t context{};
  std::unique_ptr<char[]> stack = std::make_unique_for_overwrite<char[]>(kStack);
  int barrier = 0;  ///< The line of the one at which it waits.
};

struct Block {
  const std::function<void()>& body;
  std::vector<Fiber> fibers;
  unsigned number = 0;
  unsigned thread = 0;
  bool has_barriers = true;
  ucontext_t scheduler{};

  void start(unsigned which);
  void run(unsigned delay);
};

thread_local Block* current = nullptr;

void Block::start(unsigned which) {
  Fiber& fiber = fibers[thread = which];
  getcontext(&fiber.context);
  fiber.context.uc_stack = {fiber.stack.get(), 0, kStack};
  fiber.context.uc_link = &scheduler;
  makecontext(
      &fiber.context,
      [] {
        current->body();
        current->fibers[current->thread].barrier = kEnded;
      },
      0);
  swapcontext(&scheduler, &fiber.context);
}

/// `delay` is in microseconds for each barrier.
void Block::run(unsigned delay) {
  has_barriers = true;
  start(0);
  has_barriers = fibers[0].barrier != kEnded;
  for (thread = 1; thread < fibers.size(); ++thread) has_barriers ? start(thread) : body();
  // The order alternates, so that a missing barrier shows.
  for (bool is_backward = true; fibers[0].barrier != kEnded; is_backward = !is_backward) {
    if (delay > 0) usleep(delay);
    const int barrier = fibers[0].barrier;
    for (size_t i = 0; i < fibers.size(); ++i) {
      Fiber& fiber = fibers[thread = is_backward ? fibers.size() - 1 - i : i];
      if (fiber.barrier != barrier) {
        std::fprintf(stderr, "the threads of a block wait at the barriers of lines %d and %d\n", barrier,
                     fiber.barrier);
        std::abort();
      }
      swapcontext(&scheduler, &fiber.context);
    }
  }
}

}  // namespace

extern "C" unsigned emulated_block() { return current->number; }
extern "C" unsigned emulated_thread() { return current->thread; }
extern "C" void emulated_barrier(int line) {
  if (!current->has_barriers) std::abort();
  Fiber& fiber = current->fibers[current->thread];
  fiber.barrier = line;
  swapcontext(&fiber.context, &current->scheduler);
}

std::map<std::string, Kernel> compile(const std::string& source) {
  std::map<std::string, Kernel> kernels;
  std::string callers;
  std::istringstream lines(source);
  for (std::string line; std::getline(lines, line);) {
    if (!line.starts_with("KERNEL(")) continue;
    const size_t start = line.find(')') + 2;
    const std::string name = line.substr(start, line.find('(', start) - start);
    kernels[name].most_threads = std::stoi(line.substr(line.find('(') + 1));
    callers += "EMULATED_CALLER(" + name + ")\n";
  }
  // The loader knows libraries by name, so no name comes twice.
  static std::atomic<int> count = 0;
  const std::string stem =
      std::filesystem::temp_directory_path() / ("kernels-" + std::to_string(getpid()) + "-" + std::to_string(++count));
  std::ofstream(stem + ".cpp") << source << callers;
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&emulated_barrier), &self);
  const std::string headers = std::filesystem::path(self.dli_fname).replace_filename("include");
  // A GPU stops at an access that is not aligned to its size.
  const std::string command =
      "env -u LD_PRELOAD g++ -std=c++17 -O1 -w -ffp-contract=off -fno-strict-aliasing -fsanitize=alignment "
      "-fsanitize-undefined-trap-on-error -shared -fPIC -I'" +
      headers + "' -include device.h '" + stem + ".cpp' '" + self.dli_fname + "' -o '" + stem + ".so'";
  // NOLINTNEXTLINE(bugprone-command-processor): the words are the test's own.
  const bool is_built = std::system(command.c_str()) == 0;
  void* library = is_built ? dlopen((stem + ".so").c_str(), RTLD_NOW) : nullptr;
  for (const char* suffix : {".cpp", ".so"}) std::filesystem::remove(stem + suffix);
  if (!library) return {};
  for (auto& [name, kernel] : kernels) {
    kernel.parameters = *static_cast<size_t*>(dlsym(library, ("count_" + name).c_str()));
    kernel.call = reinterpret_cast<decltype(kernel.call)>(dlsym(library, ("call_" + name).c_str()));
  }
  return kernels;
}

void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& body) {
  const char* wanted = std::getenv("EMULATED_BLOCKS");
  const unsigned at_once = std::min<unsigned>(blocks, wanted ? std::stoi(wanted) : 4);
  std::atomic<unsigned> started = 0;
  std::vector<std::jthread> workers(at_once);
  for (std::jthread& worker : workers) {
    worker = std::jthread([&] {
      Block block{body, std::vector<Fiber>(threads)};
      current = &block;
      // CUDA promises no order. The first block to start is slow, so others overtake it.
      for (unsigned turn = started++; turn < blocks; turn = started++) {
        block.number = blocks - 1 - turn;
        block.run(turn == 0 ? (at_once - 1) * at_once * 10 : 0);
      }
      current = nullptr;
    });
  }
}

}  // namespace emulation
