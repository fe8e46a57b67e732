// A mask that compares positions gives each query's first and last key as expressions. Any other mask is searched once
// for all the heads and layers that share it.

#include <fmt/core.h>

#include <algorithm>

#include "passes/skipping/masks.h"
#include "passes/skipping/skipping.h"

namespace treadle {
namespace {

/// Float16 has no number much lower. No score comes near it.
constexpr double kHidden = -60000;
/// With fewer keys, a block of queries hardly ever skips a panel of them.
constexpr int64_t kFewestKeys = 64;

/// Whether a step of a mask costs less in attention's inner loop than a load of its result would.
bool is_cheap_step(const Expr& definition) {
  bool is_cheap = !definition->has_check;
  visit(definition, [&](const Expr& e) {
    const bool converts_integers = e->op == Op::Cast && is_integer(e[0]->dtype) && is_float(e->dtype);
    const bool gathers = e->op == Op::Load && std::ranges::any_of(e->args, [](const Expr& i) { return i->has_load; });
    is_cheap &= !converts_integers && !gathers && !(e->op >= Op::Sqrt && e->op <= Op::Cos) && e->op != Op::Pow;
  });
  return is_cheap;
}

class Bounder {
 public:
  explicit Bounder(Graph graph) : editor_(std::move(graph)) {}

  Graph run(Remarks& remarks) {
    for (const Node& node : editor_.graph().nodes) {
      if (attention_of(node)) rewrite_attention(node);
    }
    // The search for rows that are all hidden reads the mask too.
    for (const Node& node : editor_.graph().nodes) {
      if (!is_plain(node) || !node.has(Trait::Reduction) || node.inputs.size() != 1 ||
          !inlined_.contains(node.inputs[0].buffer))
        continue;
      editor_.redefine(node, general_kind(node), rewrite_exprs(*node.as<Compute>(), [&](const Expr& e) {
                         return e->op != Op::Load ? e : editor_.expand(e, [&](const Expr& read, const Expr&) {
                           return inlined_.contains(read->buffer);
                         });
                       }));
    }
    if (bounded_ > 0)
      remarks.push_back(fmt::format("Masks: {} the keys that are hidden before and after each query's range.",
                                    count_words(bounded_, "attention") + (bounded_ == 1 ? " skips" : " skip")));
    return editor_.finish();
  }

 private:
  void rewrite_attention(const Node& node) {
    StandardAttention a(*attention_of(node), editor_);
    if (!a.logit->has_load) return;
    if (as_int(a.key.extent).value_or(kFewestKeys) >= kFewestKeys) add_bounds(node, a);
    a.logit = with_key_tables(node, a, with_masks_inlined(a));
    editor_.redefine(node, node.op, loops_for(a));
  }

  /// No tensor of queries by keys is stored for a mask that is made from positions and from flags for tokens.
  Expr with_masks_inlined(const StandardAttention& a) {
    // Only one row of such a mask may be read.
    const auto has_one_query = [&](const Expr& read) {
      return is_int(a.query.extent, 1) && read->args.size() > 2 && !is_int(read->buffer->shape.end()[-2], 1);
    };
    const Expr logit = editor_.expand(a.logit, [&](const Expr& read, const Expr& definition) {
      const bool is_for_pairs = (uses(read, a.query.var) || has_one_query(read)) && uses(read, a.key.var);
      if (!is_for_pairs || !editor_.is_early(read) || !is_cheap_step(definition)) return false;
      inlined_.insert(read->buffer);
      return true;
    });
    return a.facts.simplify(rewrite(logit, [&](const Expr& e) {
      if (e->op != Op::Load && !(is_comparison(e->op) && e[0]->dtype == DType::I64)) return e;
      const Expr resolved = editor_.is_early(e) && !is_float(e->dtype) ? editor_.resolve(e, a.facts) : e;
      return resolved->has_load || resolved->may_wrap || resolved->size > 16 ? e : resolved;
    }));
  }

  /// Stores the parts of a logit that are the same for every query.
  Expr with_key_tables(const Node& node, const StandardAttention& a, const Expr& e) {
    if (!e->has_load || e->op == Op::Load || e->op == Op::If || !uses(e, a.key.var)) return e;
    if (!uses(e, a.score) && !uses(e, a.query.var) && editor_.is_early(e))
      return editor_.tabulate(node, "key_mask", e, a.pairs);
    Exprs args = e->args;
    for (Expr& arg : args) arg = with_key_tables(node, a, arg);
    return with_args(e, std::move(args));
  }

  /// Narrows the range by a condition that is linear in the key, if it is one.
  static bool narrow_by_comparison(const Expr& hidden, const Loop& key, Expr& first, Expr& end) {
    if ((hidden->op != Op::Lt && hidden->op != Op::Le) || hidden[0]->dtype != DType::I64) return false;
    // The key is hidden where this is not negative.
    const Expr gap = hidden[1] - hidden[0] - (hidden->op == Op::Lt ? 1 : 0);
    const auto [factor, rest] = Polynomial(gap).split(key.var);
    const int64_t slope = factor.as_constant().value_or(0);
    if (std::abs(slope) != 1 || uses(rest.expr(), key.var)) return false;
    if (slope > 0) {
      end = min(end, max(-rest.expr(), 0));
    } else {
      first = max(first, min(rest.expr() + 1, key.extent));
    }
    return true;
  }

  void add_bounds(const Node& node, StandardAttention& a) {
    const Mask mask = mask_of(a, kHidden, editor_);
    const std::span<const Loop> queries = std::span(a.pairs).first(a.pairs.size() - 1);
    const Expr& keys = a.key.extent;
    Expr first = 0;
    Expr end = keys;
    Exprs of_keys;
    Exprs of_pairs;
    for (const Expr& hidden : mask.hidden) {
      if (!uses(hidden, a.key.var) || narrow_by_comparison(hidden, a.key, first, end)) continue;
      // A search of every head's own mask would cost a tenth of the attention, and most often find a mere bias.
      const bool is_of_head = a.heads.size() > 1 && uses(hidden, a.heads.back().var);
      if (!uses(hidden, a.query.var)) {
        of_keys.push_back(hidden);
      } else if (!is_of_head) {
        of_pairs.push_back(hidden);
      }
    }
    for (const Expr& hidden : {any_of(of_keys), any_of(of_pairs)}) {
      if (is_int(hidden, 0)) continue;
      first =
          max(first, editor_.tabulate(node, "first_key", select(hidden, keys, a.key.var), queries, Op::Min, {a.key}));
      end = min(end, editor_.tabulate(node, "end_key", select(hidden, 0, a.key.var + 1), queries, Op::Max, {a.key}));
    }
    if (is_int(first, 0) && same(end, keys)) return;

    // A query that sees no key spreads its weight over the hidden ones, if they are finite. So it keeps them all.
    const Facts facts = editor_.facts().inside(queries);
    const auto sees = [&](const Expr& key) { return Substitution(a.key.var, key)(mask.visible); };
    const Expr sees_some = facts.simplify(if_else(first < end, sees(first) | sees(end - 1), false));
    const auto settled = [&](const char* name, const Expr& bound, const Expr& otherwise) {
      const Expr e = facts.simplify(select(sees_some, bound, otherwise));
      return e->has_load ? editor_.tabulate(node, name, e, queries) : e;
    };
    a.first_key = settled("first_key", first, 0);
    a.end_key = settled("end_key", end, keys);
    ++bounded_;
  }

  Editor editor_;
  std::unordered_set<Buffer> inlined_;
  int64_t bounded_ = 0;
};

}  // namespace

Graph bound_attention(Graph graph, Remarks& remarks) {
  for (Node& node : graph.nodes)
    node.definition.rewrite_bodies([&](Graph inner) { return bound_attention(std::move(inner), remarks); });
  return std::ranges::any_of(graph.nodes, is_attention) ? Bounder(std::move(graph)).run(remarks) : graph;
}

}  // namespace treadle
