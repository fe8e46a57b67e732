#pragma once

#include <unordered_set>

#include "ir/stmt.h"

namespace treadle {

/// Which indices of a kernel cannot be negative. A division of those needs no correction toward the floor. It looks
/// only at their form, which is far cheaper than a proof.
class Signs {
 public:
  /// Call it for each declaration of a variable, in the order of the code.
  void declare(const Stmt& declaration);
  /// Whether `e` is sure to be at least 0.
  bool is_natural(const Expr& e) const;

 private:
  std::unordered_set<uint64_t> natural_;
};

}  // namespace treadle
