// A sparse matrix by one token at a time. Vectors run along a block's columns or rows, or else along a row's entries.

#include "kernels/cpu/vectors.h"

#include <numeric>

#include "arith/estimate.h"
#include "ir/visit.h"
#include "kernels/cpu/sparse/sparse.h"

namespace treadle {
namespace {

/// Whether the dense factor holds an infinity or a NaN. If its sum overflows, that only costs time.
Expr has_non_finite_token(Builder& b, const SparseProduct& p) {
  std::vector<Loop> loops = p.tokens;
  loops.insert(loops.end(), p.reduced.begin(), p.reduced.end());
  for (Loop& loop : loops) loop.mark = LoopMark::Reduction;
  loops.back().kind = LoopKind::Vectorized;
  const Expr probe = b.cell("probe", number(p.sums->dtype, 0));
  b.add(nest(loops, store(probe->buffer, {}, probe + p.dense)));
  return b.let("needs_zeros", has_non_finite(probe));
}

void add_skipped_zeros(Builder& b, const SparseProduct& p, const Expr& feature, const Expr& sum) {
  b.loop("column", count_of(p.reduced), LoopMark::Serial, [&](const Expr& column) {
    b.when(p.has_zero(feature, column), [&] { b.set(sum, sum + at_position(p.reduced, column)(p.dense) * 0.0); });
  });
}

}  // namespace

void multiply_vectors(Builder& b, const SparseProduct& p, const BlockRows& matrix, const Target& target) {
  const DType dtype = p.sums->dtype;
  const int most = target.lanes(size_of(dtype));
  const auto lanes_for = [&](int64_t size) {
    return size % 4 == 0 ? static_cast<int>(std::gcd<int64_t>(size, most)) : 1;
  };
  const int across = lanes_for(matrix.width);
  const int down = across > 1 ? 1 : lanes_for(matrix.height);
  const int along = across * down > 1 ? 1 : std::min(most, 8);
  const int lanes = across * down * along;
  const auto dense = [&](const Expr& entry, const Expr& j) {
    return at_position(p.reduced, matrix.column(entry) * matrix.width + j)(p.dense);
  };

  const Expr needs_zeros = p.has_zero ? has_non_finite_token(b, p) : false;
  const Expr rows = p.feature.extent / matrix.height;
  const Expr work = (matrix.start(rows) / max(rows, 1) * (matrix.width * 8) + 64) * matrix.height;
  b.parallel("block_row", rows, grain_for(work), [&](const Expr& row) {
    const Expr first = b.index("first", matrix.start(row));
    const Expr end = b.index("end", matrix.start(row + 1));
    b.loop("token", p.token_count(), LoopKind::Plain, [&](const Expr& token) {
      enter(b, p.tokens, token);
      b.loop("part", matrix.height / down, LoopKind::Plain, [&](const Expr& part) {
        const auto add = [&](const Expr& sum, const Expr& entry) {
          b.loop("j", matrix.width / across, LoopMark::Reduction, [&](const Expr& j) {
            const auto factor = [&](bool is_weight) {
              return lanes_of(b, sum->lanes, [&](const Expr& lane) {
                const Expr own = entry + (along > 1 ? lane : 0);
                const Expr column = j * across + (across > 1 ? lane : 0);
                return is_weight ? matrix.weight(own, part * down + (down > 1 ? lane : 0), column) : dense(own, column);
              });
            };
            const Expr weights = factor(true);
            b.set(sum, fma(weights, factor(false), sum));
          });
        };
        const Expr partial = b.cell("partial", broadcast(number(dtype, 0), lanes));
        const Expr steps = b.let("steps", (end - first) / along);
        b.loop("step", steps, LoopMark::Reduction, [&](const Expr& step) { add(partial, first + step * along); });
        const Expr total = down > 1 ? partial : b.cell("total", apply(Op::ReduceAdd, {partial}));
        if (along > 1) b.range("entry", first + steps * along, end, [&](const Expr& entry) { add(total, entry); });
        if (p.has_zero) b.when(needs_zeros, [&] { add_skipped_zeros(b, p, row, total); });

        b.loop("i", down, LoopKind::Vectorized, [&](const Expr& i) {
          const Expr sum = down > 1 ? load(partial->buffer, {i}) : total;
          b.add(Substitution(p.feature.var, row * matrix.height + part * down + i)(p.epilogue_with(sum)));
        });
      });
    });
  });
}

}  // namespace treadle
