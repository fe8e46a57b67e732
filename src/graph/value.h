#pragma once

#include <atomic>

#include "ir/expr.h"
#include "support/tensor.h"

namespace treadle {

/// A value is identified by its buffer, which holds its name, dtype and logical shape. Its physical layout is chosen
/// when the graph is fused.
struct Value {
  Buffer buffer;
  std::shared_ptr<const Tensor> constant;
  /// For a small tensor that is computed from sizes: each element as an expression over symbols, or null.
  std::shared_ptr<const Exprs> elements;
  /// If not empty, this input holds the stored elements of a sparse tensor of this shape. Its indices and its row
  /// pointers are the next two inputs.
  Exprs sparse_shape;
  /// For a constant, and shared by its copies: whether an op has taken elements of it by value, out of a hook's reach.
  std::shared_ptr<std::atomic<bool>> is_inlined;

  explicit operator bool() const { return buffer != nullptr; }
  const std::string& name() const { return buffer->name; }
  DType dtype() const { return buffer->dtype; }
  const Exprs& shape() const { return buffer->shape; }
  int rank() const { return static_cast<int>(shape().size()); }
  /// One element.
  Expr operator()(Exprs indices) const { return load(buffer, std::move(indices)); }
};

using Values = std::vector<Value>;

}  // namespace treadle
