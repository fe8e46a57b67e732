#include "ir/stage.h"

#include <algorithm>

#include "ir/visit.h"

namespace treadle {

Exprs vars_of(std::span<const Loop> loops) {
  Exprs vars;
  for (const Loop& loop : loops) vars.push_back(loop.var);
  return vars;
}

Exprs extents_of(std::span<const Loop> loops) {
  Exprs extents;
  for (const Loop& loop : loops) extents.push_back(loop.extent);
  return extents;
}

std::vector<Loop> loops_marked(const Stage& stage, LoopMark mark) {
  std::vector<Loop> loops = stage.loops;
  std::erase_if(loops, [&](const Loop& loop) { return loop.mark != mark; });
  return loops;
}

std::vector<Loop> make_loops(const std::string& prefix, const Exprs& extents, LoopMark mark) {
  std::vector<Loop> loops;
  for (const Expr& extent : extents) loops.push_back({variable(prefix + std::to_string(loops.size())), extent, mark});
  return loops;
}

Stmt nest(std::span<const Loop> loops, Stmt body) {
  for (size_t i = loops.size(); i-- > 0;) body = for_loop(loops[i], body);
  return body;
}

std::vector<Loop> unnest(Stmt& body, const std::function<bool(const Stmt&)>& is_wanted) {
  std::vector<Loop> loops;
  for (; body->kind == StmtKind::For && is_wanted(body); body = Stmt(body->body[0])) loops.push_back(loop_of(body));
  return loops;
}

Stmt nest(const Stage& stage) {
  const auto inner = std::ranges::find(stage.loops, LoopMark::Reduction, &Loop::mark);
  return nest({stage.loops.begin(), inner}, block({stage.init, nest({inner, stage.loops.end()}, stage.body)}));
}

Stmt code_of(const Stage& stage) {
  return nest(stage.loops, block({invoke("", stage.guards), stage.init, stage.body}));
}

Stmt code_of(const std::shared_ptr<const Routine>& routine) {
  return routine ? nest(axes_of(*routine), invoke("", operands_of(*routine))) : Stmt();
}

std::shared_ptr<const Reducer> Reducer::of(Op op, DType dtype) {
  const Expr a = variable("a", dtype, Sort::Data);
  const Expr b = variable("b", dtype, Sort::Data);
  return std::make_shared<const Reducer>(Reducer{{a}, {b}, {apply(op, {a, b})}, {identity_of(op, dtype)}});
}

Exprs Reducer::combine(const Exprs& a, const Exprs& b) const {
  Substitution operands(left, a);
  for (size_t i = 0; i < right.size(); ++i) operands.set(right[i], b[i]);
  return operands(combined);
}

bool Reducer::is_sum() const {
  return combined.size() == 1 && combined[0]->op == Op::Add &&
         (same(combined[0]->args, {left[0], right[0]}) || same(combined[0]->args, {right[0], left[0]}));
}

Stmt Reducer::assign(const std::vector<Buffer>& targets, const Exprs& at, const Exprs& values) {
  Stmts stores;
  for (size_t i = 0; i < targets.size(); ++i) stores.push_back(store(targets[i], at, values[i]));
  return block(stores);
}

Stmt Reducer::update(const std::vector<Buffer>& targets, const Exprs& at, const Exprs& terms) const {
  Exprs held;
  for (const Buffer& target : targets) held.push_back(load(target, at));
  Exprs values = combine(held, terms);
  // All of a tuple is worked out before any of it is stored.
  Stmts stmts;
  for (size_t i = 0; values.size() > 1 && i < values.size(); ++i) {
    stmts.push_back(let(variable_for("next", values[i]), values[i]));
    values[i] = stmts.back()->var;
  }
  stmts.push_back(assign(targets, at, values));
  return block(stmts);
}

Kernel make_kernel(std::string name, std::vector<Buffer> buffers, const Stmt& body, Attributes attributes) {
  Stmts everything = {body};
  for (const Buffer& buffer : buffers) everything.push_back(alloc(buffer));
  return {std::move(name), free_variables(block(everything)), std::move(buffers), body, std::move(attributes)};
}

}  // namespace treadle
