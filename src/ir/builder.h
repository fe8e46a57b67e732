#pragma once

#include <functional>

#include "ir/stmt.h"

namespace treadle {

/// Writes loop IR in the order that it runs, with lambdas for bodies.
class Builder {
 public:
  using Body = std::function<void()>;

  void add(Stmt stmt) { stmts_.push_back(std::move(stmt)); }
  /// Names a value, so that it is computed once.
  Expr let(std::string name, const Expr& value);
  /// The same, for a value that is loaded, but is known to be a position or a size.
  Expr index(std::string name, const Expr& value);
  /// A load from new memory for one value, which `set` changes.
  Expr cell(std::string name, const Expr& initial);
  void set(const Expr& element, const Expr& value) { store(element->buffer, element->args, value); }
  Buffer alloc(std::string name, DType dtype, Exprs shape);
  Buffer view(std::string name, DType dtype, Exprs shape, const Expr& pointer);
  void store(const Buffer& buffer, const Exprs& indices, const Expr& value);
  void loop(const Loop& loop, const Body& body, const Expr& grain = {});
  void loop(std::string name, const Expr& extent, LoopMark mark, const std::function<void(const Expr&)>& body);
  /// A loop of independent iterations.
  void loop(std::string name, const Expr& extent, LoopKind kind, const std::function<void(const Expr&)>& body);
  void parallel(std::string name, const Expr& extent, const Expr& grain, const std::function<void(const Expr&)>& body);
  /// A serial loop over [first, end).
  void range(const std::string& name, const Expr& first, const Expr& end, const std::function<void(const Expr&)>& body);
  /// The same, as a reduction: its body adds terms to sums.
  void sum_over(const std::string& name, const Expr& first, const Expr& end,
                const std::function<void(const Expr&)>& body);
  void repeat_while(const Expr& condition, const Body& body) { add(while_loop(condition, capture(body))); }
  void when(const Expr& condition, const Body& then, const Body& otherwise = {});

  /// What `body` adds, as one statement, instead of adding it.
  Stmt capture(const Body& body);
  Stmt finish() const { return block(stmts_); }

 private:
  Stmts stmts_;
};

}  // namespace treadle
