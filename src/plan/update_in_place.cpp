#include <algorithm>
#include <unordered_set>

#include "ir/visit.h"
#include "plan/passes.h"

namespace treadle {
namespace {

struct Copy {
  Buffer source;
  Buffer target;
};

/// What a stage copies, if it would change nothing were the two buffers at one address. The target may be longer.
std::optional<Copy> match_copy(const Stage& stage, const Facts& facts) {
  if (stage.init || stage.routine || stage.body->kind != StmtKind::Store) return std::nullopt;
  const Expr& read = stage.body->args[0];
  if (read->op != Op::Load || !same(read->args, indices_of(stage.body))) return std::nullopt;
  Copy copy{read->buffer, stage.body->buffer};
  for (size_t axis = 0; axis < read->args.size(); ++axis) {
    const Expr& size = copy.source->shape[axis];
    const auto covers_axis = [&](const Loop& loop) {
      return loop.var.is(read[axis]) && std::ranges::count(read->args, loop.var.get(), &Expr::get) == 1 &&
             facts.proves_equal(loop.extent, size);
    };
    if (!is_int(size, 1) && !(std::ranges::any_of(stage.loops, covers_axis) &&
                              facts.proves_equal(copy.source->strides[axis], copy.target->strides[axis])))
      return std::nullopt;
  }
  return copy;
}

class Updater {
 public:
  Updater(Program& program, size_t carried) : program_(program), carried_(carried) {
    for (size_t i = 0; i < program.steps.size(); ++i) {
      const Step& step = program.steps[i];
      for (const Buffer& buffer : buffers_used(step)) last_use_[buffer] = i;
      if (step.kernel()) unshared_.insert(step.results.begin(), step.results.end());
    }
    for (const Buffer& output : program.outputs) unshared_.erase(output);
    for (const auto& [part, alias] : program.aliases) {
      unshared_.erase(part);
      unshared_.erase(alias.region.owner);
    }
  }

  /// From the last step, so that all of a chain of updates lies in the memory of its end.
  void run() {
    for (size_t i = program_.steps.size(); i-- > 0;) {
      if (program_.steps[i].kernel() && !program_.steps[i].kernel()->schedule) drop_copy(i);
    }
    std::erase_if(program_.steps,
                  [](const Step& step) { return step.kernel() && step.kernel()->staged.stages.empty(); });
  }

 private:
  /// Whether the copy is from a carried value to the start of its next value.
  bool continues_carried(const Copy& copy) const {
    const auto i = static_cast<size_t>(std::ranges::find(program_.inputs, copy.source) - program_.inputs.begin());
    const auto [owner, offset] = program_.region_of(copy.target);
    return i < carried_ && !program_.carries_in_place(i) && owner == program_.outputs[i] && is_int(offset, 0);
  }

  void drop_copy(size_t step) {
    KernelStep& kernel = *program_.steps[step].kernel();
    const std::vector<Buffer>& results = program_.steps[step].results;
    std::vector<Stage>& stages = kernel.staged.stages;
    const std::optional<Copy> copy = match_copy(stages[0], *program_.facts);
    if (!copy || results.empty() || results[0] != copy->target) return;
    const auto needs_own_copy = [&](const Stage& stage) {
      return stage.routine || has_effects(code_of(stage)) ||
             std::ranges::count(free_buffers(code_of(stage)), copy->source) > 0;
    };
    if (std::any_of(stages.begin() + 1, stages.end(), needs_own_copy)) return;
    const bool is_overwritten = stages.size() > 1 || overwritten_.contains(copy->target);
    if (is_overwritten && last_use_.at(copy->source) > step) return;
    const bool is_intermediate =
        stages.size() > 1 && unshared_.contains(copy->source) && same(copy->source->shape, copy->target->shape);
    if (!is_intermediate && !continues_carried(*copy)) return;

    program_.aliases[copy->source] = {Alias::Kind::Reused, copy->target, program_.region_of(copy->target)};
    kernel.updates_in_place = true;
    if (is_overwritten) overwritten_.insert(copy->source);
    stages.erase(stages.begin());
    std::erase(kernel.staged.buffers, copy->source);
  }

  Program& program_;
  size_t carried_;  ///< How many of the inputs are carried by a loop, or are state.
  std::unordered_map<Buffer, size_t> last_use_;
  std::unordered_set<Buffer> unshared_;  ///< Results of kernels that are no output, and share memory with nothing.
  std::unordered_set<Buffer> overwritten_;
};

Program with_updates_in_place(Program program, size_t carried) {
  for (Step& step : program.steps) {
    // The arms of a branch have no inputs.
    step.definition.rewrite_bodies([](const Program& body) { return with_updates_in_place(body, body.inputs.size()); });
  }
  Updater(program, carried).run();
  return program;
}

}  // namespace

Plan update_in_place(Plan plan, size_t carried) {
  plan.program = with_updates_in_place(std::move(plan.program), carried);
  return plan;
}

}  // namespace treadle
