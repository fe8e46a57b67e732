#pragma once

// Runs CUDA source on the CPU. A block is a thread of the system, and its threads are fibers that switch at barriers.

#include <cstdint>
#include <functional>
#include <map>
#include <string>

namespace emulation {

/// Set in every device address, so that the host crashes if it follows one.
constexpr uint64_t kDeviceBit = uint64_t{1} << 62;

struct Kernel {
  unsigned most_threads = 0;
  size_t parameters = 0;
  void (*call)(const uint64_t* arguments) = nullptr;
};

/// By name. Empty if g++ refuses the source.
std::map<std::string, Kernel> compile(const std::string& source);

/// EMULATED_BLOCKS says how many blocks run at once.
void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& body);

}  // namespace emulation
