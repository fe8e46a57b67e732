#include "passes/skipping/masks.h"

#include <algorithm>
#include <limits>

namespace treadle {
namespace {

/// Bounds the work on a logit, whose definitions form a graph and not a tree.
constexpr int kMostSteps = 400;

Expr either(const Expr& a, const Expr& b) { return same(a, b) ? a : a | b; }
Expr both(const Expr& a, const Expr& b) { return same(a, b) ? a : a & b; }

/// `a` where `holds`, and `b` where `fails`, its opposite. It has an Or on top if it can.
Expr choose(const Expr& holds, const Expr& fails, const Expr& a, const Expr& b) {
  if (same(a, b)) return a;
  if (is_int(a, 1)) return either(holds, b);
  if (is_int(b, 1)) return either(fails, a);
  return either(holds & a, fails & b);
}

void split_alternatives(const Expr& condition, Exprs& parts) {
  if (condition->op == Op::Or) {
    for (const Expr& part : condition->args) split_alternatives(part, parts);
  } else if (!is_int(condition, 0) && std::ranges::none_of(parts, [&](const Expr& e) { return same(e, condition); })) {
    parts.push_back(condition);
  }
}

/// A condition inside `e` that is always evaluated.
Expr inner_condition(const Expr& e) {
  if (e->op == Op::Load || e->op == Op::Check || e->op == Op::If) return {};
  for (const Expr& arg : e->args) {
    if (Expr found = arg->dtype == DType::Bool && arg->op != Op::Const ? arg : inner_condition(arg)) return found;
  }
  return {};
}

Expr without_casts(const Expr& e) { return e->op == Op::Cast && is_float(e[0]->dtype) ? without_casts(e[0]) : e; }

/// Whether a comparison of floats, such as (1 - mask) * -10 <= limit, holds for neither value of a mask.
bool is_soft(const Expr& condition) {
  if (condition->op != Op::Le || !is_float(condition[0]->dtype) || without_casts(condition[0])->op == Op::Load)
    return false;
  return fails_for_flags(condition);
}

Expr with_flags(const Expr& e, int flag) {
  if (is_float(e->dtype) && (e->op == Op::Load || (e->op == Op::Cast && !is_float(e[0]->dtype))))
    return number(e->dtype, flag);
  if (e->op == Op::Load) return e;
  Exprs args = e->args;
  for (Expr& arg : args) arg = with_flags(arg, flag);
  return with_args(e, std::move(args));
}

class MaskReader {
 public:
  /// It finds where a logit is surely hidden, or else where it may be.
  MaskReader(const StandardAttention& attention, const Editor& editor, bool wants_sure)
      : a_(attention), editor_(editor), wants_sure_(wants_sure) {}

  /// Where a term of `e` is at most `limit`. Terms that depend on activations count as moderate, as the score does.
  Expr hidden(const Expr& e, double limit) {
    if (e->op == Op::Const) return e->value.f <= limit;
    if (++steps_ > kMostSteps) return !wants_sure_;
    const auto operand = [&](size_t i) { return hidden(e[i], limit); };
    const auto is_positive = [&](size_t i) { return e[i]->op == Op::Const && e[i]->value.f > 0; };
    switch (e->op) {
      case Op::Load: return of_load(e, limit);
      case Op::Select: return of_selection(e, limit);
      case Op::Cast: return is_float(e[0]->dtype) ? operand(0) : false;
      case Op::Max: return both(operand(0), operand(1));
      case Op::Min: return either(operand(0), operand(1));
      case Op::Add:
        if (is_known(e) && (is_number(e[0]) || is_number(e[1]))) break;
        return either(operand(0), operand(1));
      case Op::Sub:
        if (is_known(e)) break;
        return either(operand(0), hidden(-e[1], limit));
      case Op::Mul:
        if (is_positive(0)) return hidden(e[1], limit / e[0]->value.f);
        if (is_positive(1)) return hidden(e[0], limit / e[1]->value.f);
        break;
      case Op::Div:
        if (is_positive(1)) return hidden(e[0], limit * e[1]->value.f);
        break;
      default: break;
    }
    if (is_known(e)) return at_most(e, limit);
    Expr maybe = false;
    for (size_t i = 0; !wants_sure_ && i < e->args.size(); ++i) {
      const Expr part = is_float(e[i]->dtype) ? operand(i) : false;
      // The loads in one side of an If cannot be made without it.
      maybe = either(maybe, e->op == Op::If ? !is_int(part, 0) : part);
    }
    return maybe;
  }

 private:
  bool is_known(const Expr& e) const { return !uses(e, a_.score) && editor_.is_early(e); }
  bool is_number(const Expr& e) const { return editor_.resolve(e, a_.facts)->op == Op::Const; }

  Expr at_most(const Expr& e, double limit) { return normal(cast(DType::F32, e) <= limit); }

  Expr of_load(const Expr& read, double limit) {
    if (const Tensor* tensor = editor_.constant(read->buffer)) {
      int64_t i = 0;
      while (i < tensor->count() && !(tensor->get(i).f <= limit)) ++i;
      if (i == tensor->count()) return false;
      if (tensor->count() == 1) return true;
    }
    if (const Expr definition = editor_.definition_of(read)) return hidden(a_.facts.simplify(definition), limit);
    return is_known(read) ? at_most(read, limit) : false;
  }

  Expr of_selection(const Expr& e, double limit) {
    const Expr a = hidden(e[1], limit);
    const Expr b = hidden(e[2], limit);
    const Expr& condition = e[0];
    const double lowest = -std::numeric_limits<double>::infinity();
    // As in `ops::masked_scores`.
    if (is_int(a, 1) && condition->op == Op::Eq && is_float(condition[1]->dtype) && condition[1]->op == Op::Const &&
        condition[1]->value.f == lowest)
      return either(hidden(condition[0], lowest), b);
    if (!is_known(condition)) return wants_sure_ ? both(a, b) : either(a, b);
    return same(a, b) ? a : choose(normal(condition), normal(~condition), a, b);
  }

  Expr normal(const Expr& condition) { return spread(editor_.resolve(condition, a_.facts), false); }

  /// A condition, or its opposite, as Ands and Ors of comparisons that hold no other condition.
  Expr spread(const Expr& e, bool is_negated) {
    const auto all = [&](const Expr& a, const Expr& b) {
      return is_negated ? either(spread(a, true), spread(b, true)) : both(spread(a, false), spread(b, false));
    };
    if (e->op == Op::Const) return is_negated ? ~e : e;
    if (++steps_ > kMostSteps) return is_negated ? ~e : e;
    if (e->op == Op::Not) return spread(e[0], !is_negated);
    if (e->op == Op::And) return all(e[0], e[1]);
    if (e->op == Op::Or) return spread(~e[0] & ~e[1], !is_negated);
    if (const Expr inner = inner_condition(e)) {
      const auto given = [&](bool value) {
        const Expr fixed = rewrite(e, [&](const Expr& part) { return same(part, inner) ? Expr(value) : part; });
        return spread(a_.facts.simplify(fixed), is_negated);
      };
      return choose(spread(inner, false), spread(inner, true), given(true), given(false));
    }
    // The outer product of a mask with itself.
    if (e->op == Op::Cast && e[0]->op == Op::Mul && is_integer(e[0]->dtype))
      return all(cast(DType::Bool, e[0][0]), cast(DType::Bool, e[0][1]));
    if ((e->op == Op::Lt || e->op == Op::Le) && e[0]->dtype == DType::I64 && !e->may_wrap) {
      if (e[0]->op == Op::Abs) return all(apply(e->op, {e[0][0], e[1]}), apply(e->op, {-e[0][0], e[1]}));
      if (e[1]->op == Op::Abs) return spread(apply(e->op == Op::Lt ? Op::Le : Op::Lt, {e[1], e[0]}), !is_negated);
    }
    return a_.facts.simplify(is_negated ? ~e : e);
  }

  const StandardAttention& a_;
  const Editor& editor_;
  bool wants_sure_;
  int steps_ = 0;
};

bool contains(const Expr& e, const Expr& read) {
  return std::ranges::any_of(loads_in(e), [&](const Expr& each) { return same(each, read); });
}

}  // namespace

StandardAttention::StandardAttention(const routines::Attention& attention, const Editor& editor) {
  Routine routine{attention};
  const std::vector<Loop> own = axes_of(routine);
  const std::vector<Loop> standard = editor.standard_loops(extents_of(own));
  const RoutineFields fields = fields_of(routine);
  for (size_t i = 0; i < own.size(); ++i) *fields.axes[i] = standard[i];
  pairs.assign(standard.begin(), standard.end() - 2);
  facts = editor.facts().inside(pairs);
  const Substitution renamed(vars_of(own), vars_of(standard));
  for (Expr* e : fields.operands) *e = renamed(*e);
  static_cast<routines::Attention&>(*this) = *routine.as<routines::Attention>();
  result = renamed(result);
}

Mask mask_of(const StandardAttention& a, double limit, const Editor& editor) {
  Exprs parts;
  split_alternatives(MaskReader(a, editor, true).hidden(a.logit, limit), parts);
  // A mask that was laid over a causal one is simpler where that hides nothing.
  Facts elsewhere = a.facts;
  Mask mask;
  for (const Expr& part : parts) {
    if (part->has_load) continue;
    mask.hidden.push_back(part);
    elsewhere.assume(~part);
  }
  for (const Expr& part : parts) {
    if (part->has_load) split_alternatives(elsewhere.simplify(part), mask.hidden);
  }
  std::erase_if(mask.hidden, is_soft);
  mask.visible = a.facts.simplify(~MaskReader(a, editor, false).hidden(a.logit, limit / 8));
  if (is_int(mask.visible, 0)) mask.hidden.clear();
  return mask;
}

Expr discarded_where(const Expr& e, const Expr& read, const std::function<bool(const Expr&)>& is_known) {
  if (!contains(e, read)) return true;
  if (e->op == Op::Load || e->op == Op::If || e->op == Op::Check || e->size > kMostSteps) return false;
  const auto operand = [&](size_t i) { return discarded_where(e[i], read, is_known); };
  const auto is_other = [&](size_t i) { return !contains(e[i], read) && is_known(e[i]); };
  if (e->op == Op::Select && is_other(0)) return choose(e[0], ~e[0], operand(1), operand(2));
  Expr discarded = true;
  for (size_t i = 0; i < e->args.size(); ++i) discarded = both(discarded, operand(i));
  for (size_t i = 0; e->op == Op::Mul && i < 2; ++i) {
    if (is_other(i)) discarded = either(discarded, eq(e[i], number(e->dtype, 0)));
  }
  return discarded;
}

bool fails_for_flags(const Expr& condition) { return is_int(with_flags(condition, 0) | with_flags(condition, 1), 0); }

Expr any_of(const Exprs& conditions) {
  Expr any = false;
  for (const Expr& condition : conditions) any = any | condition;
  return any;
}

}  // namespace treadle
