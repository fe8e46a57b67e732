#pragma once

// Which CPUs this process's threads may run on.
//
// A new thread inherits the CPUs of the one that starts it. With OMP_PROC_BIND or the like, an OpenMP library such as
// PyTorch's binds the main thread to one core. That is meant for that thread alone, so these functions see through it.

#include <vector>

namespace treadle {

/// Their numbers: the calling thread's, or if OpenMP has bound it to one of its places, those of all the places.
std::vector<int> allowed_cpus();

/// Lets the calling thread run on these. If the system refuses, it stays where it was.
void run_on(const std::vector<int>& cpus);

}  // namespace treadle
