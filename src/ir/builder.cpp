#include "ir/builder.h"

#include <utility>

namespace treadle {

Expr Builder::let(std::string name, const Expr& value) {
  if (value->op == Op::Const || value->op == Op::Var) return value;
  Expr var = variable_for(std::move(name), value);
  add(treadle::let(var, value));
  return var;
}

Expr Builder::index(std::string name, const Expr& value) {
  if (!value->may_wrap) return let(std::move(name), value);
  Expr var = variable(std::move(name));
  add(treadle::let(var, cast(DType::I64, value)));
  return var;
}

Expr Builder::cell(std::string name, const Expr& initial) {
  const Buffer buffer = alloc(std::move(name), initial->dtype, initial->lanes == 1 ? Exprs() : Exprs{initial->lanes});
  Expr element = load(buffer, initial->lanes == 1 ? Exprs() : Exprs{ramp(0, 1, initial->lanes)});
  set(element, initial);
  return element;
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

void Builder::parallel(std::string name, const Expr& extent, const Expr& grain,
                       const std::function<void(const Expr&)>& body) {
  const Expr var = variable(std::move(name));
  loop({var, extent, LoopMark::Independent, LoopKind::Parallel}, [&] { body(var); }, grain);
}

void Builder::range(const std::string& name, const Expr& first, const Expr& end,
                    const std::function<void(const Expr&)>& body) {
  const Expr start = index(name + ".first", first);
  loop(name, end - start, LoopMark::Serial, [&](const Expr& step) { body(start + step); });
}

void Builder::sum_over(const std::string& name, const Expr& first, const Expr& end,
                       const std::function<void(const Expr&)>& body) {
  const Expr start = index(name + ".first", first);
  loop(name, end - start, LoopMark::Reduction, [&](const Expr& step) { body(start + step); });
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
