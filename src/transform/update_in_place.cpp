#include <algorithm>
#include <unordered_set>

#include "transform/program.h"

namespace treadle {
namespace {

struct Copy {
  Buffer source;
  Buffer target;
};

/// What a stage copies, if it would change nothing were the two buffers at one address.
std::optional<Copy> match_copy(const Stage& stage, const Facts& facts) {
  if (stage.init || stage.routine || stage.body->kind != StmtKind::Store) return std::nullopt;
  const Expr& read = stage.body->args[0];
  if (read->op != Op::Load || !same(read->args, indices_of(stage.body))) return std::nullopt;
  Copy copy{read->buffer, stage.body->buffer};
  if (!facts.proves_equal(copy.source->shape, copy.target->shape)) return std::nullopt;
  for (size_t axis = 0; axis < read->args.size(); ++axis) {
    const Expr& size = copy.target->shape[axis];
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
  Updater(Program& program, const Facts& facts, bool is_loop_body)
      : program_(program), facts_(facts), carried_(is_loop_body ? program.inputs.size() : 0) {
    for (size_t i = 0; i < program.steps.size(); ++i) {
      for_each_use(program.steps[i], [&](const Buffer& buffer) { last_use_[buffer] = i; });
      if (const auto* group = std::get_if<Group>(&program.steps[i]))
        unshared_.insert(group->results.begin(), group->results.end());
    }
    for (const Buffer& output : program.outputs) unshared_.erase(output);
    for (const auto& [part, placement] : program.placements) {
      unshared_.erase(part);
      unshared_.erase(placement.whole);
    }
  }

  /// From the last step, so that all of a chain of updates lies in the memory of its end.
  void run() {
    for (size_t i = program_.steps.size(); i-- > 0;) {
      if (auto* group = std::get_if<Group>(&program_.steps[i])) drop_copy(*group, i);
    }
    std::erase_if(program_.steps, [](const Step& step) {
      return std::holds_alternative<Group>(step) && std::get<Group>(step).kernel.stages.empty();
    });
  }

 private:
  /// Whether the copy is from a carried value to the start of its next value.
  bool continues_carried(const Copy& copy) const {
    const auto i = static_cast<size_t>(std::ranges::find(program_.inputs, copy.source) - program_.inputs.begin());
    const auto [owner, offset] = program_.placement_of(copy.target);
    return i < carried_ && !program_.carries_in_place(i) && owner == program_.outputs[i] && is_int(offset, 0);
  }

  void drop_copy(Group& group, size_t step) {
    std::vector<Stage>& stages = group.kernel.stages;
    const std::optional<Copy> copy = match_copy(stages[0], facts_);
    if (!copy || group.results.empty() || group.results[0] != copy->target) return;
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

    program_.placements[copy->source] = program_.placement_of(copy->target);
    if (is_overwritten) overwritten_.insert(copy->source);
    stages.erase(stages.begin());
    std::erase(group.kernel.buffers, copy->source);
  }

  Program& program_;
  const Facts& facts_;
  size_t carried_;  ///< How many of the inputs are carried by a loop.
  std::unordered_map<Buffer, size_t> last_use_;
  std::unordered_set<Buffer> unshared_;  ///< Results of groups that are no output, and share memory with nothing.
  std::unordered_set<Buffer> overwritten_;
};

}  // namespace

void update_in_place(Program& program, const Facts& facts, bool is_loop_body) {
  Updater(program, facts, is_loop_body).run();
}

}  // namespace treadle
