#pragma once

#include <unordered_map>

#include "ir/stmt.h"
#include "support/tensor.h"

namespace treadle {

/// Runs scalar loop IR directly, one element at a time and with every index checked. It is the oracle for schedules,
/// generators and generated code, and it folds small constants.
class Interpreter {
 public:
  void bind(const Expr& var, Scalar value) { variables_[var->newest] = value; }
  /// The variables in the buffer's shape must be bound already.
  void bind(const Buffer& buffer, void* data);
  /// Binds `buffer` to new zeroed memory.
  Tensor allocate(const Buffer& buffer);

  Scalar evaluate(const Expr& e);
  std::vector<int64_t> evaluate(const Exprs& exprs);
  /// A failed check is an `Error`.
  void run(const Stmt& s);

 private:
  struct Memory {
    char* data = nullptr;
    std::vector<int64_t> shape;
    std::vector<int64_t> strides;
    Bytes owned;
  };

  Scalar evaluate_call(const Expr& e);
  char* locate(const Buffer& buffer, std::span<const Expr> indices, bool checked);

  std::unordered_map<uint64_t, Scalar> variables_;
  std::unordered_map<uint64_t, Memory> buffers_;
  std::unordered_map<const ExprNode*, uint64_t> draws_;  ///< How often each seeded random call has run.
};

}  // namespace treadle
