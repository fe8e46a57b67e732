#pragma once

// The kernels for GPUs. They are loops like any others, some of which are bound to blocks and threads.

#include "kernels/implementation.h"
#include "schedule/choices.h"

namespace treadle {

/// Uses a generator if one matches the stages, else the default schedule. Empty if they are for the CPU: the kernel
/// calls a function, or is a long serial loop.
std::optional<Implementation> implement_for_gpu(const StagedKernel& staged, const ConstantOf& constant_of,
                                                const Target& target, Choices& choices);

/// Gives each element a thread, and each long row or reduction several.
Stmt gpu_default_schedule(const StagedKernel& staged, const Target& target, Choices& choices);

/// Whether a GPU has all that the kernel uses, and takes its arguments.
bool fits_gpu(const Kernel& kernel, const Target& target);

/// Binds each nest of independent loops that stands at the top of the code, and has no bound loop in it.
Stmt spread_top_loops(const Stmt& code);

}  // namespace treadle
