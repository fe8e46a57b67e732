#include "ops/sparse.h"

#include "ir/builder.h"
#include "ops/elementwise.h"
#include "ops/table.h"

namespace treadle::ops {
namespace {

/// Calls `body` with each stored block and its row of blocks, in order.
void for_each_block(Builder& b, const Sparse& w, const std::function<void(const Expr& entry, const Expr& row)>& body) {
  b.loop("row", w.shape[0] / w.block(0), LoopMark::Serial, [&](const Expr& row) {
    b.range("entry", w.start(row), w.start(row + 1), [&](const Expr& entry) { body(entry, row); });
  });
}

void for_each_weight(Builder& b, const Sparse& w, const std::function<void(const Expr&, const Expr&)>& body) {
  const std::vector<Loop> within = make_loops("i", {w.block(0), w.block(1)});
  b.add(nest(within, b.capture([&] { body(within[0].var, within[1].var); })));
}

}  // namespace

void check_sparse(GraphBuilder& g, const Sparse& w) {
  const Expr rows = w.shape[0] / w.block(0);
  const Expr columns = w.columns() / w.block(1);
  const Expr& stored = w.indices.shape()[0];
  g.require(eq(w.shape[0] % w.block(0), 0) & eq(w.columns() % w.block(1), 0), "blocks of {} do not divide the shape {}",
            {Exprs{w.block(0), w.block(1)}, w.shape});
  g.require(eq(w.indptr.shape()[0], rows + 1), "indptr must have {} entries, but it has {}",
            {rows + 1, w.indptr.shape()[0]});
  const Value fall = g.reduce({"check_indptr", {Trait::ChecksIndices}}, {}, Op::Min, {rows}, [&](Indices, Indices k) {
    return select(w.indptr({k[0] + 1}) < w.indptr(k), k[0], kMaxSize);
  });
  // Without its sign, a negative column is larger than any other.
  const DType dtype = w.indices.dtype();
  const Value highest =
      g.reduce({"check_indices", {Trait::ChecksIndices}}, {}, Op::Max, {stored},
               [&](Indices, Indices k) { return cast(dtype == DType::I32 ? DType::U32 : DType::U64, w.indices(k)); });
  const Expr column = cast(DType::I64, cast(dtype, highest({})));
  Expr verdict =
      g.checked(eq(stored, 0) | ((column >= 0) & (column < columns)), 0, "indices holds {}, but there are {} columns{}",
                {column, columns, std::string_view(w.data.rank() == 1 ? "" : " of blocks")});
  verdict = g.checked(fall({}) >= kMaxSize, verdict, "indptr falls from {} to {} in row {}",
                      {w.start(fall({})), w.start(fall({}) + 1), fall({})});
  verdict =
      g.checked(eq(w.start(0), 0) & (w.start(rows) <= stored), verdict,
                "indptr must run from 0 to at most {}, but it runs from {} to {}", {stored, w.start(0), w.start(rows)});
  g.bind("is_valid", verdict, Sort::Data);
}

/// A counting sort by column.
Values transpose_sparse(GraphBuilder& g, const Sparse& w) {
  const Expr& stored = w.indices.shape()[0];
  const Expr columns = w.columns() / w.block(1);
  const Sparse t{g.declare("data", w.data.dtype(), w.weight_at(stored, w.block(1), w.block(0))),
                 g.declare("indices", DType::I64, {stored}), g.declare("indptr", DType::I64, {columns + 1})};
  Builder b;
  const auto next = [&](const Expr& column) { return t.indptr({column + 1}); };
  b.loop("entry", w.start(w.shape[0] / w.block(0)), LoopMark::Serial,
         [&](const Expr& entry) { b.set(next(w.column(entry)), next(w.column(entry)) + 1); });
  const Expr total = b.cell("total", 0);
  b.loop("column", columns, LoopMark::Serial, [&](const Expr& column) {
    const Expr count = b.let("count", next(column));
    b.set(next(column), total);
    b.set(total, total + count);
  });
  for_each_block(b, w, [&](const Expr& entry, const Expr& row) {
    const Expr column = b.let("column", w.column(entry));
    const Expr place = b.let("place", next(column));
    b.set(next(column), place + 1);
    b.set(t.indices({place}), row);
    for_each_weight(b, w, [&](const Expr& i, const Expr& j) {
      b.set(t.data(t.weight_at(place, j, i)), w.data(w.weight_at(entry, i, j)));
    });
  });
  g.add_loops({"transpose_sparse", {Trait::TrustsIndices}}, {t.data, t.indices, t.indptr},
              {{zero_stage(t.indptr), {"transposed", {}, {}, b.finish()}}, {}});
  return {t.data, t.indices, t.indptr};
}

Value to_dense(GraphBuilder& g, const Sparse& w) {
  const Value dense = g.declare("dense", accumulator_type(w.data.dtype()), w.shape);
  Builder b;
  for_each_block(b, w, [&](const Expr& entry, const Expr& row) {
    for_each_weight(b, w, [&](const Expr& i, const Expr& j) {
      const Expr element =
          dense(joined({row * w.block(0) + i}, delinearize(w.column(entry) * w.block(1) + j, part(w.shape, 1))));
      const Expr weight = cast(dense.dtype(), w.data(w.weight_at(entry, i, j)));
      b.set(element, apply(dense.dtype() == DType::Bool ? Op::Or : Op::Add, {element, weight}));
    });
  });
  g.add_loops({"to_dense", {Trait::TrustsIndices}}, {dense}, {{zero_stage(dense), {"dense", {}, {}, b.finish()}}, {}});
  return astype(g, dense, w.data.dtype());
}

Value sparse_sum(GraphBuilder& g, const std::string& op, const Exprs& shape, int row_axis, const Sparse& w,
                 DType working, const std::function<Expr(Indices, Indices)>& dense) {
  Compute compute{make_loops("i", shape)};
  const Exprs i = vars_of(compute.axes);
  const Expr block_row = i[row_axis] / w.block(0);
  compute.reduction = {{variable("entry"), w.start(block_row + 1) - w.start(block_row), LoopMark::Reduction},
                       {variable("column"), w.block(1), LoopMark::Reduction}};
  const Expr entry = w.start(block_row) + compute.reduction[0].var;
  const Expr within = w.block(1) == 1 ? 0 : compute.reduction[1].var;
  const auto weight = [&](const Expr& e, const Expr& r, const Expr& c) {
    return cast(working, w.data(w.weight_at(e, r, c)));
  };
  compute.value = weight(entry, i[row_axis] % w.block(0), within) *
                  cast(working, dense(i, delinearize(w.column(entry) * w.block(1) + within, part(w.shape, 1))));

  const std::vector<Loop> s =
      make_loops("s", joined({w.indptr.shape()[0], w.indices.shape()[0], w.block(0), w.block(1)}, part(w.shape, 1)));
  routines::SparseRow r{.block_row = s[0],
                        .entry = s[1],
                        .row_in_block = s[2],
                        .column_in_block = s[3],
                        .columns = {s.begin() + 4, s.end()},
                        .row = i[row_axis]};
  r.first_entry = w.start(r.block_row.var);
  r.block_column = w.column(r.entry.var);
  r.weight = weight(r.entry.var, r.row_in_block.var, r.column_in_block.var);
  r.dense = cast(working, dense(i, vars_of(r.columns)));
  compute.routine = std::make_shared<const Routine>(Routine{std::move(r)});
  return g.add_compute({op, {Trait::TrustsIndices}}, std::move(compute));
}

Value sparse_matmul(GraphBuilder& g, const Sparse& w, const Value& x, bool is_transposed) {
  require_numeric(x);
  require_same_dtype({w.data, x});
  require_rank_at_least(x, 1);
  const int axis = is_transposed || x.rank() == 1 ? x.rank() - 1 : x.rank() - 2;
  const Exprs flipped(w.shape.rbegin(), w.shape.rend());
  g.require(w.shape.size() == 2 ? eq(x.shape()[axis], w.shape[1]) : false, "cannot multiply {} by {}",
            {is_transposed ? x.shape() : w.shape, is_transposed ? flipped : x.shape()});
  const Value sums =
      sparse_sum(g, "sparse_matmul", replaced(x.shape(), axis, w.shape[0]), axis, w, accumulator_type(x.dtype()),
                 [&](Indices i, Indices k) { return x(replaced(i, axis, k[0])); });
  return astype(g, sums, x.dtype());
}

std::span<const TableRow> sparse_rows() {
  static constexpr TableRow kRows[] = {
      row<check_sparse>("check_sparse"),
      row<sparse_matmul>("sparse_matmul"),
      row<to_dense>("to_dense"),
      row<transpose_sparse>("transpose_sparse"),
  };
  return kRows;
}

}  // namespace treadle::ops
