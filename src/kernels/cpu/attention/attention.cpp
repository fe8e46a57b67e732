//   parallel for each head:
//     pack its keys and values into panels
//     parallel for each block of queries, whose scores stay in cache:
//       scores = queries * keys; a softmax over each row, but for its division; results = weights * values
//       add the terms of any values that are not ordinary, which were packed as zeros

#include "ops/attention.h"

#include <numbers>

#include "arith/estimate.h"
#include "arith/facts.h"
#include "ir/visit.h"
#include "kernels/cpu/attention/integer_products.h"
#include "kernels/cpu/gemm/tile.h"
#include "kernels/cpu/generators.h"
#include "kernels/cpu/vectors.h"
#include "kernels/match/strides.h"
#include "support/bytes.h"

namespace treadle {
namespace {

constexpr int64_t kMostRows = 56;  ///< Of a block of queries, and of what a last tile reaches past it.

/// exp(x) for x <= 0, within 2e-7 of the largest weight, which is 1. What cannot matter beside that is 0.
Expr softmax_weight(const Expr& x) {
  constexpr double kRounder = 0x1.8p23 + 127;  // Adding it leaves a biased exponent in the low bits.
  // A minimax fit of (2^r - 1) / r from -1/2 to 1/2.
  constexpr double kCoefficients[] = {0.693146978, 0.24022242, 0.0555073377, 0.00967151753, 0.00132647352};
  const Expr shifted = fma(x, std::numbers::log2e, kRounder);
  const Expr r = fma(x, std::numbers::log2e, kRounder - shifted);
  Expr power = fma(r, kCoefficients[4], kCoefficients[3]);
  for (double coefficient : {kCoefficients[2], kCoefficients[1], kCoefficients[0], 1.0})
    power = fma(power, r, coefficient);
  return select(x < -64.0, 0.0, power * bitcast(DType::F32, bitcast(DType::I32, shifted) << 23));
}

class AttentionWriter {
 public:
  AttentionWriter(Builder& b, const routines::Attention& routine, const MatrixInstruction& instruction,
                  const Target& target, Choices& choices)
      : b_(b),
        a_(routine),
        target_(target),
        lanes_(target.lanes()),
        block_rows_(choices.pick("query_block", {8, 12, 24, 36, 48}, 0)),
        qk_tile_(tile_for(instruction, as_int(a_.key.extent), target)),
        pv_tile_(tile_for(instruction, as_int(a_.value_dim.extent), target)),
        key_panels_(ceil_div(a_.key.extent, qk_tile_.columns())),
        value_panels_(ceil_div(a_.value_dim.extent, pv_tile_.columns())) {
    if (instruction.is_dot()) integers_.emplace(b, instruction, a_, qk_tile_, pv_tile_);
  }

  void run() {
    const Expr heads = count_of(a_.heads);
    const Expr shares_heads = is_uneven(b_, heads);
    const Expr work = a_.query.extent * a_.key.extent * a_.head_dim.extent;
    // The scores of a block take up to a quarter of L2.
    const Expr largest =
        b_.let("largest",
               block_rows_ > 0 ? block_rows_ : clamp(target_.l2_bytes / 16 / max(a_.key.extent, 1) / 24, 1, 2) * 24);
    const Expr blocks =
        b_.let("blocks", select(shares_heads, count_blocks(split_code(Split::Nested), a_.query.extent, largest),
                                ceil_div(a_.query.extent, largest)));
    b_.parallel("head", heads, outer_grain(heads, work, shares_heads), [&](const Expr& head) {
      keys_ = b_.alloc("keys", DType::F32, {key_panels_, a_.head_dim.extent, qk_tile_.columns()});
      values_ = b_.alloc("values", DType::F32, {value_panels_, a_.key.extent, pv_tile_.columns()});
      has_unusual_ = b_.alloc("has_unusual", DType::Bool, {key_panels_});
      if (integers_) integers_->open_head(keys_, values_);
      enter(b_, a_.heads, head);
      b_.parallel("panel", key_panels_, 16, [&](const Expr& panel) {
        pack_keys(panel);
        pack_values(panel);
        if (integers_) integers_->round_panel(panel);
      });
      if (integers_) integers_->finish_head();
      const Expr has_any = b_.cell("has_any", false);
      b_.loop("panel", key_panels_, LoopMark::Serial,
              [&](const Expr& panel) { b_.set(has_any, has_any | load(has_unusual_, {panel})); });
      const Expr is_unusual = b_.let("is_unusual", has_any);
      b_.parallel("block", blocks, grain_for(work / max(blocks, 1)), [&](const Expr& block) {
        const Expr rows = largest + 8;
        // The rows of scores lie an odd number of lines apart, so they share no cache sets.
        const Expr stride = ceil_div(key_panels_ * qk_tile_.columns(), 32) * 32 + 16;
        queries_ = b_.alloc("queries", DType::F32, {rows, a_.head_dim.extent});
        scores_ = b_.alloc("scores", DType::F32, {rows, stride});
        inverses_ = b_.alloc("inverses", DType::F32, {kMostRows});
        first_ = b_.let("first", block * a_.query.extent / blocks);
        count_ = b_.let("count", (block + 1) * a_.query.extent / blocks - first_);
        multiply_keys();
        b_.loop("row", count_, LoopKind::Plain, [&](const Expr& row) { softmax(row); });
        if (integers_)
          b_.loop("row", count_, LoopKind::Plain, [&](const Expr& row) { integers_->round_weights(scores_, row); });
        multiply_values();
        b_.when(is_unusual, [&] { add_unusual_values(); });
      });
    });
  }

 private:
  /// Keys past the end repeat the last.
  void pack_keys(const Expr& panel) {
    const Expr first = panel * qk_tile_.columns();
    const auto key = [&](const Expr& j) {
      return Substitution(a_.key.var, b_.let("key", min(first + j, a_.key.extent - 1)))(a_.k);
    };
    const Loop loops[] = {a_.key, a_.head_dim};
    const Exprs offsets = offsets_in(a_.k, loops);
    const bool lies_along_k = !offsets.empty() && estimate_stride(offsets[0], a_.head_dim) == 1;
    b_.when((a_.head_dim.extent >= lanes_) & lies_along_k,
            [&] {
              b_.loop("vector", qk_tile_.vectors, LoopMark::Serial, [&](const Expr& vector) {
                Exprs rows;
                for (int lane = 0; lane < lanes_; ++lane) rows.push_back(key(vector * lanes_ + lane));
                transpose_rows(b_, rows, a_.head_dim,
                               [&](const Expr& d) { return run_at(keys_, {panel, d, vector * lanes_}, lanes_); });
              });
            },
            [&] {
              b_.loop(a_.head_dim, [&] {
                b_.loop("j", qk_tile_.columns(), LoopKind::Vectorized, [&](const Expr& j) {
                  b_.store(keys_, {panel, a_.head_dim.var, j},
                           if_else(first + j < a_.key.extent, Substitution(a_.key.var, first + j)(a_.k),
                                   number(DType::F32, 0)));
                });
              });
            });
  }

  /// The values for one panel of keys.
  void pack_values(const Expr& panel) {
    const Expr first = panel * qk_tile_.columns();
    const Buffer unusual = b_.alloc("unusual", DType::I32, {pv_tile_.columns()});
    b_.loop("e", pv_tile_.columns(), LoopKind::Vectorized, [&](const Expr& e) { b_.store(unusual, {e}, 0); });
    b_.loop("key", min(a_.key.extent - first, qk_tile_.columns()), LoopMark::Serial, [&](const Expr& j) {
      b_.loop("panel", value_panels_, LoopMark::Serial, [&](const Expr& own) {
        b_.loop("e", pv_tile_.columns(), LoopKind::Vectorized, [&](const Expr& e) {
          const Expr column = own * pv_tile_.columns() + e;
          const Expr exists = is_int(a_.value_dim.extent % pv_tile_.columns(), 0) ? true : column < a_.value_dim.extent;
          const Substitution at({a_.key.var, a_.value_dim.var}, {first + j, column});
          const Expr value = b_.let("value", if_else(exists, at(a_.v), number(DType::F32, 0)));
          const Expr is_ordinary = b_.let("is_ordinary", ops::is_ordinary_value(value));
          b_.store(values_, {own, first + j, e}, select(is_ordinary, value, 0.0));
          b_.store(unusual, {e}, select(is_ordinary, load(unusual, {e}), -1));
        });
      });
    });
    Expr any = run_at(unusual, {0}, lanes_);
    for (int v = 1; v < pv_tile_.vectors; ++v) any = any | run_at(unusual, {v * lanes_}, lanes_);
    b_.store(has_unusual_, {panel}, apply(Op::ReduceMax, {any < 0}));
  }

  /// The product QK.
  void multiply_keys() {
    b_.loop("row", max(count_ + 1, 8), LoopKind::Plain, [&](const Expr& row) {
      const Expr query = b_.let("query", first_ + min(row, count_ - 1));
      b_.loop("d", a_.head_dim.extent, LoopKind::Vectorized, [&](const Expr& d) {
        b_.store(queries_, {row, d}, Substitution({a_.query.var, a_.head_dim.var}, {query, d})(a_.q));
      });
    });
    if (integers_) return integers_->multiply_keys(queries_, scores_, count_);
    b_.loop("panel", key_panels_, LoopKind::Plain, [&](const Expr& panel) {
      for_each_tile(b_, count_, qk_tile_.rows, [&](const Expr&, const Expr& first, int height) {
        const RegisterTile sums(b_, kFma, {height, qk_tile_.vectors, lanes_});
        const Buffer rows = b_.view("rows", DType::F32, {height, a_.head_dim.extent}, address(queries_, {first, 0}));
        b_.loop("d", a_.head_dim.extent, LoopMark::Reduction, [&](const Expr& d) {
          sums.add([&](int i) { return load(rows, {i, d}); }, address(keys_, {panel, d, 0}));
        });
        sums.store([&](int i, int j) { return run_at(scores_, {first + i, panel * qk_tile_.columns() + j}, lanes_); });
      });
    });
  }

  /// A NaN may get past the maximum, but not past its own weight and the sum.
  void softmax(const Expr& row) {
    const int wide = 2 * lanes_;
    const Expr lowest = identity_of(Op::Max, DType::F32);
    const Expr highest = b_.cell("highest", broadcast(lowest, wide));
    const auto take = [&](const Expr& first, bool is_whole) {
      const Expr logits = lanes_of(b_, wide, [&](const Expr& lane) {
        const Substitution at({a_.query.var, a_.key.var, a_.score},
                              {first_ + row, first + lane, load(scores_, {row, first + lane})});
        return if_else(is_whole | (first + lane < a_.key.extent), at(a_.logit), lowest);
      });
      if (!is_whole || !a_.logit.is(a_.score)) b_.set(run_at(scores_, {row, first}, wide), logits);
      b_.set(highest, select(highest < logits, logits, highest));
    };
    const Expr whole = a_.key.extent / wide;
    b_.loop("step", whole, LoopMark::Serial, [&](const Expr& step) { take(step * wide, true); });
    b_.when(ne(a_.key.extent % wide, 0), [&] { take(whole * wide, false); });

    const Expr peak = b_.let("peak", apply(Op::ReduceMax, {highest}));
    const Expr total = b_.cell("total", broadcast(number(DType::F32, 0), wide));
    b_.loop("step", ceil_div(a_.key.extent, wide), LoopMark::Reduction, [&](const Expr& step) {
      const Expr place = run_at(scores_, {row, step * wide}, wide);
      const Expr weights = b_.let("weights", softmax_weight(b_.let("gap", place - peak)));
      b_.set(place, weights);
      b_.set(total, total + weights);
    });
    b_.store(inverses_, {row}, 1.0 / apply(Op::ReduceAdd, {total}));
  }

  /// The product PV, and the division that the softmax left out.
  void multiply_values() {
    const int64_t columns = pv_tile_.columns();
    b_.loop("panel", value_panels_, LoopKind::Plain, [&](const Expr& panel) {
      const Buffer tile = b_.alloc("tile", DType::F32, {kMostRows, columns});
      for_each_tile(b_, count_, pv_tile_.rows, [&](const Expr&, const Expr& first, int height) {
        if (integers_) return integers_->multiply_values(tile, panel, first, height);
        const RegisterTile sums(b_, kFma, {height, pv_tile_.vectors, lanes_});
        const Buffer rows = b_.view("rows", DType::F32, {height, scores_->shape[1]}, address(scores_, {first, 0}));
        b_.loop("key", a_.key.extent, LoopMark::Reduction, [&](const Expr& j) {
          sums.add([&](int i) { return load(rows, {i, j}); }, address(values_, {panel, j, 0}));
        });
        sums.store([&](int i, int j) { return run_at(tile, {first + i, j}, lanes_); });
      });
      const Expr width = piece_of(a_.value_dim.extent, panel * columns, columns);
      b_.loop("row", count_, LoopKind::Plain, [&](const Expr& row) {
        b_.loop("e", width, LoopKind::Vectorized, [&](const Expr& e) {
          const Substitution at({a_.query.var, a_.value_dim.var}, {first_ + row, panel * columns + e});
          b_.set(at(a_.result), a_.normalized(load(tile, {row, e}), load(inverses_, {row})));
        });
      });
    });
  }

  void add_unusual_values() {
    b_.loop("row", count_, LoopKind::Plain, [&](const Expr& row) {
      b_.add(let(a_.query.var, first_ + row));
      b_.loop({a_.key.var, a_.key.extent, LoopMark::Reduction}, [&] {
        b_.when(load(has_unusual_, {a_.key.var / qk_tile_.columns()}) & ~a_.is_masked, [&] {
          const Expr weight = b_.let("weight", a_.normalized(load(scores_, {row, a_.key.var}), load(inverses_, {row})));
          b_.loop({a_.value_dim.var, a_.value_dim.extent, LoopMark::Independent, LoopKind::Vectorized}, [&] {
            const Expr sum = load(a_.result->buffer, a_.result->args);
            const Expr value = b_.let("value", a_.v);
            b_.set(sum, sum + weight * select(ops::is_ordinary_value(value), 0.0, value));
          });
        });
      });
    });
  }

  Builder& b_;
  ops::MaskedAttention a_;
  const Target& target_;
  int lanes_;
  int64_t block_rows_;  ///< With 0 it follows from the number of keys.
  TileShape qk_tile_;
  TileShape pv_tile_;
  Expr key_panels_;
  Expr value_panels_;
  std::optional<IntegerProducts> integers_;
  Buffer keys_;
  Buffer values_;
  Buffer has_unusual_;  ///< For each panel of keys, whether some value is not ordinary.
  // Of the block of queries.
  Buffer queries_;
  Buffer scores_;
  Buffer inverses_;
  Expr first_;
  Expr count_;
};

}  // namespace

void generate_attention(Builder& b, const routines::Attention& routine, const Stmt& query_by_query, Precision precision,
                        const Target& target, Choices& choices) {
  const MatrixInstruction* int16 = IntegerProducts::instruction_for(routine, precision, target);
  b.when(
      routine.query.extent <= 2, [&] { b.add(query_by_query); },
      [&] { AttentionWriter(b, routine, int16 ? *int16 : kFma, target, choices).run(); });
}

}  // namespace treadle
