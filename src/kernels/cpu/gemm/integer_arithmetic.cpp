// Quantized products. The instructions multiply narrow integers of fixed signs, with no zero points, so
//
//   sum (a - za) (b - zb) = sum a b - zb sum a - za sum (b - zb)
//
// An instruction that saturates clamps the sum of each two products to 16 bits. That is harmless unless their weights
// add up to more than 128, which few do. Those are halved, and their other halves take extra steps. So the result is
// always exact. Where many do, the product runs on int16 instead.

#include <algorithm>

#include "arith/estimate.h"
#include "ir/dot.h"
#include "ir/visit.h"
#include "kernels/cpu/gemm/arithmetic.h"
#include "kernels/cpu/vectors.h"
#include "kernels/match/constant_matrix.h"
#include "support/bytes.h"
#include "support/error.h"

namespace treadle {
namespace {

constexpr int kLargestSafePair = 128;

/// The same factor, with codes of a dtype that is at least as wide.
IntegerFactor with_dtype(const IntegerFactor& factor, DType dtype) {
  const DType own = factor.codes->dtype;
  const bool fits = own == dtype || (size_of(own) < size_of(dtype) && (is_signed(dtype) || !is_signed(own)));
  if (fits) return {cast(dtype, factor.codes), factor.zero};
  // Flipping the top bit moves the codes by half their range, and the zero point moves with them.
  const int half = 1 << ((8 * size_of(dtype)) - 1);
  return {apply(Op::Xor, {cast(dtype, factor.codes), Expr(dtype, {.i = half})}),
          factor.zero + (is_signed(dtype) ? -half : half)};
}

Exprs halved_where_unsafe(Exprs weights) {
  for (int i : {0, 2}) {
    const Expr is_safe =
        apply(Op::Abs, {cast(DType::I32, weights[i]) + cast(DType::I32, weights[i + 1])}) <= kLargestSafePair;
    for (int j : {i, i + 1}) weights[j] = select(is_safe, weights[j], weights[j] >> 1);
  }
  return weights;
}

/// The tables of `Arithmetic::extra_steps`, for what `halved_where_unsafe` leaves out.
std::vector<std::pair<Buffer, Tensor>> other_halves(const ConstantMatrix& matrix, int64_t columns,
                                                    const TileShape& tile) {
  const int64_t width = tile.lanes;
  const int flip = matrix.tensor->dtype == DType::U8 ? 0x80 : 0;
  const int64_t length = std::ssize(matrix.along_k);
  std::vector<int32_t> starts = {0};
  std::vector<int32_t> steps;
  std::vector<int32_t> words;
  const auto add_vector = [&](int64_t first, int64_t count) {
    // A last weight with no partner is safe.
    for (int64_t k = 0; k + 1 < length; k += 2) {
      const char* const runs[] = {matrix.tensor->bytes.data() + matrix.along_k[k],
                                  matrix.tensor->bytes.data() + matrix.along_k[k + 1]};
      for (int64_t j = 0; j < count; ++j) {
        const auto weight = [&](int i) { return static_cast<int8_t>(runs[i][matrix.features[first + j]] ^ flip); };
        if (std::abs(weight(0) + weight(1)) <= kLargestSafePair) continue;
        if (std::ssize(steps) == starts.back() || steps.back() != k / 4) {
          steps.push_back(static_cast<int32_t>(k / 4));
          words.resize(words.size() + width);
        }
        for (int i : {0, 1})
          words[words.size() - width + j] |= ((weight(i) - (weight(i) >> 1)) & 0xff) << (8 * ((k + i) % 4));
      }
    }
    starts.push_back(static_cast<int32_t>(steps.size()));
  };
  for (int64_t batch = 0; batch < std::ssize(matrix.features); batch += columns) {
    for (int64_t first = 0; first < round_up(columns, tile.columns()); first += width)
      add_vector(batch + first, std::min(width, columns - first));
  }
  const auto table = [](const char* name, std::vector<int32_t>& values) {
    values.push_back(0);
    // Its length stays out of the kernel, so that layers of one shape share their code.
    return std::pair(make_buffer(name, DType::I32, {kMaxSize}),
                     copy_to_tensor({DType::I32, {std::ssize(values)}, {}, values.data()}));
  };
  return {table("starts", starts), table("steps", steps), table("halves", words)};
}

/// The codes of a `b` that is an `IntegerFactor`.
std::optional<ConstantMatrix> constant_codes(const Contraction& c, const ConstantOf& constant_of) {
  std::vector<Loop> features = c.batch;
  features.push_back(c.column);
  return as_constant_matrix(as_integer_factor(c.b, c)->codes, features, c.reduced, constant_of);
}

/// For an instruction on int16: a panel keeps four unsigned bytes in a word, which are the operands of two uses. If
/// it can, it subtracts their zero point as it widens them. Returns what is left of that.
Expr store_as_bytes(Arithmetic& m, const Contraction& c, const IntegerFactor& weight) {
  m.steps[0].extent = ceil_div(m.steps[0].extent, 2);
  m.uses = 2;
  m.a = Substitution(m.steps[0].var, m.steps[0].var * 2 + m.use)(m.a);
  const Exprs parts = parts_of_step(m, c, weight.codes);
  m.b = pack_word({parts[0], parts[2], parts[1], parts[3]});
  m.stored = variable_for("stored", m.b);
  m.operand = (m.stored >> cast(DType::I32, m.use * 8)) & 0x00ff00ff;
  const int64_t zero = as_int(weight.zero).value_or(0);
  if (zero <= 0 || zero > 255) return weight.zero;
  // Both halves at once. With their top bits set meanwhile, neither borrows from the other.
  const auto in_both = [](int64_t half) { return Expr(DType::I32, {.i = half * 0x10001}); };
  m.operand = apply(Op::Xor, {m.operand + in_both(0x8000 - zero), in_both(0x8000)});
  return number(DType::I32, 0);
}

/// Fills `table` with `factor` times the sum of each column.
Stmt sum_columns(const Contraction& c, const Buffer& table, const Expr& factor) {
  constexpr int64_t kRun = 64;
  Builder b;
  const Expr runs = ceil_div(c.column.extent, kRun);
  b.parallel("run", table->shape[0] * runs, grain_for(count_of(c.reduced) * kRun), [&](const Expr& run) {
    const Buffer sums = b.alloc("sums", DType::I32, {kRun});
    enter(b, c.batch, run / runs);
    const Expr first = b.let("first", run % runs * kRun);
    const Loop lane{variable("lane"), piece_of(c.column.extent, first, kRun), LoopMark::Independent,
                    LoopKind::Vectorized};
    const Expr sum = load(sums, {lane.var});
    const auto for_columns = [&](const Expr& place, const Expr& value) {
      return Substitution(c.column.var, first + lane.var)(for_loop(lane, store(place->buffer, place->args, value)));
    };
    b.add(for_columns(sum, number(DType::I32, 0)));
    b.add(nest(c.reduced, for_columns(sum, sum + c.b)));
    b.add(for_columns(load(table, {batch_number(c), c.column.var}), sum * factor));
  });
  return b.finish();
}

}  // namespace

std::optional<IntegerFactor> as_integer_factor(const Expr& factor, const Contraction& c) {
  const bool is_shifted = factor->op == Op::Sub && !uses_any(factor[1], vars_of(c.reduced));
  const Expr& widened = is_shifted ? factor[0] : factor;
  if (factor->dtype != DType::I32 || widened->op != Op::Cast || !is_integer(widened[0]->dtype) ||
      size_of(widened[0]->dtype) >= 4)
    return std::nullopt;
  return IntegerFactor{widened[0], is_shifted ? factor[1] : number(DType::I32, 0)};
}

bool seldom_saturates(const Contraction& c, const ConstantOf& constant_of, int lanes) {
  const auto matrix = c.b_is_constant ? constant_codes(c, constant_of) : std::nullopt;
  if (!matrix) return false;
  constexpr int64_t kSamples = 4096;
  const int64_t pairs = std::ssize(matrix->along_k) / 2;
  const int shift = matrix->tensor->dtype == DType::U8 ? 128 : 0;
  int64_t unsafe = 0;
  for (int64_t i = 0; pairs > 0 && i < kSamples; ++i) {
    const auto weight = [&](int j) {
      return matrix->at(i * std::ssize(matrix->features) / kSamples, (i * 7919 % pairs * 2) + j).i - shift;
    };
    unsafe += std::abs(weight(0) + weight(1)) > kLargestSafePair;
  }
  // A step has two pairs for each lane. Measured on a Zen 3: int16 is faster once a tenth of the steps have extra ones.
  return unsafe * 2 * lanes * 10 <= kSamples;
}

Arithmetic integer_arithmetic(const Contraction& c, const MatrixInstruction& instruction, const TileShape& tile,
                              const ConstantOf& constant_of) {
  const IntegerFactor given[] = {*as_integer_factor(c.a, c), *as_integer_factor(c.b, c)};
  const IntegerFactor input = with_dtype(given[0], instruction.a);
  const bool stays_bytes = c.b_is_constant && size_of(given[1].codes->dtype) < size_of(instruction.b);
  IntegerFactor weight = with_dtype(given[1], stays_bytes ? DType::U8 : instruction.b);
  const int bits = 8 * std::max(size_of(given[0].codes->dtype), size_of(given[1].codes->dtype));
  Arithmetic m = packed_arithmetic(fmt::format("int{}_", bits), c, instruction);
  const Exprs weights = parts_of_step(m, c, weight.codes);
  m.b = pack_word(instruction.saturates ? halved_where_unsafe(weights) : weights);
  if (stays_bytes) weight.zero = store_as_bytes(m, c, weight);
  if (instruction.saturates)
    m.extra_steps = other_halves(*constant_codes(c, constant_of), *as_int(c.column.extent), tile);

  Builder b;
  const Buffer row = pack_row(b, m, c, input.codes, tile.lanes);
  Expr excess = number(DType::I32, 0);
  if (!is_int(weight.zero, 0)) {
    const Expr sum = b.cell("sum", number(DType::I32, 0));
    const Loop k{variable("k"), row->shape[0], LoopMark::Reduction, LoopKind::Vectorized};
    b.loop(k, [&] { b.set(sum, sum + cast(DType::I32, load(row, {k.var}))); });
    const Expr kept = load(m.of_rows.emplace_back(make_buffer("row_sums", DType::I32, {m.slots})), {m.slot});
    b.set(kept, sum);
    excess = kept * weight.zero;
  }
  m.pack_row = b.finish();
  if (!is_int(input.zero, 0)) {
    const Expr one = number(DType::I32, 1);
    const bool is_fixed = input.zero->op == Op::Const;
    const Buffer sums = make_buffer("column_sums", DType::I32, {count_of(c.batch), c.column.extent});
    m.of_columns = {{sums, sum_columns(c, sums, is_fixed ? input.zero : one)}};
    excess = excess + load(sums, {batch_number(c), c.column.var}) * (is_fixed ? one : input.zero);
  }
  m.epilogue = rewrite_exprs(c.epilogue, [&](const Expr& e) { return e->buffer == c.sums ? e - excess : e; });
  return m;
}

}  // namespace treadle
