// A block takes a tile of queries through all the keys, a tile at a time, so the scores never leave it. Each row's sums
// are scaled down whenever its greatest logit rises.

#include <limits>

#include "kernels/gpu_tile.h"
#include "kernels/strides.h"
#include "ops/attention.h"

namespace treadle::gpu {
namespace {

constexpr TileShape kShape{16, 4, 4, 16};
constexpr int64_t kSide = 64;
/// The threads that share the softmax of a row.
constexpr int64_t kLanes = kThreads / kSide;

class AttentionWriter {
 public:
  AttentionWriter(Builder& b, const ops::Attention& a, const Exprs& tile)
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
        highest_(b.alloc("highest", DType::F32, {kThreads})),
        totals_(b.alloc("totals", DType::F32, {kThreads})) {}

  void run() {
    product_.clear(sums_);
    each_thread(b_, kThreads, [&](const Expr& t) {
      b_.store(highest_, {t}, lowest_);
      b_.store(totals_, {t}, 0);
    });
    b_.loop("keys", ceil_div(a_.key.extent, kSide), LoopMark::Serial, [&](const Expr& keys) {
      score(keys * kSide);
      weigh();
      gather(keys * kSide);
    });
    finish();
  }

 private:
  static Expr clamped(const Loop& axis, const Expr& index) { return min(index, axis.extent - 1); }

  Expr at(const Expr& e, const Loop& first, const Expr& i, const Loop& second, const Expr& j) const {
    return Substitution({first.var, second.var}, {i, j})(head_(e));
  }

  /// `e` runs over `axis` from `start`, and over `depth` from `skipped`.
  Factor factor(const Expr& e, const Loop& axis, const Expr& start, const Loop& depth, const Expr& skipped) const {
    const Loop both[] = {axis, depth};
    return {
        [=, this](const Expr& i, const Expr& k) { return at(e, axis, clamped(axis, start + i), depth, skipped + k); },
        runs_along_depth(e, depth, axis, both)};
  }

  void score(const Expr& first_key) {
    const Buffer scores = product_.allocate("scores");
    product_.clear(scores);
    product_.add(scores, a_.depth.extent, factor(a_.q, a_.query, top_, a_.depth, 0),
                 factor(a_.k, a_.key, first_key, a_.depth, 0));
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

  /// Turns the logits into weights.
  void weigh() {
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
        b_.store(sums_, own, load(sums_, own) * load(scales_, {kShape.row(t, own[1])}));
      });
    });
    product_.add(sums_, b_.let("count", min(a_.key.extent - first_key, kSide)),
                 {[&](const Expr& i, const Expr& k) { return load(weights_, {i, k}); }, true},
                 factor(a_.v, a_.width, left_, a_.key, first_key));
  }

  void finish() {
    const double nan = std::numeric_limits<double>::quiet_NaN();
    each_thread(b_, kThreads, [&](const Expr& t) {
      b_.store(partials_, {t / kLanes, t % kLanes}, select(eq(load(highest_, {t}), lowest_), nan, load(totals_, {t})));
    });
    each_thread(b_, kThreads, [&](const Expr& t) {
      product_.each_sum(t, [&](const Exprs& own) {
        const Expr row = b_.let("row", kShape.row(t, own[1]));
        const Expr column = b_.let("column", left_ + kShape.column(t, own[2]));
        b_.when((top_ + row < a_.query.extent) & (column < a_.width.extent), [&] {
          const Expr inverse = b_.let("inverse", 1.0 / across_lanes(Op::Add, row));
          b_.set(at(a_.result, a_.query, top_ + row, a_.width, column), a_.normalized(load(sums_, own), inverse));
        });
      });
    });
  }

  Expr across_lanes(Op op, const Expr& row) const {
    Expr folded = load(partials_, {row, 0});
    for (int64_t lane = 1; lane < kLanes; ++lane) folded = apply(op, {folded, load(partials_, {row, lane})});
    return folded;
  }

  Builder& b_;
  const ops::Attention& a_;
  Substitution head_;
  Expr top_;
  Expr left_;
  Expr lowest_ = identity_of(Op::Max, DType::F32);
  TileProduct product_;
  Buffer sums_;
  Buffer weights_;
  Buffer partials_;
  Buffer scales_;
  // Each lane of a row keeps the row's greatest logit, and the sum of its own weights.
  Buffer highest_;
  Buffer totals_;
};

}  // namespace

void generate_attention(Builder& b, const Routine& routine) {
  const ops::Attention a(routine);
  each_block(b, {count_of(a.heads), ceil_div(a.query.extent, kSide), ceil_div(a.width.extent, kSide)},
             [&](const Exprs& tile) { AttentionWriter(b, a, tile).run(); });
}

}  // namespace treadle::gpu
