#include "kernels/cpu/gemm/column_codes.h"

#include <cmath>

#include "arith/estimate.h"
#include "ir/visit.h"
#include "kernels/cpu/gemm/rotation.h"
#include "kernels/cpu/vectors.h"

namespace treadle {
namespace {

/// The same weights with codes of the other signedness.
ColumnCodes shifted(ColumnCodes codes, int shift) {
  codes.is_signed = shift < 0;
  codes.at = [shift, at = codes.at](const Expr& position) { return at(position) + shift; };
  codes.weight = Substitution(codes.code, codes.code - shift)(codes.weight);
  return codes;
}

class Writer {
 public:
  Writer(Arithmetic& arithmetic, const Contraction& c, const Method& method, int64_t width)
      : m_(arithmetic),
        c_(c),
        instruction_(method.instruction),
        width_(width),
        k_(*as_int(count_of(c.reduced))),
        length_(method.group),
        group_(m_.steps[0].var),
        groups_(m_.steps[0].extent) {}

  ColumnCodes given(const QuantizedOperand& q) {
    ColumnCodes codes{.bits = q.bits, .code = q.code, .weight = with_tables(q.weight, q)};
    codes.at = [q](const Expr& position) {
      return Substitution({q.group.var, q.member.var},
                          {position / q.group_length(), position % q.group_length()})(q.codes);
    };
    if (!instruction_.is_dot()) return codes;
    const double largest = (1 << q.bits) - 1;
    const double terms = static_cast<double>(length_) / (instruction_.sums_halves ? 2 : 1);
    codes.rows = row_format(instruction_, length_, largest, largest * std::sqrt(terms));
    return q.bits == 8 && instruction_.a == DType::I8 ? shifted(codes, -128) : codes;
  }

  ColumnCodes rounded() {
    const CodeFormat format = format_for(instruction_, length_);
    ColumnCodes codes{.bits = 8 * size_of(format.dtype), .is_signed = true, .rows = format};
    if (format.dtype == DType::I8) {
      codes.balance = add_balance();
      codes.sign = add_signs();
    }
    const auto fill = [&](Builder& b, const Expr& group, const Expr& first) -> Entries {
      const Buffer floats = load_group(b, group, first, codes.balance);
      const Buffer scales =
          find_column_scales(b, format, width_, [&](const Expr& k, const Expr& j) { return load(floats, {k, j}); });
      return [scales](const Expr& j) { return load(scales, {j}); };
    };
    const Expr scale = entry_of(add_table("scales", groups_, fill, DType::F32), group_);
    codes.weight = cast(DType::F32, codes.code) * scale;

    Builder b;
    const Buffer floats = load_group(b, group_, m_.first_column, codes.balance);
    m_.open_group = b.finish();
    codes.at = [=, first = group_ * length_, j = c_.column.var % width_,
                has_signs = !!codes.sign](const Expr& position) {
      const Expr x = load(floats, {position - first, j});
      const Expr code = nearest_integer(x / scale);
      // An infinity times a weight that has rounded to zero would be NaN.
      return has_signs ? code : select(x > 0.0, max(code, 1), select(x < 0.0, min(code, -1), code));
    };
    return instruction_.a == DType::U8 ? shifted(codes, static_cast<int>(format.largest)) : codes;
  }

 private:
  /// Makes a table with an entry for each column and each of `count` groups, laid out by panels. `fill` gets a group
  /// and a panel's first column, and returns a function of the column in the panel.
  using Entries = std::function<Expr(const Expr& j)>;
  Buffer add_table(const char* name, const Expr& count,
                   const std::function<Entries(Builder&, const Expr& group, const Expr& first)>& fill, DType dtype) {
    const Exprs extents = {count_of(c_.batch), ceil_div(c_.column.extent, width_), count};
    Buffer table = make_buffer(name, dtype, {extents[0], extents[1], count, width_});
    Builder b;
    b.parallel("entry", product(extents), grain_for(length_ * width_), [&](const Expr& index) {
      Exprs at = delinearize(index, extents);
      for (Expr& each : at) each = b.let("at", each);
      enter(b, c_.batch, at[0]);
      const Entries entry = fill(b, at[2], at[1] * width_);
      b.loop("j", width_, LoopKind::Vectorized,
             [&](const Expr& j) { b.store(table, {at[0], at[1], at[2], j}, entry(j)); });
    });
    m_.of_columns.emplace_back(table, b.finish());
    return table;
  }

  Expr entry_of(const Buffer& table, const Expr& group) const {
    return load(table, {batch_number(c_), c_.column.var / width_, group, c_.column.var % width_});
  }

  /// Zero past the last column.
  Expr at_column(const Expr& e, const Expr& column) const {
    const Expr exists = is_int(c_.column.extent % width_, 0) ? true : column < c_.column.extent;
    return if_else(exists, Substitution(c_.column.var, column)(e), number(e->dtype, 0));
  }

  /// A weight's definition, with its scales and zero points read from tables that keep their narrow types.
  Expr with_tables(const Expr& e, const QuantizedOperand& q) {
    if (e.is(q.code) || e->op == Op::Const) return e;
    if (uses(e, q.code) || (e->op == Op::Cast && size_of(e[0]->dtype) <= size_of(e->dtype))) {
      Exprs args = e->args;
      for (Expr& arg : args) arg = with_tables(arg, q);
      return with_args(e, args);
    }
    DType dtype = e->dtype;
    if (is_integer(dtype) && range_of_bits(e).low >= -128 && range_of_bits(e).high <= 127) dtype = DType::I8;
    const auto fill = [&](Builder&, const Expr& group, const Expr& first) -> Entries {
      return
          [=, this](const Expr& j) { return at_column(Substitution(q.group.var, group)(cast(dtype, e)), first + j); };
    };
    if (!uses(e, q.group.var)) return cast(e->dtype, entry_of(add_table("terms", 1, fill, dtype), 0));
    return cast(e->dtype,
                entry_of(add_table("terms", q.group.extent, fill, dtype), group_ / (q.group_length() / length_)));
  }

  /// Zero past the end of K.
  Expr float_at(const Expr& position, const Expr& column) const {
    return if_else(position < k_, at_column(at_position(c_.reduced, position)(c_.b), column), number(DType::F32, 0));
  }

  /// One group of a panel, as the floats that are to be rounded.
  Buffer load_group(Builder& b, const Expr& group, const Expr& first, const Buffer& balance) const {
    Buffer floats = b.alloc("floats", DType::F32, {length_, width_});
    b.loop("k", length_, LoopKind::Plain, [&](const Expr& k) {
      const Expr position = b.let("position", group * length_ + k);
      const Expr factor =
          balance
              ? b.let("factor",
                      1.0 / max(load(balance, {batch_number(c_), position}) * static_cast<double>(length_), 0x1p-60))
              : Expr();
      b.loop("j", width_, LoopKind::Vectorized, [&](const Expr& j) {
        const Expr weight = float_at(position, first + j);
        b.store(floats, {k, j}, factor ? weight * factor : weight);
      });
    });
    if (balance) rotate_columns(b, floats);
    return floats;
  }

  /// A channel with small weights tends to have large inputs, so a part of its size moves from one to the other.
  /// Measured on text encoders: the fourth root gains most, and more than the square root does harm.
  Buffer add_balance() {
    Buffer balance = make_buffer("balance", DType::F32, {count_of(c_.batch), groups_ * length_});
    Builder b;
    b.parallel("group", balance->shape[0] * groups_, 1, [&](const Expr& index) {
      enter(b, c_.batch, index / groups_);
      b.loop("k", length_, LoopKind::Plain, [&](const Expr& k) {
        const Expr position = b.let("position", index % groups_ * length_ + k);
        const Expr mean = b.cell("mean", number(DType::F32, 0));
        const Loop column{variable("column"), c_.column.extent, LoopMark::Reduction, LoopKind::Vectorized};
        const Expr share = 1.0 / cast(DType::F32, c_.column.extent);
        b.loop(column, [&] { b.set(mean, mean + apply(Op::Abs, {float_at(position, column.var)}) * share); });
        // The division undoes the gain of the two rotations.
        b.store(balance, {batch_number(c_), position},
                apply(Op::Sqrt, {apply(Op::Sqrt, {mean})}) / static_cast<double>(length_));
      });
    });
    m_.of_columns.emplace_back(balance, b.finish());
    return balance;
  }

  /// Two bits for each weight. Only a row with an infinity reads them.
  Expr add_signs() {
    constexpr int kInWord = 16;
    const auto fill = [&](Builder& b, const Expr& word, const Expr& first) -> Entries {
      const Buffer bits = b.alloc("bits", DType::I32, {width_});
      b.loop("j", width_, LoopKind::Vectorized, [&](const Expr& j) { b.store(bits, {j}, 0); });
      b.loop("k", kInWord, LoopMark::Serial, [&](const Expr& k) {
        b.loop("j", width_, LoopKind::Vectorized, [&](const Expr& j) {
          const Expr weight = b.let("weight", float_at(word * kInWord + k, first + j));
          const Expr sign = cast(DType::I32, weight > 0.0) + cast(DType::I32, weight >= 0.0);
          b.store(bits, {j}, load(bits, {j}) | (sign << cast(DType::I32, k * 2)));
        });
      });
      return [bits](const Expr& j) { return load(bits, {j}); };
    };
    const Expr position = linearize(vars_of(c_.reduced), extents_of(c_.reduced));
    const Expr word = entry_of(add_table("signs", ceil_div(k_, kInWord), fill, DType::I32), position / kInWord);
    return cast(DType::F32, ((word >> cast(DType::I32, position % kInWord * 2)) & 3) - 1) * 0x1p-60;
  }

  Arithmetic& m_;
  const Contraction& c_;
  const MatrixInstruction& instruction_;
  int64_t width_;
  int64_t k_;
  int64_t length_;  ///< Of a group.
  Expr group_;
  Expr groups_;
};

}  // namespace

ColumnCodes column_codes(Arithmetic& arithmetic, const Contraction& c, const Method& method, int64_t panel_width) {
  Writer writer(arithmetic, c, method, panel_width);
  return method.quantized ? writer.given(*method.quantized) : writer.rounded();
}

}  // namespace treadle
