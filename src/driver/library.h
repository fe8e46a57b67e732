#pragma once

#include <unordered_map>

#include "driver/compile.h"
#include "target/target.h"

namespace treadle {

/// Collects kernels, and keeps one of each set that differ only in names.
class KernelSet {
 public:
  /// Returns the name to invoke it by.
  const std::string& add(const Kernel& kernel, bool is_on_gpu = false);
  /// The places of those kernels among all.
  const std::vector<size_t>& on_gpu() const { return on_gpu_; }
  /// The kernels, and last the entry point that invokes them. `abi::Entry` gives the meaning of its three buffers.
  std::vector<Kernel> finish(const Buffer& inputs, const Buffer& dims, const Buffer& weights, const Stmt& body) const;

 private:
  std::vector<Kernel> kernels_;
  std::vector<size_t> on_gpu_;
  std::unordered_map<std::string, std::string> names_;
};

/// Runs `job` for each number below `count`, on up to that many threads.
void for_each_in_parallel(size_t count, int threads, std::string_view phase, const Progress& progress,
                          const std::function<void(size_t)>& job);

/// Lowers and compiles the kernels in parallel, and links them into the bytes of a shared object.
std::string build_library(const std::vector<Kernel>& kernels, const Target& target, const Progress& progress = {});

}  // namespace treadle
