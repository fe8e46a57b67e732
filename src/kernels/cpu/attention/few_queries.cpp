//   parallel for each chunk of keys, and each head of keys:
//     for each query, and each tile of the query heads that share that head:
//       scores = the tile's rows * the keys; weights = exp(scores - their highest); sums = weights * the values
//   parallel for each query and head:
//     merge its chunks, each scaled by its highest score
//
// So the keys and values come from memory once. Chunks have one length, whatever the batch and the threads, so neither
// of those changes a result.

#include "kernels/cpu/attention/few_queries.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "arith/estimate.h"
#include "arith/long_sums.h"
#include "kernels/cpu/attention/softmax_weight.h"
#include "kernels/cpu/vectors.h"
#include "kernels/match/strides.h"
#include "ops/attention.h"
#include "support/bytes.h"

namespace treadle {
namespace {

constexpr int64_t kChunk = 128;
/// Measured on a Zen 3: without prefetching, the keys of one head come from memory at half the speed.
constexpr int64_t kKeysAhead = 24;
constexpr int kLeastLanes = 4;

int lanes_for(const routines::Attention& a, const Target& target) {
  const auto sizes = as_ints({a.head_dim.extent, a.value_dim.extent}).value_or(std::vector<int64_t>{1, 1});
  return sizes[0] == 0 || sizes[1] == 0 ? 1 : static_cast<int>(std::gcd(std::gcd(sizes[0], sizes[1]), target.lanes()));
}

/// Splits off the last loop over heads the one over those that share their keys, and returns that.
Loop split_shared_heads(ops::MaskedAttention& a) {
  if (a.heads.empty()) a.heads.push_back({variable("head"), 1});
  const Loop last = a.heads.back();
  std::vector<int64_t> sizes;
  if (const auto all = as_int(last.extent)) sizes.push_back(*all);
  visit(a.k, [&](const Expr& e) {
    if (e->op == Op::Div && uses(e[0], last.var) && as_int(e[1])) sizes.push_back(e[1]->value.i);
  });
  for (const int64_t size : sizes) {
    if (size < 2 || !Facts().proves(eq(last.extent % size, 0))) continue;
    const Loop parts[] = {{variable("head"), Facts().simplify(last.extent / size)}, {variable("member"), size}};
    const Substitution split(last.var, parts[0].var * size + parts[1].var);
    const Facts facts = Facts().inside(parts);
    ops::MaskedAttention own = a;
    bool is_shared = true;
    for (Expr* e : {&own.k, &own.v, &own.first_key, &own.end_key}) {
      if (*e) is_shared &= !uses(*e = facts.simplify(split(*e)), parts[1].var);
    }
    if (!is_shared) continue;
    for (Expr* e : {&own.q, &own.logit, &own.result}) *e = split(*e);
    own.heads.back() = parts[0];
    a = std::move(own);
    return parts[1];
  }
  return {variable("member"), 1};
}

/// Lane `i` is the sum of the lanes of vector `i`. Shuffles within 16 bytes are the cheap ones, so they come first.
Expr sums_of(Builder& b, Exprs vectors) {
  const int lanes = static_cast<int>(vectors.size());
  for (int step = 0; vectors.size() > 1; ++step) {
    const auto pick = [&](int lane, int odd) {
      if (step >= 2) return (lane / 4 * 8) + (odd * 4) + (lane % 4);
      return (lane % 4 / 2 * lanes) + (lane / 4 * 4) + (lane % 2 * 2) + odd;
    };
    Exprs next;
    for (size_t i = 0; i < vectors.size(); i += 2) {
      const auto half = [&](int odd) {
        return shuffle(vectors[i], vectors[i + 1], lanes, [&](int lane) { return pick(lane, odd); });
      };
      next.push_back(b.let("sums", half(0) + half(1)));
    }
    vectors = std::move(next);
  }
  return vectors[0];
}

class Writer {
 public:
  Writer(Builder& b, const routines::Attention& routine, const Target& target)
      : b_(b),
        a_(routine),
        member_(split_shared_heads(a_)),
        members_(member_.extent->value.i),
        lanes_(lanes_for(routine, target)),
        most_sums_(target.vector_registers * 3 / 4),
        tiles_(ceil_divide(members_, most_sums_ / 3)),
        rows_(static_cast<int>(ceil_divide(members_, tiles_))),
        width_(a_.value_dim.extent->value.i) {}

  void run(const Stmt& query_by_query) {
    const Expr heads = b_.let("heads", count_of(a_.heads));
    const Expr& queries = a_.query.extent;
    chunks_ = b_.let("chunks", ceil_div(a_.key.extent, kChunk));
    // A row has its sums, its highest logit, and the sum of its weights.
    parts_ = b_.alloc("parts", DType::F32, {heads * queries, chunks_, tiles_ * rows_, width_ + 16});
    const Expr work = queries * min(a_.key.extent, kChunk) * (a_.head_dim.extent + width_) * members_;
    b_.parallel("task", heads * chunks_, grain_for(work), [&](const Expr& task) {
      // The heads of a token lie side by side in a cache.
      const Expr& inner = a_.heads.back().extent;
      const Expr chunk = b_.let("chunk", task / inner % chunks_);
      const Expr head = b_.let("head", task / inner / chunks_ * inner + task % inner);
      enter(b_, a_.heads, head);
      b_.loop({a_.query.var, queries}, [&] { attend_to_chunk(head * queries + a_.query.var, chunk); });
    });

    const Buffer is_unusual = b_.alloc("is_unusual", DType::Bool, {heads * queries * members_});
    b_.parallel("row", is_unusual->shape[0], grain_for(chunks_ * (width_ + 32)), [&](const Expr& row) {
      std::vector<Loop> loops = a_.heads;
      loops.insert(loops.end(), {a_.query, member_});
      enter(b_, loops, row);
      b_.store(is_unusual, {row}, merge_chunks(row / members_));
    });
    const Expr has_any = b_.cell("has_any", false);
    b_.loop("row", is_unusual->shape[0], LoopMark::Serial,
            [&](const Expr& row) { b_.set(has_any, has_any | load(is_unusual, {row})); });
    b_.when(has_any, [&] { b_.add(query_by_query); });
  }

 private:
  Expr zeros() const { return broadcast(number(DType::F32, 0), lanes_); }

  void attend_to_chunk(const Expr& query, const Expr& chunk) {
    const Expr low = a_.first_key ? b_.index("first_key", a_.first_key) : 0;
    const Expr high = a_.end_key ? b_.index("end_key", a_.end_key) : a_.key.extent;
    first_ = b_.let("first", max(chunk * kChunk, low));
    // With a plain bound, its loops are known to be short, so no poll for a timeout takes the sums' registers.
    count_ =
        b_.let("count", min(b_.index("keys", b_.cell("keys", min(chunk * kChunk + kChunk, high) - first_)), kChunk));
    b_.loop("tile", tiles_, LoopMark::Serial, [&](const Expr& tile) {
      const Buffer part =
          b_.view("part", DType::F32, {rows_, width_ + 16}, address(parts_, {query, chunk, tile * rows_, 0}));
      const auto member = [&](const Expr& row) { return b_.let("member", min(tile * rows_ + row, members_ - 1)); };
      const auto attend = [&] {
        queries_ = b_.alloc("queries", DType::F32, {rows_, a_.head_dim.extent});
        scores_ = b_.alloc("scores", DType::F32, {rows_, kChunk});
        b_.loop("row", rows_, LoopMark::Serial, [&](const Expr& row) {
          const Expr q = Substitution(member_.var, member(row))(a_.q);
          b_.loop("d", a_.head_dim.extent, LoopKind::Vectorized,
                  [&](const Expr& d) { b_.store(queries_, {row, d}, Substitution(a_.head_dim.var, d)(q)); });
        });
        multiply_keys();
        b_.loop("row", rows_, LoopMark::Serial, [&](const Expr& row) { softmax(part, row, member(row)); });
        multiply_values(part);
      };
      b_.when(count_ > 0, attend, [&] {
        for (int row = 0; row < rows_; ++row) b_.store(part, {row, width_ + 1}, number(DType::F32, 0));
      });
    });
  }

  /// Fetches `count` elements of a later key or value, from `first` on.
  void fetch(const Expr& operand, const Loop& along, const Expr& key, const Expr& first, int64_t count) {
    const Exprs reads = loads_in(operand);
    for (int64_t i = 0; reads.size() == 1 && i < count; i += kCacheLine / size_of(reads[0]->dtype)) {
      const Substitution at({a_.key.var, along.var}, {key + kKeysAhead, first + i});
      prefetch(b_, at(address(reads[0]->buffer, reads[0]->args)));
    }
  }

  void multiply_keys() {
    const auto keys = static_cast<int>(std::bit_floor<unsigned>(std::min(lanes_, (most_sums_ - 1) / rows_)));
    b_.loop("step", ceil_div(count_, lanes_), LoopMark::Serial, [&](const Expr& step) {
      const Buffer terms = b_.alloc("terms", DType::F32, {rows_, lanes_, lanes_});
      b_.loop("part", lanes_ / keys, LoopMark::Serial, [&](const Expr& part) {
        Exprs own;
        Exprs sums;
        for (int j = 0; j < keys; ++j) {
          // Keys past the end repeat the last.
          own.push_back(b_.let("key", first_ + min(step * lanes_ + part * keys + j, count_ - 1)));
          fetch(a_.k, a_.head_dim, own.back(), 0, a_.head_dim.extent->value.i);
          for (int row = 0; row < rows_; ++row) sums.push_back(b_.cell("sum", zeros()));
        }
        const int64_t depth = a_.head_dim.extent->value.i / lanes_;
        const Loop along{variable("d"), depth, LoopMark::Serial, depth <= 16 ? LoopKind::Unrolled : LoopKind::Plain};
        b_.loop(along, [&, d = along.var] {
          Exprs queries;
          for (int row = 0; row < rows_; ++row)
            queries.push_back(b_.let("query", run_at(queries_, {row, d * lanes_}, lanes_)));
          for (int j = 0; j < keys; ++j) {
            const Expr key = lanes_of(b_, lanes_, Substitution(a_.key.var, own[j])(a_.k), a_.head_dim.var, d * lanes_);
            for (int row = 0; row < rows_; ++row)
              b_.set(sums[(j * rows_) + row], fma(queries[row], key, sums[(j * rows_) + row]));
          }
        });
        for (int i = 0; i < keys * rows_; ++i)
          b_.set(run_at(terms, {i % rows_, part * keys + i / rows_, 0}, lanes_), sums[i]);
      });
      b_.loop("row", rows_, LoopMark::Serial, [&](const Expr& row) {
        Exprs vectors;
        for (int j = 0; j < lanes_; ++j) vectors.push_back(b_.let("terms", run_at(terms, {row, j, 0}, lanes_)));
        b_.set(run_at(scores_, {row, step * lanes_}, lanes_), sums_of(b_, vectors));
      });
    });
  }

  void softmax(const Buffer& part, const Expr& row, const Expr& member) {
    const Expr lowest = identity_of(Op::Max, DType::F32);
    const Expr highest = b_.cell("highest", broadcast(lowest, lanes_));
    const auto take = [&](const Expr& first, bool is_whole) {
      const Expr logits = lanes_of(b_, lanes_, [&](const Expr& lane) {
        const Substitution at({member_.var, a_.key.var, a_.score},
                              {member, first_ + first + lane, load(scores_, {row, first + lane})});
        return if_else(is_whole | (first + lane < count_), at(a_.logit), lowest);
      });
      b_.set(run_at(scores_, {row, first}, lanes_), logits);
      b_.set(highest, select(highest < logits, logits, highest));
    };
    b_.loop("step", count_ / lanes_, LoopMark::Serial, [&](const Expr& step) { take(step * lanes_, true); });
    b_.when(ne(count_ % lanes_, 0), [&] { take(count_ / lanes_ * lanes_, false); });

    const Expr peak = b_.let("peak", apply(Op::ReduceMax, {highest}));
    const Expr base = b_.let("base", select(eq(peak, lowest), 0.0, peak));
    const Expr total = b_.cell("total", zeros());
    b_.loop("step", ceil_div(count_, lanes_), LoopMark::Serial, [&](const Expr& step) {
      const Expr place = run_at(scores_, {row, step * lanes_}, lanes_);
      const Expr weights = b_.let("weights", softmax_weight(b_.let("gap", place - base)));
      b_.set(place, weights);
      b_.set(total, total + weights);
    });
    b_.store(part, {row, width_}, peak);
    b_.store(part, {row, width_ + 1}, apply(Op::ReduceAdd, {total}));
  }

  void multiply_values(const Buffer& part) {
    int64_t vectors = std::min(most_sums_ / rows_, 8);
    while (width_ / lanes_ % vectors != 0) --vectors;
    const int64_t panels = width_ / lanes_ / vectors;
    b_.loop("panel", panels, LoopMark::Serial, [&](const Expr& panel) {
      const auto column = [&](int64_t v) { return (panel * vectors + v) * lanes_; };
      Exprs sums;
      for (int64_t i = 0; i < vectors * rows_; ++i) sums.push_back(b_.cell("sum", zeros()));
      b_.loop("key", count_, LoopMark::Serial, [&](const Expr& j) {
        fetch(a_.v, a_.value_dim, first_ + j, column(0), vectors * lanes_);
        Exprs weights;
        for (int row = 0; row < rows_; ++row)
          weights.push_back(b_.let("weight", broadcast(load(scores_, {row, j}), lanes_)));
        for (int64_t v = 0; v < vectors; ++v) {
          const Expr value =
              lanes_of(b_, lanes_, Substitution(a_.key.var, first_ + j)(a_.v), a_.value_dim.var, column(v));
          for (int row = 0; row < rows_; ++row)
            b_.set(sums[(v * rows_) + row], fma(weights[row], value, sums[(v * rows_) + row]));
        }
      });
      for (int64_t i = 0; i < vectors * rows_; ++i)
        b_.set(run_at(part, {i % rows_, column(i / rows_)}, lanes_), sums[i]);
    });
  }

  /// Returns whether the result is not finite. It then needs the definition's care for hidden keys and huge values.
  Expr merge_chunks(const Expr& query) {
    const auto entry = [&](const Expr& chunk, const Expr& i) { return load(parts_, {query, chunk, member_.var, i}); };
    const auto for_chunks = [&](LoopMark mark, const std::function<void(const Expr&)>& body) {
      b_.loop("chunk", chunks_, mark,
              [&](const Expr& chunk) { b_.when(ne(entry(chunk, width_ + 1), 0.0), [&] { body(chunk); }); });
    };
    const auto for_columns = [&](const std::function<void(const Expr&)>& body) {
      b_.loop("e", width_, LoopKind::Vectorized, body);
    };
    const Expr peak = b_.cell("peak", identity_of(Op::Max, DType::F32));
    for_chunks(LoopMark::Serial, [&](const Expr& chunk) { b_.set(peak, max(peak, entry(chunk, width_))); });
    const Expr total = b_.cell("total", number(DType::F32, 0));
    const Buffer sums = b_.alloc("sums", DType::F32, {width_});
    for_columns([&](const Expr& e) { b_.store(sums, {e}, number(DType::F32, 0)); });
    const Stmt adding = b_.capture([&] {
      for_chunks(LoopMark::Reduction, [&](const Expr& chunk) {
        const Expr scale = b_.let("scale", softmax_weight(b_.let("gap", entry(chunk, width_) - peak)));
        b_.set(total, total + scale * entry(chunk, width_ + 1));
        for_columns([&](const Expr& e) { b_.store(sums, {e}, load(sums, {e}) + scale * entry(chunk, e)); });
      });
    });
    b_.add(cut_long_sums(adding, kPlainRuns));
    const Expr inverse = b_.let("inverse", 1.0 / total);
    for_columns(
        [&](const Expr& e) { b_.set(Substitution(a_.value_dim.var, e)(a_.result), load(sums, {e}) * inverse); });
    Expr probe = run_at(sums, {0}, lanes_);
    for (int64_t e = lanes_; e < width_; e += lanes_) probe = b_.let("probe", probe + run_at(sums, {e}, lanes_));
    return has_non_finite(probe * inverse);
  }

  Builder& b_;
  ops::MaskedAttention a_;
  Loop member_;  ///< Over the query heads of one head of keys.
  int64_t members_;
  int lanes_;
  int most_sums_;  ///< How many vectors of sums fit in the registers.
  int64_t tiles_;
  int rows_;       ///< Of a tile. Those past the last member repeat it.
  int64_t width_;  ///< Of a value.
  Expr chunks_;
  Buffer parts_;
  // Of the chunk and the tile.
  Expr first_;
  Expr count_;
  Buffer queries_;
  Buffer scores_;
};

}  // namespace

bool lies_along(const Expr& operand, const Loop& outer, const Loop& inner) {
  const Loop loops[] = {outer, inner};
  const Exprs offsets = offsets_in(operand, loops);
  const auto moving = std::ranges::find_if(offsets, [&](const Expr& offset) { return uses(offset, inner.var); });
  return moving != offsets.end() && estimate_stride(*moving, inner) == 1;
}

bool suits_few_queries(const routines::Attention& a, const Target& target) {
  // With no past, few queries have few keys.
  return !a.query_count && !same(a.query.extent, a.key.extent) && lanes_for(a, target) >= kLeastLanes &&
         lies_along(a.k, a.key, a.head_dim) && lies_along(a.v, a.key, a.value_dim);
}

void generate_few_queries(Builder& b, const routines::Attention& attention, const Stmt& query_by_query,
                          const Target& target) {
  Writer(b, attention, target).run(query_by_query);
}

}  // namespace treadle
