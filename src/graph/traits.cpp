#include "graph/graph.h"

namespace treadle {
namespace {

bool reduces_last_axis(const Compute& compute) {
  const Expr& read = compute.value;
  return compute.reduction.size() == 1 && read->op == Op::Load && !read->args.empty() &&
         read->args.back().is(compute.reduction[0].var);
}

}  // namespace

bool is_view(const Expr& value) { return value->op == Op::Load && loads_in(value).size() == 1 && !value->has_check; }

const Routine* routine_of(const Node& node) {
  const auto* loops = node.as<Loops>();
  return loops && loops->stages.size() == 1 && loops->temporaries.empty() ? loops->stages[0].routine.get() : nullptr;
}

bool is_attention(const Node& node) { return routine_of(node) && routine_of(node)->as<routines::Attention>(); }

bool folds_by(const Node& node, Op reducer) {
  const auto* compute = node.as<Compute>();
  return node.has(Trait::Reduction) && compute->reducer == reducer && !compute->custom && !compute->init &&
         !compute->routine;
}

bool Node::has(Trait trait) const {
  const auto* compute = as<Compute>();
  switch (trait) {
    case Trait::Elementwise: return compute && compute->reduction.empty();
    case Trait::View: return has(Trait::Elementwise) && is_view(compute->value);
    case Trait::Reduction: return compute && !compute->reduction.empty();
    case Trait::Contraction: return folds_by(*this, Op::Add) && compute->value->op == Op::Mul;
    case Trait::RowWise: return compute ? reduces_last_axis(*compute) : is_attention(*this);
    default: return op.declares(trait);
  }
}

}  // namespace treadle
