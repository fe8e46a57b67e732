#include "kernels/cpu/gemm/tile.h"

#include <algorithm>

#include "ir/dot.h"
#include "ir/visit.h"
#include "kernels/cpu/vectors.h"
#include "support/bytes.h"

namespace treadle {

namespace {

/// Each row needs a general register for its address, and x86 has few. Beyond 8 they spill.
constexpr int64_t kMostRows = 8;
constexpr int kMostVectors = 4;
/// Inside other loops, one this short spends much of its time on starting and ending.
constexpr int64_t kShortLoop = 4;
/// `for_each_tile` also uses tiles that are two rows lower, and those should still hide the latency of an FMA.
constexpr int kLeastEvenRows = 6;

/// Cycles for one step of a tile, on a core that starts two multiplications and two loads a cycle, finishes an FMA in
/// four, and streams 32 bytes a cycle from L2.
double step_cycles(const MatrixInstruction& instruction, int64_t rows, int64_t vectors, const Target& target) {
  if (rows == 0) return 0;
  const auto multiplies = static_cast<double>(rows * vectors * instruction.multiplies);
  const auto loads = static_cast<double>(rows + vectors + 1);
  const auto bytes = static_cast<double>(vectors * target.vector_bytes);
  // The last term breaks ties toward fewer loads. Where each product takes an addition too, they compete for issue.
  return std::max({multiplies / 2, loads / 2, 4.0, bytes / 32}) +
         (instruction.spare_registers > 0 ? (loads + 2) / 4 : loads / 16);
}

}  // namespace

std::vector<TileCost> tile_costs(const MatrixInstruction& instruction, std::optional<int64_t> rows,
                                 std::optional<int64_t> columns, const Target& target) {
  std::vector<TileCost> costs;
  for (int vectors = 1; vectors <= kMostVectors; ++vectors) {
    // Beside the sums, registers hold the vectors of columns, and one row's operand.
    const int64_t fitting = (target.vector_registers - vectors - 1 - instruction.spare_registers) / vectors;
    for (int height = 1; height <= std::min({fitting, kMostRows, rows.value_or(kMostRows)}); ++height) {
      const TileShape shape{height, vectors, target.lanes(size_of(instruction.sum))};
      const auto cycles = [&](int64_t own) { return step_cycles(instruction, own, vectors, target); };
      const int64_t whole_tiles = rows.value_or(0) / height;
      const double per_panel =
          rows ? (static_cast<double>(whole_tiles) * cycles(height)) + cycles(*rows % height) : cycles(height) / height;
      const double panels = columns ? static_cast<double>(ceil_divide(*columns, shape.columns())) : 1.0 / vectors;
      costs.push_back({shape, per_panel * panels});
    }
  }
  return costs;
}

TileShape tile_for(const MatrixInstruction& instruction, std::optional<int64_t> columns, const Target& target) {
  std::vector<TileCost> costs = tile_costs(instruction, std::nullopt, columns, target);
  std::erase_if(costs, [](const TileCost& cost) { return cost.shape.rows < kLeastEvenRows; });
  return std::ranges::min(costs, {}, &TileCost::cycles).shape;
}

RegisterTile::RegisterTile(Builder& b, const MatrixInstruction& instruction, const TileShape& shape,
                           const Vectors& start)
    : b_(b),
      instruction_(instruction),
      shape_(shape),
      sums_(b.alloc("registers", instruction.sum, {shape.rows, shape.columns()})) {
  set(start ? start : [&](int, int) { return broadcast(number(instruction.sum, 0), shape.lanes); });
}

void RegisterTile::set(const Vectors& values) const {
  for (int row = 0; row < shape_.rows; ++row) {
    for (int j = 0; j < shape_.columns(); j += shape_.lanes) b_.set(vector_at(row, j), values(row, j));
  }
}

void RegisterTile::add(const Rows& rows, const Expr& columns) const {
  const Buffer run = b_.view("columns", columns->buffer->dtype, {shape_.columns()}, columns);
  add_computed(rows, [&](int column) { return run_at(run, {column}, shape_.lanes); });
}

void RegisterTile::add_computed(const Rows& rows, const std::function<Expr(int)>& columns) const {
  Exprs vectors;
  for (int j = 0; j < shape_.columns(); j += shape_.lanes) {
    const Expr vector = columns(j);
    // A single row uses each vector once, so it can come straight from memory.
    vectors.push_back(shape_.rows > 1 ? b_.let("vector", vector) : vector);
  }
  for (int row = 0; row < shape_.rows; ++row) {
    const Expr factor = b_.let("factor", broadcast(rows(row), shape_.lanes));
    for (int v = 0; v < shape_.vectors; ++v) accumulate(row, v * shape_.lanes, factor, vectors[v]);
  }
}

void RegisterTile::add_to_vector(int column, const Rows& rows, const Expr& operands) const {
  for (int row = 0; row < shape_.rows; ++row) accumulate(row, column, broadcast(rows(row), shape_.lanes), operands);
}

void RegisterTile::store(const Vectors& place) const {
  for (int row = 0; row < shape_.rows; ++row) {
    for (int j = 0; j < shape_.columns(); j += shape_.lanes) b_.set(place(row, j), vector_at(row, j));
  }
}

void RegisterTile::store_scaled(const Vectors& place, const Rows& row_scale, const Expr& column_scales) const {
  const Buffer scales = b_.view("scales", DType::F32, {shape_.columns()}, column_scales);
  for (int row = 0; row < shape_.rows; ++row) {
    const Expr own = b_.let("scale", row_scale(row));
    for (int j = 0; j < shape_.columns(); j += shape_.lanes)
      b_.set(place(row, j), as_floats(row, j) * run_at(scales, {j}, shape_.lanes) * own);
  }
}

Expr RegisterTile::as_floats(int row, int column) const {
  const Expr sums = vector_at(row, column);
  if (!instruction_.sums_halves) return cast(DType::F32, sums);
  return cast(DType::F32,
              dot(*find_instruction("dot_int16"), number(DType::I32, 0), sums, number(DType::I32, 0x10001)));
}

void RegisterTile::for_each_sum(const std::function<void(int, const Expr&, const Expr&)>& body) const {
  for (int row = 0; row < shape_.rows; ++row) {
    for (int j = 0; j < shape_.columns(); j += shape_.lanes) {
      b_.loop("lane", shape_.lanes, LoopKind::Vectorized,
              [&](const Expr& lane) { body(row, lane + j, load(sums_, {row, lane + j})); });
    }
  }
}

Expr RegisterTile::vector_at(int row, int column) const { return run_at(sums_, {row, column}, shape_.lanes); }

void RegisterTile::accumulate(int row, int column, const Expr& a, const Expr& b) const {
  const Expr sum = vector_at(row, column);
  const DType dtype = instruction_.sum;
  if (!instruction_.is_dot()) return b_.set(sum, fma(a, b, sum));
  const bool swaps = instruction_.takes_columns_first;
  b_.set(sum, dot(instruction_, sum, bitcast(dtype, swaps ? b : a), bitcast(dtype, swaps ? a : b)));
}

Stmt steps_along_k(std::vector<Loop> loops, const TileShape& tile, const Stmt& step) {
  const int64_t count = as_int(loops.back().extent).value_or(1);
  // Measured: two steps at once gain 2%, but lose much where each load serves only one product.
  int64_t copies = loops.size() > 1 && count <= kShortLoop ? count : std::min(tile.vectors, 2);
  while (copies > 1 && count % copies != 0) --copies;
  if (copies <= 1) return nest(loops, step);
  const Expr var = loops.back().var;
  loops.back() = {variable(var->text), count / copies, LoopMark::Reduction};
  Stmts steps;
  for (int64_t i = 0; i < copies; ++i) steps.push_back(Substitution(var, loops.back().var * copies + i)(step));
  return nest(loops, block(steps));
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
