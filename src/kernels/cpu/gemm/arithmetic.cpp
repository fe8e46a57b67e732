// The operands of FMAs and of dot products of floats, and what all dot products share.

#include "kernels/cpu/gemm/arithmetic.h"

#include <bit>

#include "arith/facts.h"
#include "ir/dot.h"
#include "ir/visit.h"
#include "kernels/cpu/vectors.h"
#include "support/bytes.h"

namespace treadle {
namespace {

Expr k_of(const Contraction& c) { return Facts().simplify(count_of(c.reduced)); }

Expr padded_bytes(const Contraction& c, DType dtype) {
  return max(ceil_div(k_of(c) * size_of(dtype), kCacheLine), 1) * kCacheLine;
}

/// Constant weights keep their own dtype, if that is narrower.
Arithmetic fma_arithmetic(const Contraction& c, const Expr& factor) {
  Arithmetic m{
      .steps = c.reduced, .a = c.a, .b = c.b_is_constant ? narrow_source(factor) : factor, .epilogue = c.epilogue};
  m.recovery = {m.b, linearize(vars_of(c.reduced), extents_of(c.reduced))};
  if (m.b.is(factor)) return m;
  m.stored = variable_for("stored", m.b);
  m.operand = rewrite(factor, [&](const Expr& e) { return e.is(m.b) ? m.stored : e; });
  return m;
}

/// The same, with `a` converted once, into packed rows.
Arithmetic with_packed_rows(const Arithmetic& plain, const Contraction& c, const MatrixInstruction& instruction,
                            int lanes) {
  Arithmetic m = packed_arithmetic("", c, instruction);
  m.a = bitcast(instruction.a, m.a);
  m.b = at_position(c.reduced, m.steps[0].var)(plain.b);
  m.stored = plain.stored;
  m.operand = plain.operand;
  m.recovery = plain.recovery;
  Builder b;
  pack_row(b, m, c, c.a, lanes);
  m.pack_row = b.finish();
  return m;
}

Arithmetic float_dot_arithmetic(const Contraction& c, const MatrixInstruction& instruction, int lanes) {
  Arithmetic m = packed_arithmetic(std::string(str(instruction.b)) + "_", c, instruction);
  m.b = pack_word(parts_of_step(m, c, cast(instruction.b, c.b)));
  Builder b;
  pack_row(b, m, c, cast(instruction.a, c.a), lanes);
  m.pack_row = b.finish();
  return m;
}

}  // namespace

Arithmetic arithmetic_of(const Contraction& c, const Method& method, const TileShape& tile,
                         const ConstantOf& constant_of) {
  const MatrixInstruction& instruction = method.instruction;
  if (method.group != 0) return grouped_arithmetic(c, method, tile);
  if (!instruction.is_dot()) {
    const Arithmetic plain = fma_arithmetic(c, method.rounds_weights ? cast(DType::F32, cast(DType::BF16, c.b)) : c.b);
    return method.packs_rows ? with_packed_rows(plain, c, instruction, tile.lanes) : plain;
  }
  return is_float(instruction.sum) ? float_dot_arithmetic(c, instruction, tile.lanes)
                                   : integer_arithmetic(c, instruction, tile, constant_of);
}

Expr narrow_source(const Expr& b) {
  Expr narrowest = b;
  for (Expr e = b; e->op == Op::Cast || (e->op == Op::Sub && e[1]->op == Op::Const);) {
    e = Expr(e[0]);
    if (size_of(e->dtype) < size_of(narrowest->dtype) && e->dtype != DType::Bool) narrowest = e;
  }
  return narrowest;
}

Arithmetic packed_arithmetic(std::string name, const Contraction& c, const MatrixInstruction& instruction) {
  Arithmetic m{.name = std::move(name), .epilogue = c.epilogue};
  m.steps = {{variable("step"), ceil_div(k_of(c), instruction.k), LoopMark::Reduction}};
  add_packed_rows(m, padded_bytes(c, instruction.a));
  m.a = load(m.of_rows[0], {m.slot, m.steps[0].var});
  return m;
}

void add_packed_rows(Arithmetic& arithmetic, const Expr& bytes) {
  // The rows lie an odd number of lines apart, so they share no cache sets.
  const Expr lines = ceil_div(bytes, kCacheLine) / 2 * 2 + 1;
  arithmetic.of_rows = {make_buffer("rows", DType::I32, {arithmetic.slots, lines * (kCacheLine / 4)})};
}

Exprs parts_of_step(const Arithmetic& arithmetic, const Contraction& c, const Expr& e) {
  const int count = 4 / size_of(e->dtype);
  Exprs parts;
  for (int i = 0; i < count; ++i) {
    const Expr position = arithmetic.steps[0].var * count + i;
    parts.push_back(if_else(position < k_of(c), at_position(c.reduced, position)(e), number(e->dtype, 0)));
  }
  return parts;
}

Buffer pack_row(Builder& b, const Arithmetic& arithmetic, const Contraction& c, const Expr& value, int word_lanes) {
  Buffer row = b.view("row", value->dtype, {padded_bytes(c, value->dtype) / size_of(value->dtype)},
                      address(arithmetic.of_rows[0], {arithmetic.slot, 0}));
  copy_row(b, row, c, value, word_lanes);
  return row;
}

void copy_row(Builder& b, const Buffer& row, const Contraction& c, const Expr& value, int word_lanes) {
  const int64_t tail = round_up(as_int(row->shape[0] - k_of(c)).value_or(1), kCacheLine / size_of(row->dtype));
  const int most = word_lanes * 4 / size_of(row->dtype);
  b.when(ne(row->shape[0], k_of(c)), [&] {
    for (int64_t i = 0; i < tail; i += most)
      b.set(run_at(row, {row->shape[0] - tail + i}, most), broadcast(number(row->dtype, 0), most));
  });
  const Loop& inner = c.reduced.back();
  const Stmt copy = store(row, {linearize(vars_of(c.reduced), extents_of(c.reduced))}, value);
  const auto length = as_int(inner.extent);
  const int lanes = std::min<int64_t>(most, std::bit_floor<uint64_t>(length.value_or(most)));
  b.add(nest(std::span(c.reduced).first(c.reduced.size() - 1), b.capture([&] {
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
