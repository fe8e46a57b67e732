#include <algorithm>
#include <bit>
#include <utility>

#include "arith/facts.h"
#include "ir/visit.h"
#include "lower/lower.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle {
namespace {

/// Rewrites a loop body so that it runs several consecutive iterations at once.
class Widener {
 public:
  /// `mask`, if any, has the first lane on. All lanes of `partials`, if any, may be read and written under it.
  Widener(const Expr& lane, int lanes, Expr mask, Buffer partials, const Facts& facts)
      : lanes_(lanes), tail_(mask), mask_(std::move(mask)), partials_(std::move(partials)), facts_(facts) {
    vectors_[lane->newest] = ramp(0, 1, lanes);
  }

  /// The first thing so far that had no vector form, in a user's terms; or nothing.
  const std::string& obstacle() const { return obstacle_; }

  Stmt widen(const Stmt& s) {
    switch (s->kind) {
      case StmtKind::Block: return with_parts(s, {}, widen_all(s->body));
      case StmtKind::Let: return widen_let(s);
      case StmtKind::Store: return widen_store(s);
      case StmtKind::If: return widen_branch(s);
      case StmtKind::Evaluate: return evaluation(widen(s->args[0]));
      case StmtKind::For: {
        const Expr extent = widen(s->args[0]);
        if (extent->lanes != 1) give_up("the length of loop {} differs from lane to lane", quote(s->var->text));
        if (s->loop_kind != LoopKind::Plain)
          give_up("loop {} inside it is vectorized or parallel", quote(s->var->text));
        return with_parts(s, {extent}, widen_all(s->body));
      }
      case StmtKind::Alloc: give_up("each iteration has a buffer of its own, {}", quote(s->buffer->name)); return s;
      default: give_up("it holds a view, an atomic update or a loop with no fixed length"); return s;
    }
  }

 private:
  template <class... Args>
  void give_up(fmt::format_string<Args...> why, Args&&... args) {
    if (obstacle_.empty()) obstacle_ = fmt::format(why, std::forward<Args>(args)...);
  }

  Expr widen_index(const Buffer& buffer, const Expr& index) {
    const Buffer outer = std::exchange(indexed_, buffer);
    Expr wide = widen(index);
    indexed_ = outer;
    return wide;
  }

  Stmts widen_all(Stmts stmts) {
    for (Stmt& s : stmts) s = widen(s);
    return stmts;
  }

  template <class Code>
  Code widen_where(const Expr& condition, const Code& code) {
    const Expr outer = mask_;
    mask_ = outer ? outer & condition : condition;
    Code result = widen(code);
    mask_ = outer;
    return result;
  }

  /// What is the same in every lane runs as a scalar, but must not run when no lane does.
  Expr any_lane_on() const { return mask_.is(tail_) ? Expr(true) : apply(Op::ReduceMax, {mask_}); }

  static bool runs_backward(const Expr& index) { return index->op == Op::Ramp && is_int(index[1], -1); }
  Expr forward(const Expr& index) const { return ramp(index[0] - (lanes_ - 1), 1, lanes_); }
  Expr reversed(const Expr& v) const {
    return shuffle(v, v, lanes_, [&](int lane) { return lanes_ - 1 - lane; });
  }

  Stmt widen_let(const Stmt& s) {
    const Expr value = widen(s->args[0]);
    if (value->lanes == 1) return let(s->var, value);
    if (value->op == Op::Ramp && !value->has_load) {
      vectors_[s->var->newest] = value;
      return block({});
    }
    return let(vectors_[s->var->newest] = variable_for(s->var->text, value), value);
  }

  Stmt widen_store(const Stmt& s) {
    const Expr value = widen(s->args[0]);
    const Expr index = widen_index(s->buffer, s->args[1]);
    if (index->lanes == 1) {
      give_up("all lanes would write the same element of {}", quote(s->buffer->name));
      return s;
    }
    if (runs_backward(index) && !mask_) return store(s->buffer, {forward(index)}, reversed(broadcast(value, lanes_)));
    if (!mask_) return store(s->buffer, {index}, broadcast(value, lanes_));
    if (s->buffer == partials_) return store(partials_, {index}, select(mask_, value, load(partials_, {index})));
    return make_stmt(
        {.kind = StmtKind::MaskedStore, .buffer = s->buffer, .args = {broadcast(value, lanes_), index, mask_}});
  }

  Stmt widen_branch(const Stmt& s) {
    const Expr condition = widen(s->args[0]);
    if (condition->lanes == 1) return with_parts(s, {condition}, widen_all(s->body));
    const Expr taken = variable_for("taken", condition);
    return block({let(taken, condition), widen_where(taken, s->body[0]),
                  s->body.size() > 1 ? widen_where(~taken, s->body[1]) : Stmt()});
  }

  Expr load_at(const Buffer& buffer, const Expr& index) const {
    if (index->lanes == 1) return if_else(any_lane_on(), load(buffer, {index}), number(buffer->dtype, 0));
    if (runs_backward(index) && !mask_) return reversed(load(buffer, {forward(index)}));
    return mask_ && buffer != partials_ ? masked_load(buffer, index, mask_) : load(buffer, {index});
  }

  /// A stride that is known only at run time is most often 1, and else often the 0 of a broadcast.
  Expr widen_load(const Buffer& buffer, const Expr& index) const {
    if (index->op != Op::Ramp || as_int(index[1])) return load_at(buffer, index);
    const Interval strides = facts_.range(index[1]);
    const Expr otherwise = load_at(buffer, strides.low >= 0 && strides.high <= 1 ? index[0] : index);
    return if_else(eq(index[1], 1), load_at(buffer, ramp(index[0], 1, lanes_)), otherwise);
  }

  /// Keeps an index that is linear in the lane as a ramp, so that the access can be contiguous.
  Expr as_ramp(Op op, const Exprs& args) const {
    const auto is_linear = [](const Expr& e) { return e->lanes == 1 || e->op == Op::Ramp; };
    if (!std::ranges::all_of(args, is_linear)) return {};
    const auto base = [&](size_t i) { return args[i]->lanes == 1 ? args[i] : args[i][0]; };
    const auto stride = [&](size_t i) { return args[i]->lanes == 1 ? Expr(0) : args[i][1]; };
    if (op == Op::Add || op == Op::Sub)
      return ramp(apply(op, {base(0), base(1)}), apply(op, {stride(0), stride(1)}), lanes_);
    if (op != Op::Mul || args[0]->lanes == args[1]->lanes) return {};
    return ramp(base(0) * base(1), stride(0) * base(1) + base(0) * stride(1), lanes_);
  }

  /// A comparison of indices that are linear in the lane, in 32 bits. It then takes one vector, not two and a
  /// repacking.
  Expr narrow_comparison(const Expr& e, const Exprs& args) const {
    constexpr int64_t kLargestStride = 1 << 16;
    if (!is_comparison(e->op) || e[0]->dtype != DType::I64 || e->may_wrap) return {};
    const Expr gap = as_ramp(Op::Sub, args);
    const auto stride = gap ? as_int(gap[1]) : std::nullopt;
    if (!stride || std::abs(*stride) > kLargestStride) return {};
    // From further away, all lanes are on the same side of zero.
    const int64_t reach = (std::abs(*stride) * lanes_) + 1;
    const auto narrow = [](const Expr& index) { return cast(DType::I32, index); };
    return apply(e->op, {ramp(narrow(clamp(gap[0], -reach, reach)), narrow(*stride), lanes_), narrow(0)});
  }

  Expr widen(const Expr& e) {
    if (e->lanes != 1) {
      give_up("its body has vectors already");
      return e;
    }
    if (e->op == Op::Var) {
      const auto found = vectors_.find(e->newest);
      return found == vectors_.end() ? e : found->second;
    }
    if (e->op == Op::If) {
      const Expr condition = widen(e[0]);
      if (condition->lanes == 1) return if_else(condition, widen(e[1]), widen(e[2]));
      return select(condition, widen_where(condition, e[1]), widen_where(~condition, e[2]));
    }
    if (e->op == Op::Load) return widen_load(e->buffer, widen_index(e->buffer, e[0]));
    Exprs args;
    for (const Expr& arg : e->args) args.push_back(widen(arg));
    const auto is_scalar = [](const Expr& arg) { return arg->lanes == 1; };
    if (e->op == Op::Check) {
      const Exprs details(args.begin() + 2, args.end());
      if (!is_scalar(args[0]) || !std::ranges::all_of(details, is_scalar))
        give_up("{} needs a run-time check in each lane",
                indexed_ ? "the index of " + quote(indexed_->name) : "a value");
      return checked(args[0] | ~any_lane_on(), args[1], e->text, details, e->error_kind);
    }
    const bool all_scalar = std::ranges::all_of(args, is_scalar);
    if (e->op == Op::Call) give_up("it calls {}", quote(e->callee ? e->callee->name : e->text));
    if (e->op == Op::Address && !all_scalar) give_up("each lane takes a pointer into {}", quote(e->buffer->name));
    if (const Expr linear = all_scalar ? Expr() : as_ramp(e->op, args)) return linear;
    if (const Expr narrow = all_scalar ? Expr() : narrow_comparison(e, args)) return narrow;
    return with_args(e, std::move(args));
  }

  int lanes_;
  Expr tail_;
  Expr mask_;
  Buffer partials_;
  const Facts& facts_;
  std::unordered_map<uint64_t, Expr> vectors_;
  Buffer indexed_;  ///< The buffer whose index is being widened, if any.
  std::string obstacle_;
};

/// A loop body whose only store is `accumulator = op(accumulator, x)`.
struct Accumulation {
  Expr accumulator;
  Op op = Op::Add;
};

std::optional<Accumulation> find_accumulation(const Stmt& loop) {
  const Stmt& body = loop->body[0];
  const Stmt& last = body->kind == StmtKind::Block ? body->body.back() : body;
  if (last->kind != StmtKind::Store || writes_of(body).size() != 1 || uses(last->args[1], loop->var))
    return std::nullopt;
  if (std::ranges::count(reads_of(body), last->buffer, &Access::buffer) != 1) return std::nullopt;
  const Expr accumulator = load(last->buffer, {last->args[1]});
  const Expr& value = last->args[0];
  // The simplifier may have reordered a sum of integers, so the accumulator can be any of its terms.
  if (value->dtype == DType::I64 && !reads_buffer(Polynomial(value - accumulator).expr(), last->buffer)) {
    return Accumulation{accumulator, Op::Add};
  }
  if (value->op == Op::Fma && same(value[2], accumulator)) return Accumulation{accumulator, Op::Add};
  const bool is_associative =
      value->op == Op::Add || value->op == Op::Mul || value->op == Op::Min || value->op == Op::Max;
  if (is_associative && (same(value[0], accumulator) || same(value[1], accumulator)))
    return Accumulation{accumulator, value->op};
  return std::nullopt;
}

class LoopVectorizer {
 public:
  LoopVectorizer(const Stmt& loop, int lanes, const Facts& facts)
      : loop_(loop), facts_(facts), extent_(facts.simplify(max(loop->args[0], 0))), lanes_(lanes) {
    const int64_t most = std::max<int64_t>(facts.range(extent_).high, 2);
    if (most < lanes) lanes_ = static_cast<int>(std::bit_ceil(static_cast<uint64_t>(most)));
  }

  /// Why `run` gave null.
  const std::string& obstacle() const { return obstacle_; }

  /// Null if the loop has no vector form.
  Stmt run() {
    if (loop_->mark != LoopMark::Reduction) return vectors();
    const auto accumulation = find_accumulation(loop_);
    if (!accumulation) {
      obstacle_ = "it folds something other than one sum, product, minimum or maximum";
      return {};
    }
    const auto [accumulator, op] = *accumulation;
    accumulated_ = accumulator->buffer;
    // One vector of partial results would wait on the latency of each step.
    if (facts_.range(extent_).low >= int64_t{16} * lanes_) lanes_ *= 4;
    partials_ = make_buffer("partials", accumulator->dtype, {lanes_});
    const Stmt steps = vectors();
    if (!steps) return {};
    const Expr all = ramp(0, 1, lanes_);
    const Op across = op == Op::Add   ? Op::ReduceAdd
                      : op == Op::Mul ? Op::ReduceMul
                      : op == Op::Min ? Op::ReduceMin
                                      : Op::ReduceMax;
    return block(
        {alloc(partials_), store(partials_, {all}, broadcast(identity_of(op, accumulator->dtype), lanes_)), steps,
         store(accumulated_, accumulator->args, apply(op, {accumulator, apply(across, {load(partials_, {all})})}))});
  }

 private:
  /// Whether the body is worth unrolling. What all lanes share is computed once for all the copies.
  bool is_short() const {
    int operations = 0;
    visit_exprs(loop_->body[0], [&](const Expr& e) {
      if (e->dtype != DType::I64 && (uses(e, loop_->var) || (e->op == Op::Var)))
        operations += e->op >= Op::Exp && e->op <= Op::Cos ? 12 : 1;
    });
    return operations <= 24;
  }

  Stmt vectors() {
    const Expr count = facts_.simplify(extent_ / lanes_);
    const Expr rest = facts_.simplify(extent_ % lanes_);
    Stmts stmts;
    if (facts_.range(count).high <= 1 || (as_int(count) <= 8 && as_int(count) && is_short())) {
      for (int64_t i = 0; i < facts_.range(count).high; ++i) {
        stmts.push_back(if_then(facts_.simplify(count > i), one_vector(i * lanes_, {}, facts_, count > i)));
      }
    } else {
      const Loop outer{variable(loop_->var->text + ".vector"), count, loop_->mark};
      stmts.push_back(for_loop(outer, one_vector(outer.var * lanes_, {}, facts_.inside({&outer, 1}), true)));
    }
    if (!is_int(rest, 0)) stmts.push_back(if_then(rest > 0, one_vector(count * lanes_, rest, facts_, true)));
    return obstacle_.empty() ? block(stmts) : Stmt();
  }

  /// The iterations from `first` on: as many as there are lanes, or only `active`. They run only `when`.
  Stmt one_vector(const Expr& first, const Expr& active, Facts facts, const Expr& when) {
    const Expr lane = variable("lane");
    facts.assume(when);
    facts.bound(lane, 0, lanes_ - 1);
    Stmt body = simplify(Substitution(loop_->var, first + lane)(loop_->body[0]), facts);
    if (partials_) {
      body = rewrite_accesses(
          body, [&](const Access& a) { return a.buffer == accumulated_ ? Access{partials_, {lane}} : a; });
    }
    const auto narrow = [](const Expr& e) { return cast(DType::I32, e); };
    Widener widener(lane, lanes_, active ? ramp(narrow(0), narrow(1), lanes_) < narrow(active) : Expr(), partials_,
                    facts);
    body = widener.widen(body);
    if (obstacle_.empty()) obstacle_ = widener.obstacle();
    return body;
  }

  const Stmt& loop_;
  const Facts& facts_;
  Expr extent_;
  int lanes_;
  Buffer accumulated_;
  Buffer partials_;
  std::string obstacle_;
};

/// A function such as exp is one long chain of operations, and a core looks too little ahead to overlap several such
/// chains. A vector of several times the width interleaves them.
int interleaved_vectors(const Stmt& loop, int lanes) {
  int functions = 0;
  bool has_branch = false;
  visit(loop->body[0], [&](const Stmt& s) { has_branch |= s->kind == StmtKind::If; });
  visit_exprs(loop->body[0], [&](const Expr& e) {
    functions += e->dtype == DType::F32 && (e->op == Op::Exp || e->op == Op::Tanh || e->op == Op::Erf);
    has_branch |= e->op == Op::If;
  });
  if (functions != 1 || loop->mark != LoopMark::Independent || lanes == 1) return 1;
  const int64_t extent = as_int(loop->args[0]).value_or(1);
  for (int count = 4; count > 1; --count) {
    // The lanes of a mask have to be a power of two.
    if (extent % (count * lanes) == 0 && (count != 3 || !has_branch)) return count;
  }
  return extent >= int64_t{16} * lanes ? 2 : 1;
}

Stmt vectorize(const Stmt& s, int lanes, const Facts& outer) {
  if (!has_loop(s, [](LoopKind kind) { return kind == LoopKind::Vectorized; })) return s;
  Facts facts = outer;
  const bool is_vectorized = s->kind == StmtKind::For && s->loop_kind == LoopKind::Vectorized;
  if (is_vectorized && s->args.size() > 1) lanes = static_cast<int>(s->args[1]->value.i);
  const int vectors_at_once = is_vectorized && s->args.size() == 1 ? interleaved_vectors(s, lanes) : 1;
  if (Stmt vectors = is_vectorized ? LoopVectorizer(s, vectors_at_once * lanes, facts).run() : Stmt()) return vectors;
  if (s->kind == StmtKind::For) facts.enter(loop_of(s));
  Stmts body;
  for (const Stmt& child : s->body) {
    if (child->kind == StmtKind::Let) facts.define(child->var, child->args[0]);
    body.push_back(vectorize(child, lanes, facts));
  }
  return is_vectorized ? for_loop({s->var, s->args[0], s->mark}, body[0]) : with_parts(s, s->args, std::move(body));
}

}  // namespace

Kernel vectorize_loops(const Kernel& kernel, int lanes) { return with_body(kernel, vectorize(kernel.body, lanes, {})); }

std::string obstacle_to_vectors(const Stmt& loop, int lanes, const Facts& facts) {
  LoopVectorizer vectorizer(loop, lanes, facts);
  vectorizer.run();
  return vectorizer.obstacle();
}

}  // namespace treadle
