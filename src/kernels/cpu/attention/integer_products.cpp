#include "kernels/cpu/attention/integer_products.h"

#include <cmath>

#include "arith/estimate.h"
#include "ir/dot.h"
#include "kernels/cpu/vectors.h"
#include "support/limits.h"

namespace treadle {
namespace {

constexpr int64_t kKeysInGroup = 256;
/// A group's weights may then have a norm of 32767, and both sides lose about as much.
constexpr CodeFormat kValueFormat{DType::I16, kKeysInGroup, 4090};
/// Below this scale, on both sides, no score overflows.
constexpr double kLargeScale = 0x1p40;

Expr is_large(const Expr& scale_bits) {
  return magnitude_bits(scale_bits) >= bitcast(DType::I32, number(DType::F32, kLargeScale));
}

}  // namespace

const MatrixInstruction* IntegerProducts::instruction_for(const routines::Attention& a, Precision precision,
                                                          const Target& target) {
  const int64_t head_dim = as_int(a.head_dim.extent).value_or(0);
  // Measured: with less work for each key and each query, rounding them takes longer than the products save.
  const auto is_enough = [&](const Loop& loop) { return as_int(loop.extent).value_or(kMaxSize) >= 4096 / head_dim; };
  const bool gains =
      head_dim >= 48 && head_dim % 16 == 0 && as_int(a.value_dim.extent) && is_enough(a.query) && is_enough(a.key);
  return is_integer(precision) && gains ? int16_instruction(target) : nullptr;
}

IntegerProducts::IntegerProducts(Builder& b, const MatrixInstruction& instruction, const routines::Attention& a,
                                 const TileShape& qk_tile, const TileShape& pv_tile)
    : b_(b), instruction_(instruction), qk_tile_(qk_tile), pv_tile_(pv_tile), head_dim_(a.head_dim.extent->value.i) {}

void IntegerProducts::open_head(const Buffer& keys, const Buffer& values) {
  key_count_ = values->shape[1];
  keys_ = keys;
  values_ = values;
  key_words_ = b_.alloc("key_words", DType::I32, {keys->shape[0], (head_dim_ / 2) + 1, qk_tile_.columns()});
  value_words_ = b_.alloc("value_words", DType::I32, {values->shape[0], ceil_div(key_count_, 2), pv_tile_.columns()});
  value_scales_ = b_.alloc("value_scales", DType::F32, {key_count_ + 16});
}

void IntegerProducts::round_panel(const Expr& panel) {
  const Buffer words =
      b_.view("words", DType::I32, {(head_dim_ / 2) + 1, qk_tile_.columns()}, address(key_words_, {panel, 0, 0}));
  round_columns(b_, format_for(instruction_, head_dim_), words,
                [&](const Expr& d, const Expr& j) { return load(keys_, {panel, d, j}); });
  const Expr first = b_.let("first_key", panel * qk_tile_.columns());
  round_values(first, b_.let("keys", min(key_count_ - first, qk_tile_.columns())));
}

void IntegerProducts::round_values(const Expr& first_key, const Expr& count) {
  const int lanes = pv_tile_.lanes;
  const auto for_each_vector = [&](const std::function<void(const Expr& panel, int j)>& body) {
    b_.loop("panel", values_->shape[0], LoopMark::Serial, [&](const Expr& panel) {
      for (int j = 0; j < pv_tile_.columns(); j += lanes) body(panel, j);
    });
  };
  const Buffer inverses = b_.alloc("inverses", DType::F32, {qk_tile_.columns()});
  b_.loop("key", count, LoopMark::Serial, [&](const Expr& i) {
    const Expr most = b_.cell("most", broadcast(number(DType::I32, 0), lanes));
    for_each_vector([&](const Expr& panel, int j) {
      b_.set(most, max(most, magnitude_bits(run_at(values_, {panel, first_key + i, j}, lanes))));
    });
    const Expr largest = bitcast(DType::F32, apply(Op::ReduceMax, {most}));
    const Expr scale = b_.let("scale", scale_for(kValueFormat, largest));
    b_.store(value_scales_, {first_key + i}, select(eq(largest, 0.0), 0.0, scale));
    b_.store(inverses, {i}, 1.0 / scale);
  });
  b_.loop("pair", ceil_div(count, 2), LoopMark::Serial, [&](const Expr& pair) {
    // A key past the end repeats the last, and gets no weight.
    const Exprs keys = {pair * 2, b_.let("odd", min(pair * 2 + 1, count - 1))};
    for_each_vector([&](const Expr& panel, int j) {
      Exprs codes;
      for (const Expr& i : keys)
        codes.push_back(nearest_integer(run_at(values_, {panel, first_key + i, j}, lanes) * load(inverses, {i})));
      b_.set(run_at(value_words_, {panel, first_key / 2 + pair, j}, lanes), (codes[0] & 0xffff) | (codes[1] << 16));
    });
  });
}

void IntegerProducts::finish_head() {
  b_.set(run_at(value_scales_, {key_count_}, 16), broadcast(number(DType::F32, 0), 16));
  const Expr most = b_.cell("most", broadcast(number(DType::I32, 0), qk_tile_.lanes));
  b_.loop("panel", key_words_->shape[0], LoopMark::Serial, [&](const Expr& panel) {
    for (int j = 0; j < qk_tile_.columns(); j += qk_tile_.lanes)
      b_.set(most, max(most, magnitude_bits(run_at(key_words_, {panel, head_dim_ / 2, j}, qk_tile_.lanes))));
  });
  has_large_keys_ = b_.let("has_large_keys", is_large(apply(Op::ReduceMax, {most})));
}

void IntegerProducts::open_block(const Buffer& queries, const Expr& count, const Expr& longest_chunk) {
  const Expr& rows = queries->shape[0];
  weight_words_ = b_.alloc("weight_words", DType::I32, {rows, ceil_div(longest_chunk, 64) * 32 + 16});
  weight_scales_ = b_.alloc("weight_scales", DType::F32, {rows, ceil_div(longest_chunk, kKeysInGroup)});

  const int64_t steps = head_dim_ / 2;
  query_words_ = b_.alloc("query_words", DType::I32, {rows, steps + 8});
  has_large_ = b_.cell("has_large", has_large_keys_);
  const CodeFormat format = format_for(instruction_, head_dim_);
  constexpr int64_t kTogether = 8;
  const Expr filled = b_.let("filled", max(count + 1, kTogether));
  b_.loop("run", ceil_div(filled, kTogether), LoopMark::Serial, [&](const Expr& run) {
    const Expr first = b_.let("first", min(run * kTogether, filled - kTogether));
    const auto keep_scale = [&](const Expr& i, const Expr& scale) {
      b_.store(query_words_, {first + i, steps}, bitcast(DType::I32, scale));
      b_.set(has_large_, has_large_ | is_large(scale));
    };
    const RowGroups groups{kTogether, head_dim_,
                           [&](const Expr& i, const Expr& d) { return load(queries, {first + i, d}); },
                           [&](const Expr& i) { return address(query_words_, {first + i, 0}); }, keep_scale};
    round_rows(b_, format, groups, qk_tile_.lanes);
  });
}

void IntegerProducts::multiply_keys(const Buffer& queries, const Buffer& scores, const Expr& count,
                                    const KeyRange& chunk) {
  const int64_t steps = head_dim_ / 2;
  b_.loop("panel", ceil_div(chunk.count, qk_tile_.columns()), LoopKind::Plain, [&](const Expr& step) {
    const Expr panel = b_.let("panel", chunk.first / qk_tile_.columns() + step);
    for_each_tile(b_, count, qk_tile_.rows, [&](const Expr&, const Expr& first, int height) {
      const RegisterTile sums(b_, instruction_, {height, qk_tile_.vectors, qk_tile_.lanes});
      const Buffer own =
          b_.view("rows", DType::I32, {height, query_words_->shape[1]}, address(query_words_, {first, 0}));
      b_.loop("d", steps, LoopMark::Reduction, [&](const Expr& d) {
        sums.add([&](int i) { return load(own, {i, d}); }, address(key_words_, {panel, d, 0}));
      });
      sums.store_scaled(
          [&](int i, int j) { return run_at(scores, {first + i, step * qk_tile_.columns() + j}, qk_tile_.lanes); },
          [&](int i) { return bitcast(DType::F32, load(own, {i, steps})); }, address(key_words_, {panel, steps, 0}));
    });
  });
  b_.when(has_large_, [&] { redo_non_finite(queries, scores, count, chunk); });
}

void IntegerProducts::redo_non_finite(const Buffer& queries, const Buffer& scores, const Expr& count,
                                      const KeyRange& chunk) {
  b_.loop("row", count, LoopKind::Plain, [&](const Expr& row) {
    b_.loop("key", chunk.count, LoopKind::Plain, [&](const Expr& j) {
      const Expr key = chunk.first + j;
      const Expr score = load(scores, {row, j});
      b_.when(has_non_finite(score), [&] {
        b_.set(score, number(DType::F32, 0));
        b_.loop("d", head_dim_, LoopMark::Serial, [&](const Expr& d) {
          const Expr k = load(keys_, {key / qk_tile_.columns(), d, key % qk_tile_.columns()});
          b_.set(score, fma(load(queries, {row, d}), k, score));
        });
      });
    });
  });
}

void IntegerProducts::round_weights(const Buffer& scores, const Expr& row, const KeyRange& chunk) {
  const double value_norm = (kValueFormat.largest + 1) * std::sqrt(kKeysInGroup);
  b_.loop("group", ceil_div(chunk.count, kKeysInGroup), LoopMark::Serial, [&](const Expr& group) {
    const Expr first = group * kKeysInGroup;
    const RowGroups one{
        .length = b_.let("length", min(ceil_div(chunk.count, 16) * 16 - first, kKeysInGroup)),
        .value =
            [&](const Expr&, const Expr& k) {
              return load(scores, {row, first + k}) * load(value_scales_, {chunk.first + first + k});
            },
        .codes = [&](const Expr&) { return address(weight_words_, {row, first / 2}); },
        .keep_scale = [&](const Expr&, const Expr& scale) { b_.store(weight_scales_, {row, group}, scale); }};
    round_rows(b_, row_format(instruction_, kKeysInGroup, kValueFormat.largest, value_norm), one, pv_tile_.lanes);
  });
}

void IntegerProducts::multiply_values(const Buffer& results, const Expr& panel, const Expr& first, int height,
                                      const KeyRange& chunk) {
  const TileShape shape{height, pv_tile_.vectors, pv_tile_.lanes};
  const auto width = static_cast<int>(shape.columns());
  for (int i = 0; i < height; ++i)
    b_.set(run_at(results, {first + i, 0}, width), broadcast(number(DType::F32, 0), width));
  b_.loop("group", ceil_div(chunk.count, kKeysInGroup), LoopMark::Serial, [&](const Expr& group) {
    const Expr start = group * (kKeysInGroup / 2);
    const RegisterTile sums(b_, instruction_, shape);
    const Buffer rows =
        b_.view("rows", DType::I32, {height, weight_words_->shape[1]}, address(weight_words_, {first, start}));
    b_.loop("pair", min(ceil_div(chunk.count, 2) - start, kKeysInGroup / 2), LoopMark::Reduction,
            [&](const Expr& pair) {
              sums.add([&](int i) { return load(rows, {i, pair}); },
                       address(value_words_, {panel, chunk.first / 2 + start + pair, 0}));
            });
    for (int i = 0; i < height; ++i) {
      const Expr scale = b_.let("scale", load(weight_scales_, {first + i, group}));
      for (int j = 0; j < width; j += shape.lanes) {
        const Expr total = run_at(results, {first + i, j}, shape.lanes);
        b_.set(total, fma(sums.as_floats(i, j), scale, total));
      }
    }
  });
}

}  // namespace treadle
