// The verifier runs through a plan as the host program will, and keeps track of what each piece of memory holds. It
// shares no code with the passes that it checks.

#include <unordered_set>
#include <utility>

#include "ir/printer.h"
#include "plan/passes.h"
#include "support/error.h"
#include "support/limits.h"
#include "support/text.h"

namespace treadle {
namespace {

/// `size` with a small number for each symbol. Unlike a proof, this does not rely on the simplifier that built it.
std::optional<int64_t> sampled(const Expr& size, uint64_t sample) {
  return as_int(rewrite(size, [&](const Expr& e) {
    return e->op == Op::Var ? number(e->dtype, static_cast<double>((e->newest * sample) % 13)) : e;
  }));
}

void require_tenants_fit(const Segment::Slot& slot) {
  for (const uint64_t sample : {1, 5, 8}) {
    const auto room = sampled(slot.bytes, sample);
    for (const Segment::Tenant& tenant : slot.tenants) {
      const auto needed = sampled(bytes_of(tenant.buffer), sample);
      if (room && needed && *needed > *room && *needed <= kMaxSize)
        bug("{} takes {} bytes, but its slot has {}", quote(tenant.buffer->name), str(bytes_of(tenant.buffer)),
            str(slot.bytes));
    }
  }
}

class Verifier {
 public:
  /// `outer` has come as far as the step whose body this is.
  Verifier(const Plan& plan, const Program& program, Verifier* outer) : plan_(plan), program_(program), outer_(outer) {
    for (const auto& [buffer, alias] : program.aliases) {
      if (alias.kind == Alias::Kind::Part) parts_[alias.host].push_back(buffer);
      if (alias.kind == Alias::Kind::Reused) predecessors_[alias.host] = buffer;
    }
    for (const Step& step : program.steps) results_.insert(step.results.begin(), step.results.end());
    written_.insert(program.inputs.begin(), program.inputs.end());
  }

  void run() {
    auto segment = program_.segments.begin();
    for (size_t i = 0; i < program_.steps.size(); ++i) {
      if (segment != program_.segments.end() && segment->first_step == i) allocate(*segment++);
      check(program_.steps[i]);
    }
    for (const Buffer& output : program_.outputs) read(output, "the end of the program");
  }

 private:
  void allocate(const Segment& segment) {
    for (const Segment::Slot& slot : segment.slots) {
      require_tenants_fit(slot);
      for (const Segment::Tenant& tenant : slot.tenants) {
        if (!slots_.emplace(tenant.buffer, &slot).second) bug("{} has two slots", quote(tenant.buffer->name));
      }
    }
  }

  void check(const Step& step) {
    if (const KernelStep* kernel = step.kernel()) {
      const std::string place = "kernel " + quote(kernel->staged.name);
      // Its writes come first, since it may go on reading after it has begun to write.
      for (const Buffer& result : step.results) write(result, place);
      for (const Buffer& buffer : kernel->implementation.kernel.buffers) read(kernel->arguments(buffer), place);
      return;
    }
    if (step.as<Bind>()) {
      for (const Buffer& buffer : buffers_used(step)) read(buffer, "a binding");
    }
    if (const auto* repeat = step.as<RepeatOf<Program>>()) {
      for (const Value& initial : repeat->initial) read(initial.buffer, "a loop");
    }
    for (const auto& body : step.definition.bodies()) Verifier(plan_, *body, this).run();
    written_.insert(step.results.begin(), step.results.end());
  }

  /// Whether the memory of a buffer with no slot comes from the caller, or from a loop that carries it.
  bool needs_no_slot(const Buffer& owner) const {
    const auto output = std::ranges::find(program_.outputs, owner);
    return output != program_.outputs.end() &&
           (!outer_ || program_.carries_in_place(output - program_.outputs.begin()));
  }

  void write(const Buffer& result, const std::string& place) {
    if (predecessors_.contains(result)) {
      read(predecessors_.at(result), place);
      overwrite(predecessors_.at(result));
    }
    const Buffer owner = program_.region_of(result).owner;
    if (slots_.contains(owner)) {
      const Buffer evicted = std::exchange(occupants_[slots_.at(owner)], owner);
      if (evicted && evicted != owner) overwritten_.insert(evicted);
    } else if (!needs_no_slot(owner)) {
      bug("{} writes {}, which has no memory", place, quote(result->name));
    }
    if (!written_.insert(result).second) bug("{} writes {} a second time", place, quote(result->name));
  }

  /// An update in place ends a value, and all that it stands for.
  void overwrite(const Buffer& buffer) {
    if (!overwritten_.insert(buffer).second) return;
    if (predecessors_.contains(buffer)) overwrite(predecessors_.at(buffer));
    for (const Buffer& part : parts_[buffer]) overwrite(part);
  }

  void read(const Buffer& buffer, const std::string& place) {
    if (plan_.weight_offsets.contains(buffer)) return;
    if (overwritten_.contains(buffer) || overwritten_.contains(program_.region_of(buffer).owner))
      bug("{} needs {}, whose memory another tensor has taken", place, quote(buffer->name));
    if (written_.contains(buffer)) return;

    if (!parts_[buffer].empty()) {
      for (const Buffer& part : parts_[buffer]) read(part, place);
    } else if (predecessors_.contains(buffer) && !results_.contains(buffer)) {
      read(predecessors_.at(buffer), place);
    } else if (outer_ && !results_.contains(buffer)) {
      return outer_->read(buffer, place);
    } else {
      bug("{} reads {} before it is written", place, quote(buffer->name));
    }
    written_.insert(buffer);
  }

  const Plan& plan_;
  const Program& program_;
  Verifier* outer_;
  std::unordered_map<Buffer, std::vector<Buffer>> parts_;  ///< Of each concatenation.
  std::unordered_map<Buffer, Buffer> predecessors_;        ///< The buffer whose memory each one takes over.
  std::unordered_set<Buffer> results_;                     ///< What the steps will write.

  std::unordered_set<Buffer> written_;
  std::unordered_set<Buffer> overwritten_;
  std::unordered_map<Buffer, const Segment::Slot*> slots_;
  std::unordered_map<const Segment::Slot*, Buffer> occupants_;
};

}  // namespace

void verify(const Plan& plan) { Verifier(plan, plan.program, nullptr).run(); }

}  // namespace treadle
