// A block takes a tile of queries through all the keys, a tile at a time, so the scores never leave it. Each row's sums
// are scaled down whenever its greatest logit rises. Values that are not ordinary count as zeros there, and their terms
// are added at the end.

#include "ops/attention.h"

#include <limits>

#include "arith/long_sums.h"
#include "kernels/gpu/tile.h"
#include "kernels/match/strides.h"

namespace treadle::gpu {
namespace {

constexpr TileShape kShape{16, 4, 4, 16};
constexpr int64_t kSide = 64;
/// The threads that share the softmax of a row.
constexpr int64_t kLanes = kThreads / kSide;

class AttentionWriter {
 public:
  AttentionWriter(Builder& b, const ops::MaskedAttention& a, const Exprs& tile)
      : b_(b),
        a_(a),
        head_(at_position(a.heads, tile[0])),
        top_(tile[1] * kSide),
        left_(tile[2] * kSide),
        product_(b, kShape, DType::F32),
        sums_(product_.allocate("sums")),
        weights_(b.alloc("weights", DType::F32, {kSide, kSide + kLanes})),
        partials_(b.alloc("partials", DType::F32, {kSide, kLanes})),
        scales_(b.alloc("scales", DType::F32, {kSide})),
        peaks_(b.alloc("peaks", DType::F32, {kSide})),
        highest_(b.alloc("highest", DType::F32, {kThreads})),
        totals_(b.alloc("totals", DType::F32, {kThreads})),
        has_unusual_(b.alloc("has_unusual", DType::I32, {kThreads})) {
    if (!may_be_long(a.key.extent, kTileRuns)) return;
    earlier_sums_ = product_.allocate("earlier_sums");
    earlier_totals_ = b.alloc("earlier_totals", DType::F32, {kThreads});
  }

  void run() {
    product_.clear(sums_);
    if (earlier_sums_) product_.clear(earlier_sums_);
    each_thread(b_, kThreads, [&](const Expr& t) {
      b_.store(highest_, {t}, lowest_);
      b_.store(totals_, {t}, 0);
      if (earlier_totals_) b_.store(earlier_totals_, {t}, 0);
      b_.store(has_unusual_, {t}, 0);
    });
    b_.loop("keys", ceil_div(a_.key.extent, kSide), LoopMark::Serial, [&](const Expr& keys) {
      score(keys * kSide);
      softmax();
      gather(keys * kSide);
      find_unusual_values(keys * kSide);
      if (earlier_sums_) end_run(keys);
    });
    if (earlier_sums_) for_each_long_sum([&](const Expr& part, const Expr& earlier) { b_.set(part, earlier + part); });
    finish();
    add_unusual_values();
  }

 private:
  static Expr clamped(const Loop& axis, const Expr& index) { return min(index, axis.extent - 1); }

  Expr at(const Expr& e, const Loop& first, const Expr& i, const Loop& second, const Expr& j) const {
    return Substitution({first.var, second.var}, {i, j})(head_(e));
  }

  /// `e` runs over `axis` from `start`, and over `reduced` from `skipped`.
  Factor factor(const Expr& e, const Loop& axis, const Expr& start, const Loop& reduced, const Expr& skipped) const {
    const Loop both[] = {axis, reduced};
    return {
        [=, this](const Expr& i, const Expr& k) { return at(e, axis, clamped(axis, start + i), reduced, skipped + k); },
        runs_along_k(e, reduced, axis, both)};
  }

  void score(const Expr& first_key) {
    const Buffer scores = product_.allocate("scores");
    product_.clear(scores);
    product_.add(scores, a_.head_dim.extent, factor(a_.q, a_.query, top_, a_.head_dim, 0),
                 factor(a_.k, a_.key, first_key, a_.head_dim, 0));
    each_thread(b_, kThreads, [&](const Expr& t) {
      product_.each_sum(t, [&](const Exprs& own) {
        const Expr row = b_.let("row", kShape.row(t, own[1]));
        const Expr column = b_.let("column", kShape.column(t, own[2]));
        const Expr logit = at(Substitution(a_.score, load(scores, own))(a_.logit), a_.query,
                              clamped(a_.query, top_ + row), a_.key, first_key + column);
        b_.store(weights_, {row, column}, if_else(first_key + column < a_.key.extent, logit, lowest_));
      });
    });
  }

  /// Turns the logits into weights, and rescales the sums so far.
  void softmax() {
    const auto each_weight = [&](const Expr& t, const Each& body) {
      b_.loop("key", kSide / kLanes, LoopMark::Serial,
              [&](const Expr& i) { body(load(weights_, {t / kLanes, i * kLanes + t % kLanes})); });
    };
    each_thread(b_, kThreads, [&](const Expr& t) {
      const Expr most = b_.cell("most", load(highest_, {t}));
      each_weight(t, [&](const Expr& logit) { b_.set(most, max(most, logit)); });
      b_.store(partials_, {t / kLanes, t % kLanes}, most);
    });
    each_thread(b_, kThreads, [&](const Expr& t) {
      const Expr most = b_.let("most", across_lanes(Op::Max, t / kLanes));
      // Keys that are all masked so far must not turn into NaN, since later ones may not be.
      const Expr shift = b_.let("shift", select(eq(most, lowest_), 0.0, most));
      const Expr scale = b_.let("scale", apply(Op::Exp, {load(highest_, {t}) - shift}));
      const Expr total = load(totals_, {t});
      b_.store(highest_, {t}, most);
      b_.set(total, total * scale);
      if (earlier_totals_) b_.store(earlier_totals_, {t}, load(earlier_totals_, {t}) * scale);
      each_weight(t, [&](const Expr& weight) {
        b_.set(weight, apply(Op::Exp, {weight - shift}));
        b_.set(total, total + weight);
      });
      b_.add(if_then(eq(t % kLanes, 0), store(scales_, {t / kLanes}, scale)));
    });
  }

  void gather(const Expr& first_key) {
    each_thread(b_, kThreads, [&](const Expr& t) {
      product_.each_sum(t, [&](const Exprs& own) {
        const Expr scale = b_.let("scale", load(scales_, {kShape.row(t, own[1])}));
        b_.store(sums_, own, load(sums_, own) * scale);
        if (earlier_sums_) b_.store(earlier_sums_, own, load(earlier_sums_, own) * scale);
      });
    });
    product_.add(sums_, b_.let("count", min(a_.key.extent - first_key, kSide)),
                 {[&](const Expr& i, const Expr& k) { return load(weights_, {i, k}); }, true},
                 factor(select(ops::is_ordinary_value(a_.v), a_.v, 0.0), a_.value_dim, left_, a_.key, first_key));
  }

  /// Each thread watches one column of the values, at a share of the keys.
  void find_unusual_values(const Expr& first_key) {
    each_thread(b_, kThreads, [&](const Expr& t) {
      const Expr is_ordinary = b_.cell("is_ordinary", true);
      b_.loop("key", kSide / kLanes, LoopMark::Serial, [&](const Expr& i) {
        const Expr value = at(a_.v, a_.key, clamped(a_.key, first_key + i * kLanes + t / kSide), a_.value_dim,
                              clamped(a_.value_dim, left_ + t % kSide));
        b_.set(is_ordinary, is_ordinary & ops::is_ordinary_value(value));
      });
      b_.add(if_then(~is_ordinary, store(has_unusual_, {t}, 1)));
    });
  }

  /// Calls `body` with the two parts of each sum over the keys: that of this run, and that of those before.
  void for_each_long_sum(const std::function<void(const Expr& part, const Expr& earlier)>& body,
                         const Expr& condition = true) {
    each_thread(b_, kThreads, [&](const Expr& t) {
      b_.when(condition, [&] {
        body(load(totals_, {t}), load(earlier_totals_, {t}));
        product_.each_sum(t, [&](const Exprs& own) { body(load(sums_, own), load(earlier_sums_, own)); });
      });
    });
  }

  void end_run(const Expr& tile_of_keys) {
    const auto move = [&](const Expr& part, const Expr& earlier) {
      const Carried next = carry(b_, earlier, part);
      b_.set(earlier, next.total);
      b_.set(part, next.rest);
    };
    for_each_long_sum(move, eq((tile_of_keys + 1) * kSide % kTileRuns.length, 0));
  }

  void finish() {
    const double nan = std::numeric_limits<double>::quiet_NaN();
    each_thread(b_, kThreads, [&](const Expr& t) {
      b_.store(partials_, {t / kLanes, t % kLanes}, select(eq(load(highest_, {t}), lowest_), nan, load(totals_, {t})));
      b_.add(if_then(eq(t % kLanes, 0), store(peaks_, {t / kLanes}, load(highest_, {t}))));
    });
    each_thread(b_, kThreads, [&](const Expr& t) {
      product_.each_sum(t, [&](const Exprs& own) {
        const Expr row = b_.let("row", kShape.row(t, own[1]));
        const Expr column = b_.let("column", left_ + kShape.column(t, own[2]));
        b_.when((top_ + row < a_.query.extent) & (column < a_.value_dim.extent), [&] {
          const Expr inverse = b_.let("inverse", 1.0 / across_lanes(Op::Add, row));
          b_.set(at(a_.result, a_.query, top_ + row, a_.value_dim, column), a_.normalized(load(sums_, own), inverse));
        });
      });
    });
  }

  /// Each thread goes over the results that it stored. The weights are gone, so it works out those that it needs.
  void add_unusual_values() {
    each_thread(b_, kThreads, [&](const Expr& t) {
      b_.loop("own", kShape.own_rows * kShape.own_columns, LoopMark::Serial, [&](const Expr& own) {
        const Expr row = b_.let("row", kShape.row(t, own / kShape.own_columns));
        const Expr column = b_.let("column", kShape.column(t, own % kShape.own_columns));
        Expr is_unusual = false;
        for (int64_t lane = 0; lane < kLanes; ++lane)
          is_unusual = is_unusual | ne(load(has_unusual_, {lane * kSide + column}), 0);
        b_.when((top_ + row < a_.query.extent) & (left_ + column < a_.value_dim.extent) & is_unusual, [&] {
          const Substitution here({a_.query.var, a_.value_dim.var}, {top_ + row, left_ + column});
          b_.add(here(head_(b_.capture([&] { add_unusual_terms(row); }))));
        });
      });
    });
  }

  /// In terms of the routine's own axes.
  void add_unusual_terms(const Expr& row) {
    const Expr inverse = b_.let("inverse", 1.0 / across_lanes(Op::Add, row));
    const Expr sum = b_.cell("sum", load(a_.result->buffer, a_.result->args));
    b_.loop({a_.key.var, a_.key.extent, LoopMark::Reduction}, [&] {
      b_.when(~a_.is_masked & ~ops::is_ordinary_value(a_.v), [&] {
        const Expr score = b_.cell("score", number(DType::F32, 0));
        b_.loop({a_.head_dim.var, a_.head_dim.extent, LoopMark::Reduction},
                [&] { b_.set(score, score + a_.q * a_.k); });
        const Expr weight = apply(Op::Exp, {Substitution(a_.score, score)(a_.logit) - load(peaks_, {row})});
        b_.set(sum, sum + a_.normalized(weight, inverse) * a_.v);
      });
    });
    b_.set(a_.result, sum);
  }

  Expr across_lanes(Op op, const Expr& row) const {
    Expr folded = load(partials_, {row, 0});
    for (int64_t lane = 1; lane < kLanes; ++lane) folded = apply(op, {folded, load(partials_, {row, lane})});
    return folded;
  }

  Builder& b_;
  const ops::MaskedAttention& a_;
  Substitution head_;
  Expr top_;
  Expr left_;
  Expr lowest_ = identity_of(Op::Max, DType::F32);
  TileProduct product_;
  Buffer sums_;
  Buffer weights_;
  Buffer partials_;
  Buffer scales_;
  Buffer peaks_;  ///< Each row's greatest logit, at the end.
  // Each lane of a row keeps the row's greatest logit, and the sum of its own weights.
  Buffer highest_;
  Buffer totals_;
  Buffer has_unusual_;
  // Only if there may be many keys: the totals of the runs before this one, as in arith/long_sums.h.
  Buffer earlier_sums_;
  Buffer earlier_totals_;
};

}  // namespace

void generate_attention(Builder& b, const routines::Attention& routine) {
  const ops::MaskedAttention a(routine);
  each_block(b, {count_of(a.heads), ceil_div(a.query.extent, kSide), ceil_div(a.value_dim.extent, kSide)},
             [&](const Exprs& tile) { AttentionWriter(b, a, tile).run(); });
}

}  // namespace treadle::gpu
