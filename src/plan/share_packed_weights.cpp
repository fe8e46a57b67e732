#include <algorithm>

#include "kernels/cpu/cpu.h"
#include "plan/passes.h"

namespace treadle {
namespace {

/// A product that has packed a constant.
struct Packer {
  Unpacking unpacking;
  Preparation preparation;
  Arguments arguments;
};

/// Nothing if some read of the table needs more digits than the packed form has.
std::optional<StagedKernel> reading_packed(StagedKernel staged, const Buffer& table, const Packer& packer) {
  const auto& [pattern, value] = packer.unpacking;
  for (Stage& stage : staged.stages) {
    stage = rewrite_exprs(stage, [&](const Expr& e) {
      const Expr& read = e->op == Op::Cast ? e[0] : e;
      const bool matches = read->op == Op::Load && read->buffer == table && e->dtype == value->dtype;
      return matches ? Substitution(pattern->args, read->args)(value) : e;
    });
    if (stage.routine || std::ranges::count(free_buffers(code_of(stage)), table) > 0) return std::nullopt;
  }
  std::ranges::replace(staged.buffers, table, packer.preparation.result);
  return staged;
}

}  // namespace

Plan share_packed_weights(Plan plan, const Target& target) {
  const ConstantOf constant_of = plan.constant_of();
  std::unordered_map<const Tensor*, Packer> packers;
  for_each_step(plan.program, [&](const Step& step) {
    const KernelStep* kernel = step.kernel();
    if (!kernel || !kernel->implementation.unpacking) return;
    const Unpacking& unpacking = *kernel->implementation.unpacking;
    if (const Tensor* matrix = constant_of(kernel->arguments(unpacking.read->buffer)))
      packers.emplace(matrix, Packer{unpacking, kernel->implementation.preparations.back(), kernel->arguments});
  });

  for_each_step(plan.program, [&](Step& step) {
    KernelStep* kernel = step.kernel();
    if (!kernel || kernel->schedule || !kernel->chain.empty() || !kernel->implementation.preparations.empty()) return;
    for (const Buffer& table : kernel->staged.buffers) {
      const auto found = packers.find(constant_of(table));
      if (found == packers.end()) continue;
      const Packer& packer = found->second;
      const auto staged = reading_packed(kernel->staged, table, packer);
      if (!staged) continue;
      const Work& work = kernel->implementation.work;
      const Work own{kernel->arguments.scalars(work.flops), kernel->arguments.scalars(work.bytes)};
      Choices usual;
      kernel->implementation = implement_for_cpu(*staged, constant_of, target, usual);
      kernel->implementation.work = own;
      kernel->implementation.preparations.push_back(packer.preparation);
      kernel->arguments = {};
      for (const Buffer& buffer : packer.preparation.kernel.buffers)
        kernel->arguments.buffers[buffer] = packer.arguments(buffer);
      return;
    }
  });
  return plan;
}

}  // namespace treadle
