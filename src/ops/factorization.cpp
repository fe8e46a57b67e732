#include "ops/factorization.h"

#include "ir/builder.h"
#include "ops/table.h"
#include "support/error.h"

namespace treadle::ops {
namespace {

/// Rows count as orthogonal when the cosine of their angle is below this, times the root of their length.
constexpr double kRoundingError = 0x1p-52;
/// Jacobi's method converges quadratically, in about ten sweeps. This bound only ends a search among rounding errors.
constexpr int64_t kMostSweeps = 60;

Expr magnitude(const Expr& e) { return apply(Op::Abs, {e}); }
Expr root(const Expr& e) { return apply(Op::Sqrt, {e}); }

/// Writes the code for one matrix of a batch.
class MatrixCode : public Builder {
 public:
  explicit MatrixCode(const Value& x) {
    require_rank_at_least(x, 2);
    if (x.dtype() != DType::F64) bug("a matrix to factor must be float64");
    batch = part(x.shape(), 0, -2);
    rows = x.shape().end()[-2];
    columns = x.shape().back();
    loops_ = make_loops("i", batch);
  }

  Exprs batch;
  Expr rows;
  Expr columns;

  /// An element of this matrix's part of a tensor.
  Expr at(const Value& x, const Exprs& indices) const { return x(joined(vars_of(loops_), indices)); }

  /// A loop over [first, end) whose iterations are independent.
  void across(const Expr& first, const Expr& end, const std::function<void(const Expr&)>& body) {
    loop("column", max(end - first, 0), LoopKind::Vectorized, [&](const Expr& j) { body(first + j); });
  }

  Expr sum(const Expr& first, const Expr& end, const std::function<Expr(const Expr&)>& term) {
    const Expr total = cell("total", 0.0);
    range("term", first, end, [&](const Expr& k) { set(total, total + term(k)); });
    return let("sum", total);
  }

  void fill(const Value& x, const std::function<Expr(const Expr&, const Expr&)>& element) {
    range("row", 0, x.shape().end()[-2], [&](const Expr& i) {
      across(0, x.shape().back(), [&](const Expr& j) { set(at(x, {i, j}), element(i, j)); });
    });
  }

  /// A new tensor that starts as a copy of `x`.
  Value copy(GraphBuilder& g, const std::string& name, const Value& x) {
    Value result = g.declare(name, x.dtype(), x.shape());
    fill(result, [&](const Expr& i, const Expr& j) { return at(x, {i, j}); });
    return result;
  }

  /// Subtracts a multiple of row `from` from row `to`, from column `first` on.
  void subtract_row(const Value& x, const Expr& to, const Expr& factor, const Expr& from, const Expr& first) {
    const Expr held = let("factor", factor);
    across(first, x.shape().back(),
           [&](const Expr& j) { set(at(x, {to, j}), at(x, {to, j}) - held * at(x, {from, j})); });
  }

  void divide_row(const Value& x, const Expr& row, const Expr& divisor, const Expr& first) {
    const Expr held = let("divisor", divisor);
    across(first, x.shape().back(), [&](const Expr& j) { set(at(x, {row, j}), at(x, {row, j}) / held); });
  }

  void swap(const Expr& a, const Expr& b) {
    const Expr held = let("held", a);
    set(a, b);
    set(b, held);
  }

  Values add_to(GraphBuilder& g, const char* op, Values results) const {
    g.add_loops(op, results, {{{op, loops_, {}, finish()}}, {}});
    return results;
  }

 private:
  std::vector<Loop> loops_;
};

}  // namespace

Values lu_factor(GraphBuilder& g, const Value& x) {
  MatrixCode b(x);
  const Expr steps = min(b.rows, b.columns);
  const Value m = b.copy(g, "factors", x);
  const Value pivots = g.declare("pivots", DType::I64, joined(b.batch, {steps}));
  const Value order = g.declare("order", DType::I64, joined(b.batch, {b.rows}));
  b.range("row", 0, b.rows, [&](const Expr& i) { b.set(b.at(order, {i}), i); });
  b.range("step", 0, steps, [&](const Expr& k) {
    const Expr best = b.cell("best", k);
    b.range("row", k + 1, b.rows, [&](const Expr& i) {
      b.set(best, select(magnitude(b.at(m, {i, k})) > magnitude(b.at(m, {best, k})), i, best));
    });
    const Expr row = b.index("pivot_row", best);
    b.set(b.at(pivots, {k}), row);
    b.swap(b.at(order, {k}), b.at(order, {row}));
    b.across(0, b.columns, [&](const Expr& j) { b.swap(b.at(m, {k, j}), b.at(m, {row, j})); });
    const Expr pivot = b.let("pivot", b.at(m, {k, k}));
    b.range("row", k + 1, b.rows, [&](const Expr& i) {
      b.set(b.at(m, {i, k}), select(eq(pivot, 0.0), 0.0, b.at(m, {i, k}) / pivot));
      b.subtract_row(m, i, b.at(m, {i, k}), k, k + 1);
    });
  });
  return b.add_to(g, "lu_factor", {m, pivots, order});
}

Value solve_triangular(GraphBuilder& g, const Value& a, const Value& b, bool is_upper, bool has_unit_diagonal) {
  MatrixCode code(b);
  const Expr& n = code.rows;
  require_same_dtype({a, b});
  require_shape(g, a, joined(code.batch, {n, n}));
  const Value y = code.copy(g, "solution", b);
  const auto row_of = [&](const Expr& step) { return is_upper ? n - 1 - step : step; };
  code.range("step", 0, n, [&](const Expr& step) {
    const Expr i = row_of(step);
    code.range("earlier", 0, step,
               [&](const Expr& k) { code.subtract_row(y, i, code.at(a, {i, row_of(k)}), row_of(k), 0); });
    if (!has_unit_diagonal) code.divide_row(y, i, code.at(a, {i, i}), 0);
  });
  return code.add_to(g, "solve_triangular", {y})[0];
}

Value cholesky(GraphBuilder& g, const Value& x) {
  MatrixCode b(x);
  require_shape(g, x, joined(b.batch, {b.rows, b.rows}));
  const Value u = g.declare("factor", DType::F64, x.shape());
  b.fill(u, [&](const Expr& i, const Expr& j) { return select(j >= i, b.at(x, {i, j}), 0.0); });
  b.range("row", 0, b.rows, [&](const Expr& i) {
    b.range("earlier", 0, i, [&](const Expr& k) { b.subtract_row(u, i, b.at(u, {k, i}), k, i); });
    b.divide_row(u, i, root(b.at(u, {i, i})), i);
  });
  return b.add_to(g, "cholesky", {u})[0];
}

Values qr(GraphBuilder& g, const Value& x, const Expr& columns) {
  MatrixCode b(x);
  const Expr steps = min(b.rows, b.columns);
  g.require((columns >= steps) & (columns <= b.rows), "Q of {} cannot have {} columns", {x.shape(), columns});
  // Reflection k is I - scales[k] * v * v^T, where v is 1 and then what lies below the diagonal in column k of `r`.
  const Value r = b.copy(g, "r", x);
  const Value q = g.declare("q", DType::F64, joined(b.batch, {b.rows, columns}));
  const Buffer scales = b.alloc("scales", DType::F64, {steps});
  const Buffer sums = b.alloc("sums", DType::F64, {max(b.columns, columns)});
  const auto reflect = [&](const Value& m, const Expr& k, const Expr& first) {
    const auto for_each_row = [&](const std::function<void(const Expr&, const Expr&, const Expr&)>& update) {
      b.range("row", k, b.rows, [&](const Expr& i) {
        const Expr v = b.let("v", select(eq(i, k), 1.0, b.at(r, {i, k})));
        b.across(first, m.shape().back(), [&](const Expr& j) { update(b.at(m, {i, j}), v, load(sums, {j})); });
      });
    };
    const Expr scale = b.let("scale", load(scales, {k}));
    b.across(first, m.shape().back(), [&](const Expr& j) { b.store(sums, {j}, 0.0); });
    for_each_row([&](const Expr& element, const Expr& v, const Expr& sum) { b.set(sum, sum + v * element); });
    for_each_row(
        [&](const Expr& element, const Expr& v, const Expr& sum) { b.set(element, element - scale * v * sum); });
  };

  b.range("step", 0, steps, [&](const Expr& k) {
    const Expr below = b.cell("below", 0.0);
    b.range("row", k + 1, b.rows, [&](const Expr& i) { b.set(below, max(below, magnitude(b.at(r, {i, k})))); });
    b.store(scales, {k}, 0.0);
    b.when(ne(below, 0.0), [&] {
      const Expr head = b.let("head", b.at(r, {k, k}));
      // In units of the largest element, no square overflows.
      const Expr unit = b.let("unit", max(below, magnitude(head)));
      const auto square = [&](const Expr& i) { return b.at(r, {i, k}) / unit * (b.at(r, {i, k}) / unit); };
      const Expr norm = b.let("norm", root(b.sum(k, b.rows, square)) * unit);
      const Expr diagonal = b.let("diagonal", select(bitcast(DType::I64, head) < 0, norm, -norm));
      b.store(scales, {k}, (diagonal - head) / diagonal);
      b.range("row", k + 1, b.rows,
              [&](const Expr& i) { b.set(b.at(r, {i, k}), b.at(r, {i, k}) / (head - diagonal)); });
      b.set(b.at(r, {k, k}), diagonal);
      reflect(r, k, k + 1);
    });
  });
  b.fill(q, [](const Expr& i, const Expr& j) { return cast(DType::F64, eq(i, j)); });
  b.range("step", 0, steps, [&](const Expr& step) { reflect(q, steps - 1 - step, steps - 1 - step); });
  return b.add_to(g, "qr", {q, r});
}

Value orthogonalize_rows(GraphBuilder& g, const Value& x, const Expr& length, bool is_complex) {
  MatrixCode b(x);
  const Expr width = is_complex ? b.columns / 2 : b.columns;
  g.require((length >= 0) & (length <= width), "{} has no {} columns", {x.shape(), length});
  const Value m = b.copy(g, "rotated", x);
  const auto imaginary = [&](const Expr& row, const Expr& j) { return b.at(m, {row, width + j}); };
  // The real part of the product of one row with the conjugate of another.
  const auto dot = [&](const Expr& p, const Expr& q) {
    return b.sum(0, length, [&](const Expr& j) {
      const Expr term = b.at(m, {p, j}) * b.at(m, {q, j});
      return is_complex ? term + imaginary(p, j) * imaginary(q, j) : term;
    });
  };
  // Turns the phase of row `q`, so that this product has no imaginary part.
  const auto align = [&](const Expr& p, const Expr& q) {
    const Expr sine_part = b.sum(0, length, [&](const Expr& j) {
      return imaginary(p, j) * b.at(m, {q, j}) - b.at(m, {p, j}) * imaginary(q, j);
    });
    const Expr angle = b.let("angle", apply(Op::Atan2, {sine_part, dot(p, q)}));
    const Expr cosine = b.let("cosine", apply(Op::Cos, {angle}));
    const Expr sine = b.let("sine", apply(Op::Sin, {angle}));
    b.across(0, width, [&](const Expr& j) {
      const Expr real = b.let("real", b.at(m, {q, j}));
      b.set(b.at(m, {q, j}), real * cosine - imaginary(q, j) * sine);
      b.set(imaginary(q, j), real * sine + imaginary(q, j) * cosine);
    });
  };
  const Buffer squares = b.alloc("squares", DType::F64, {b.rows});
  const Expr tolerance = b.let("tolerance", root(cast(DType::F64, length)) * kRoundingError);
  const Expr sweeps = b.cell("sweeps", 0);
  const Expr has_rotated = b.cell("has_rotated", true);
  const auto rotate = [&](const Expr& p, const Expr& q) {
    if (is_complex) align(p, q);
    const Expr cross = dot(p, q);
    const Expr first = load(squares, {p});
    const Expr second = load(squares, {q});
    b.when(magnitude(cross) > tolerance * root(first * second), [&] {
      // The tangent of the angle is the smaller root of t^2 + 2 * ratio * t = 1.
      const Expr ratio = b.let("ratio", (second - first) / (cross * 2.0));
      const Expr tangent =
          b.let("tangent", select(ratio < 0.0, -1.0, 1.0) / (magnitude(ratio) + root(ratio * ratio + 1.0)));
      const Expr cosine = b.let("cosine", 1.0 / root(tangent * tangent + 1.0));
      b.across(0, b.columns, [&](const Expr& j) {
        const Expr upper = b.let("upper", b.at(m, {p, j}));
        const Expr lower = b.let("lower", b.at(m, {q, j}));
        b.set(b.at(m, {p, j}), (upper - tangent * lower) * cosine);
        b.set(b.at(m, {q, j}), (lower + tangent * upper) * cosine);
      });
      b.set(first, max(first - tangent * cross, 0.0));
      b.set(second, max(second + tangent * cross, 0.0));
      b.set(has_rotated, true);
    });
  };
  b.repeat_while(has_rotated & (sweeps < kMostSweeps), [&] {
    b.set(has_rotated, false);
    b.set(sweeps, sweeps + 1);
    b.range("row", 0, b.rows, [&](const Expr& p) { b.store(squares, {p}, dot(p, p)); });
    b.range("row", 0, b.rows,
            [&](const Expr& p) { b.range("other", p + 1, b.rows, [&](const Expr& q) { rotate(p, q); }); });
  });
  return b.add_to(g, "orthogonalize_rows", {m})[0];
}

std::span<const TableRow> factorization_rows() {
  static constexpr TableRow kRows[] = {
      row<cholesky>("cholesky"),
      row<lu_factor>("lu_factor"),
      row<orthogonalize_rows>("orthogonalize_rows"),
      row<qr>("qr"),
      row<solve_triangular>("solve_triangular"),
  };
  return kRows;
}

}  // namespace treadle::ops
