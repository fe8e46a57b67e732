#include <algorithm>
#include <unordered_set>

#include "arith/estimate.h"
#include "plan/passes.h"

namespace treadle {
namespace {

/// Fills one segment's slots as the steps go by.
class SlotFiller {
 public:
  explicit SlotFiller(Segment& segment) : slots_(segment.slots) {}

  /// Takes the smallest free slot that is big enough, or else enlarges the biggest.
  void place(const Buffer& buffer, size_t step, size_t last_use) {
    const Expr bytes = Facts().simplify(bytes_of(buffer));
    const int64_t needed = estimate(bytes);
    const auto rank = [&](size_t slot) {
      const int64_t spare = states_[slot].typical_bytes - needed;
      // Among equals, the one that was used last is likeliest to be in cache.
      return std::tuple(spare < 0, std::abs(spare), step - states_[slot].last_use);
    };
    std::optional<size_t> best;
    for (size_t slot = 0; slot < slots_.size(); ++slot) {
      if (states_[slot].last_use < step && (!best || rank(slot) < rank(*best))) best = slot;
    }
    if (!best) {
      best = slots_.size();
      slots_.push_back({bytes, {}});
      states_.emplace_back();
    }
    Segment::Slot& slot = slots_[*best];
    const auto has_this_size = [&](const Segment::Tenant& other) {
      return other.buffer->dtype == buffer->dtype && same(other.buffer->shape, buffer->shape);
    };
    if (std::ranges::none_of(slot.tenants, has_this_size)) slot.bytes = Facts().simplify(max(slot.bytes, bytes));
    slot.tenants.push_back({buffer, last_use});
    states_[*best] = {last_use, std::max(states_[*best].typical_bytes, needed)};
  }

 private:
  struct State {
    size_t last_use = 0;
    int64_t typical_bytes = 0;
  };
  std::vector<Segment::Slot>& slots_;
  std::vector<State> states_;
};

/// A segment for each stretch of kernels. Between two stretches, the host may bind the symbols that the next one needs.
std::vector<Segment> segments_for(const Program& program, bool with_outputs) {
  const std::vector<Step>& steps = program.steps;
  std::unordered_map<Buffer, size_t> last_use;
  for (size_t i = 0; i < steps.size(); ++i) {
    for (const Buffer& buffer : buffers_used(steps[i])) last_use[program.region_of(buffer).owner] = i;
  }
  for (const Buffer& output : program.outputs) last_use[output] = steps.size();

  std::vector<Segment> segments;
  std::unordered_set<Buffer> placed;
  for (size_t i = 0; i < program.outputs.size(); ++i) {
    if (program.carries_in_place(i)) placed.insert(program.outputs[i]);
  }
  for (size_t i = 0; i < steps.size(); ++i) {
    if (!steps[i].kernel()) continue;
    Segment segment{i, {}};
    SlotFiller filler(segment);
    for (; i < steps.size() && steps[i].kernel(); ++i) {
      for (const Buffer& written : steps[i].results) {
        const Buffer result = program.region_of(written).owner;
        if (placed.insert(result).second && (with_outputs || last_use[result] < steps.size()))
          filler.place(result, i, last_use[result]);
      }
    }
    if (!segment.slots.empty()) segments.push_back(std::move(segment));
  }
  return segments;
}

Program with_segments(Program program, bool with_outputs) {
  program.segments = segments_for(program, with_outputs);
  for (Step& step : program.steps)
    step.definition.rewrite_bodies([](const Program& body) { return with_segments(body, true); });
  return program;
}

}  // namespace

Plan plan_memory(Plan plan) {
  plan.program = with_segments(std::move(plan.program), false);
  return plan;
}

}  // namespace treadle
