#pragma once

// The passes that make a plan, in the order in which they run.

#include "graph/graph.h"
#include "plan/plan.h"

namespace treadle {

/// Chooses layouts, inlines views and cheap producers into their consumers, and groups the remaining nodes: elementwise
/// ones with the reduction before them, and those that work row by row with each other. `for_schedules` fills in the
/// plain form of each kernel.
Plan fuse(const Graph& graph, bool for_schedules = false);

/// Offers each kernel to `schedule`, with the helpers that only it reads as its first stages. If that changes anything,
/// they become one kernel. No other step changes.
Plan apply_schedules(Plan plan, const std::function<void(Schedule&)>& schedule);

/// Drops the copy with which a scatter starts, if nothing reads the old value afterwards: the two then share memory. In
/// a loop's body it also drops the copy of a carried value to the start of its next value. So an iteration that changes
/// or appends a few elements costs only those. The model's own first `carried` inputs and outputs are such pairs too.
Plan update_in_place(Plan plan, size_t carried = 0);

/// Joins the neighbouring kernels that gain by running as a chain, in bands of rows.
Plan fuse_tiles(Plan plan, const Target& target);

/// Runs `generate`, maybe several times with other picks, and returns the choices of the last run. `layers` is the work
/// as the graph has it, and `made` gives the code of the latest run.
using Tuner = std::function<Choices(std::span<const StagedKernel> layers, const std::function<void(Choices&)>& generate,
                                    const std::function<Kernel()>& made)>;

struct Selection {
  Target target;
  Tuner tune;               ///< Without one, the cost models decide.
  bool shares_code = true;  ///< If not, each step's code has the names of its own buffers, and its own numbers.
  /// Runs `job` for each number below `count`, in any order and on any threads.
  std::function<void(size_t count, const std::function<void(size_t)>& job)> for_each = [](size_t count,
                                                                                          const auto& job) {
    for (size_t i = 0; i < count; ++i) job(i);
  };
};

/// Gives each kernel its implementation: a user's schedule, a generator's code or the default schedule.
Plan select_kernels(Plan plan, const Selection& selection);

/// Where a product packs a constant that another kernel reads too, makes that one read the packed form. So tied
/// embeddings are stored once.
Plan share_packed_weights(Plan plan, const Target& target);

/// Runs on each kernel after it is scheduled, and before it is flattened.
struct UserPass {
  std::string name;
  std::function<Stmt(const Kernel&)> run;  ///< Returns the new body.
};

/// Runs the passes in order, and the verifier after each; a fault is blamed on the pass by name. A kernel that they
/// change gets its accesses checked, and starts from zeroed results and temporaries, so it never shows stale memory.
Plan run_user_passes(Plan plan, const std::vector<UserPass>& passes, const Target& target);

/// Moves to the CPU each kernel that is meant for the GPU, and cannot run there.
Plan place_on_devices(Plan plan, const Target& target);

/// Lays out the constants that the steps read, and what the kernels prepare from them, in order of first use.
Plan plan_weights(Plan plan);

/// Gives each kernel's results a slot in the arena. The model's own outputs get none, and nor does what a loop carries
/// in place.
Plan plan_memory(Plan plan);

/// Checks that no step reads what has not been written, or what has been overwritten since, and that every tensor fits
/// its memory. A fault is an internal error.
void verify(const Plan& plan);

}  // namespace treadle
