#include "ops/random.h"

#include <bit>
#include <cmath>
#include <numbers>

#include "ops/elementwise.h"
#include "ops/reduction.h"
#include "ops/table.h"

namespace treadle::ops {
namespace {

Expr word(uint64_t bits) { return {DType::U64, {.i = static_cast<int64_t>(bits)}}; }

/// SplitMix64's output function.
Expr mix(Expr z) {
  z = apply(Op::Xor, {z, z >> 30}) * word(0xbf58476d1ce4e5b9);
  z = apply(Op::Xor, {z, z >> 27}) * word(0x94d049bb133111eb);
  return apply(Op::Xor, {z, z >> 31});
}

}  // namespace

Value uniform(GraphBuilder& g, const Exprs& shape, DType dtype, std::optional<double> seed) {
  const Exprs start = seed ? Exprs{mix(word(std::bit_cast<uint64_t>(*seed)))} : Exprs();
  const Expr key =
      g.bind("key", mix(g.bind("draw", call(Service::kRandom, DType::U64, start), Sort::Data)), Sort::Data);
  const int digits = dtype == DType::F64 ? 53 : 24;
  return table(g, "random", shape, [&](Indices i) {
    const Expr bits = mix(key + cast(DType::U64, linearize(i, shape) + 1) * word(0x9e3779b97f4a7c15));
    return cast(dtype, cast(DType::I64, bits >> (64 - digits))) * std::ldexp(1.0, -digits);
  });
}

Value normal(GraphBuilder& g, const Exprs& shape, DType dtype, std::optional<double> seed) {
  const Value pairs = uniform(g, joined({2}, shape), dtype, seed);
  return g.compute("normal", shape, [&](Indices i) {
    const Expr radius = apply(Op::Sqrt, {apply(Op::Log, {1.0 - pairs(joined({0}, i))}) * -2.0});
    return radius * apply(Op::Cos, {pairs(joined({1}, i)) * (2 * std::numbers::pi)});
  });
}

Value multinomial(GraphBuilder& g, const Value& logits, const Expr& count, std::optional<double> seed) {
  require_rank(logits, 2);
  require_float(logits);
  // The greatest of the logits, each with Gumbel noise, has those chances.
  const Value noise = uniform(g, {logits.shape()[0], count, logits.shape()[1]}, DType::F64, seed);
  const Value noisy = g.compute("gumbel", noise.shape(), [&](Indices i) {
    return cast(DType::F64, logits({i[0], i[2]})) - apply(Op::Log, {-apply(Op::Log, {noise(i)})});
  });
  return arg_extremum(g, Op::Max, noisy, 2, false, false);
}

std::span<const TableRow> random_rows() {
  static constexpr TableRow kRows[] = {row<normal>("normal"), row<uniform>("uniform")};
  return kRows;
}

}  // namespace treadle::ops
