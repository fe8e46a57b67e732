#include "kernels/gpu/gpu.h"

#include <algorithm>

#include "arith/estimate.h"
#include "arith/facts.h"
#include "kernels/gpu/blocks.h"

namespace treadle {
namespace {

/// A GPU's thread takes about as long for this many operations as a round trip to the CPU does.
constexpr int64_t kLongestSerial = 2048;

/// Whether some part of the code would keep a single thread busy for long.
bool has_long_serial_part(const Stmt& s) {
  if (is_bound(s->loop_kind)) return false;
  if (!has_loop(s, is_bound))
    return as_int(Facts().simplify(work_in(s))).value_or(kMaxSize) > kLongestSerial && has_loop(s);
  return std::ranges::any_of(s->body, has_long_serial_part);
}

}  // namespace

bool fits_gpu(const Kernel& kernel, const Target& target) {
  bool fits = !has_effects(kernel.body);
  visit_exprs(kernel.body, [&](const Expr& e) { fits &= e->lanes == 1; });
  visit(kernel.body, [&](const Stmt& s) {
    if (s->kind != StmtKind::Alloc) return;
    const Expr size = product(s->buffer->shape);
    for (const Expr& var : free_variables(Exprs{size}))
      fits &= std::ranges::count(kernel.scalars, var.get(), &Expr::get) > 0;
    fits &= !size->has_load;
  });
  // There is room for scratch memory too.
  constexpr size_t kSpare = 12;
  const size_t words =
      kernel.scalars.size() + ((kernel.buffers.size() + kSpare) * (target.device == DeviceKind::OpenCl ? 2 : 1));
  return fits && static_cast<int64_t>(words) * 8 <= target.argument_bytes();
}

std::optional<Implementation> implement_for_gpu(const StagedKernel& staged, const ConstantOf& constant_of,
                                                const Target& target, Choices& choices) {
  if (std::ranges::any_of(staged.stages, [](const Stage& stage) { return has_effects(code_of(stage)); }))
    return std::nullopt;
  const auto generate = [&]() -> std::optional<Implementation> {
    const Stage& stage = staged.stages[0];
    Builder b;
    if (const auto* mask = stage.as<routines::PackMask>()) {
      gpu::generate_pack_mask(b, *mask, target);
    } else if (const auto* compact = stage.as<routines::Compact>()) {
      gpu::generate_compaction(b, *compact, target, choices);
    } else if (stage.as<routines::Scan>()) {
      gpu::generate_scan(b, stage, target, choices);
    } else if (const auto* rank = stage.as<routines::Rank>()) {
      gpu::generate_rank(b, *rank, choices);
    } else if (const auto* suppress = stage.as<routines::Suppress>()) {
      gpu::generate_suppression(b, *suppress);
    } else if (const auto* attention = stage.as<routines::Attention>()) {
      gpu::generate_attention(b, *attention);
    } else if (stage.as<routines::SparseRow>()) {
      gpu::generate_sparse_product(b, staged, target, choices);
    } else if (stage.routine) {
      return std::nullopt;
    } else if (auto contraction = gpu::generate_contraction(staged, constant_of, target, choices)) {
      return contraction;
    } else {
      b.add(gpu_default_schedule(staged, target, choices));
      if (has_long_serial_part(b.finish())) return std::nullopt;
    }
    return {{kernel_for(staged, b.finish())}};
  };
  std::optional<Implementation> made = generate();
  return made && fits_gpu(made->kernel, target) ? made : std::nullopt;
}

}  // namespace treadle
