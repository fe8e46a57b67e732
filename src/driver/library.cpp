#include "driver/library.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>

#include "codegen/llvm/codegen.h"
#include "driver/cache.h"
#include "ir/printer.h"
#include "ir/syntax.h"
#include "ir/visit.h"
#include "lower/lower.h"
#include "runtime/abi.h"
#include "runtime/machine.h"
#include "runtime/threads/affinity.h"
#include "support/error.h"
#include "support/hash.h"
#include "support/text.h"

namespace treadle {
namespace {

/// Everything that a kernel's object code depends on. The printed kernel lacks only a few details of its nodes.
std::string object_key(const Kernel& kernel, const Target& target) {
  std::string text = fmt::format("{} {} {}", compiler_identity(target), kernel.name, fingerprint(kernel));
  visit_exprs(kernel.body, [&](const Expr& e) {
    if (e->op == Op::Var) text += static_cast<char>('0' + static_cast<int>(e->sort));
    if (e->op == Op::Check) text += fmt::format(" kind {}", static_cast<int>(e->error_kind));
    if (e->callee)
      text += fmt::format(" callee {} {} {} {}", static_cast<int>(e->callee->kind), e->lanes, e->callee->returns_value,
                          join(e->callee->features));
  });
  return digest(text);
}

std::string compile_kernel(const Kernel& kernel, const Target& target, const Cache& cache) {
  const std::string key = cache.is_enabled() ? object_key(kernel, target) : "";
  if (auto found = cache.find_object(key)) return std::move(*found);
  std::string object = generate_code(lower(kernel, target), target);
  cache.store_object(key, object);
  return object;
}

}  // namespace

const std::string& KernelSet::add(const Kernel& kernel, bool is_on_gpu) {
  std::string& name = names_[fingerprint(kernel) + (is_on_gpu ? "gpu" : "")];
  if (name.empty()) {
    name = fmt::format("k{}_{}", kernels_.size(), kernel.name);
    std::ranges::replace_if(name, [](char c) { return !syntax::continues_word(c); }, '_');
    kernels_.push_back(kernel);
    kernels_.back().name = name;
    if (is_on_gpu) on_gpu_.push_back(kernels_.size() - 1);
  }
  return name;
}

std::vector<Kernel> KernelSet::finish(const Buffer& inputs, const Buffer& dims, const Buffer& weights,
                                      const Stmt& body) const {
  std::vector<Kernel> all = kernels_;
  all.push_back({abi::kEntryName, {}, {inputs, dims, weights}, body});
  return all;
}

void for_each_in_parallel(size_t count, int threads, std::string_view phase, const Progress& progress,
                          const std::function<void(size_t)>& job) {
  std::atomic<size_t> started = 0;
  std::atomic<size_t> done = 0;
  const auto work = [&](const Progress& report) {
    try {
      for (size_t turn = started++; turn < count; turn = started++) {
        if (report) report(phase, done, count);
        job(turn);
        ++done;
      }
    } catch (...) {
      started = count;
      throw;
    }
  };
  // Leaving this scope, even by an exception, waits for the helpers.
  std::vector<std::future<void>> helpers(std::clamp<size_t>(count, 1, threads) - 1);
  for (std::future<void>& helper : helpers) {
    helper = std::async(std::launch::async | std::launch::deferred, [&, cpus = allowed_cpus()] {
      run_on(cpus);
      work(Progress());
    });
  }
  work(progress);
  for (std::future<void>& helper : helpers) {
    // A helper is deferred if the process may start no more threads. The others have done its share.
    if (helper.wait_for(std::chrono::seconds(0)) != std::future_status::deferred) helper.get();
  }
}

std::string build_library(const std::vector<Kernel>& kernels, const Target& target, const Progress& progress) {
  const Cache cache = Cache::from_environment();
  std::vector<std::string> objects(kernels.size());
  for_each_in_parallel(kernels.size(), usable_cpus(), "compiling kernels", progress, [&](size_t turn) {
    // The entry point, which is last, is often the largest.
    const size_t i = kernels.size() - 1 - turn;
    objects[i] = compile_kernel(kernels[i], target, cache);
  });
  return link(objects, target);
}

}  // namespace treadle
