//   parallel for each head:
//     pack the keys and values that its queries attend to into panels
//     parallel for each block of queries:
//       for each chunk of the keys that the block attends to, whose scores stay in cache:
//         scores = queries * keys; weights = exp(scores - the highest so far); sums = rescaled sums + weights * values
//       divide the sums by those of the weights
//       add the terms of any values that are not ordinary, which were packed as zeros

#include "ops/attention.h"

#include <algorithm>
#include <limits>

#include "arith/estimate.h"
#include "arith/facts.h"
#include "ir/visit.h"
#include "kernels/cpu/attention/few_queries.h"
#include "kernels/cpu/attention/integer_products.h"
#include "kernels/cpu/attention/softmax_weight.h"
#include "kernels/cpu/gemm/tile.h"
#include "kernels/cpu/generators.h"
#include "kernels/cpu/vectors.h"
#include "support/bytes.h"

namespace treadle {
namespace {

constexpr int64_t kMostRows = 56;  ///< Of a block of queries, and of what a last tile reaches past it.
/// The scores of a block then fit in L2. Measured on a Zen 3: chunks half as long are up to 4% slower.
constexpr int64_t kLongestChunk = 2048;

class AttentionWriter {
 public:
  AttentionWriter(Builder& b, const routines::Attention& routine, const MatrixInstruction& instruction,
                  const Target& target, Choices& choices)
      : b_(b),
        a_(routine),
        choice_of_logits_(routine.logit->op == Op::If && routine.logit[0]->size < 8 ? routine.logit[0] : Expr()),
        target_(target),
        lanes_(target.lanes()),
        block_rows_(choices.pick("query_block", {8, 12, 24, 36, 48}, 36)),
        qk_tile_(tile_for(instruction, as_int(a_.key.extent), target)),
        pv_tile_(tile_for(instruction, as_int(a_.value_dim.extent), target)),
        value_panels_(ceil_div(a_.value_dim.extent, pv_tile_.columns())) {
    if (instruction.is_dot()) integers_.emplace(b, instruction, a_, qk_tile_, pv_tile_);
  }

  void run() {
    const Expr heads = count_of(a_.heads);
    const Expr work = a_.query.extent * a_.key.extent * a_.head_dim.extent;
    // All threads work on one head after another only if a head is long enough for them to meet so often.
    const Expr threads = thread_count(b_);
    const Expr shares_heads =
        b_.let("shares_heads", is_uneven(b_, heads) & (eq(heads, 1) | (work >= threads * threads * (1 << 16))));
    b_.parallel("head", heads, outer_grain(heads, work, shares_heads), [&](const Expr& head) {
      enter(b_, a_.heads, head);
      if (a_.end_key || a_.query_count) narrow_to_head();
      const Expr is_unusual = pack_head();
      const Expr& queries = a_.query.extent;
      const Expr blocks =
          b_.let("blocks", select(shares_heads, count_blocks(split_code(Split::Nested), queries, block_rows_),
                                  ceil_div(queries, block_rows_)));
      b_.parallel("block", blocks, grain_for(queries * a_.key.extent * a_.head_dim.extent / max(blocks, 1)),
                  [&](const Expr& block) {
                    first_ = b_.let("first", block * queries / blocks);
                    count_ = b_.let("count", (block + 1) * queries / blocks - first_);
                    attend_block(is_unusual);
                  });
    });
  }

 private:
  /// The least range of keys that holds the ranges of `count` queries.
  KeyRange keys_of(const Expr& first, const Expr& count) {
    if (!first_key_) return {0, a_.key.extent};
    const Expr low = b_.cell("low", a_.key.extent);
    const Expr high = b_.cell("high", 0);
    const bool varies = uses(first_key_, a_.query.var) || uses(end_key_, a_.query.var);
    b_.loop("query", varies ? count : min(count, 1), LoopMark::Serial, [&](const Expr& i) {
      const Substitution at(a_.query.var, first + i);
      b_.set(low, min(low, at(first_key_)));
      b_.set(high, max(high, at(end_key_)));
    });
    const Expr start = max(b_.index("first_key", low), 0);
    return {start, b_.let("keys", max(b_.index("end_key", high) - start, 0))};
  }

  /// From here on, the loops over queries and keys cover only those of this head.
  void narrow_to_head() {
    // Such as where a sequence starts. LLVM could not tell that it stays the same.
    const Expr choice = a_.query_count ? choice_of_logits_ : Expr();
    for (const Expr& bound : {a_.query_count, a_.first_key, a_.end_key, choice}) {
      for (const Expr& read : bound ? loads_in(bound) : Exprs()) {
        if (read->dtype != DType::I64 || uses_any(read, {a_.query.var, a_.key.var})) continue;
        const Expr name = b_.index("start", read);
        for (Expr* e : {&a_.q, &a_.k, &a_.v, &a_.logit, &a_.is_masked, &a_.result})
          *e = rewrite(*e, [&](const Expr& part) { return same(part, read) ? name : part; });
      }
    }
    if (a_.query_count) a_.query.extent = b_.let("queries", max(b_.index("queries", a_.query_count), 0));
    if (!a_.end_key) return;
    first_key_ = a_.first_key;
    end_key_ = a_.end_key;
    const KeyRange all = keys_of(0, a_.query.extent);
    a_ = a_.over_keys(all.first, all.count);
    const bool varies = uses(first_key_, a_.query.var) || uses(end_key_, a_.query.var);
    first_key_ = varies ? first_key_ - all.first : Expr();
    end_key_ = end_key_ - all.first;
  }

  /// Returns whether some value is not ordinary.
  Expr pack_head() {
    const Expr panels = ceil_div(a_.key.extent, qk_tile_.columns());
    keys_ = b_.alloc("keys", DType::F32, {panels, a_.head_dim.extent, qk_tile_.columns()});
    values_ = b_.alloc("values", DType::F32, {value_panels_, a_.key.extent, pv_tile_.columns()});
    has_unusual_ = b_.alloc("has_unusual", DType::Bool, {panels});
    if (integers_) integers_->open_head(keys_, values_);
    b_.parallel("panel", panels, 16, [&](const Expr& panel) {
      pack_keys(panel);
      pack_values(panel);
      if (integers_) integers_->round_panel(panel);
    });
    if (integers_) integers_->finish_head();
    const Expr has_any = b_.cell("has_any", false);
    b_.loop("panel", panels, LoopMark::Serial,
            [&](const Expr& panel) { b_.set(has_any, has_any | load(has_unusual_, {panel})); });
    return b_.let("is_unusual", has_any);
  }

  void attend_block(const Expr& is_unusual) {
    const int64_t width = qk_tile_.columns();
    const KeyRange wanted = keys_of(first_, count_);
    const Expr start = b_.let("start", wanted.first / width * width);
    const Expr length = b_.let("length", max(wanted.first + wanted.count - start, 0));
    // Unusual values need the weights of all the keys at once.
    const Expr chunks =
        b_.index("chunks", Facts().simplify(select(is_unusual, 1, max(ceil_div(length, kLongestChunk), 1))));
    const Expr longest = b_.let("longest", ceil_div(length, max(chunks, 1) * width) * width);

    const int64_t rows = block_rows_ + 8;
    queries_ = b_.alloc("queries", DType::F32, {rows, a_.head_dim.extent});
    // The rows of scores lie an odd number of lines apart, so they share no cache sets.
    scores_ = b_.alloc("scores", DType::F32, {rows, ceil_div(longest, 32) * 32 + 16});
    sums_ = b_.alloc("sums", DType::F32, {kMostRows, a_.value_dim.extent});
    for (Buffer* of_rows : {&peaks_, &totals_, &rescales_}) *of_rows = b_.alloc("of_rows", DType::F32, {kMostRows});
    pack_queries();
    if (integers_) integers_->open_block(queries_, count_, longest);
    b_.loop("chunk", chunks, LoopMark::Serial, [&](const Expr& chunk) {
      chunk_ = {b_.let("first_key", start + chunk * longest), b_.let("keys", min(length - chunk * longest, longest))};
      is_first_chunk_ = eq(chunk, 0);
      multiply_keys();
      b_.loop("row", count_, LoopKind::Plain, [&](const Expr& row) { softmax(row); });
      if (integers_)
        b_.loop("row", count_, LoopKind::Plain,
                [&](const Expr& row) { integers_->round_weights(scores_, row, chunk_); });
      multiply_values(eq(chunk, chunks - 1));
      b_.when(is_unusual, [&] { add_unusual_values(); });
    });
  }

  /// Keys past the end repeat the last.
  void pack_keys(const Expr& panel) {
    const Expr first = panel * qk_tile_.columns();
    const auto key = [&](const Expr& j) {
      return Substitution(a_.key.var, b_.let("key", min(first + j, a_.key.extent - 1)))(a_.k);
    };
    b_.when((a_.head_dim.extent >= lanes_) & lies_along(a_.k, a_.key, a_.head_dim),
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

  void pack_queries() {
    b_.loop("row", max(count_ + 1, 8), LoopKind::Plain, [&](const Expr& row) {
      const Expr query = b_.let("query", first_ + min(row, count_ - 1));
      b_.loop("d", a_.head_dim.extent, LoopKind::Vectorized, [&](const Expr& d) {
        b_.store(queries_, {row, d}, Substitution({a_.query.var, a_.head_dim.var}, {query, d})(a_.q));
      });
    });
  }

  /// The product QK.
  void multiply_keys() {
    if (integers_) return integers_->multiply_keys(queries_, scores_, count_, chunk_);
    const Expr first_panel = b_.let("first_panel", chunk_.first / qk_tile_.columns());
    b_.loop("panel", ceil_div(chunk_.count, qk_tile_.columns()), LoopKind::Plain, [&](const Expr& panel) {
      for_each_tile(b_, count_, qk_tile_.rows, [&](const Expr&, const Expr& first, int height) {
        const RegisterTile sums(b_, kFma, {height, qk_tile_.vectors, lanes_});
        const Buffer rows = b_.view("rows", DType::F32, {height, a_.head_dim.extent}, address(queries_, {first, 0}));
        b_.loop("d", a_.head_dim.extent, LoopMark::Reduction, [&](const Expr& d) {
          sums.add([&](int i) { return load(rows, {i, d}); }, address(keys_, {first_panel + panel, d, 0}));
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
                              {first_ + row, chunk_.first + first + lane, load(scores_, {row, first + lane})});
        return if_else(is_whole | (first + lane < chunk_.count), at(a_.logit), lowest);
      });
      if (!is_whole || !a_.logit.is(a_.score)) b_.set(run_at(scores_, {row, first}, wide), logits);
      b_.set(highest, select(highest < logits, logits, highest));
    };
    const Expr whole = chunk_.count / wide;
    b_.loop("step", whole, LoopMark::Serial, [&](const Expr& step) { take(step * wide, true); });
    b_.when(ne(chunk_.count % wide, 0), [&] { take(whole * wide, false); });

    const Expr own_peak = b_.let("own_peak", apply(Op::ReduceMax, {highest}));
    const Expr earlier = b_.let("earlier", if_else(is_first_chunk_, lowest, load(peaks_, {row})));
    const Expr peak = b_.let("peak", select(own_peak < earlier, earlier, own_peak));
    b_.store(peaks_, {row}, peak);
    // So far every key may have been hidden.
    const Expr base = b_.let("base", select(eq(peak, lowest), 0.0, peak));
    const Expr total = b_.cell("total", broadcast(number(DType::F32, 0), wide));
    b_.loop("step", ceil_div(chunk_.count, wide), LoopMark::Reduction, [&](const Expr& step) {
      const Expr place = run_at(scores_, {row, step * wide}, wide);
      const Expr weights = b_.let("weights", softmax_weight(b_.let("gap", place - base)));
      b_.set(place, weights);
      b_.set(total, total + weights);
    });
    const Expr own_total = b_.let("own_total", apply(Op::ReduceAdd, {total}));
    b_.when(
        is_first_chunk_, [&] { b_.store(totals_, {row}, own_total); },
        [&] {
          b_.store(rescales_, {row}, softmax_weight(b_.let("gap", earlier - base)));
          b_.store(totals_, {row}, fma(load(totals_, {row}), load(rescales_, {row}), own_total));
        });
  }

  /// Of the sum of a row's weights. It is NaN if all its keys are hidden.
  Expr inverse_of(const Expr& row) {
    const Expr total = load(totals_, {row});
    return b_.let("inverse", select(eq(total, 0.0), std::numeric_limits<double>::quiet_NaN(), 1.0 / total));
  }

  /// The product PV, and after the last chunk, the division that the softmax left out.
  void multiply_values(const Expr& is_last_chunk) {
    const int64_t columns = pv_tile_.columns();
    b_.loop("panel", value_panels_, LoopKind::Plain, [&](const Expr& panel) {
      const Buffer tile = b_.alloc("tile", DType::F32, {kMostRows, columns});
      for_each_tile(b_, count_, pv_tile_.rows, [&](const Expr&, const Expr& first, int height) {
        if (integers_) return integers_->multiply_values(tile, panel, first, height, chunk_);
        const RegisterTile sums(b_, kFma, {height, pv_tile_.vectors, lanes_});
        const Buffer rows = b_.view("rows", DType::F32, {height, scores_->shape[1]}, address(scores_, {first, 0}));
        b_.loop("key", chunk_.count, LoopMark::Reduction, [&](const Expr& j) {
          sums.add([&](int i) { return load(rows, {i, j}); }, address(values_, {panel, chunk_.first + j, 0}));
        });
        sums.store([&](int i, int j) { return run_at(tile, {first + i, j}, lanes_); });
      });
      const Expr width = piece_of(a_.value_dim.extent, panel * columns, columns);
      const auto for_each_row = [&](const auto& finish) {
        b_.loop("row", count_, LoopKind::Plain, [&](const Expr& row) {
          const Expr inverse = inverse_of(row);
          b_.loop("e", width, LoopKind::Vectorized, [&](const Expr& e) {
            const Expr own = load(tile, {row, e});
            const Expr earlier = load(sums_, {row, panel * columns + e});
            finish(earlier, if_else(is_first_chunk_, own, fma(earlier, load(rescales_, {row}), own)), inverse);
          });
        });
      };
      const auto keep = [&](const Expr& place, const Expr& sum, const Expr&) { b_.set(place, sum); };
      const auto divide = [&](const Expr& place, const Expr& sum, const Expr& inverse) {
        const Substitution at({a_.query.var, a_.value_dim.var}, {first_ + place[0], place[1]});
        b_.set(at(a_.result), a_.normalized(sum, inverse));
      };
      b_.when(is_last_chunk, [&] { for_each_row(divide); }, [&] { for_each_row(keep); });
    });
  }

  void add_unusual_values() {
    b_.loop("row", count_, LoopKind::Plain, [&](const Expr& row) {
      b_.add(let(a_.query.var, first_ + row));
      const Expr inverse = inverse_of(row);
      b_.loop("key", chunk_.count, LoopMark::Reduction, [&](const Expr& j) {
        const Expr key = chunk_.first + j;
        const Substitution at(a_.key.var, key);
        b_.when(load(has_unusual_, {key / qk_tile_.columns()}) & ~at(a_.is_masked), [&] {
          const Expr weight = b_.let("weight", a_.normalized(load(scores_, {row, j}), inverse));
          b_.loop({a_.value_dim.var, a_.value_dim.extent, LoopMark::Independent, LoopKind::Vectorized}, [&] {
            const Expr sum = load(a_.result->buffer, a_.result->args);
            const Expr value = b_.let("value", at(a_.v));
            b_.set(sum, sum + weight * select(ops::is_ordinary_value(value), 0.0, value));
          });
        });
      });
    });
  }

  Builder& b_;
  ops::MaskedAttention a_;
  Expr choice_of_logits_;  ///< For packed tokens, a test of where the sequence starts.
  const Target& target_;
  int lanes_;
  int64_t block_rows_;
  TileShape qk_tile_;
  TileShape pv_tile_;
  Expr value_panels_;
  std::optional<IntegerProducts> integers_;
  // Of the head.
  Expr first_key_;  ///< For each query, or null if all of them attend to all the keys.
  Expr end_key_;
  Buffer keys_;
  Buffer values_;
  Buffer has_unusual_;  ///< For each panel of keys, whether some value is not ordinary.
  // Of the block of queries.
  Buffer queries_;
  Buffer scores_;
  Buffer sums_;
  Buffer peaks_;     ///< For each row, the highest logit so far.
  Buffer totals_;    ///< The sum of its weights.
  Buffer rescales_;  ///< How much the earlier weights shrank with this chunk.
  Expr first_;
  Expr count_;
  KeyRange chunk_;  ///< It starts a panel.
  Expr is_first_chunk_;
};

}  // namespace

void generate_attention(Builder& b, const routines::Attention& routine, const Stmt& query_by_query, Precision precision,
                        const Target& target, Choices& choices) {
  const MatrixInstruction* int16 = IntegerProducts::instruction_for(routine, precision, target);
  const Expr& queries = routine.query.extent;
  const auto by_tiles = [&] { AttentionWriter(b, routine, int16 ? *int16 : kFma, target, choices).run(); };
  if (!suits_few_queries(routine, target)) return b.when(queries <= 2, [&] { b.add(query_by_query); }, by_tiles);
  // Packing a key costs as much as 4 queries do, and a tile has at least 8 rows.
  b.when((queries <= 2) | ((queries <= 12) & (routine.key.extent >= queries * 8)),
         [&] { generate_few_queries(b, routine, query_by_query, target); }, by_tiles);
}

}  // namespace treadle
