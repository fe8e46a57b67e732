// An attention whose mask hides some keys from all its queries shows where the tokens are. That spreads to every value
// with a row for each token. Going back from the outputs, such a value can be packed if each of its readers
//   - is packed itself, and stays within a token,
//   - is an attention that reads it for keys, and hides some,
//   - reads few tokens, as a classifier does, or
//   - discards some, as a masked mean does.
// The tokens that any of these needs are kept. A query that sees no key would spread its weight over the hidden ones,
// so a sequence that has one is kept whole.

#include <fmt/core.h>

#include <algorithm>
#include <ranges>

#include "arith/estimate.h"
#include "ops/common.h"
#include "passes/skipping/packed_attention.h"
#include "passes/skipping/skipping.h"
#include "support/text.h"

namespace treadle {
namespace {

/// The digit of the heads that tells an attention's sequences apart, by what its padding depends on.
std::optional<Digit> sequence_digit(const StandardAttention& a, const Expr& padding) {
  const auto is_used = [&](const Loop& head) { return uses(padding, head.var); };
  const auto head = std::ranges::find_if(a.heads, is_used);
  if (head == a.heads.end()) return Digit();
  if (std::ranges::count_if(a.heads, is_used) > 1) return std::nullopt;
  Digit digit{static_cast<int>(head - a.heads.begin()), 1, head->extent};
  visit(padding, [&](const Expr& e) {
    if (e->op == Op::Div && e[0].is(head->var)) digit = {digit.axis, e[1], a.facts.simplify(head->extent / e[1])};
    if (e->op == Op::Mod && e[0].is(head->var)) digit = {digit.axis, 1, e[1]};
  });
  return digit;
}

class PaddingSkipper {
 public:
  PaddingSkipper(Editor& editor, const Node& seed, const Digit& sequences)
      : editor_(editor),
        seed_(seed),
        tokens_(editor, seed, sequences.extent, attention_of(seed)->key.extent),
        key_{variable("key"), tokens_.row.extent} {
    open(seed, sequences);
  }

  /// Returns whether it has changed anything. `tried` gets the attentions over these tokens.
  bool run(std::unordered_set<Buffer>& tried, Remarks& remarks) {
    tried.insert(seed_.outputs[0].buffer);
    if (!attentions_.contains(&seed_)) return false;
    find_layouts();
    find_needs();
    const std::string inputs = join(editor_.inputs_behind(attentions_.at(&seed_).padding), quote);
    const int64_t products = std::ranges::count_if(packed_, [](const Node* n) { return n->has(Trait::Contraction); });
    int64_t attentions = 0;
    std::string obstacle;
    for (const Node& node : editor_.graph().nodes) {
      const auto found = attentions_.find(&node);
      if (found == attentions_.end() || is_int(found->second.padding, 0)) continue;
      tried.insert(node.outputs[0].buffer);
      attentions += found->second.packs_keys;
      if (!found->second.packs_keys && whole_.contains(node.outputs[0].buffer))
        obstacle = whole_.at(node.outputs[0].buffer);
    }
    if (products == 0 || attentions == 0) {
      if (!obstacle.empty())
        remarks.push_back(fmt::format("Padding: the tokens that {} hides are computed, since {}.", inputs, obstacle));
      return false;
    }
    pack_nodes(tried);
    remarks.push_back(fmt::format("Padding: the tokens that {} hides are skipped in {} and {}.{}", inputs,
                                  count_words(products, "product"), count_words(attentions, "attention"),
                                  obstacle.empty() ? "" : " Elsewhere they are computed, since " + obstacle + "."));
    return true;
  }

 private:
  void open(const Node& node, const Digit& sequences) {
    if (auto a = open_attention(editor_, tokens_, key_, node, sequences)) attentions_.emplace(&node, std::move(*a));
  }

  /// Back from the first attention's keys, and then forward.
  void find_layouts() {
    const SequenceAttention& first = attentions_.at(&seed_);
    for (const Expr& read : ops::joined(loads_in(first.k), loads_in(first.v)))
      tokens_.reads_row(read, key_, first.facts);
    for (const Node& node : editor_.graph().nodes | std::views::reverse) {
      const Compute* compute = tokens_.for_one_row(node);
      if (!compute) continue;
      const Facts facts = tokens_.facts().inside(compute->axes).inside(compute->reduction);
      for (const Expr& read : loads_in(*compute)) tokens_.reads_row(read, tokens_.row, facts);
    }
    for (const Node& node : editor_.graph().nodes) {
      if (is_attention(node)) follow_attention(node);
      if (is_plain(node) && !tokens_.layout_of(node.outputs[0].buffer)) follow_compute(node);
    }
  }

  void follow_compute(const Node& node) {
    if (std::ranges::all_of(node.inputs, [&](const Value& input) { return editor_.is_early(input.buffer); })) return;
    const Compute& compute = editor_.flat(node);
    const Facts facts = editor_.facts().inside(compute.axes).inside(compute.reduction);
    for (const Expr& read : loads_in(compute)) {
      const RowLayout* layout = tokens_.layout_of(read->buffer);
      if (!layout) continue;
      const RowLayout::Place place = layout->locate(read->args, facts);
      const auto group = digit_among(place.group, compute.axes, tokens_.group.extent, facts);
      const auto row = digit_among(place.row, compute.axes, tokens_.row.extent, facts);
      if (group && row) return tokens_.set_layout(node.outputs[0].buffer, *group, *row);
    }
  }

  void follow_attention(const Node& node) {
    const StandardAttention whole(*attention_of(node), editor_);
    for (const Expr& read :
         ops::joined(loads_in(editor_.through_views(whole.k)), loads_in(editor_.through_views(whole.q)))) {
      const RowLayout* layout = tokens_.layout_of(read->buffer);
      if (!layout || attentions_.contains(&node)) continue;
      const Expr group = whole.facts.simplify(layout->locate(whole.facts.simplify(read->args), whole.facts).group);
      if (const auto digit = digit_among(group, whole.heads, tokens_.group.extent, whole.facts)) open(node, *digit);
    }
    if (!attentions_.contains(&node)) return;
    const SequenceAttention& a = attentions_.at(&node);
    // Queries that merely number as many as the tokens are not those.
    const auto reads_token = [&](const Expr& read) {
      return tokens_.layout_of(read->buffer) && tokens_.reads_row(read, tokens_.row, a.facts);
    };
    if (std::ranges::any_of(loads_in(a.q), reads_token))
      tokens_.set_layout(node.outputs[0].buffer, a.sequences, {node.outputs[0].rank() - 2, 1, key_.extent});
  }

  /// Any node's reason is of more use than an output's.
  void need_whole(const Buffer& buffer, const std::string& reason) {
    const auto [entry, is_new] = whole_.try_emplace(buffer, reason);
    if (!is_new && reasons_of_outputs_.contains(entry->second)) entry->second = reason;
  }

  void need_whole(const Expr& e, const std::string& reason) {
    for (const Expr& read : loads_in(e)) need_whole(read->buffer, reason);
  }

  static std::string reads_padding(const Node& node) { return place_of(node) + " reads them"; }

  /// The reason why a node that is not packed needs all of its operands.
  std::string reason_for(const Node& node) const {
    const Buffer result = node.outputs.empty() ? nullptr : node.outputs[0].buffer;
    return tokens_.layout_of(result) && whole_.contains(result) ? whole_.at(result) : reads_padding(node);
  }

  /// The condition is computed before any packed value, from values that are not packed.
  void add_condition(Exprs& conditions, const Expr& condition) {
    if (std::ranges::any_of(conditions, [&](const Expr& known) { return same(known, condition); })) return;
    conditions.push_back(condition);
    need_whole(condition, "the mask depends on them");
  }

  void find_needs() {
    for (const Output& output : editor_.graph().outputs) {
      need_whole(output.value.buffer, *reasons_of_outputs_
                                           .insert(fmt::format("the output {} has a row for each. To get zeros there "
                                                               "instead, name the mask in the option `padding`",
                                                               quote(output.name)))
                                           .first);
    }
    for (const Node& node : editor_.graph().nodes | std::views::reverse) {
      if (!is_plain(node) && !attentions_.contains(&node)) {
        for (const Value& input : node.inputs) need_whole(input.buffer, reads_padding(node));
        continue;
      }
      const Buffer& result = node.outputs[0].buffer;
      if (!whole_.contains(result) && !wanted_.contains(result)) continue;
      if (is_attention(node)) {
        note_attention(node);
      } else if (const Compute* compute = whole_.contains(result) ? nullptr : tokens_.for_one_row(node)) {
        note_packed(node, *compute);
      } else {
        note_dense(node);
      }
    }
  }

  void note_packed(const Node& node, const Compute& compute) {
    packed_.insert(&node);
    const Facts facts = tokens_.facts().inside(compute.axes).inside(compute.reduction);
    for (const Expr& read : loads_in(compute)) {
      if (tokens_.reads_row(read, tokens_.row, facts)) {
        wanted_.insert(read->buffer);
      } else {
        need_whole(read->buffer, reads_padding(node));
      }
    }
  }

  /// Flags the tokens that a read by a node that is not packed needs. Null if it may need all.
  Expr tokens_needed(const Node& node, const Expr& read) {
    const Compute& compute = editor_.flat(node);
    std::vector<Loop> loops = loops_in(compute);
    const RowLayout* layout = tokens_.layout_of(read->buffer);
    if (!layout || editor_.is_early(read->buffer) || compute.init || count_of(loops)->has_load || !is_box(loops) ||
        has_guarded_load(compute.value))
      return {};
    const Facts facts = editor_.facts().inside(loops);
    const RowLayout::Place place = layout->locate(read->args, facts);
    const auto is_early = [&](const Expr& e) { return editor_.is_early(e); };
    const Expr is_discarded = editor_.resolve(discarded_where(compute.value, read, is_early), facts);
    Expr needs = is_discarded->op == Op::Eq && fails_for_flags(is_discarded) ? true : ~is_discarded;

    const auto moves = [&](const Loop& loop) { return uses(place.group, loop.var) || uses(place.row, loop.var); };
    const auto is_alone_in_needs = [&](const Loop& loop) { return uses(needs, loop.var) && !moves(loop); };
    if (editor_.inputs_behind(needs).empty() || std::ranges::any_of(loops, is_alone_in_needs)) needs = true;
    std::erase_if(loops, std::not_fn(moves));
    const bool reads_few = estimate(count_of(loops)) * 2 <= estimate(tokens_.group.extent * tokens_.row.extent);
    if (!is_early(place.group) || !is_early(place.row) || (is_int(needs, 1) && !reads_few && !place.row->has_load))
      return {};

    const Value flags{make_buffer("is_read", DType::Bool, {tokens_.group.extent, tokens_.row.extent})};
    const Expr exists =
        (place.group >= 0) & (place.group < tokens_.group.extent) & (place.row >= 0) & (place.row < tokens_.row.extent);
    for (Loop& loop : loops) loop.mark = LoopMark::Serial;
    const Stmt marks = if_then(needs & exists, store(flags.buffer, {place.group, place.row}, true));
    editor_.add(node, "find_read_tokens", {flags}, {{ops::zero_stage(flags), {"is_read", loops, {}, marks}}, {}});
    for (const Expr& e : {needs, exists}) need_whole(e, "the mask depends on them");
    return flags({tokens_.current_group(), tokens_.row.var});
  }

  void note_dense(const Node& node) {
    for (const Expr& read : loads_in(editor_.flat(node))) {
      if (const Expr needs = tokens_needed(node, read)) {
        add_condition(needs_, needs);
        wanted_.insert(read->buffer);
        partial_reads_[&node].push_back(read);
      } else {
        need_whole(read->buffer, reason_for(node));
      }
    }
  }

  void note_attention(const Node& node) {
    SequenceAttention& a = attentions_.at(&node);
    const Buffer& result = node.outputs[0].buffer;
    const bool queries_are_tokens = tokens_.layout_of(result) && a.query.var.is(tokens_.row.var);
    a.packs_queries = queries_are_tokens && !whole_.contains(result);
    // Packing only the keys of a self-attention would save too little.
    a.packs_keys = !is_int(a.padding, 0) && a.packs_queries == queries_are_tokens && !a.query_count;
    if (!a.packs_queries && !a.packs_keys) {
      for (const Value& input : node.inputs) need_whole(input.buffer, reason_for(node));
      return;
    }
    if (a.packs_queries) packed_.insert(&node);
    if (a.packs_keys) {
      add_condition(needs_, ~Substitution(key_.var, tokens_.row.var)(a.padding));
      need_whole(a.visible, "the mask depends on them");
      // Packed keys have nothing left to skip at their ends.
      if (a.end_key && !uses(a.first_key, a.query.var) && !uses(a.end_key, a.query.var)) a.first_key = a.end_key = {};
    }
    for (const Expr& operand : operands_of({a})) {
      for (const Expr& read : loads_in(operand)) {
        if ((a.packs_queries && tokens_.reads_row(read, tokens_.row, a.facts)) ||
            (a.packs_keys && tokens_.reads_row(read, key_, a.facts))) {
          wanted_.insert(read->buffer);
        } else {
          need_whole(read->buffer, reads_padding(node));
        }
      }
    }
  }

  void pack_nodes(std::unordered_set<Buffer>& tried) {
    const Expr is_needed = any_of(needs_);
    Exprs reasons = {is_needed};
    for (const Node& node : editor_.graph().nodes) {
      const auto found = attentions_.find(&node);
      if (found != attentions_.end() && found->second.packs_keys)
        add_condition(reasons, has_blind_query(editor_, tokens_, node, found->second, is_needed));
    }
    tokens_.keep(any_of(reasons), "tokens");
    for (const Node& node : editor_.graph().nodes) {
      if (attentions_.contains(&node)) {
        const SequenceAttention& a = attentions_.at(&node);
        if (!a.packs_queries && !a.packs_keys) continue;
        const Buffer result = pack_attention(editor_, tokens_, node, a);
        if (a.packs_keys) tried.insert(result);
      } else if (packed_.contains(&node)) {
        tokens_.pack(node);
      } else if (partial_reads_.contains(&node)) {
        tokens_.unpack_into(node, partial_reads_.at(&node));
      }
    }
  }

  Editor& editor_;
  const Node& seed_;
  Packing tokens_;
  Loop key_;
  std::unordered_map<const Node*, SequenceAttention> attentions_;
  std::unordered_map<Buffer, std::string> whole_;  ///< Why all of a value is needed.
  std::unordered_set<std::string> reasons_of_outputs_;
  std::unordered_set<Buffer> wanted_;  ///< Some reader takes it packed.
  std::unordered_set<const Node*> packed_;
  std::unordered_map<const Node*, Exprs> partial_reads_;
  Exprs needs_;  ///< A token is kept if any of these holds.
};

}  // namespace

Graph skip_padding(Graph graph, Remarks& remarks) {
  for (Node& node : graph.nodes)
    node.definition.rewrite_bodies([&](Graph inner) { return skip_padding(std::move(inner), remarks); });
  // A model may have several masks, as for a source and a target.
  std::unordered_set<Buffer> tried;
  const auto is_new = [&](const Node& node) { return is_attention(node) && !tried.contains(node.outputs[0].buffer); };
  while (std::ranges::any_of(graph.nodes, is_new)) {
    Editor editor(std::move(graph));
    for (const Node& node : editor.graph().nodes) {
      if (!is_new(node)) continue;
      tried.insert(node.outputs[0].buffer);
      const StandardAttention a(*attention_of(node), editor);
      const Expr padding = padding_of(a, editor);
      const auto sequences = is_int(padding, 0) ? std::nullopt : sequence_digit(a, padding);
      if (sequences && PaddingSkipper(editor, node, *sequences).run(tried, remarks)) break;
    }
    graph = editor.finish();
  }
  return graph;
}

}  // namespace treadle
