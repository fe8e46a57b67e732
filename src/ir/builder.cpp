#include "ir/builder.h"

#include <utility>

namespace treadle {

Expr Builder::let(std::string name, const Expr& value) {
  if (value->op == Op::Const || value->op == Op::Var) return value;
  Expr var = variable_for(std::move(name), value);
  add(treadle::let(var, value));
  return var;
}

Buffer Builder::alloc(std::string name, DType dtype, Exprs shape) {
  Buffer buffer = make_buffer(std::move(name), dtype, std::move(shape));
  add(treadle::alloc(buffer));
  return buffer;
}

Buffer Builder::view(std::string name, DType dtype, Exprs shape, const Expr& pointer) {
  Buffer buffer = make_buffer(std::move(name), dtype, std::move(shape));
  add(treadle::view(buffer, pointer));
  return buffer;
}

void Builder::store(const Buffer& buffer, const Exprs& indices, const Expr& value) {
  add(treadle::store(buffer, indices, value));
}

void Builder::loop(const Loop& loop, const Body& body, const Expr& grain) { add(for_loop(loop, capture(body), grain)); }

void Builder::loop(std::string name, const Expr& extent, LoopMark mark, const std::function<void(const Expr&)>& body) {
  const Expr var = variable(std::move(name));
  loop({var, extent, mark}, [&] { body(var); });
}

void Builder::loop(std::string name, const Expr& extent, LoopKind kind, const std::function<void(const Expr&)>& body) {
  const Expr var = variable(std::move(name));
  loop({var, extent, LoopMark::Independent, kind}, [&] { body(var); });
}

void Builder::when(const Expr& condition, const Body& then, const Body& otherwise) {
  const Stmt first = capture(then);
  add(if_then(condition, first, otherwise ? capture(otherwise) : Stmt()));
}

Stmt Builder::capture(const Body& body) {
  Stmts outer = std::exchange(stmts_, {});
  body();
  return block(std::exchange(stmts_, std::move(outer)));
}

}  // namespace treadle
