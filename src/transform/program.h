#pragma once

// A graph after fusion: a list of steps over buffers that have their physical layouts.

#include "graph/graph.h"
#include "kernels/bands.h"
#include "schedule/schedule.h"

namespace treadle {

struct Program;

/// Nodes that run as one kernel.
struct Group {
  StagedKernel kernel;
  std::vector<Buffer> results;       ///< The kernel's buffers that it writes.
  std::vector<std::string> sources;  ///< The nodes of the source model that it computes.
  /// For schedules: the same work with a stage for each tensor, and each with all its logical loops in their order.
  StagedKernel plain;
  bool is_helper = false;  ///< Only users' computes and padding, which a schedule may want inside their consumer.
  bool is_hook = false;    ///< No part of the model, so schedules and passes do not see it.
  std::optional<Schedule> schedule;  ///< A user's, of `plain`, which then replaces `kernel`.
  std::optional<Bands> bands;        ///< Or it runs with the layer before it, whose buffers `kernel` then lists too.
};

/// Runs one of two programs, whose outputs then are `results`.
struct Choice {
  Expr condition;
  std::array<std::shared_ptr<const Program>, 2> arms;
  std::vector<Buffer> results;
  Exprs symbols;  ///< The dimensions of `results` that are bound here.
};

/// A `Repeat`, whose body is a program.
struct Cycle {
  Expr limit;
  Expr iteration;
  Expr proceeds;
  std::vector<Buffer> initial;
  std::shared_ptr<const Program> body;
  std::vector<Buffer> results;
  Exprs varying;
  Exprs symbols;
  std::string place;
};

using Step = std::variant<Group, Bind, Require, Choice, Cycle>;

/// A buffer that lies inside another, so that filling it fills a part of that.
struct Placement {
  Buffer whole;  ///< It has memory of its own.
  Expr offset;   ///< In elements.
};

struct Program {
  std::vector<Buffer> inputs;
  std::vector<Step> steps;
  std::vector<Buffer> outputs;  ///< All different, row-major, and each written by its groups.
  std::unordered_map<Buffer, Placement> placements;

  Placement placement_of(const Buffer& buffer) const {
    return placements.contains(buffer) ? placements.at(buffer) : Placement{buffer, 0};
  }
  /// The buffer that has the memory.
  Buffer owner_of(const Buffer& buffer) const {
    return placements.contains(buffer) ? placements.at(buffer).whole : buffer;
  }
  /// Of a loop's body: whether output `i` starts as input `i`, in the same memory, which outlives the iteration.
  bool carries_in_place(size_t i) const { return i < inputs.size() && owner_of(inputs[i]) == outputs[i]; }
};

struct FusedGraph {
  std::unordered_map<Buffer, std::shared_ptr<const Tensor>> constants;
  Program program;
};

struct FuseOptions {
  bool for_schedules = false;       ///< Fills in each group's plain form.
  std::set<std::string> scheduled;  ///< Tensors that schedules name. They are never inlined.
  bool updates_in_place = false;    ///< Runs `update_in_place`.
};

/// Chooses layouts, inlines views and cheap producers into their consumers, and groups the remaining nodes: elementwise
/// ones with the reduction or contraction before them, and those that work row by row with each other.
FusedGraph fuse(const Graph& graph, const FuseOptions& options = {});

/// Drops the copy with which a scatter starts, if nothing reads the old value afterwards: the two then share memory. In
/// a loop's body it also drops the copy of a carried value to the start of its next value. So an iteration that changes
/// or appends a few elements costs only those.
void update_in_place(Program& program, const Facts& facts, bool is_loop_body);

/// Offers each group to `schedule`, with the helpers that only it reads as its first stages. If that changes anything,
/// they become one group.
Program apply_schedules(Program program, const std::function<void(Schedule&)>& schedule);

/// Joins the neighbouring groups that gain by running in bands.
Program block_layers(Program program, const Target& target);

/// Calls `use` for each buffer that a step reads or writes.
void for_each_use(const Step& step, const std::function<void(const Buffer&)>& use);

/// The size of a buffer that has its own memory.
inline Expr bytes_of(const Buffer& buffer) { return product(buffer->shape) * size_of(buffer->dtype); }

/// The steps in order, each group with its source nodes and its plain loops.
std::string str(const Program& program);

/// Buffers that share one allocation, which is made before `first_step`, when all their symbols are bound.
struct Segment {
  struct Tenant {
    Buffer buffer;
    size_t last_use = 0;  ///< A step.
  };
  /// A part of the segment, which its tenants use one after another.
  struct Slot {
    Expr bytes;
    std::vector<Tenant> tenants;
  };
  size_t first_step = 0;
  std::vector<Slot> slots;
};

/// Places the results of the program's own groups. Its outputs are left out unless `with_outputs`, and so is what a
/// loop carries in place.
std::vector<Segment> plan_memory(const Program& program, bool with_outputs);

}  // namespace treadle
