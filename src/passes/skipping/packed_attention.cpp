#include "passes/skipping/packed_attention.h"

#include <algorithm>
#include <utility>

#include "ops/common.h"
#include "support/limits.h"

namespace treadle {
namespace {

/// The first BERT added -10,000, and ONNX Runtime's fused attention still does. This is that number in bfloat16.
constexpr double kHidden = -9984;

Expr hidden_from_all(const StandardAttention& a, const Mask& mask, const Editor& editor) {
  Exprs parts = mask.hidden;
  std::erase_if(parts, [&](const Expr& hidden) {
    return !uses(hidden, a.key.var) || uses(hidden, a.query.var) || editor.inputs_behind(hidden).empty();
  });
  return any_of(parts);
}

/// Stores a bias of relative positions, which all sequences share, with the keys innermost.
Expr with_bias_along_keys(Editor& editor, const Packing& tokens, const Node& node, const SequenceAttention& a) {
  std::vector<Loop> loops = a.heads;
  loops.insert(loops.end(), {a.query, a.key});
  return rewrite(a.logit, [&](const Expr& read) {
    const bool is_bias = read->op == Op::Load && is_float(read->dtype) && editor.is_early(read) && !read->has_check &&
                         uses(read, a.query.var) && uses(read, a.key.var) && !uses(read, tokens.group.var);
    return is_bias && !has_guarded_load(a.logit) ? editor.tabulate(node, "bias", read, loops) : read;
  });
}

/// Of the current sequence's tokens if they are consecutive, and else -1.
Expr first_position(Editor& editor, const Packing& tokens, const Node& node, const Expr& start, const Expr& length) {
  const Expr first = tokens.row_in(start);
  const Expr is_consecutive = eq(tokens.row_in(start + length - 1) - first, length - 1);
  return editor.tabulate(node, "first_position", if_else(length > 0, select(is_consecutive, first, -1), -1),
                         {&tokens.group, 1});
}

}  // namespace

Expr padding_of(const StandardAttention& a, const Editor& editor) {
  return hidden_from_all(a, mask_of(a, kHidden, editor), editor);
}

std::optional<SequenceAttention> open_attention(Editor& editor, const Packing& tokens, const Loop& key,
                                                const Node& node, const Digit& sequences) {
  const StandardAttention whole(*attention_of(node), editor);
  const auto heads = RowLayout::of(extents_of(whole.heads), sequences, {}, tokens.facts());
  if (!heads) return std::nullopt;
  SequenceAttention a{whole};
  a.heads = editor.standard_loops(heads->rest_shape(), 2 * kMaxRank);
  const auto is_over_tokens = [&](const Loop& loop) { return editor.facts().proves_equal(loop.extent, key.extent); };
  if (is_over_tokens(a.query) && !a.query_count) a.query = tokens.row;
  if (is_over_tokens(a.key)) a.key = key;
  a.facts = tokens.facts().inside(a.heads).inside(std::array{a.query, a.key, a.head_dim, a.value_dim});
  const Substitution at(
      vars_of(whole.pairs),
      ops::joined(heads->indices_at({tokens.current_group(), 0, vars_of(a.heads)}), {a.query.var, a.key.var}));
  // A bias that is computed from activations, as DeBERTa's is, would be a tensor of queries by keys.
  a.logit = editor.expand(a.logit, [&](const Expr& read, const Expr&) {
    return !editor.is_early(read) && uses(read, whole.query.var) && uses(read, whole.key.var);
  });
  for (Expr* e : {&a.q, &a.k, &a.v, &a.logit, &a.query_count, &a.first_key, &a.end_key})
    *e = *e ? a.facts.simplify(at(editor.through_views(*e))) : *e;
  a.result = at(a.result);
  const Mask mask = mask_of(whole, kHidden, editor);
  a.padding = a.facts.simplify(at(hidden_from_all(whole, mask, editor)));
  if (!a.key.var.is(key.var) || uses_any(a.padding, vars_of(a.heads))) a.padding = false;
  a.visible = a.facts.simplify(at(mask.visible));
  a.sequences = sequences;
  return a;
}

Expr has_blind_query(Editor& editor, const Packing& tokens, const Node& node, const SequenceAttention& a,
                     const Expr& is_needed) {
  const auto for_any = [&](const Expr& condition, std::vector<Loop> loops, const std::vector<Loop>& outer) {
    std::erase_if(loops, [&](const Loop& loop) { return !uses(condition, loop.var); });
    if (loops.empty()) return condition;
    return editor.tabulate(node, "any", cast(DType::I32, condition), outer, Op::Max, loops) > 0;
  };
  std::vector<Loop> queries = a.heads;
  queries.push_back(a.query);
  std::vector<Loop> all = {tokens.group};
  all.insert(all.end(), queries.begin(), queries.end());
  if (!a.packs_queries) return for_any(~for_any(a.visible, {a.key}, all), queries, {tokens.group});
  const Expr sees_itself = a.facts.simplify(Substitution(a.key.var, a.query.var)(a.visible));
  return for_any(is_needed & ~sees_itself, queries, {tokens.group});
}

Buffer pack_attention(Editor& editor, Packing& tokens, const Node& node, SequenceAttention a) {
  const Loop key = a.key;
  const Expr sequence = tokens.current_group();
  const Expr start = tokens.slot_of(sequence, 0);
  const Expr length = tokens.slot_of(sequence, tokens.row.extent) - start;
  a.logit = with_bias_along_keys(editor, tokens, node, a);
  // The position of each token, and the same for a sequence that has no holes.
  Substitution positions;
  Substitution consecutive;
  const Expr offset = first_position(editor, tokens, node, start, length);
  const auto pack_loop = [&](Loop& loop) {
    const Loop old = std::exchange(loop, {variable(loop.var->text), loop.extent});
    positions.set(old.var, tokens.row_in(start + loop.var));
    consecutive.set(old.var, offset + loop.var);
    for (Expr* e : {&a.q, &a.k, &a.v, &a.logit, &a.first_key, &a.end_key})
      *e = *e ? tokens.with_packed_reads(*e, old, start + loop.var, a.facts, true) : *e;
  };
  if (a.packs_queries) pack_loop(a.query);
  if (a.packs_keys) pack_loop(a.key);
  // Consecutive keys read a bias as vectors, where others have to gather it.
  if (a.packs_keys && a.packs_queries && uses(a.logit, key.var))
    a.logit = if_else(offset >= 0, consecutive(a.logit), a.logit);
  for (Expr* e : {&a.q, &a.k, &a.v, &a.logit, &a.first_key, &a.end_key}) *e = *e ? positions(*e) : *e;
  if (a.packs_keys) {
    a.first_key = a.end_key ? tokens.slot_of(sequence, a.first_key) - start : 0;
    a.end_key = a.end_key ? tokens.slot_of(sequence, a.end_key) - start : length;
  }
  const std::vector<Loop> rest = a.heads;
  a.heads.insert(a.heads.begin(), tokens.group);
  if (!a.packs_queries) {
    editor.redefine(node, node.op, loops_for(a));
    return node.outputs[0].buffer;
  }

  const Buffer& whole = node.outputs[0].buffer;
  const RowLayout& layout = *tokens.layout_of(whole);
  const Value result{make_buffer(whole->name, whole->dtype, ops::joined({tokens.count()}, layout.rest_shape()))};
  a.result = address(result.buffer, ops::joined({start + a.query.var}, layout.locate(a.result->args, a.facts).rest));
  a.query_count = length;
  editor.add(node, node.op, {result}, loops_for(a));
  tokens.set_packed(whole, result);
  return result.buffer;
}

}  // namespace treadle
