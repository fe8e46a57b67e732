#pragma once

// What passes may know about a node. They ask for a trait or read the definition, and never compare an op's name.

#include <cstdint>
#include <initializer_list>
#include <string>

#include "ir/precision.h"

namespace treadle {

enum class Trait : uint8_t {
  // These follow from a node's definition, so users' ops have them too.

  Elementwise,  ///< Each element is one expression, with no loop in it.
  View,         ///< Elementwise, and each element is one of an input's.
  Reduction,    ///< Each element is a fold over some loops.
  Contraction,  ///< A reduction that sums products from zero.
  RowWise,      ///< A reduction along its input's last axis alone, or an attention: each row depends on one input row.

  // An op declares these where it adds the node.

  MatrixProduct,  ///< A contraction of two inputs, with rows and columns for its last two axes.
  Convolution,    ///< A contraction of an image and a weight, with the output channel for its axis 1.
  Softmax,        ///< The last node of `ops::softmax`.
  Dequantize,     ///< (integers - zero point) * scale, maybe with no scale.
  Coordinates,    ///< The coordinates of a mask's true elements, by a `routines::Compact`.
  Concatenation,
  Reshape,
  Padding,
  Scatter,        ///< Loops that copy one input, and then update some elements.
  Append,         ///< Loops that copy one input to the start of a longer result, and then write its last rows.
  TrustsIndices,  ///< It indexes by a sparse tensor's indices and row pointers, without checking them.
  ChecksIndices,  ///< It is the check of such an array, which is its first input.
  UserDefined,    ///< A `td.compute`.
  Hook,           ///< It shows a tensor to a user's function, and is no part of the model.

  // `keep_for_schedules` adds these.

  Scheduled,  ///< A schedule can name its result, so it stays a stage of its own.
  AsWritten,  ///< It is in the kernel of such a node, so no pattern replaces it.
};

/// What a node is: a name for messages and kernels, the traits that are declared for it, and its precision.
class OpKind {
 public:
  OpKind() = default;
  OpKind(std::string name, std::initializer_list<Trait> traits = {}) : name_(std::move(name)) {
    for (const Trait trait : traits) declare(trait);
  }
  OpKind(const char* name) : name_(name) {}

  const std::string& name() const { return name_; }
  void declare(Trait trait) { declared_ |= bit(trait); }
  bool declares(Trait trait) const { return (declared_ & bit(trait)) != 0; }
  Precision precision() const { return precision_; }
  void allow(Precision precision) { precision_ = precision; }

 private:
  static uint32_t bit(Trait trait) { return 1U << static_cast<int>(trait); }

  std::string name_;
  uint32_t declared_ = 0;
  Precision precision_ = Precision::Float32;
};

}  // namespace treadle
