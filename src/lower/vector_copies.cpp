// A GPU's thread has no vector arithmetic, but it can load or store up to 16 bytes at once.

#include <algorithm>
#include <bit>

#include "arith/polynomial.h"
#include "ir/visit.h"
#include "lower/threads.h"

namespace treadle {
namespace {

constexpr int64_t kMostLanes = 16;

/// Whether each statement of the loop always runs, and cannot fail.
bool is_straight(const Stmt& loop) {
  return std::ranges::all_of(statements_of(loop->body[0]), [](const Stmt& s) {
    return (s->kind == StmtKind::Let || s->kind == StmtKind::Store) &&
           std::ranges::none_of(s->args, [](const Expr& e) { return e->has_check || e->has_call; });
  });
}

class Stager {
 public:
  Stager(const Stmt& loop, const std::vector<Buffer>& in_main_memory)
      : loop_(loop),
        lane_(loop_of(loop)),
        in_main_memory_(in_main_memory),
        writes_(writes_of(loop)),
        reads_(reads_of(loop)) {}

  Stmt run() {
    Stmts body;
    for (const Stmt& s : statements_of(loop_->body[0])) {
      const Expr value = with_staged_loads(s->args[0]);
      if (s->kind == StmtKind::Let) names_.set(s->var, names_(s->args[0]));
      body.push_back(s->kind == StmtKind::Let ? let(s->var, value) : staged_store(s, value));
    }
    before_.push_back(for_loop({lane_.var, lane_.extent, lane_.mark, LoopKind::Unrolled}, block(body)));
    before_.insert(before_.end(), after_.begin(), after_.end());
    return block(before_);
  }

 private:
  /// Where the first lane goes, if the others follow it. Else null.
  Expr start_of(const Buffer& buffer, const Expr& index) const {
    const Expr whole = names_(index);
    if (std::ranges::count(in_main_memory_, buffer) == 0 || whole->has_load) return {};
    const Expr start = Substitution(lane_.var, 0)(whole);
    return is_int(linear_coefficient(whole, lane_.var).value_or(0), 1) ? start : Expr();
  }

  Stmt copy(const std::function<Stmt(const Expr&)>& of_lane) const {
    const Loop lane{variable("lane"), lane_.extent, LoopMark::Independent, LoopKind::Vectorized};
    return for_loop(lane, of_lane(lane.var));
  }

  Buffer allocate(const Buffer& like) {
    Buffer own = make_buffer(like->name, like->dtype, {lane_.extent});
    before_.push_back(alloc(own));
    return own;
  }

  /// A load that only one arm of a choice makes may be out of bounds in the other, so it stays.
  Expr with_staged_loads(const Expr& root) {
    Exprs guarded;
    visit(root, [&](const Expr& e) {
      if (e->op != Op::If) return;
      for (const Expr& arm : {e[1], e[2]}) std::ranges::copy(loads_in(arm), std::back_inserter(guarded));
    });
    return rewrite(root, [&](const Expr& e) {
      const auto is_this = [&](const Expr& other) { return same(e, other); };
      if (e->op != Op::Load || std::ranges::count(writes_, e->buffer, &Access::buffer) > 0 ||
          std::ranges::any_of(guarded, is_this))
        return e;
      const Expr start = start_of(e->buffer, e[0]);
      if (!start) return e;
      if (const auto known = std::ranges::find_if(staged_, is_this, &Staged::source); known != staged_.end())
        return known->copy;
      const Buffer own = allocate(e->buffer);
      before_.push_back(copy([&](const Expr& lane) { return store(own, {lane}, load(e->buffer, {start + lane})); }));
      return staged_.emplace_back(Staged{e, load(own, {lane_.var})}).copy;
    });
  }

  Stmt staged_store(const Stmt& s, const Expr& value) {
    const bool is_only_use = std::ranges::count(writes_, s->buffer, &Access::buffer) == 1 &&
                             std::ranges::count(reads_, s->buffer, &Access::buffer) == 0;
    const Expr start = is_only_use ? start_of(s->buffer, s->args[1]) : Expr();
    if (!start) return store(s->buffer, indices_of(s), value);
    const Buffer own = allocate(s->buffer);
    after_.push_back(copy([&](const Expr& lane) { return store(s->buffer, {start + lane}, load(own, {lane})); }));
    return store(own, {lane_.var}, value);
  }

  struct Staged {
    Expr source;
    Expr copy;
  };

  Stmt loop_;
  Loop lane_;
  const std::vector<Buffer>& in_main_memory_;
  std::vector<Access> writes_;
  std::vector<Access> reads_;
  Substitution names_;
  std::vector<Staged> staged_;
  Stmts before_;
  Stmts after_;
};

}  // namespace

void stage_vectors(Launch& launch) {
  std::vector<Buffer> in_main_memory = free_buffers(launch.kernel.body);
  std::erase_if(in_main_memory, [&](const Buffer& b) { return std::ranges::count(launch.shared, b) > 0; });
  launch.kernel.body = rewrite(launch.kernel.body, [&](const Stmt& s) {
    if (s->kind != StmtKind::For || s->loop_kind != LoopKind::Vectorized) return s;
    const int64_t lanes = as_int(s->args[0]).value_or(0);
    if (lanes > 1 && lanes <= kMostLanes && std::has_single_bit<uint64_t>(lanes) && is_straight(s))
      return Stager(s, in_main_memory).run();
    return for_loop({s->var, s->args[0], s->mark}, s->body[0]);
  });
}

}  // namespace treadle
