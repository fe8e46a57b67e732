#include "kernels/gpu/tile.h"

#include "arith/facts.h"

namespace treadle::gpu {
namespace {

Expr spaced(const Expr& thread, int64_t threads, const Expr& own, int64_t count) {
  const int64_t run = std::min<int64_t>(count, 4);
  return own / run * (threads * run) + thread * run + own % run;
}

}  // namespace

Expr TileShape::row(const Expr& thread, const Expr& i) const { return spaced(thread / across, down(), i, own_rows); }
Expr TileShape::column(const Expr& thread, const Expr& j) const {
  return spaced(thread % across, across, j, own_columns);
}

TileProduct::TileProduct(Builder& b, const TileShape& shape, DType dtype)
    : b_(b),
      shape_(shape),
      dtype_(dtype),
      // The padding spreads a column over the banks, and keeps the rows aligned.
      slices_{b.alloc("left", dtype, {shape.slice, shape.rows() + 4}),
              b.alloc("right", dtype, {shape.slice, shape.columns() + 4})} {}

Buffer TileProduct::allocate(const std::string& name) const {
  return b_.alloc(name, dtype_, {kThreads, shape_.own_rows, shape_.own_columns});
}

void TileProduct::each_sum(const Expr& thread, const std::function<void(const Exprs&)>& body) const {
  unrolled(b_, shape_.own_rows,
           [&](const Expr& i) { unrolled(b_, shape_.own_columns, [&](const Expr& j) { body({thread, i, j}); }); });
}

void TileProduct::clear(const Buffer& sums) const {
  each_thread(b_, kThreads, [&](const Expr& t) { each_sum(t, [&](const Exprs& at) { b_.store(sums, at, 0); }); });
}

void TileProduct::add(const Buffer& sums, const Expr& length, const Factor& left, const Factor& right) const {
  const Factor* factors[] = {&left, &right};
  const int64_t widths[] = {shape_.rows(), shape_.columns()};
  Buffer fetched[2];
  for (int side = 0; side < 2; ++side)
    fetched[side] = b_.alloc("fetched", dtype_, {kThreads, widths[side] * shape_.slice / kThreads});
  // Neighbouring threads take neighbours in memory.
  using Move = std::function<void(int side, const Expr& held, const Expr& index, const Expr& step)>;
  const auto each_element = [&](const Expr& t, const Move& move) {
    for (int side = 0; side < 2; ++side) {
      unrolled(b_, fetched[side]->shape[1]->value.i, [&](const Expr& n) {
        const Expr e = n * kThreads + t;
        const bool is_along_k = factors[side]->runs_along_k;
        move(side, load(fetched[side], {t, n}), is_along_k ? e / shape_.slice : e % widths[side],
             is_along_k ? e % shape_.slice : e / widths[side]);
      });
    }
  };
  const Expr count = Facts().simplify(ceil_div(length, shape_.slice));
  const bool is_whole = Facts().proves(eq(length % shape_.slice, 0));
  // A fetch past the end reads the last step again. With no branch around it, its row's address is hoisted.
  const auto fetch = [&](const Expr& t, const Expr& slice) {
    each_element(t, [&](int side, const Expr& held, const Expr& index, const Expr& step) {
      const Expr k = slice * shape_.slice + step;
      b_.set(held, is_whole ? factors[side]->element(index, k)
                            : select(k < length, factors[side]->element(index, min(k, length - 1)), 0));
    });
  };
  each_thread(b_, kThreads, [&](const Expr& t) { b_.when(length > 0, [&] { fetch(t, 0); }); });
  b_.loop("slice", count, LoopMark::Reduction, [&](const Expr& slice) {
    each_thread(b_, kThreads, [&](const Expr& t) {
      each_element(t, [&](int side, const Expr& held, const Expr& index, const Expr& step) {
        b_.store(slices_[side], {step, index}, held);
      });
    });
    each_thread(b_, kThreads, [&](const Expr& t) {
      fetch(t, b_.let("next", min(slice + 1, count - 1)));
      b_.loop("k", shape_.slice, LoopMark::Reduction, [&](const Expr& k) {
        each_sum(t, [&](const Exprs& at) {
          b_.store(sums, at,
                   load(sums, at) +
                       load(slices_[0], {k, shape_.row(t, at[1])}) * load(slices_[1], {k, shape_.column(t, at[2])}));
        });
      });
    });
  });
}

}  // namespace treadle::gpu
