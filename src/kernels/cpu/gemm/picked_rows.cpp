#include "kernels/cpu/gemm/picked_rows.h"

#include "arith/facts.h"
#include "ir/visit.h"

namespace treadle {

PickedRows::PickedRows(const Contraction& whole)
    : total(Facts().simplify(count_of(whole.rows))),
      whole_(whole),
      matrices_(count_of(whole.batch)),
      order_(make_buffer("order", DType::I64, {total})),
      starts_(make_buffer("starts", DType::I64, {matrices_ + 2})) {}

Contraction PickedRows::part() const {
  Contraction c = whole_;
  c.rows = {{variable("sorted"), count}};
  const Substitution at = at_position(whole_.rows, load(order_, {first + c.rows[0].var}));
  c.a = at(c.a);
  c.epilogue = at(c.epilogue);
  return c;
}

void PickedRows::sort(Builder& b) const {
  b.add(alloc(order_));
  b.add(alloc(starts_));
  // Each count starts two places up, and placing the rows moves it on to the next matrix's start.
  const auto counter = [&](const Expr& row, int64_t shift) {
    return load(starts_, {b.let("matrix", at_position(whole_.rows, row)(whole_.pick)) + shift});
  };
  b.loop("matrix", matrices_ + 2, LoopKind::Vectorized, [&](const Expr& i) { b.store(starts_, {i}, 0); });
  b.loop("row", total, LoopMark::Serial, [&](const Expr& row) {
    const Expr own = counter(row, 2);
    b.set(own, own + 1);
  });
  b.loop("matrix", matrices_, LoopMark::Serial,
         [&](const Expr& i) { b.store(starts_, {i + 2}, load(starts_, {i + 2}) + load(starts_, {i + 1})); });
  b.loop("row", total, LoopMark::Serial, [&](const Expr& row) {
    const Expr next = counter(row, 1);
    b.store(order_, {next}, row);
    b.set(next, next + 1);
  });
}

Expr PickedRows::matrix_of(const Expr& sorted) const {
  return at_position(whole_.rows, load(order_, {sorted}))(whole_.pick);
}

Expr PickedRows::list_blocks(Builder& b, int64_t tile_rows, int64_t most_tiles) {
  blocks_ = b.alloc("blocks", DType::I64, {matrices_ + total / (tile_rows * most_tiles), 3});
  const Expr listed = b.cell("listed", 0);
  b.loop("matrix", matrices_, LoopMark::Serial, [&](const Expr& matrix) {
    const Expr tiles = b.index("tiles", ceil_div(load(starts_, {matrix + 1}) - load(starts_, {matrix}), tile_rows));
    const Expr blocks = b.let("blocks", ceil_div(tiles, most_tiles));
    b.loop("block", blocks, LoopMark::Serial, [&](const Expr& block) {
      const Expr first_tile = b.let("first_tile", block * tiles / blocks);
      b.store(blocks_, {listed, 0}, matrix);
      b.store(blocks_, {listed, 1}, first_tile);
      b.store(blocks_, {listed, 2}, (block + 1) * tiles / blocks - first_tile);
      b.set(listed, listed + 1);
    });
  });
  return b.index("blocks", listed);
}

PickedRows::Block PickedRows::open_block(Builder& b, const Expr& number) const {
  const auto field = [&](const char* name, int i) { return b.index(name, load(blocks_, {number, i})); };
  const Block block{field("matrix", 0), field("first_tile", 1), field("tiles", 2)};
  b.add(let(first, load(starts_, {block.matrix})));
  b.add(let(count, load(starts_, {block.matrix + 1}) - first));
  return block;
}

}  // namespace treadle
