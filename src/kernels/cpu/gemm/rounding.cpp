#include "kernels/cpu/gemm/rounding.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "ir/dot.h"
#include "kernels/cpu/vectors.h"

namespace treadle {
namespace {

constexpr double kRounder = 0x1.8p23;  ///< Adding it leaves the nearest integer in the low bits.
constexpr int kRounderBits = 0x4b400000;
/// A sum of squares starts from this. It makes up for squares that underflow, and keeps the sum from being subnormal.
constexpr double kLeastSquares = 0x1p-110;

/// The square root of the number of codes that go into one sum.
double root_of_terms(const CodeFormat& format) {
  return std::sqrt(static_cast<double>(format.group) / (format.in_halves ? 2 : 1));
}

Expr scale_for(const CodeFormat& format, const Expr& largest, const Expr& squares) {
  Expr scale = scale_for(format, largest);
  if (format.norm == 0) return scale;
  // Rounding moves each code by less than 1.
  const double norm = format.norm - root_of_terms(format) - 1;
  // The second bound holds where the squares overflow or underflow.
  const Expr bound = min(apply(Op::Sqrt, {squares}) * (1 / norm), largest * (root_of_terms(format) / norm));
  return max(scale, bound);
}

/// Adds the halves of a vector until four lanes are left.
Expr folded_to_four(Builder& b, Expr vector) {
  for (int half = vector->lanes / 2; half >= 4; half /= 2) {
    const auto part = [&](int first) { return shuffle(vector, vector, half, [&](int lane) { return first + lane; }); };
    vector = b.let("folded", part(0) + part(half));
  }
  return vector;
}

}  // namespace

CodeFormat format_for(const MatrixInstruction& instruction, int64_t group) {
  // Each norm is the root of the largest sum.
  if (instruction.k == 2) return {DType::I16, group, 32767, 46340};
  // One factor is shifted to be unsigned, and two products must not saturate: 2 * 180 * 90 < 2^15.
  if (instruction.sums_halves) return {DType::I8, group, 90, 181, true};
  return {DType::I8, group, 127, 0};
}

CodeFormat row_format(const MatrixInstruction& instruction, int64_t group, double column_code, double column_norm) {
  CodeFormat format = format_for(instruction, group);
  const auto most = static_cast<double>(highest(instruction.sums_halves ? DType::I16 : DType::I32).i);
  format.largest = std::min(static_cast<double>(highest(format.dtype).i), std::floor(most / 2 / column_code));
  format.norm = format.largest * root_of_terms(format) * column_norm <= most ? 0 : most / column_norm;
  return format;
}

const MatrixInstruction* int16_instruction(const Target& target) {
  const auto found = std::ranges::find_if(
      dot_instructions(), [&](const MatrixInstruction& each) { return each.a == DType::I16 && target.has(each); });
  return found == dot_instructions().end() ? nullptr : &*found;
}

void round_rows(Builder& b, const CodeFormat& format, const RowGroups& groups, int lanes) {
  // Several vectors at once hide the latency of the sums, and fill a vector of narrow codes.
  const auto width = static_cast<int>(std::gcd(as_int(groups.length).value_or(16), 4 * lanes));
  const auto for_each_vector = [&](const Expr& group, const std::function<void(const Expr&, const Expr&)>& body) {
    b.loop("vector", groups.length / width, LoopMark::Serial, [&](const Expr& vector) {
      body(vector * width,
           lanes_of(b, width, [&](const Expr& lane) { return groups.value(group, vector * width + lane); }));
    });
  };
  const Buffer largest = b.alloc("largest", DType::I32, {groups.count});
  const Buffer squares = b.alloc("squares", DType::F32, {groups.count});
  b.loop("group", groups.count, LoopMark::Serial, [&](const Expr& group) {
    const Expr most = b.cell("most", broadcast(number(DType::I32, 0), width));
    const Expr sum = b.cell("sum", broadcast(number(DType::F32, kLeastSquares), width));
    for_each_vector(group, [&](const Expr&, const Expr& x) {
      b.set(most, max(most, magnitude_bits(x)));
      if (format.norm != 0) b.set(sum, fma(x, x, sum));
    });
    b.store(largest, {group}, apply(Op::ReduceMax, {most}));
    if (format.norm == 0) return;
    b.store(squares, {group},
            format.in_halves ? apply(Op::ReduceMax, {sums_of_halves(folded_to_four(b, sum))})
                             : apply(Op::ReduceAdd, {sum}));
  });

  // A root and a division are slow, so the groups share vectors of them. The last vector steps back to fit.
  const Buffer scales = b.alloc("scales", DType::F32, {groups.count});
  const Buffer inverses = b.alloc("inverses", DType::F32, {groups.count});
  const auto together =
      static_cast<int>(groups.count < 4 ? 1 : std::bit_floor<uint64_t>(std::min<int64_t>(groups.count, lanes)));
  b.loop("vector", ceil_div(groups.count, together), LoopMark::Serial, [&](const Expr& vector) {
    const Expr first = b.let("first", min(vector * together, groups.count - together));
    const auto own = [&](const Buffer& all) { return run_at(all, {first}, together); };
    const Expr scale = b.let("scale", scale_for(format, bitcast(DType::F32, own(largest)), own(squares)));
    b.set(own(scales), scale);
    b.set(own(inverses), 1.0 / scale);
  });

  b.loop("group", groups.count, LoopMark::Serial, [&](const Expr& group) {
    groups.keep_scale(group, load(scales, {group}));
    const Expr inverse = b.let("inverse", load(inverses, {group}));
    const Buffer codes = b.view("codes", format.dtype, {groups.length}, groups.codes(group));
    const Expr sum = groups.keep_sums ? b.cell("sum", broadcast(number(DType::I32, 0), width)) : Expr();
    for_each_vector(group, [&](const Expr& first, const Expr& x) {
      const Expr rounded = b.let("rounded", bitcast(DType::I32, fma(x, inverse, kRounder)));
      b.set(run_at(codes, {first}, width), cast(format.dtype, rounded));
      if (sum) b.set(sum, sum + rounded);
    });
    if (sum) groups.keep_sums(group, folded_to_four(b, sum) - cast(DType::I32, groups.length / 4) * kRounderBits);
  });
}

Buffer find_column_scales(Builder& b, const CodeFormat& format, int64_t width, const InColumn& value) {
  const auto for_each_column = [&](const std::function<void(const Expr&)>& body) {
    b.loop("j", width, LoopKind::Vectorized, body);
  };
  const Buffer largest = b.alloc("largest", DType::I32, {width});
  const Buffer squares = b.alloc("squares", DType::F32, {2, width});
  for_each_column([&](const Expr& j) {
    b.store(largest, {j}, 0);
    for (const int half : {0, 1}) b.store(squares, {half, j}, kLeastSquares);
  });
  b.loop("pair", format.group / 2, LoopMark::Serial, [&](const Expr& pair) {
    for_each_column([&](const Expr& j) {
      const Expr x = b.let("x", value(pair * 2, j));
      const Expr y = b.let("y", value(pair * 2 + 1, j));
      b.store(largest, {j}, max(load(largest, {j}), max(magnitude_bits(x), magnitude_bits(y))));
      b.store(squares, {pair % 2, j}, fma(x, x, fma(y, y, load(squares, {pair % 2, j}))));
    });
  });
  Buffer scales = b.alloc("scales", DType::F32, {width});
  for_each_column([&](const Expr& j) {
    const Expr both = apply(format.in_halves ? Op::Max : Op::Add, {load(squares, {0, j}), load(squares, {1, j})});
    b.store(scales, {j}, scale_for(format, bitcast(DType::F32, load(largest, {j})), both));
  });
  return scales;
}

void round_columns(Builder& b, const CodeFormat& format, const Buffer& words, const InColumn& value) {
  const int64_t width = words->shape[1]->value.i;
  const Buffer scales = find_column_scales(b, format, width, value);
  const Buffer inverses = b.alloc("inverses", DType::F32, {width});
  b.loop("j", width, LoopKind::Vectorized, [&](const Expr& j) {
    b.store(words, {format.group / 2, j}, bitcast(DType::I32, load(scales, {j})));
    b.store(inverses, {j}, 1.0 / load(scales, {j}));
  });
  b.loop("pair", format.group / 2, LoopMark::Serial, [&](const Expr& pair) {
    b.loop("j", width, LoopKind::Vectorized, [&](const Expr& j) {
      const auto code = [&](int i) {
        return cast(DType::I16, nearest_integer(value(pair * 2 + i, j) * load(inverses, {j})));
      };
      b.store(words, {pair, j}, pack_word({code(0), code(1)}));
    });
  });
}

Expr sums_of_halves(const Expr& four_sums) {
  const auto every_other = [&](int first) {
    return shuffle(four_sums, four_sums, 2, [&](int lane) { return (lane * 2) + first; });
  };
  return every_other(0) + every_other(1);
}

Expr nearest_integer(const Expr& x) { return bitcast(DType::I32, x + kRounder) - kRounderBits; }

Expr scale_for(const CodeFormat& format, const Expr& largest) { return max(largest * (1 / format.largest), 0x1p-126); }

Expr magnitude_bits(const Expr& x) { return bitcast(DType::I32, x) & 0x7fffffff; }

}  // namespace treadle
