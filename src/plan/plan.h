#pragma once

// A plan is a graph after fusion: steps over buffers that have their physical layouts. The passes of plan/passes.h fill
// it in one after another, and the host program is written from the result.

#include <unordered_map>

#include "arith/facts.h"
#include "graph/control_flow.h"
#include "ir/visit.h"
#include "plan/weights.h"
#include "schedule/schedule.h"

namespace treadle {

struct Program;

/// What a step passes to its code, which may be that of other steps too. Whatever is not listed stands for itself.
struct Arguments {
  Substitution scalars;
  std::unordered_map<Buffer, Buffer> buffers;

  Buffer operator()(const Buffer& parameter) const {
    return buffers.contains(parameter) ? buffers.at(parameter) : parameter;
  }
};

/// Nodes that run as one kernel.
struct KernelStep {
  StagedKernel staged;               ///< What it computes.
  std::vector<std::string> sources;  ///< The nodes of the source model that it comes from.
  /// For schedules: the same work with a stage for each tensor, and each with all its logical loops in their order.
  StagedKernel plain;
  bool is_helper = false;  ///< Only users' computes and padding, which a schedule may want inside their consumer.
  bool is_hook = false;    ///< No part of the model, so schedules and passes do not see it.

  std::optional<Schedule> schedule;  ///< From `apply_schedules`: a user's, of `plain`.
  /// From `fuse_tiles`: the layers that run as one, if any. `staged` is the last, with the buffers of all.
  std::vector<StagedKernel> chain;
  bool updates_in_place = false;  ///< From `update_in_place`: its first result holds an input when it starts.

  // From `select_kernels`.
  Implementation implementation;
  Arguments arguments;
  Choices choices;
  bool is_on_gpu = false;  ///< `place_on_devices` has the last word.

  std::vector<StagedKernel> layers() const { return chain.empty() ? std::vector{staged} : chain; }
};

struct Step {
  WorkOrControl<Program, KernelStep> definition;
  std::vector<Buffer> results;  ///< What it writes.
  std::string place;            ///< Of a loop, as it starts an error.

  template <class Definition>
  const Definition* as() const {
    return std::get_if<Definition>(&definition);
  }
  /// Null for a step that is no kernel.
  KernelStep* kernel() { return std::get_if<KernelStep>(&definition); }
  const KernelStep* kernel() const { return as<KernelStep>(); }
};

/// Where a buffer's elements lie: from an offset in a buffer that has memory of its own, at the first one's strides.
struct Region {
  Buffer owner;
  Expr offset;  ///< In elements.
};

/// Why a buffer has no memory of its own.
struct Alias {
  enum class Kind : uint8_t {
    Part,    ///< It is a part of `host`, a concatenation or a padded image, which is complete once all its parts are.
    Reused,  ///< `host` starts as a copy of it, and takes over its memory.
  };
  Kind kind = Kind::Part;
  Buffer host;
  Region region;
};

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

/// The steps of the model, of an arm of a branch, or of a loop's body.
struct Program {
  std::vector<Buffer> inputs;  ///< Of a loop's body, the carried values.
  std::vector<Step> steps;
  std::vector<Buffer> outputs;  ///< All different, row-major, and each written by the program's own kernels.
  std::shared_ptr<const Facts> facts;
  std::unordered_map<Buffer, Alias> aliases;
  std::vector<Segment> segments;  ///< From `plan_memory`.

  Region region_of(const Buffer& buffer) const {
    return aliases.contains(buffer) ? aliases.at(buffer).region : Region{buffer, 0};
  }
  /// Of a loop's body, or a model with state: whether output `i` starts as input `i`, in the same memory.
  bool carries_in_place(size_t i) const { return i < inputs.size() && region_of(inputs[i]).owner == outputs[i]; }
};

struct Plan {
  Program program;
  std::unordered_map<Buffer, std::shared_ptr<const Tensor>> constants;
  std::vector<std::string> remarks;  ///< From the graph passes: what work they skipped, or why they could not.

  // From `plan_weights`.
  Weights weights;
  std::unordered_map<Buffer, int64_t> weight_offsets;  ///< Of each constant, table and prepared buffer that is read.

  /// For the generators. It refers to the plan.
  ConstantOf constant_of() const;
};

/// The buffers that a step reads or writes. For a branch or a loop, those of its bodies are among them.
std::vector<Buffer> buffers_used(const Step& step);

/// Calls `visitor` for each step in the order in which they run, those of bodies included.
void for_each_step(Program& program, const std::function<void(Step&)>& visitor);

/// The size of a buffer that has its own memory.
inline Expr bytes_of(const Buffer& buffer) { return product(buffer->shape) * size_of(buffer->dtype); }

/// The steps in order, each kernel with its source nodes and its plain loops.
std::string str(const Program& program);
/// The same as an SVG picture, with a box for each kernel.
std::string picture_of(const Program& program);

}  // namespace treadle
