#include <algorithm>

#include "arith/bounds_checks.h"
#include "arith/estimate.h"
#include "ir/printer.h"
#include "ir/verifier.h"
#include "kernels/gpu/gpu.h"
#include "plan/passes.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle {
namespace {

Stmt zero_fill(const Buffer& buffer) {
  const std::vector<Loop> axes = make_loops("zero", buffer->shape);
  std::vector<Loop> loops;
  for (int axis : storage_order(buffer)) loops.push_back(axes[axis]);
  if (!loops.empty()) loops.back().kind = LoopKind::Vectorized;
  return nest(loops, store(buffer, vars_of(axes), number(buffer->dtype, 0)));
}

/// Inputs belong to the caller, and weights are mapped read-only.
void require_only_results_written(const Kernel& kernel, const std::vector<Buffer>& results) {
  std::vector<Buffer> read_only = kernel.buffers;
  std::erase_if(read_only, [&](const Buffer& buffer) { return std::ranges::count(results, buffer) > 0; });
  const auto require_writable = [&](const Buffer& buffer) {
    if (std::ranges::count(read_only, buffer) > 0)
      fail("kernel {} writes to {}, which is one of its inputs", quote(kernel.name), quote(buffer->name));
  };
  visit(kernel.body, [&](const Stmt& s) {
    if (s->kind == StmtKind::View && std::ranges::count(read_only, s->args[0]->buffer) > 0)
      read_only.push_back(s->buffer);
  });
  for (const Access& write : writes_of(kernel.body)) require_writable(write.buffer);
  visit_exprs(kernel.body, [&](const Expr& e) {
    if (is_view_argument(e) && e->text == Service::kWritableView) require_writable(e[0]->buffer);
  });
}

/// Nothing if the passes leave the kernel as it is.
std::optional<Kernel> run_passes(Kernel kernel, const std::vector<UserPass>& passes, const Step& step) {
  std::vector<Buffer> results = step.results;
  for (const auto& [parameter, argument] : step.kernel()->arguments.buffers)
    std::ranges::replace(results, argument, parameter);
  std::string place;
  for (const UserPass& pass : passes) {
    const Kernel changed = with_body(kernel, block({pass.run(kernel)}));
    if (changed.body == kernel.body) continue;
    const std::string blame = "after the pass " + quote(pass.name);
    at_place(blame, [&] {
      verify(changed);
      require_only_results_written(changed, results);
    });
    if (has_effects(changed.body) || str(changed) != str(kernel))
      place = fmt::format("{}: kernel {}", blame, quote(kernel.name));
    kernel = changed;
  }
  if (place.empty()) return std::nullopt;

  Stmts body;
  for (const Buffer& result : std::span(results).subspan(step.kernel()->updates_in_place ? 1 : 0))
    body.push_back(zero_fill(result));
  body.push_back(rewrite(at_place(place, [&] { return check_bounds(kernel.body, {}, place); }), [](const Stmt& s) {
    if (s->kind != StmtKind::Block) return s;
    Stmts stmts;
    for (const Stmt& child : s->body)
      stmts.insert(stmts.end(), {child, child->kind == StmtKind::Alloc ? zero_fill(child->buffer) : Stmt()});
    return block(stmts);
  }));
  return with_body(kernel, simplify(block(body)));
}

/// A pass may add a call, which moves a kernel to the CPU. Only the forms that OpenCL has run there too, so passes see
/// those.
Implementation portable_form(const KernelStep& kernel, const ConstantOf& constant_of, Target target) {
  if (target.device != DeviceKind::Cuda || kernel.schedule || !kernel.is_on_gpu) return kernel.implementation;
  target.device = DeviceKind::OpenCl;
  Choices choices{.wanted = kernel.choices.wanted};
  return implement_for_gpu(kernel.staged, constant_of, target, choices).value_or(kernel.implementation);
}

}  // namespace

Plan run_user_passes(Plan plan, const std::vector<UserPass>& passes, const Target& target) {
  if (passes.empty()) return plan;
  for_each_step(plan.program, [&](Step& step) {
    KernelStep* kernel = step.kernel();
    if (!kernel || kernel->is_hook) return;
    Implementation offered = portable_form(*kernel, plan.constant_of(), target);
    const std::optional<Kernel> changed = run_passes(offered.kernel, passes, step);
    if (!changed) return;
    offered.kernel = *changed;
    offered.work = kernel->implementation.work;
    if (kernel->is_on_gpu && fits_gpu(*changed, target)) offered.kernel.body = spread_top_loops(changed->body);
    kernel->implementation = std::move(offered);
  });
  return plan;
}

}  // namespace treadle
