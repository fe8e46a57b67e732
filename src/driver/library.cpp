#include "driver/library.h"

#include <algorithm>
#include <atomic>
#include <future>

#include "codegen/llvm/codegen.h"
#include "ir/printer.h"
#include "ir/syntax.h"
#include "lower/lower.h"
#include "runtime/abi.h"
#include "runtime/machine.h"
#include "runtime/threads/affinity.h"
#include "support/error.h"

namespace treadle {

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

void for_each_in_parallel(size_t count, std::string_view phase, const Progress& progress,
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
  std::vector<std::future<void>> helpers(std::clamp<size_t>(count, 1, usable_cpus()) - 1);
  for (std::future<void>& helper : helpers) {
    helper = std::async(std::launch::async, [&, cpus = allowed_cpus()] {
      run_on(cpus);
      work(Progress());
    });
  }
  work(progress);
  for (std::future<void>& helper : helpers) helper.get();
}

std::string build_library(const std::vector<Kernel>& kernels, const Target& target, const Progress& progress) {
  std::vector<std::string> objects(kernels.size());
  for_each_in_parallel(kernels.size(), "compiling kernels", progress, [&](size_t turn) {
    // The entry point, which is last, is often the largest.
    const size_t i = kernels.size() - 1 - turn;
    objects[i] = generate_code(lower(kernels[i], target), target);
  });
  return link(objects, target);
}

}  // namespace treadle
