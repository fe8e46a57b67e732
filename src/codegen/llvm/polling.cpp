#include "codegen/llvm/polling.h"

#include <algorithm>

#include "arith/facts.h"
#include "ir/visit.h"
#include "support/limits.h"

namespace treadle {
namespace {

/// A user's function that gets memory may work on all of it, so a poll follows each call.
int64_t work_of_call(const Expr& e) {
  constexpr int64_t kScalarFunction = 1000;
  if (e->callee->kind == Callee::Kind::Intrinsic) return 1;
  const bool is_scalar = e->callee->kind == Callee::Kind::Native &&
                         std::ranges::none_of(e->args, [](const Expr& arg) { return arg->dtype == DType::Pointer; });
  return is_scalar ? kScalarFunction : kWorkBetweenPolls;
}

/// Of one node, without its operands.
int64_t work_of_node(const Expr& e) {
  constexpr int64_t kLibraryCall = 32;
  if (e->callee) return work_of_call(e);
  const bool is_index = e->dtype == DType::I64 && !e->may_wrap;
  if (e->args.empty() || is_index || e->op == Op::Broadcast) return 0;
  if ((e->op >= Op::Exp && e->op <= Op::Cos) || e->op == Op::Pow || e->op == Op::Atan2 || e->op == Op::TruncMod)
    return kLibraryCall * e->lanes;
  const bool is_gather = e->buffer && e[0]->op != Op::Ramp;
  const bool is_integer_division = e->op >= Op::Div && e->op <= Op::TruncDiv && !is_float(e->dtype);
  return is_gather || is_integer_division ? e->lanes : 1;
}

class LongLoopFinder {
 public:
  LongLoops run(const Stmt& body) {
    work_of(body);
    return std::move(found_);
  }

 private:
  /// A bound on the work that the long loops in `s` do not count themselves.
  int64_t work_of(const Stmt& s) {
    if (s->kind == StmtKind::For || s->kind == StmtKind::While) return work_of_loop(s);
    if (s->kind == StmtKind::Let && s->var->dtype == DType::I64 && s->var->lanes == 1)
      note_range(s->var, range_of(s->args[0]));
    int64_t work = work_of(s->args) + (s->buffer ? 1 : 0);
    for (const Stmt& child : s->body) work += work_of(child);
    return std::min(work, kWorkBetweenPolls);
  }

  static int64_t work_of(const Exprs& exprs) {
    int64_t work = 0;
    for (const Expr& e : exprs) visit(e, [&](const Expr& node) { work += work_of_node(node); });
    return work;
  }

  int64_t work_of_loop(const Stmt& loop) {
    const bool is_for = loop->kind == StmtKind::For;
    const int64_t most = is_for ? std::clamp<int64_t>(range_of(loop->args[0]).high, 0, kMaxSize) : kMaxSize;
    if (is_for) note_range(loop->var, {0, most - 1});
    const size_t before = long_loops_;
    const int64_t each = std::min(1 + work_of(loop->body[0]) + (is_for ? 0 : work_of(loop->args)), kWorkBetweenPolls);
    const bool is_innermost = long_loops_ == before;
    const bool is_long = most > kWorkBetweenPolls / each;
    if (is_long) {
      ++long_loops_;
      // A statement may be in the tree twice, with other bounds.
      LongLoop& known = found_.try_emplace(loop.get(), each, is_innermost).first->second;
      known.work = std::max(known.work, each);
      known.is_innermost &= is_innermost;
    }
    // Each piece of a parallel loop counts from the start, so the function that waits for them has to poll too.
    if (loop->loop_kind == LoopKind::Parallel && long_loops_ != before) return kWorkBetweenPolls;
    return is_long ? 1 : most * each;
  }

  Interval range_of(const Expr& e) const { return Facts().range(clamped_(e)); }

  void note_range(const Expr& var, Interval range) {
    Expr clamped = var;
    if (range.low > -kMaxSize && range.low < kMaxSize) clamped = max(clamped, range.low);
    if (range.high > -kMaxSize && range.high < kMaxSize) clamped = min(clamped, range.high);
    clamped_.set(var, clamped);
  }

  Substitution clamped_;  ///< Writes each variable with its bounds. That is far cheaper than teaching them to `Facts`.
  size_t long_loops_ = 0;
  LongLoops found_;
};

}  // namespace

LongLoops find_long_loops(const Stmt& body) { return LongLoopFinder().run(body); }

}  // namespace treadle
