// The kept boxes lie member by member, so a candidate is compared with a vector of them at a time. The threads compare
// a batch of candidates with the boxes kept before it; then one settles those that are left among themselves.

#include "arith/estimate.h"
#include "ir/visit.h"
#include "kernels/cpu/generators.h"
#include "kernels/cpu/vectors.h"
#include "ops/nms.h"

namespace treadle {

void generate_suppression(Builder& b, const routines::Suppress& routine, const Target& target) {
  constexpr int64_t kBatch = 128;
  const Loop& rank = routine.axes.back();
  const std::span<const Loop> outer(routine.axes.data(), routine.axes.size() - 1);
  const Expr groups = count_of(outer);
  const int lanes = 2 * target.lanes(size_of(routine.box[0]->dtype));
  const auto result = [&](const Expr& k) { return Substitution(rank.var, k)(routine.result); };

  b.parallel("group", groups, outer_grain(groups, rank.extent * 64, groups < thread_count(b)), [&](const Expr& group) {
    enter(b, outer, group);
    const Expr threshold = b.let("threshold", routine.threshold);
    const Expr count = b.index("count", routine.candidates);
    const Expr most = b.index("most", clamp(routine.most_kept, 0, count));
    std::vector<Buffer> kept;
    for (const Expr& member : routine.box) kept.push_back(b.alloc("kept", member->dtype, {most + lanes}));
    const Buffer is_open = b.alloc("is_open", DType::Bool, {kBatch});
    b.loop("k", rank.extent, LoopKind::Vectorized, [&](const Expr& k) { b.set(result(k), false); });

    const auto candidate = [&](const Expr& k) {
      Exprs box = Substitution(rank.var, k)(routine.box);
      for (Expr& member : box) member = b.let("member", member);
      return box;
    };
    const auto survives = [&](const Exprs& box, const Expr& first, const Expr& end) {
      const Expr next = b.cell("next", first);
      const Expr hits = b.cell("hits", number(DType::U64, 0));
      b.repeat_while(eq(hits, 0) & (next < end), [&] {
        Exprs others;
        for (const Buffer& member : kept) others.push_back(b.let("others", run_at(member, {next}, lanes)));
        b.set(hits, apply(Op::PackBits, {ops::suppresses(others, box, threshold)}));
        b.set(next, next + lanes);
      });
      // The last vector may hold what lies past the end.
      return eq(hits, 0) | (next - lanes + cast(DType::I64, apply(Op::TrailingZeros, {hits})) >= end);
    };

    const Expr total = b.cell("total", 0);
    const Expr done = b.cell("done", 0);
    b.repeat_while((done < count) & (total < most), [&] {
      const Expr first = b.index("first", done);
      const Expr known = b.index("known", total);
      const Expr size = b.let("size", min(count - first, kBatch));
      b.parallel("k", size, grain_for(known * 8),
                 [&](const Expr& k) { b.store(is_open, {k}, survives(candidate(first + k), 0, known)); });
      b.loop("k", size, LoopMark::Serial, [&](const Expr& k) {
        b.when(load(is_open, {k}) & (total < most), [&] {
          const Exprs box = candidate(first + k);
          b.when(survives(box, known, b.index("end", total)), [&] {
            for (size_t i = 0; i < box.size(); ++i) b.store(kept[i], {total}, box[i]);
            b.set(result(first + k), true);
            b.set(total, total + 1);
          });
        });
      });
      b.set(done, first + size);
    });
  });
}

}  // namespace treadle
