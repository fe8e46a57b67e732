#include "kernels/gpu/blocks.h"

#include <algorithm>

#include "arith/estimate.h"
#include "arith/facts.h"
#include "kernels/match/strides.h"

namespace treadle::gpu {
namespace {

constexpr int64_t kSide = 32;

/// `source` runs along loop number `along`, and the store along the last.
Stmt transpose(const Stage& stage, const Expr& source, size_t along) {
  std::vector<Loop> others = stage.loops;
  const Loop sides[] = {others[along], others.back()};
  others.pop_back();
  others.erase(others.begin() + static_cast<ptrdiff_t>(along));
  Builder b;
  each_block(b, {count_of(others), ceil_div(sides[0].extent, kSide), ceil_div(sides[1].extent, kSide)},
             [&](const Exprs& block) {
               // The extra column puts the elements of a column in different banks.
               const Buffer tile = b.alloc("tile", source->dtype, {kSide, kSide + 1});
               for (const bool reads : {true, false}) {
                 each_thread(b, kThreads, [&](const Expr& t) {
                   unrolled(b, kSide * kSide / kThreads, [&](const Expr& step) {
                     const Expr slow = step * (kThreads / kSide) + t / kSide;
                     const Exprs within = {reads ? t % kSide : slow, reads ? slow : t % kSide};
                     const Exprs at = {block[1] * kSide + within[0], block[2] * kSide + within[1]};
                     const Stmt copy =
                         reads ? store(tile, within, source) : rewrite_exprs(stage.body, [&](const Expr& e) {
                           return same(e, source) ? load(tile, within) : e;
                         });
                     b.add(if_then((at[0] < sides[0].extent) & (at[1] < sides[1].extent),
                                   Substitution(vars_of(sides), at)(at_position(others, block[0])(copy))));
                   });
                 });
               }
             });
  return b.finish();
}

}  // namespace

void each_block(Builder& b, const Exprs& box, const std::function<void(const Exprs&)>& body) {
  const Exprs extents = Facts().simplify(box);
  each_block(b, product(extents), [&](const Expr& block) {
    Exprs at = delinearize(block, extents);
    for (size_t axis = 0; axis < at.size(); ++axis) at[axis] = is_int(extents[axis], 1) ? 0 : b.let("tile", at[axis]);
    body(at);
  });
}

size_t count_spreadable(std::span<const Loop> loops) {
  size_t count = 0;
  while (count < loops.size() && loops[count].mark == LoopMark::Independent && !loops[count].extent->has_load &&
         is_box(loops.first(count + 1)))
    ++count;
  return count;
}

Stmt spread(std::span<const Loop> loops, const Stmt& body) {
  Expr count = 1;
  for (const Loop& loop : loops) count = count * max(loop.extent, 0);
  count = Facts().simplify(count);
  const int64_t threads = std::clamp<int64_t>(as_int(count).value_or(kThreads), 1, kThreads);
  // Memory is only kept busy by several loads in flight from each thread.
  const bool is_stream = as_int(count).value_or(0) >= 1 << 20 && !has_loop(body);
  const int64_t steps = is_stream ? 4 : 1;
  Builder b;
  each_block(b, ceil_div(count, threads * steps), [&](const Expr& block) {
    each_thread(b, threads, [&](const Expr& t) {
      unrolled(b, steps, [&](const Expr& step) {
        const Expr position = b.let("position", (block * steps + step) * threads + t);
        b.add(if_then(position < count, at_position(loops, position)(body)));
      });
    });
  });
  return b.finish();
}

Stmt spread(const Stage& stage) {
  const Expr read = copied_load(stage);
  const auto is_long = [](const Loop& loop) { return estimate(loop.extent) >= kSide / 2; };
  if (!read || stage.loops.size() < 2 || !is_long(stage.loops.back())) return spread(stage.loops, stage.body);
  const Expr offset = offsets_in(read, stage.loops)[0];
  for (size_t i = 0; i + 1 < stage.loops.size(); ++i) {
    if (is_long(stage.loops[i]) && estimate_stride(offset, stage.loops[i]) == 1 &&
        estimate_stride(offset, stage.loops.back()) >= kSide / 2)
      return transpose(stage, read, i);
  }
  return spread(stage.loops, stage.body);
}

}  // namespace treadle::gpu
