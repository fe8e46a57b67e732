#include "driver/user_passes.h"

#include <algorithm>

#include "arith/bounds_checks.h"
#include "arith/estimate.h"
#include "ir/printer.h"
#include "ir/verifier.h"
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

}  // namespace

Kernel run_user_passes(Kernel kernel, const std::vector<UserPass>& passes, const std::vector<Buffer>& results) {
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
  if (place.empty()) return kernel;

  Stmts body;
  for (const Buffer& result : results) body.push_back(zero_fill(result));
  body.push_back(rewrite(at_place(place, [&] { return check_bounds(kernel.body, {}, place); }), [](const Stmt& s) {
    if (s->kind != StmtKind::Block) return s;
    Stmts stmts;
    for (const Stmt& child : s->body)
      stmts.insert(stmts.end(), {child, child->kind == StmtKind::Alloc ? zero_fill(child->buffer) : Stmt()});
    return block(stmts);
  }));
  return with_body(kernel, simplify(block(body)));
}

}  // namespace treadle
