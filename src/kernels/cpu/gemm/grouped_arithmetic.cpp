// Products whose factors have a scale for each group along K.
//
// The columns are codes of 2, 4, 8 or 16 bits, packed in words. An FMA turns each code into its float by the weight's
// own definition. A dot instruction multiplies the codes by rows that are rounded at run time, and the scales come
// after each group's sum.

#include <cmath>

#include "arith/estimate.h"
#include "ir/visit.h"
#include "kernels/cpu/gemm/column_codes.h"
#include "kernels/cpu/gemm/rotation.h"
#include "kernels/cpu/vectors.h"
#include "kernels/match/strides.h"
#include "support/bytes.h"
#include "support/error.h"

namespace treadle {
namespace {

class Writer {
 public:
  Writer(const Contraction& c, const Method& method, const TileShape& tile)
      : c_(c),
        method_(method),
        instruction_(method.instruction),
        tile_(tile),
        k_(*as_int(count_of(c.reduced))),
        length_(method.group),
        groups_(ceil_divide(k_, length_)),
        group_(variable("group")) {}

  Arithmetic run() {
    m_.steps = {{group_, groups_, LoopMark::Reduction}};
    const ColumnCodes codes = column_codes(m_, c_, method_, tile_.columns());
    m_.name = method_.quantized ? fmt::format("w{}_", codes.bits) : "";
    if (instruction_.is_dot()) m_.name += fmt::format("int{}_", 32 / instruction_.k);
    m_.has_groups = true;
    m_.epilogue = c_.epilogue;
    store_in_words(codes);
    if (method_.quantized) offer_codes(*method_.quantized, codes);
    if (instruction_.is_dot()) {
      multiply_integers(codes);
    } else {
      multiply_floats(codes);
    }
    return std::move(m_);
  }

 private:
  /// Which operand of the instruction a use reads, counted along all of K.
  Expr operand_number(const Expr& use) const {
    return linearize(vars_of(m_.steps), extents_of(m_.steps)) * m_.uses + use;
  }

  /// Where a code lies in its word. One shift and one mask then give all the parts of an operand.
  Expr shift_of(const Expr& use, const Expr& part, int bits) const {
    return cast(DType::I32, part * (32 / instruction_.k) + use * bits);
  }

  /// A model has no codes past the end of K.
  Expr if_inside(const Expr& position, const Expr& value) const {
    return k_ % length_ == 0 || !method_.quantized ? value : if_else(position < k_, value, number(value->dtype, 0));
  }

  void store_in_words(const ColumnCodes& codes) {
    const int per_word = 32 / codes.bits;
    const int mask = (1 << codes.bits) - 1;
    m_.uses = per_word / instruction_.k;
    if (m_.uses == 1) m_.use = 0;
    m_.steps.push_back({variable("step"), length_ / per_word, LoopMark::Reduction});
    m_.b = number(DType::I32, 0);
    Expr masks = number(DType::I32, 0);
    for (int part = 0; part < instruction_.k; ++part) {
      masks = masks | (number(DType::I32, mask) << shift_of(0, part, codes.bits));
      for (int use = 0; use < m_.uses; ++use) {
        const Expr position = operand_number(use) * instruction_.k + part;
        m_.b = m_.b | (if_inside(position, codes.at(position) & mask) << shift_of(use, part, codes.bits));
      }
    }
    m_.stored = variable_for("stored", m_.b);
    if (m_.uses > 1) m_.operand = (m_.stored >> shift_of(m_.use, 0, codes.bits)) & masks;
  }

  /// Whether `a` is one run of memory, of whole groups.
  bool reads_rows_in_place() const {
    const Exprs offsets = offsets_in(c_.a, c_.reduced);
    return c_.reduced.size() == 1 && k_ % length_ == 0 && offsets.size() == 1 &&
           estimate_stride(offsets[0], c_.reduced[0]) == 1;
  }

  void multiply_floats(const ColumnCodes& codes) {
    m_.operand = Substitution(codes.code, m_.operand)(codes.weight);
    if (reads_rows_in_place() && !method_.packs_rows) {
      m_.a = at_position(c_.reduced, operand_number(m_.use))(c_.a);
      return;
    }
    add_packed_rows(m_, groups_ * length_ * 4);
    Builder b;
    copy_row(b, b.view("row", DType::F32, {groups_ * length_}, address(m_.of_rows[0], {m_.slot, 0})), c_, c_.a,
             tile_.lanes);
    m_.pack_row = b.finish();
    m_.a = bitcast(DType::F32, load(m_.of_rows[0], {m_.slot, operand_number(m_.use)}));
  }

  /// A packed row has its codes, and then two words for each group: its scale, and what follows from its sum.
  void multiply_integers(const ColumnCodes& codes) {
    const int64_t words = length_ / instruction_.k;
    add_packed_rows(m_, groups_ * (words + 2) * 4);
    const Buffer& rows = m_.of_rows[0];
    const auto of_group = [&](const Expr& group, int i) {
      return load(rows, {m_.slot, group * 2 + groups_ * words + i});
    };
    m_.a = load(rows, {m_.slot, operand_number(m_.use)});

    Builder b;
    RowGroups groups{.count = groups_, .length = length_};
    groups.value = [&](const Expr& group, const Expr& k) { return at_position(c_.reduced, group * length_ + k)(c_.a); };
    if (!reads_rows_in_place()) {
      const Buffer row = b.alloc("row", DType::F32, {groups_ * length_});
      copy_row(b, row, c_, c_.a, tile_.lanes);
      groups.value = [row, this](const Expr& group, const Expr& k) { return load(row, {group * length_ + k}); };
    }
    if (codes.balance) groups.value = rotate_row(b, groups.value, codes.balance);
    groups.codes = [&](const Expr& group) { return address(rows, {m_.slot, group * words}); };
    groups.keep_scale = [&](const Expr& group, const Expr& scale) {
      b.set(of_group(group, 0), bitcast(DType::I32, scale));
    };

    const Affine form = affine_form(codes.weight, codes.code);
    Scaling scaling{number(DType::I32, 0), bitcast(DType::F32, of_group(group_, 0)), form.scale};
    // With a zero point among the codes, no code is further from it than the largest is from 0.
    const double zero = form.zero->op == Op::Const ? form.zero->value.f : 0.5;
    const int lowest = codes.is_signed ? -(1 << (codes.bits - 1)) : 0;
    if (form.offset || zero != std::floor(zero) || zero < lowest || zero >= lowest + (1 << codes.bits)) {
      scaling.row_sum = bitcast(DType::F32, of_group(group_, 1));
      scaling.column_offset = form.offset ? form.offset - form.zero * form.scale : -(form.zero * form.scale);
      groups.keep_sums = [&](const Expr& group, const Expr& sums) {
        b.set(of_group(group, 1), bitcast(DType::I32, cast(DType::F32, apply(Op::ReduceAdd, {sums}))));
      };
    } else if (zero != 0) {
      scaling.start = of_group(group_, 1);
      groups.keep_sums = [&](const Expr& group, const Expr& sums) {
        b.set(of_group(group, 1), start_for(b.let("sums", sums), static_cast<int>(zero)));
      };
    }
    round_rows(b, codes.rows, groups, tile_.lanes);
    m_.pack_row = b.finish();
    decode(codes, scaling);
    m_.scaling = scaling;
  }

  /// Minus the zero point times the sum of a row's codes, in the form of the instruction's sums.
  Expr start_for(const Expr& four_sums, int zero) const {
    if (!instruction_.sums_halves) return apply(Op::ReduceAdd, {four_sums}) * -zero;
    return bitcast(DType::I32, cast(DType::I16, sums_of_halves(four_sums) * -zero));
  }

  InGroup rotate_row(Builder& b, const InGroup& value, const Buffer& balance) const {
    const Buffer row = b.alloc("rotated", DType::F32, {groups_, length_});
    const auto lanes = static_cast<int>(length_);
    b.loop("group", groups_, LoopMark::Serial, [&](const Expr& group) {
      const Expr balanced = lanes_of(b, lanes, [&](const Expr& k) {
        return value(group, k) * load(balance, {batch_number(c_), group * length_ + k});
      });
      b.set(run_at(row, {group, 0}, lanes), rotated(b, balanced));
    });
    return [row](const Expr& group, const Expr& k) { return load(row, {group, k}); };
  }

  Expr position_along_k() const { return linearize(vars_of(c_.reduced), extents_of(c_.reduced)); }

  /// The code at that position, from the word that holds it.
  Expr stored_code(const ColumnCodes& codes) const {
    const Expr position = position_along_k();
    const Expr shift = shift_of(position / instruction_.k % m_.uses, position % instruction_.k, codes.bits);
    const int above = 32 - codes.bits;
    return codes.is_signed ? (m_.stored << (above - shift)) >> above : (m_.stored >> shift) & ((1 << codes.bits) - 1);
  }

  void offer_codes(const QuantizedOperand& q, const ColumnCodes& codes) {
    if (q.source->op != Op::Load) return;
    const int64_t lowest = range_of_bits(q.source).low + (codes.is_signed ? 128 : 0);
    for (const Expr& read : loads_in(c_.b)) {
      if (read->buffer == q.source->buffer)
        m_.recovery = {read, position_along_k() / (32 / codes.bits), cast(read->dtype, stored_code(codes) + lowest)};
    }
  }

  void decode(const ColumnCodes& codes, Scaling& scaling) const {
    const Expr position = position_along_k();
    scaling.weight = Substitution({codes.code, group_}, {stored_code(codes), position / length_})(codes.weight);
    scaling.step_of_weight = position / (32 / codes.bits);
    scaling.is_sign_only = !!codes.sign;
    if (codes.sign) scaling.weight = codes.sign;
  }

  const Contraction& c_;
  const Method& method_;
  const MatrixInstruction& instruction_;
  TileShape tile_;
  int64_t k_;
  int64_t length_;  ///< Of a group.
  int64_t groups_;
  Expr group_;
  Arithmetic m_;
};

}  // namespace

Arithmetic grouped_arithmetic(const Contraction& c, const Method& method, const TileShape& tile) {
  return Writer(c, method, tile).run();
}

}  // namespace treadle
