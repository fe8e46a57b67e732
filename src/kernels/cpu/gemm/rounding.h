#pragma once

// Rounds floats to the integer codes that a dot instruction multiplies. Each group of neighbours along K has a scale.
//
// By the Cauchy-Schwarz inequality, a sum of products is at most the product of the two groups' Euclidean norms. So a
// scale bounds the norm of its codes as well as the largest of them, and no sum can overflow, whatever the data.
//
// A group with an infinity or a NaN gets a scale that is not finite, and so does every result that it has a part in.
// Kernels compute those results again in floats.

#include "ir/builder.h"
#include "target/target.h"

namespace treadle {

struct CodeFormat {
  DType dtype = DType::I16;
  int64_t group = 0;  ///< The most codes with one scale. A multiple of 16.
  double largest = 0;
  double norm = 0;         ///< Of the codes that go into one sum. With 0, `largest` is enough.
  bool in_halves = false;  ///< Whether every other pair of codes goes into another sum.
};

/// The format of both factors, if Treadle rounds both.
CodeFormat format_for(const MatrixInstruction& instruction, int64_t group);
/// The format of rows that meet columns whose codes have at most this size and this norm.
CodeFormat row_format(const MatrixInstruction& instruction, int64_t group, double column_code, double column_norm);

/// The instruction for `Precision::Int16`, if the target has one that is faster than its FMA.
const MatrixInstruction* int16_instruction(const Target& target);

/// Gives a value or a place, from a group's number and a position in that group.
using InGroup = std::function<Expr(const Expr& group, const Expr& k)>;

/// Groups that lie along memory.
struct RowGroups {
  int64_t count = 1;
  Expr length;  ///< A multiple of 16.
  InGroup value;
  std::function<Expr(const Expr& group)> codes;  ///< The address of its first code.
  std::function<void(const Expr& group, const Expr& scale)> keep_scale;
  /// May be empty. It gets four int32 lanes, each with the sum of every fourth code.
  std::function<void(const Expr& group, const Expr& sums)> keep_sums;
};
void round_rows(Builder& b, const CodeFormat& format, const RowGroups& groups, int lanes);

/// Gives a value or a place, from a position along K and a column.
using InColumn = std::function<Expr(const Expr& k, const Expr& column)>;

/// Finds the scale of one group in each of `width` columns, and returns them.
Buffer find_column_scales(Builder& b, const CodeFormat& format, int64_t width, const InColumn& value);
/// Fills `words`, which has a row for each two int16 codes of a group and then one for the bits of the scales.
void round_columns(Builder& b, const CodeFormat& format, const Buffer& words, const InColumn& value);

/// The two sums of a format that is `in_halves`, from the sums of every fourth element.
Expr sums_of_halves(const Expr& four_sums);
/// The int32 that is nearest to a float32 below 2^22.
Expr nearest_integer(const Expr& x);
/// The least scale with which a group whose largest magnitude is this fits `format.largest`.
Expr scale_for(const CodeFormat& format, const Expr& largest);
/// An int32 that orders float32s by their magnitude, with NaN highest.
Expr magnitude_bits(const Expr& x);

}  // namespace treadle
