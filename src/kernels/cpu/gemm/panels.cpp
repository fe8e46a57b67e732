#include "kernels/cpu/gemm/panels.h"

namespace treadle {

Panels::Panels(const Contraction& c, const Arithmetic& arithmetic, const Tiling& tiling)
    : c_(c),
      m_(arithmetic),
      width_(tiling.tile.columns()),
      // A block has whole groups.
      blocks_(m_.steps, std::max(tiling.block_k, m_.has_groups ? m_.steps[1].extent->value.i : 0)),
      count_(ceil_div(c.column.extent, width_)) {
  if (c.b_is_constant)
    packed_ =
        make_buffer("packed", m_.b->dtype, {count_of(c.batch), count_, blocks_.count(), blocks_.steps() * width_});
}

Stmt Panels::pack_all() const {
  const Exprs extents = {count_of(c_.batch), count_, blocks_.count()};
  Builder b;
  b.loop("block", product(extents), LoopKind::Parallel, [&](const Expr& index) {
    Exprs at = delinearize(index, extents);
    for (Expr& each : at) each = b.let("at", each);
    enter(b, c_.batch, at[0]);
    pack(b, packed_block(b, at[0], at[1], at[2]), at[1], blocks_.block(at[2]));
  });
  return b.finish();
}

Buffer Panels::packed_block(Builder& b, const Expr& batch, const Expr& panel, const Expr& block) const {
  return b.view("panel", packed_->dtype, {blocks_.steps(), width_}, address(packed_, {batch, panel, block, 0}));
}

Expr Panels::packed_element(Builder& b, const Expr& batch, const Expr& panel, const Expr& step, const Expr& j) const {
  const Exprs shape = {blocks_.count() * blocks_.steps(), width_};
  return load(b.view("panel", packed_->dtype, shape, address(packed_, {batch, panel, 0, 0})), {step, j});
}

void Panels::pack(Builder& b, const Buffer& destination, const Expr& panel, const KBlocks::Block& block) const {
  const Stmt steps = nest(std::span(block.loops).subspan(1), b.capture([&] {
    b.loop("j", width_, LoopKind::Vectorized, [&](const Expr& j) {
      const Expr column = panel * width_ + j;
      const Expr exists = is_int(c_.column.extent % width_, 0) ? true : column < c_.column.extent;
      const Expr value = Substitution(c_.column.var, column)(block.at(m_.b));
      b.store(destination, {block.step, j}, if_else(exists, value, number(value->dtype, 0)));
    });
  }));
  b.loop(block.loops[0], [&] {
    if (m_.open_group) {
      for (const Stmt& s : statements_of(block.at(Substitution(m_.first_column, panel * width_)(m_.open_group))))
        b.add(s);
    }
    b.add(steps);
  });
}

Expr Panels::operand(const Buffer& stored, const Expr& panel, const KBlocks::Block& block, int use,
                     const Expr& j) const {
  const Substitution at({m_.stored, m_.use, c_.column.var}, {load(stored, {block.step, j}), use, panel * width_ + j});
  return at(block.at(m_.operand));
}

void Panels::widen(Builder& b, const Buffer& destination, const Buffer& stored, const Expr& panel,
                   const KBlocks::Block& block) const {
  b.add(nest(block.loops, b.capture([&] {
    b.loop("j", width_, LoopKind::Vectorized, [&](const Expr& j) {
      for (int use = 0; use < m_.uses; ++use)
        b.store(destination, {block.step * m_.uses + use, j}, operand(stored, panel, block, use, j));
    });
  })));
}

}  // namespace treadle
