#pragma once

// The passes that turn the code of one block into that of each of its threads.

#include <unordered_set>

#include "arith/facts.h"
#include "ir/builder.h"
#include "ir/launch.h"
#include "target/target.h"

namespace treadle {

/// Whether the threads of a block work on a statement together, and not each by itself or one of them alone.
bool is_collective(const Stmt& s);

/// The loops of a nest that starts at `outermost`, whose kinds pass `is_wanted`. Names and guards may lie between them,
/// and anything else is an `Error`.
Stmts bound_nest(const Stmt& outermost, bool (*is_wanted)(LoopKind));

/// Enough threads on each axis for every loop that is bound to it, up to the limit. Of a longer loop, each thread runs
/// several iterations.
std::array<int64_t, 3> count_threads(const Stmt& body, const Target& target);

/// Finds a home for each allocation of a flattened launch. One of which each thread touches only its own part becomes
/// that part, which the compiler can keep in registers. The others of the block move to `launch.shared`. What is too
/// large for either goes to the GPU's main memory, from `scratch`, which takes a dtype and a count for each block.
void place_memory(Launch& launch, const Facts& facts, const Target& target,
                  const std::function<Buffer(DType, const Expr&)>& scratch);

/// Gives each short vectorized loop its own arrays for the neighbours that it loads from main memory or stores there.
/// Afterwards, a vectorized loop only copies between such an array and main memory.
void stage_vectors(Launch& launch);

/// Gives what is outside thread loops to the first thread, and adds a barrier wherever threads may use what others
/// wrote, or overwrite what others use.
void insert_barriers(Launch& launch);

/// Takes the barriers out of the conditions around them, which PoCL 3.1 miscompiles even if all threads agree.
Stmt with_unconditional_barriers(const Stmt& body);

}  // namespace treadle
