#include "ir/stmt.h"

#include <algorithm>

namespace treadle {

Stmt make_stmt(StmtNode node) { return std::make_shared<const StmtNode>(std::move(node)); }

Stmt block(const Stmts& stmts) {
  Stmts flat;
  for (const Stmt& s : stmts) {
    if (is_empty(s)) continue;
    if (s->kind == StmtKind::Block && std::ranges::none_of(s->body, is_declaration)) {
      flat.insert(flat.end(), s->body.begin(), s->body.end());
    } else {
      flat.push_back(s);
    }
  }
  if (flat.size() == 1 && !is_declaration(flat[0])) return flat[0];
  return make_stmt({.body = std::move(flat)});
}

Stmt for_loop(const Loop& loop, const Stmt& body, const Expr& grain) {
  if (is_empty(body)) return block({});
  return make_stmt({.kind = StmtKind::For,
                    .var = loop.var,
                    .args = grain ? Exprs{loop.extent, grain} : Exprs{loop.extent},
                    .body = {body},
                    .mark = loop.mark,
                    .loop_kind = loop.kind});
}

Stmt while_loop(const Expr& condition, const Stmt& body) {
  return make_stmt({.kind = StmtKind::While, .args = {condition}, .body = {body}});
}

Stmt if_then(const Expr& condition, const Stmt& then, const Stmt& otherwise) {
  if (const auto known = as_int(condition)) return block({*known ? then : otherwise});
  if (is_empty(otherwise)) {
    return is_empty(then) ? block({}) : make_stmt({.kind = StmtKind::If, .args = {condition}, .body = {then}});
  }
  return make_stmt({.kind = StmtKind::If, .args = {condition}, .body = {then, otherwise}});
}

Stmt let(const Expr& var, const Expr& value) { return make_stmt({.kind = StmtKind::Let, .var = var, .args = {value}}); }

Stmt alloc(const Buffer& buffer) { return make_stmt({.kind = StmtKind::Alloc, .buffer = buffer}); }

Stmt view(const Buffer& buffer, const Expr& pointer) {
  return make_stmt({.kind = StmtKind::View, .buffer = buffer, .args = {pointer}});
}

Stmt store(const Buffer& buffer, const Exprs& indices, const Expr& value) {
  Exprs args = {value->op == Op::Const ? cast(buffer->dtype, value) : value};
  args.insert(args.end(), indices.begin(), indices.end());
  return make_stmt({.kind = StmtKind::Store, .buffer = buffer, .args = std::move(args)});
}

bool has_atomic(Op op, DType dtype) {
  return (op == Op::Add || op == Op::Min || op == Op::Max) && (is_integer(dtype) || is_float(dtype)) &&
         size_of(dtype) >= 4;
}

Stmt atomic(Op op, const Buffer& buffer, const Exprs& indices, const Expr& value) {
  StmtNode node = *store(buffer, indices, value);
  node.kind = StmtKind::Atomic;
  node.op = op;
  return make_stmt(std::move(node));
}

Stmt with_target(const Stmt& s, const Buffer& buffer, const Exprs& indices, const Expr& value) {
  return s->kind == StmtKind::Atomic ? atomic(s->op, buffer, indices, value) : store(buffer, indices, value);
}

Stmt evaluation(const Expr& e) {
  return e->has_check || e->has_call ? make_stmt({.kind = StmtKind::Evaluate, .args = {e}}) : block({});
}

Stmt assertion(const Expr& condition, std::string message, const Exprs& details) {
  return evaluation(checked(condition, 0, std::move(message), details));
}

Stmt invoke(std::string kernel, Exprs args) {
  return make_stmt({.kind = StmtKind::Invoke, .args = std::move(args), .text = std::move(kernel)});
}

}  // namespace treadle
