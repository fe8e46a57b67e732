#pragma once
// Sparse matrices, as compressed rows of blocks. Entries may be in any order within a row, and repeated ones add up.

#include "ops/common.h"

namespace treadle::ops {

struct Sparse {
  Value data;  ///< (count), or for blocks (count, rows, columns).
  Value indices;
  Value indptr;
  Exprs shape;  ///< The rows, and then the columns as one or more axes.

  int64_t block(int axis) const { return data.rank() == 1 ? 1 : data.shape()[axis + 1]->value.i; }
  Expr columns() const { return product(part(shape, 1)); }
  /// The first stored block of a row of blocks.
  Expr start(const Expr& row) const { return cast(DType::I64, indptr({row})); }
  Expr column(const Expr& entry) const { return cast(DType::I64, indices({entry})); }
  Exprs weight_at(const Expr& entry, const Expr& row, const Expr& column) const {
    return data.rank() == 1 ? Exprs{entry} : Exprs{entry, row, column};
  }

  /// For the op table.
  auto fields() { return std::tie(data, indices, indptr, shape); }
};

/// Fails the call unless the row pointers rise from 0 and every column is in range. The ops below rely on that.
void check_sparse(GraphBuilder& g, const Sparse& w);

/// The data, indices and row pointers of the transposed matrix.
Values transpose_sparse(GraphBuilder& g, const Sparse& w);
Value to_dense(GraphBuilder& g, const Sparse& w);

/// A tensor of this shape, whose axis `row_axis` runs over the rows of `w`. Each element is the product of its row with
/// `dense`, which takes the element's indices and those of a column.
Value sparse_sum(GraphBuilder& g, const std::string& op, const Exprs& shape, int row_axis, const Sparse& w,
                 DType working, const std::function<Expr(Indices, Indices)>& dense);

/// w @ x, or if `is_transposed`, x @ w.T.
Value sparse_matmul(GraphBuilder& g, const Sparse& w, const Value& x, bool is_transposed);

}  // namespace treadle::ops
