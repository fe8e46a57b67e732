#include "kernels/cpu/gemm/tile.h"

#include <algorithm>

#include "kernels/cpu/vectors.h"
#include "support/bytes.h"

namespace treadle {

TileShape tile_for(int64_t columns, const Target& target) {
  const int64_t needed = std::max<int64_t>(ceil_divide(columns, target.lanes()), 1);
  const auto vectors = static_cast<int>(ceil_divide(needed, ceil_divide(needed, target.vector_registers / 8)));
  return {vectors == target.vector_registers / 8 ? 6 : 8, vectors, target.lanes()};
}

SumTile::SumTile(Builder& b, DType dtype, const TileShape& shape, const Vectors& start) : b_(b), shape_(shape) {
  for (int i = 0; i < shape.rows * shape.vectors; ++i) {
    sums_.push_back(b.cell("sum", start ? start(i / shape.vectors, i % shape.vectors * shape.lanes)
                                        : broadcast(number(dtype, 0), shape.lanes)));
  }
}

void SumTile::add(const std::function<Expr(int)>& scalar, const Expr& columns) const {
  const Buffer run = b_.view("columns", sums_[0]->dtype, {shape_.columns()}, columns);
  Exprs vectors;
  for (int v = 0; v < shape_.vectors; ++v) vectors.push_back(run_at(run, {v * shape_.lanes}, shape_.lanes));
  // A single row uses each vector once, so it can come straight from memory.
  for (Expr& vector : vectors) vector = shape_.rows > 1 ? b_.let("vector", vector) : vector;
  for (int row = 0; row < shape_.rows; ++row) {
    const Expr factor = b_.let("factor", broadcast(scalar(row), shape_.lanes));
    for (int v = 0; v < shape_.vectors; ++v) {
      const Expr& sum = sums_[(row * shape_.vectors) + v];
      b_.set(sum, fma(factor, vectors[v], sum));
    }
  }
}

void SumTile::store(const Vectors& place) const {
  for (int i = 0; i < std::ssize(sums_); ++i)
    b_.set(place(i / shape_.vectors, i % shape_.vectors * shape_.lanes), sums_[i]);
}

void for_each_tile(Builder& b, const Expr& count, int most,
                   const std::function<void(const Expr&, const Expr&, int)>& body) {
  const Expr tiles = b.let("tiles", ceil_div(count, most));
  const Expr least = b.let("least", count / max(tiles, 1));
  const Expr taller = b.let("taller", count - least * tiles);
  b.loop("tile", tiles, LoopMark::Serial, [&](const Expr& tile) {
    const Expr first = b.let("first", tile * least + min(tile, taller));
    const Expr own = b.let("own", least + cast(DType::I64, tile < taller));
    const auto with = [&](int height) { return [&, height] { body(tile, first, height); }; };
    b.when(own >= most, with(most), [&] { b.when(own >= most - 1, with(most - 1), with(most - 2)); });
  });
}

}  // namespace treadle
