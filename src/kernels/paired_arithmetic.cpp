// Winograd's inner product of 1968 does two products with one FMA and two additions:
//
//   a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1
//
// The last two terms are summed once for each row and each column. Where additions have units of their own, a tile
// that does half its vectors this way keeps all four units busy, and needs three quarters of the cycles.
//
// Adding a to b is accurate only if they are of one size. So each step of the depth, then each row and each column, is
// scaled by a power of two. The error is then that of the plain sum within a small factor, as long as the weights are
// dense. No row affects another.

#include <limits>

#include "ir/visit.h"
#include "kernels/arithmetic.h"
#include "kernels/vectors.h"

namespace treadle {
namespace {

struct Scaling {
  Expr down;  ///< Brings a norm to between 1 and 2.
  Expr up;    ///< Undoes that; zero for a norm of zero.
};

Scaling scaling_for(Builder& b, const Expr& squares) {
  const Expr biased = cast(DType::I32, bitcast(DType::U64, squares) >> 52) & 0x7ff;
  const Expr exponent = b.let("exponent", clamp((biased - 1023) >> 1, -126, 126));
  const auto power = [](const Expr& e) { return bitcast(DType::F32, (e + 127) << 23); };
  return {power(-exponent), select(eq(squares, 0.0), 0.0, power(exponent))};
}

Expr square_of(const Expr& e) { return cast(DType::F64, e) * cast(DType::F64, e); }

class PairedWriter {
 public:
  PairedWriter(const Contraction& c, const Tiling& tiling)
      : c_(c),
        t_(tiling),
        length_(product(extents_of(c.depth))),
        steps_(make_buffer("step_scales", DType::F32, {product(extents_of(c.batch)), 2, length_})),
        columns_(make_buffer("column_terms", DType::F32, {product(extents_of(c.batch)), 4, c.column.extent})) {}

  Arithmetic run() {
    const auto word = add_rows(m_, c_, DType::F32, 2);
    terms_ = m_.of_rows.emplace_back(make_buffer("row_terms", DType::F32, {m_.slots, 2}));
    m_.of_columns = {{steps_, scale_steps()}, {columns_, scale_columns()}};
    const Expr& k = m_.depth[0].var;
    for (int i : {0, 1}) {
      m_.a.push_back(bitcast(DType::F32, word(k * 2 + i)));
      m_.b.push_back(at_depth(c_, balanced() * column(kDown), k * 2 + i));
    }
    m_.step = [plain = plain_vectors(t_.tile_vectors)](const Expr& sum, const Exprs& a, const Exprs& b,
                                                       int64_t vector) {
      return vector < plain ? fma(a[1], b[1], fma(a[0], b[0], sum)) : fma(a[0] + b[1], a[1] + b[0], sum);
    };
    m_.recode_row = recode_row();
    m_.epilogue = rewrite_exprs(c_.epilogue, [&](const Expr& e) {
      if (e->buffer != c_.sums) return e;
      return fma(load(terms_, {m_.slot, 0}), column(kShare), fma(e, column(kUp), column(kOwn))) *
             load(terms_, {m_.slot, 1});
    });
    return m_;
  }

 private:
  /// The entries of `columns_`: its scaling, and, scaled up, minus its own term and minus its share of the row's.
  static constexpr int kDown = 0;
  static constexpr int kUp = 1;
  static constexpr int kOwn = 2;
  static constexpr int kShare = 3;

  Expr column(int entry) const { return load(columns_, {batch_number(c_), entry, c_.column.var}); }
  Expr step_scale(int entry) const {
    return load(steps_, {batch_number(c_), entry, linearize(vars_of(c_.depth), extents_of(c_.depth))});
  }
  Expr balanced() const { return c_.b * step_scale(kDown); }

  /// Moves each step's typical weight from `b` to `a`, so that an input which is large only by its unit does not drown
  /// the others. Every fourth step changes its sign, so that a row's own term stays small when its elements are
  /// positive.
  Stmt scale_steps() const {
    Builder b;
    b.parallel("step", steps_->shape[0] * length_, 16, [&](const Expr& index) {
      enter(b, c_.batch, index / length_);
      enter(b, c_.depth, index % length_);
      const Expr squares = b.cell("squares", 0.0);
      b.loop({c_.column.var, c_.column.extent, LoopMark::Reduction, LoopKind::Vectorized}, [&] {
        b.set(squares,
              squares + select(square_of(c_.b) < std::numeric_limits<double>::infinity(), square_of(c_.b), 0.0));
      });
      const Scaling scaling = scaling_for(b, squares / cast(DType::F64, c_.column.extent));
      const Expr flips = eq(index % length_ % 4, 3);
      b.set(step_scale(kDown), select(flips, -scaling.down, scaling.down));
      b.set(step_scale(kUp), select(flips, -scaling.up, scaling.up));
    });
    return b.finish();
  }

  Stmt scale_columns() const {
    return for_column_runs(c_, [&](Builder& b, const ForColumns& for_columns) {
      const Buffer sums = b.alloc("sums", DType::F64, {2, kColumnRun});
      for_columns([&](const Expr& j) {
        for (int i : {0, 1}) b.store(sums, {i, j}, 0.0);
      });
      b.loop("step", m_.depth[0].extent, LoopMark::Serial, [&](const Expr& k) {
        for_columns([&](const Expr& j) {
          const auto weight = [&](int i) {
            return b.let("weight", cast(DType::F64, at_depth(c_, balanced(), k * 2 + i)));
          };
          const Exprs pair = {weight(0), weight(1)};
          b.store(sums, {0, j}, fma(pair[0], pair[0], fma(pair[1], pair[1], load(sums, {0, j}))));
          b.store(sums, {1, j}, fma(pair[0], pair[1], load(sums, {1, j})));
        });
      });
      for_columns([&](const Expr& j) {
        const Scaling scaling = scaling_for(b, load(sums, {0, j}));
        const Expr is_paired = c_.column.var % t_.tile_columns() >= plain_vectors(t_.tile_vectors) * t_.lanes;
        b.set(column(kDown), scaling.down);
        b.set(column(kUp), scaling.up);
        b.set(column(kOwn),
              select(is_paired, -cast(DType::F32, load(sums, {1, j}) * cast(DType::F64, scaling.down)), 0.0));
        b.set(column(kShare), select(is_paired, -scaling.up, 0.0));
      });
    });
  }

  Stmt recode_row() const {
    Builder b;
    const Buffer row = view_row(b, m_, c_, DType::F32);
    constexpr int kLanes = kRowUnit / 4;
    const auto sum_over_row = [&](const std::function<Expr(const Expr& first, const Expr& sums)>& add) {
      const Expr sums = b.cell("sums", broadcast(number(DType::F32, 0), kLanes));
      b.loop("unit", row->shape[0] / kLanes, LoopMark::Serial,
             [&](const Expr& unit) { b.set(sums, add(unit * kLanes, sums)); });
      return b.let("sum", apply(Op::ReduceAdd, {sums}));
    };
    const Expr value = c_.a * step_scale(kUp);
    const bool is_one_run = c_.depth.size() == 1 && same(length_, row->shape[0]);
    if (!is_one_run) fill_row(b, row, c_, value, t_);
    const Expr rough = sum_over_row([&](const Expr& first, const Expr& sums) {
      const Expr place = run_at(row, {first}, kLanes);
      if (is_one_run) b.set(place, lanes_of(b, kLanes, value, c_.depth[0].var, first));
      return fma(place, place, sums);
    });
    const Expr squares = b.cell("squares", cast(DType::F64, rough));
    b.when(~((rough > 0x1p-100) & (rough < 0x1p100)), [&] {
      b.set(squares, 0.0);
      const Loop k{variable("k"), row->shape[0], LoopMark::Reduction, LoopKind::Vectorized};
      b.loop(k, [&] { b.set(squares, squares + square_of(load(row, {k.var}))); });
    });
    const Scaling scaling = scaling_for(b, squares);
    const Expr twice_own = sum_over_row([&](const Expr& first, const Expr& sums) {
      const Expr place = run_at(row, {first}, kLanes);
      const Expr scaled = b.let("scaled", place * scaling.down);
      b.set(place, scaled);
      return fma(scaled, shuffle(scaled, scaled, kLanes, [](int lane) { return lane ^ 1; }), sums);
    });
    b.store(terms_, {m_.slot, 0}, twice_own * 0.5);
    b.store(terms_, {m_.slot, 1}, scaling.up);
    return b.finish();
  }

  const Contraction& c_;
  const Tiling& t_;
  Expr length_;
  Buffer steps_;
  Buffer columns_;
  Buffer terms_;  ///< For each row: its own term, and what scales it up again.
  Arithmetic m_{.name = "paired_"};
};

}  // namespace

Arithmetic paired_arithmetic(const Contraction& c, const Tiling& tiling) { return PairedWriter(c, tiling).run(); }

}  // namespace treadle
