// Each of a few blocks of edges counts its own keys. A running sum over the keys, and within a key over the blocks,
// then tells each block where its edges go. So threads share no counter, and the order does not depend on their number.

#include "passes/skipping/segments.h"

#include "ir/builder.h"

namespace treadle {
namespace {

/// A power of two, such that the blocks' counters together are fewer than half the edges.
Expr count_blocks(const Expr& edges, const Expr& keys) {
  constexpr int64_t kFewestEdges = 1 << 14;
  const Expr room = edges / (max(keys, kFewestEdges) * 2);
  return select(room >= 16, 16, select(room >= 4, 4, select(room >= 2, 2, 1)));
}

}  // namespace

Segments sort_into_segments(Editor& editor, const Node& model, const Buffer& keys, const Expr& count) {
  const Expr& edges = keys->shape[0];
  const Expr blocks = editor.facts().simplify(count_blocks(edges, count));
  const auto key_of = [&](const Expr& edge) { return load(keys, {edge}); };
  const Loop pair{variable("pair"), max(edges - 1, 0)};
  const Expr is_sorted =
      editor.tabulate(model, "is_unsorted", cast(DType::I64, key_of(pair.var + 1) < key_of(pair.var)), {}, Op::Max,
                      {pair}) <= 0;

  using ForBlock = std::function<void(Builder&, const Expr& block, const Expr& first, const Expr& end)>;
  const auto by_blocks = [&](const char* name, const ForBlock& if_sorted, const ForBlock& otherwise) {
    const Loop block{variable("block"), blocks};
    const Expr first = block.var * edges / blocks;
    const Expr end = (block.var + 1) * edges / blocks;
    Builder b;
    b.when(is_sorted, [&] { if_sorted(b, block.var, first, end); }, [&] { otherwise(b, block.var, first, end); });
    return Stage{name, {block}, {}, b.finish()};
  };

  const Segments segments{{make_buffer("starts", DType::I64, {count + 1})},
                          {make_buffer("order", DType::I64, {edges})}};
  const Value places{make_buffer("places", DType::I64, {blocks, count})};
  const auto mark_starts = [&](Builder& b, const Expr& edge, const Expr& last) {
    b.range("key", if_else(edge > 0, key_of(edge - 1) + 1, 0), last + 1,
            [&](const Expr& key) { b.set(segments.starts({key}), edge); });
  };
  const Stage counting = by_blocks(
      "counts",
      [&](Builder& b, const Expr&, const Expr& first, const Expr& end) {
        b.range("edge", first, end, [&](const Expr& edge) { mark_starts(b, edge, key_of(edge)); });
      },
      [&](Builder& b, const Expr& block, const Expr& first, const Expr& end) {
        b.loop("key", count, LoopKind::Vectorized, [&](const Expr& key) { b.set(places({block, key}), 0); });
        b.range("edge", first, end, [&](const Expr& edge) {
          const Expr counter = places({block, b.let("key", key_of(edge))});
          b.set(counter, counter + 1);
        });
      });
  Builder sum;
  sum.when(
      is_sorted, [&] { mark_starts(sum, edges, count); },
      [&] {
        const Expr total = sum.cell("total", 0);
        sum.loop("key", count, LoopMark::Serial, [&](const Expr& key) {
          sum.set(segments.starts({key}), total);
          sum.loop("block", blocks, LoopMark::Serial, [&](const Expr& block) {
            const Expr own = sum.let("own", places({block, key}));
            sum.set(places({block, key}), total);
            sum.set(total, total + own);
          });
        });
        sum.set(segments.starts({count}), edges);
      });
  editor.add(model, "count_keys", {segments.starts, places},
             {{counting, {.name = "starts", .body = sum.finish()}}, {}});

  const Stage placing = by_blocks(
      "order",
      [&](Builder& b, const Expr&, const Expr& first, const Expr& end) {
        b.range("edge", first, end, [&](const Expr& edge) { b.set(segments.order({edge}), edge); });
      },
      [&](Builder& b, const Expr& block, const Expr& first, const Expr& end) {
        const Buffer next = b.alloc("next", DType::I64, {count});
        b.loop("key", count, LoopKind::Vectorized,
               [&](const Expr& key) { b.store(next, {key}, places({block, key})); });
        b.range("edge", first, end, [&](const Expr& edge) {
          const Expr counter = load(next, {b.let("key", key_of(edge))});
          const Expr place = b.let("place", counter);
          b.set(segments.order({place}), edge);
          b.set(counter, place + 1);
        });
      });
  editor.add(model, "sort_edges", {segments.order}, {{placing}, {}});
  return segments;
}

}  // namespace treadle
