#include "schedule/intrinsic.h"

#include <algorithm>

#include "arith/facts.h"
#include "ir/readable.h"
#include "ir/visit.h"
#include "schedule/tail.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle {
namespace {

class Matcher {
 public:
  Matcher(const Intrinsic& intrinsic, const Stage& stage, size_t first)
      : intrinsic_(intrinsic),
        stage_(stage),
        scope_{stage.name, {stage.loops.begin() + static_cast<ptrdiff_t>(first), stage.loops.end()}, {}, stage.body},
        vars_(vars_of(scope_.loops)),
        facts_(Facts().inside(std::span(stage.loops).first(first))),
        regions_(intrinsic.buffers.size()) {}

  IntrinsicCode run(bool has_final_layout) {
    match_loops(LoopMark::Independent);
    match_loops(LoopMark::Reduction);
    match_loops(LoopMark::Serial);
    for (const Expr& guard : stage_.guards) {
      if (!holds_throughout(guard, scope_.loops))
        mismatch(fmt::format("the guard {} does not tell whole tiles from partial ones; fuse before you split",
                             brief(guard)));
    }
    const Stage expected = to_stage_(intrinsic_.description);
    if (expected.body->kind != StmtKind::Store || stage_.body->kind != StmtKind::Store)
      mismatch("only a stage with one result can be tensorized");
    const auto target = [](const Stmt& s) { return load(s->buffer, indices_of(s)); };
    if (!match(target(expected.body), target(stage_.body)) || !match(expected.body->args[0], stage_.body->args[0]))
      mismatch(reason_);
    if (intrinsic_.reset && (!stage_.init || !same(expected.init->args[0], facts_.simplify(stage_.init->args[0])))) {
      mismatch("the reduction starts from another value than the intrinsic's reset gives; leave out reset");
    }
    if (std::ranges::any_of(regions_, [](const auto& region) { return !region; }))
      fail("only the initial value of its description reads one of its inputs");
    for (size_t i = 0; has_final_layout && i < regions_.size(); ++i) require_strides_known(i);
    // The code may skip elements. Unless it updates what is there already, those would keep what the memory last held.
    const bool overwrites = !reads_buffer(stage_.body->args[0], stage_.body->buffer);
    return {instantiate(block({overwrites ? zero_result() : Stmt(), intrinsic_.update}), regions_.size()),
            intrinsic_.reset ? instantiate(block({zero_result(), intrinsic_.reset}), 1) : Stmt()};
  }

 private:
  /// Where one of the intrinsic's buffers lies: in a buffer of the stage, or for a scalar, in any fixed value.
  struct Region {
    Expr origin;
    Exprs strides;
  };

  [[noreturn]] void mismatch(const std::string& reason) const {
    const Stage& own = intrinsic_.description;
    fail("{}\nexpected:\n{}found:\n{}", reason, readable(nest(own.loops, own.body), false, 2),
         readable(nest(scope_.loops, scope_.body), false, 2));
  }

  /// The description's loops, without those of one iteration for which the stage has no loop. Their variables are 0.
  std::vector<Loop> loops_to_match(const std::vector<Loop>& described, const std::vector<Loop>& found) {
    std::vector<Loop> kept;
    size_t count = described.size();
    for (const Loop& loop : described) {
      const bool has_partner = kept.size() < found.size() && is_int(found[kept.size()].extent, 1);
      if (count > found.size() && is_int(loop.extent, 1) && !has_partner) {
        to_stage_.set(loop.var, 0);
        --count;
      } else {
        kept.push_back(loop);
      }
    }
    return kept;
  }

  void match_loops(LoopMark mark) {
    const std::vector<Loop> found = loops_marked(scope_, mark);
    const std::vector<Loop> expected = loops_to_match(loops_marked(intrinsic_.description, mark), found);
    const char* kind = mark == LoopMark::Independent ? "independent"
                       : mark == LoopMark::Reduction ? "reduction"
                                                     : "serial";
    if (expected.size() != found.size())
      mismatch(fmt::format("the intrinsic has {} {} loops, but there are {}", expected.size(), kind, found.size()));
    for (size_t i = 0; i < found.size(); ++i) {
      const Expr wanted = to_stage_(expected[i].extent);
      if (wanted->op == Op::Var && wanted.is(expected[i].extent) && !uses_any(found[i].extent, vars_)) {
        to_stage_.set(wanted, found[i].extent);
      } else if (!facts_.proves_equal(wanted, found[i].extent)) {
        mismatch(fmt::format("loop {} has the extent {}, not {}", quote(found[i].var->text), brief(found[i].extent),
                             brief(wanted)));
      }
      if (found[i].kind != LoopKind::Plain)
        mismatch(fmt::format("loop {} is parallel, vectorized or unrolled", quote(found[i].var->text)));
      to_stage_.set(expected[i].var, found[i].var);
    }
  }

  bool refuse(std::string reason) {
    reason_ = std::move(reason);
    return false;
  }

  /// The strides by which `offset` moves along the intrinsic's `indices`, if it moves in no other way.
  std::optional<Exprs> solve_strides(const Exprs& indices, const Expr& offset) const {
    Exprs strides;
    Expr rest = offset;
    for (const Expr& index : indices) {
      const auto var = std::ranges::find_if(vars_, [&](const Expr& v) {
        return is_int(linear_coefficient(index, v).value_or(Expr()), 1) &&
               std::ranges::count_if(indices, [&](const Expr& i) { return uses(i, v); }) == 1;
      });
      const auto stride = var == vars_.end() ? Expr(0) : linear_coefficient(offset, *var);
      if (!stride || uses_any(*stride, vars_)) return std::nullopt;
      strides.push_back(*stride);
      rest = rest - index * *stride;
    }
    return uses_any(Polynomial(rest).expr(), vars_) ? std::nullopt : std::optional(strides);
  }

  bool match_operand(const Expr& expected, const Expr& found) {
    Region region{found, {}};
    if (found->op == Op::Load &&
        (!expected->args.empty() || uses_any(found, vars_) || expected->buffer == intrinsic_.buffers[0])) {
      // Simplifying would lose the stride along a loop of one iteration, so that is only the second try.
      const Expr offset = offset_in(found->buffer, found->args);
      auto strides = solve_strides(expected->args, offset);
      if (!strides)
        strides = solve_strides(facts_.inside(scope_.loops).simplify(expected->args),
                                facts_.inside(scope_.loops).simplify(offset));
      if (!strides)
        return refuse(fmt::format("{} does not move through memory as {} does", brief(found), brief(expected)));
      const Substitution at_start(vars_, Exprs(vars_.size(), 0));
      Expr back = 0;
      for (size_t axis = 0; axis < strides->size(); ++axis) back = back + at_start(expected[axis]) * (*strides)[axis];
      if (!is_int(facts_.simplify(back), 0))
        return refuse(fmt::format("{} must start at its first element", brief(expected)));
      region = {address(found->buffer, facts_.simplify(at_start(found->args))), facts_.simplify(*strides)};
    } else if (!expected->args.empty() || uses_any(found, vars_) || found->has_call) {
      return refuse(fmt::format("{} stands where the intrinsic has {}", brief(found), brief(expected)));
    }
    std::optional<Region>& known =
        regions_[std::ranges::find(intrinsic_.buffers, expected->buffer) - intrinsic_.buffers.begin()];
    if (known && !(same(known->origin, region.origin) && same(known->strides, region.strides))) {
      return refuse(fmt::format("{} would be two different regions", quote(expected->buffer->name)));
    }
    known = region;
    return true;
  }

  bool match(const Expr& expected, const Expr& found) {
    if (expected->dtype != found->dtype)
      return refuse(fmt::format("{} is {}, not {}", brief(found), str(found->dtype), str(expected->dtype)));
    if (expected->op == Op::Load) return match_operand(expected, found);
    if (expected->op != found->op || expected->args.size() != found->args.size() || found->op == Op::Call ||
        (found->args.empty() && !same(expected, found))) {
      return refuse(fmt::format("{} stands where the intrinsic has {}", brief(found), brief(expected)));
    }
    const auto before = regions_;
    if (std::ranges::equal(expected->args, found->args, [&](const Expr& a, const Expr& b) { return match(a, b); }))
      return true;
    if (found->op != Op::Add && found->op != Op::Mul && found->op != Op::Min && found->op != Op::Max) return false;
    const std::string first_reason = reason_;
    regions_ = before;
    return (match(expected[0], found[1]) && match(expected[1], found[0])) || refuse(first_reason);
  }

  /// Code that takes a pointer and ignores a stride assumes that the region is dense along it.
  void require_strides_known(size_t operand) const {
    const Buffer& view = intrinsic_.views[operand];
    const Stmt code = block({intrinsic_.update, intrinsic_.reset});
    int addresses = 0;
    visit_exprs(code, [&](const Expr& e) {
      if (e->op == Op::Address && e->buffer == view) ++addresses;
    });
    visit_exprs(code, [&](const Expr& e) {
      if (!e->callee || e->callee->kind != Callee::Kind::Callback) return;
      addresses -= static_cast<int>(std::ranges::count_if(
          e->args, [&](const Expr& arg) { return is_view_argument(arg) && arg[0]->buffer == view; }));
    });
    Expr dense = 1;
    for (size_t axis = view->shape.size(); addresses > 0 && regions_[operand] && axis-- > 0;) {
      const Expr& stride = regions_[operand]->strides[axis];
      const Expr size = to_stage_(view->shape[axis]);
      if (is_int(size, 1)) continue;
      if (!uses(code, view->strides[axis]) && !facts_.proves_equal(stride, dense)) {
        fail("axis {} of {} has the stride {}, not {}, and the intrinsic takes its pointer without its strides", axis,
             quote(view->name), brief(stride), brief(dense));
      }
      dense = stride * size;
    }
  }

  Stmt zero_result() const {
    const Buffer& result = intrinsic_.views[0];
    std::vector<Loop> loops = make_loops("zero", result->shape);
    if (!loops.empty()) loops.back().kind = LoopKind::Vectorized;
    return nest(loops, store(result, vars_of(loops), number(result->dtype, 0)));
  }

  /// The code, on the first `count` regions.
  Stmt instantiate(const Stmt& code, size_t count) const {
    Substitution known = to_stage_;
    Stmts stmts;
    for (size_t i = 0; i < count; ++i) {
      const Buffer& buffer = intrinsic_.views[i];
      const auto& [origin, strides] = *regions_[i];
      for (size_t axis = 0; axis < strides.size(); ++axis) known.set(buffer->strides[axis], strides[axis]);
      stmts.push_back(origin->op == Op::Address ? view(buffer, origin) : alloc(buffer));
      if (origin->op != Op::Address) stmts.push_back(store(buffer, {}, origin));
    }
    stmts.push_back(code);
    return known(block(stmts));
  }

  const Intrinsic& intrinsic_;
  const Stage& stage_;
  Stage scope_;
  Exprs vars_;
  Facts facts_;
  Substitution to_stage_;
  std::vector<std::optional<Region>> regions_;
  std::string reason_;
};

}  // namespace

IntrinsicCode match_intrinsic(const Intrinsic& intrinsic, const Stage& stage, size_t first, bool has_final_layout) {
  return Matcher(intrinsic, stage, first).run(has_final_layout);
}

}  // namespace treadle
