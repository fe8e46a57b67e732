#pragma once

#include <optional>

#include "kernels/implementation.h"

namespace treadle {

/// A constant factor as a matrix, for a generator to look at while compiling.
struct ConstantMatrix {
  const Tensor* tensor = nullptr;
  std::vector<int64_t> features;  ///< An element's position is the sum of one of each.
  std::vector<int64_t> along_k;

  Scalar at(int64_t feature, int64_t k) const { return tensor->get(features[feature] + along_k[k]); }
};

/// Empty unless `read` is a load from a constant, which the two sets of loops move apart from each other.
std::optional<ConstantMatrix> as_constant_matrix(const Expr& read, const std::vector<Loop>& features,
                                                 const std::vector<Loop>& reduced, const ConstantOf& constant_of);

}  // namespace treadle
