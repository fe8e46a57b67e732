// The plain and bfloat16 methods, and what all methods share.

#include "kernels/cpu/gemm/arithmetic.h"

#include <bit>

#include "arith/facts.h"
#include "ir/visit.h"
#include "kernels/cpu/vectors.h"

namespace treadle {
namespace {

Expr depth_of(const Contraction& c) { return Facts().simplify(count_of(c.depth)); }

Expr padded_bytes(const Contraction& c, DType dtype) {
  return max(ceil_div(depth_of(c) * size_of(dtype), kCacheLine), 1) * kCacheLine;
}

Arithmetic plain_arithmetic(const Contraction& c, const Expr& factor) {
  const Expr stored = c.b_is_constant ? narrow_source(factor) : factor;
  return {.depth = c.depth,
          .a = c.a,
          .b = {stored},
          .step =
              [=](const Expr& sum, const Expr& a, const Exprs& b) {
                return fma(a, rewrite(factor, [&](const Expr& e) { return e.is(stored) ? b[0] : e; }), sum);
              },
          .epilogue = c.epilogue};
}

Arithmetic bfloat16_arithmetic(const Contraction& c, const Tiling& tiling) {
  Arithmetic m{.name = "bfloat16_", .epilogue = c.epilogue};
  add_rows(m, c, DType::BF16);
  const Expr& k = m.depth[0].var;
  const Expr rounded = cast(DType::BF16, c.b);

  m.b = {pack_word({at_depth(c, rounded, k * 2), at_depth(c, rounded, k * 2 + 1)})};
  m.step = [](const Expr& sum, const Expr& a, const Exprs& b) {
    return dot(*find_instruction("dot_bfloat16"), sum, bitcast(DType::F32, a), bitcast(DType::F32, b[0]));
  };
  Builder b;
  fill_row(b, view_row(b, m, c, DType::BF16), c, cast(DType::BF16, c.a), tiling);
  m.recode_row = b.finish();
  return m;
}

}  // namespace

Arithmetic arithmetic_of(const Contraction& c, Method method, const Tiling& tiling, const ConstantOf& constant_of) {
  switch (method) {
    case Method::Plain: return plain_arithmetic(c, c.b);
    case Method::RoundedWeights: return plain_arithmetic(c, cast(DType::F32, cast(DType::BF16, c.b)));
    case Method::BFloat16: return bfloat16_arithmetic(c, tiling);
    default: return byte_arithmetic(c, method, tiling, constant_of);
  }
}

Expr narrow_source(const Expr& b) {
  Expr narrowest = b;
  for (Expr e = b; e->op == Op::Cast || (e->op == Op::Sub && e[1]->op == Op::Const);) {
    e = Expr(e[0]);
    if (size_of(e->dtype) < size_of(narrowest->dtype) && e->dtype != DType::Bool) narrowest = e;
  }
  return narrowest;
}

Expr at_depth(const Contraction& c, const Expr& e, const Expr& position) {
  const Substitution at = at_position(c.depth, position);
  return if_else(position < depth_of(c), at(e), number(e->dtype, 0));
}

void add_rows(Arithmetic& arithmetic, const Contraction& c, DType dtype) {
  arithmetic.depth = {{variable("step"), ceil_div(depth_of(c) * size_of(dtype), 4), LoopMark::Reduction}};
  // The rows lie an odd number of lines apart, so they share no cache sets.
  const Expr lines = padded_bytes(c, dtype) / (2 * kCacheLine) * 2 + 1;
  arithmetic.of_rows = {make_buffer("rows", DType::I32, {arithmetic.slots, lines * (kCacheLine / 4)})};
  arithmetic.a = load(arithmetic.of_rows[0], {arithmetic.slot, arithmetic.depth[0].var});
}

Buffer view_row(Builder& b, const Arithmetic& arithmetic, const Contraction& c, DType dtype) {
  return b.view("row", dtype, {padded_bytes(c, dtype) / size_of(dtype)},
                address(arithmetic.of_rows[0], {arithmetic.slot, 0}));
}

void fill_row(Builder& b, const Buffer& row, const Contraction& c, const Expr& value, const Tiling& tiling) {
  const int64_t unit = kCacheLine / size_of(row->dtype);
  const int most = static_cast<int>(tiling.lanes * 4 / size_of(row->dtype));
  b.when(ne(row->shape[0], depth_of(c)), [&] {
    for (int64_t i = 0; i < unit; i += most)
      b.set(run_at(row, {row->shape[0] - unit + i}, most), broadcast(number(row->dtype, 0), most));
  });
  const Loop& inner = c.depth.back();
  const Stmt copy = store(row, {linearize(vars_of(c.depth), extents_of(c.depth))}, value);
  const auto length = as_int(inner.extent);
  const int lanes = std::min<int64_t>(most, std::bit_floor<uint64_t>(length.value_or(most)));
  b.add(nest(std::span(c.depth).first(c.depth.size() - 1), b.capture([&] {
    b.when(
        inner.extent >= lanes,
        [&] {
          b.loop("vector", ceil_div(inner.extent, lanes), LoopMark::Serial, [&](const Expr& vector) {
            // The last vector steps back to fit, since masks are slow on narrow elements.
            const Expr first = b.let("first", min(vector * lanes, inner.extent - lanes));
            const Loop lane{variable("lane"), lanes, LoopMark::Independent, LoopKind::Vectorized};
            b.add(for_loop(lane, Substitution(inner.var, first + lane.var)(copy), lanes));
          });
        },
        [&] { b.add(for_loop({inner.var, inner.extent}, copy)); });
  })));
}

Expr batch_number(const Contraction& c) { return linearize(vars_of(c.batch), extents_of(c.batch)); }

}  // namespace treadle
