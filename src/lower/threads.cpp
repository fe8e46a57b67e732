#include "lower/threads.h"

#include <algorithm>
#include <set>

#include "ir/syntax.h"
#include "ir/visit.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle {
namespace {

std::string describe(const Stmt& loop) {
  return fmt::format("loop {} ({})", quote(loop->var->text), syntax::kLoopKinds[static_cast<int>(loop->loop_kind)]);
}

/// What has been touched since the last barrier.
struct Pending {
  std::set<uint64_t> read;
  std::set<uint64_t> written;

  void add(const Pending& other) {
    read.insert(other.read.begin(), other.read.end());
    written.insert(other.written.begin(), other.written.end());
  }
  bool conflicts_with(const Pending& next) const {
    return std::ranges::any_of(next.read, [&](uint64_t b) { return written.contains(b); }) ||
           std::ranges::any_of(next.written, [&](uint64_t b) { return written.contains(b) || read.contains(b); });
  }
  bool operator==(const Pending&) const = default;
};

class BarrierPlacer {
 public:
  explicit BarrierPlacer(const Stmt& body) {
    visit(body, [&](const Stmt& s) {
      if (s->kind == StmtKind::Alloc) private_.insert(s->buffer);
      if (s->kind == StmtKind::View) owners_[s->buffer] = owner_of(s->args[0]->buffer);
    });
  }

  Stmt place(const Stmt& scope, Pending& pending) const {
    Stmts done;
    Stmts alone;
    const auto add = [&](const Stmt& s, const Stmt& touching) {
      done.insert(done.end(), {barrier_before(touching, pending), s});
    };
    const auto flush = [&] {
      const Stmt region = for_loop({variable("first"), 1, LoopMark::Independent, LoopKind::ThreadX}, block(alone));
      add(region, region);
      alone.clear();
    };
    for (const Stmt& s : statements_of(scope)) {
      // Every thread needs a name's value, and must stop at a failed check.
      const bool is_for_all = is_declaration(s) || (s->kind == StmtKind::Evaluate && !s->args[0]->has_call);
      if (!is_for_all && !is_collective(s)) {
        alone.push_back(s);
        continue;
      }
      flush();
      if (is_for_all || binds_threads(s->loop_kind) || s->loop_kind == LoopKind::Scanned) {
        add(s, s);
      } else {
        done.push_back(barrier_before(invoke("", s->args), pending));
        done.push_back(place_inside(s, pending));
      }
    }
    flush();
    return block(done);
  }

 private:
  Buffer owner_of(const Buffer& buffer) const { return owners_.contains(buffer) ? owners_.at(buffer) : buffer; }

  Stmt barrier_before(const Stmt& s, Pending& pending) const {
    Pending own;
    const auto note = [&](std::set<uint64_t>& set, const Buffer& buffer) {
      if (!private_.contains(owner_of(buffer))) set.insert(owner_of(buffer)->serial);
    };
    for (const Access& write : writes_of(s)) note(own.written, write.buffer);
    visit_exprs(s, [&](const Expr& e) {
      if (e->op == Op::Load) note(own.read, e->buffer);
    });
    const bool must_wait = pending.conflicts_with(own);
    if (must_wait) pending = {};
    pending.add(own);
    return must_wait ? evaluation(call(Service::kBarrier, DType::I32, {})) : Stmt();
  }

  Stmt place_inside(const Stmt& s, Pending& pending) const {
    if (s->kind == StmtKind::Block) return place(s, pending);
    const Pending before = pending;
    Stmts body = s->body;
    if (s->kind == StmtKind::If) {
      for (Stmt& arm : body) {
        Pending own = before;
        arm = place(arm, own);
        pending.add(own);
      }
      return with_parts(s, s->args, body);
    }
    // An iteration starts from what the last one left, or from what came before the loop.
    for (Pending start; true;) {
      Pending end = start = pending;
      body[0] = place(s->body[0], end);
      if (s->kind == StmtKind::While) body[0] = block({body[0], barrier_before(invoke("", s->args), end)});
      pending.add(end);
      if (pending == start) return with_parts(s, s->args, body);
    }
  }

  std::unordered_set<Buffer> private_;
  std::unordered_map<Buffer, Buffer> owners_;
};

bool has_barrier(const Stmt& s) { return calls(s, Service::kBarrier); }

/// `s`, run only if `guard` holds, but for its barriers.
Stmt guard_all_but_barriers(const Stmt& s, const Expr& guard) {
  const auto guarded = [&](const Expr& e) { return if_else(guard, e, number(e->dtype, 0)); };
  if (s->kind == StmtKind::Let)
    return s->args[0]->has_load || s->args[0]->has_check ? let(s->var, guarded(s->args[0])) : s;
  if (is_declaration(s)) return s;
  if (!has_barrier(s)) return if_then(guard, s);
  Stmts parts = s->body;
  if (s->kind == StmtKind::Block) {
    for (Stmt& part : parts) part = guard_all_but_barriers(part, guard);
    return block(parts);
  }
  if (s->kind == StmtKind::If) {
    const Expr taken = variable("taken", DType::Bool, Sort::Data);
    for (size_t arm = 0; arm < parts.size(); ++arm)
      parts[arm] = guard_all_but_barriers(parts[arm], arm == 0 ? taken : guard & ~taken);
    parts.insert(parts.begin(), let(taken, guarded(s->args[0])));
    return block(parts);
  }
  if (s->kind == StmtKind::Evaluate) return s;
  // A loop of a known length is not even skipped.
  if (s->kind == StmtKind::For && as_int(s->args[0]))
    return with_parts(s, s->args, {guard_all_but_barriers(parts[0], guard)});
  return with_parts(s, {guarded(s->args[0])}, {guard_all_but_barriers(parts[0], true)});
}

}  // namespace

Stmt with_unconditional_barriers(const Stmt& body) { return guard_all_but_barriers(body, true); }

bool is_collective(const Stmt& s) {
  return has_loop(s, [](LoopKind kind) { return binds_threads(kind) || kind == LoopKind::Scanned; });
}

Stmts bound_nest(const Stmt& outermost, bool (*is_wanted)(LoopKind)) {
  Stmts loops = {outermost};
  const std::vector<Access> writes = writes_of(outermost);
  const auto is_steady = [&](const Stmt& s) {
    return !s->args[0]->has_call &&
           std::ranges::none_of(writes, [&](const Access& w) { return reads_buffer(s->args[0], w.buffer); });
  };
  const auto is_name_or_check = [&](const Stmt& s) {
    return (s->kind == StmtKind::Let || s->kind == StmtKind::Evaluate) && is_steady(s);
  };
  for (Stmt s = outermost->body[0]; has_loop(s, is_wanted); s = Stmt(s->body.back())) {
    if (is_wanted(s->loop_kind) && is_steady(s)) {
      const auto twin = std::ranges::find(loops, s->loop_kind, &StmtNode::loop_kind);
      if (twin != loops.end()) {
        fail("{} is inside {}; compute or stage what it copies at a loop outside that one", describe(s),
             describe(*twin));
      }
      loops.push_back(s);
    } else if (s->kind == StmtKind::Block ? !std::all_of(s->body.begin(), s->body.end() - 1, is_name_or_check)
                                          : s->kind != StmtKind::If || s->body.size() > 1 || !is_steady(s)) {
      fail("{} holds other work or another loop around the {} loops inside it; put those directly inside each other",
           describe(loops.back()), binds_blocks(outermost->loop_kind) ? "block" : "thread");
    }
  }
  if (binds_threads(outermost->loop_kind) && has_loop(outermost, binds_blocks))
    fail("{} is outside a loop that is bound to blocks; reorder them", describe(outermost));
  return loops;
}

std::array<int64_t, 3> count_threads(const Stmt& body, const Target& target) {
  std::array<int64_t, 3> threads = {1, 1, 1};
  visit(body, [&](const Stmt& s) {
    if (!binds_threads(s->loop_kind)) return;
    bound_nest(s, binds_threads);
    const int axis = axis_of(s->loop_kind);
    const int64_t most = as_int(s->args[0]) ? target.most_threads() : axis == 0 ? 256 : 4;
    threads[axis] = std::max(threads[axis], std::min(Facts().range(s->args[0]).high, most));
  });
  while (threads[0] * threads[1] * threads[2] > target.most_threads()) {
    int64_t& longest = *std::max_element(threads.rbegin(), threads.rend());
    longest = (longest + 1) / 2;
  }
  return threads;
}

void insert_barriers(Launch& launch) {
  if (launch.thread_count() == 1) return;
  Pending pending;
  launch.kernel.body = BarrierPlacer(launch.kernel.body).place(launch.kernel.body, pending);
}

}  // namespace treadle
