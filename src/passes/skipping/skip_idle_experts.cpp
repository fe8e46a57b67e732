// Some models run every expert on every token, and multiply by a gate that is mostly zero. Going back from such a
// product, the nodes that only it needs are packed, with a row for each pair of an expert and a token that is let
// through.

#include <fmt/core.h>

#include <algorithm>
#include <list>
#include <ranges>

#include "ir/picks.h"
#include "passes/skipping/masks.h"
#include "passes/skipping/packing.h"
#include "passes/skipping/skipping.h"

namespace treadle {
namespace {

bool is_grouped(const Node& node) {
  return node.has(Trait::MatrixProduct) && match_picked_matrix(node.as<Compute>()->value);
}

void remark_on_experts(const Graph& graph, Remarks& remarks) {
  if (const int64_t grouped = std::ranges::count_if(graph.nodes, is_grouped); grouped > 0)
    remarks.push_back(
        fmt::format("Experts: only the chosen ones run, in {}.", count_words(grouped, "grouped product")));
  // A loop over the experts that gathers each one's rows needs no change.
  std::unordered_set<uint64_t> counts;
  std::unordered_set<uint64_t> selections;
  for (const Node& node : graph.nodes) {
    if (node.has(Trait::Coordinates)) counts.insert(node.outputs[0].shape()[1]->hash);
    if (node.has(Trait::MatrixProduct) && node.outputs[0].rank() == 2 &&
        counts.contains(node.outputs[0].shape()[0]->hash))
      selections.insert(node.outputs[0].shape()[0]->hash);
  }
  if (selections.size() > 1)
    remarks.push_back(
        fmt::format("Experts: {} of rows have products of their own, which read no weights for an empty one.",
                    count_words(std::ssize(selections), "selection")));
}

struct Gate {
  Gate(Editor& editor, const Node& node, const Expr& groups, const Expr& count)
      : reader(node), rows(editor, node, groups, count) {}

  const Node& reader;
  Packing rows;
  Expr read;
  Expr is_open;                     ///< In terms of the loops of `rows`.
  bool is_mask = false;             ///< Whether it follows from the inputs alone, and not from a router.
  std::vector<const Node*> packed;  ///< From the last.
};

class GateSkipper {
 public:
  explicit GateSkipper(Graph graph) : editor_(std::move(graph)) {}

  Graph run(Remarks& remarks) {
    for (const Output& output : editor_.graph().outputs) owners_[output.value.buffer] = nullptr;
    for (const Node& node : editor_.graph().nodes | std::views::reverse) note_reads(node);
    int64_t products = 0;
    int64_t gates = 0;
    const Node* obstacle = nullptr;
    for (Gate& gate : gates_ | std::views::reverse) {
      const int64_t own = std::ranges::count_if(
          gate.packed, [](const Node* n) { return n->has(Trait::MatrixProduct) && !is_grouped(*n); });
      // A mask may well let every row through, so it has to promise more.
      if (own < (gate.is_mask ? 2 : 1)) {
        if (!gate.is_mask && obstacles_.contains(&gate)) obstacle = obstacles_.at(&gate);
        continue;
      }
      gate.rows.keep(gate.is_open, "gated");
      for (const Node* node : gate.packed | std::views::reverse) gate.rows.pack(*node);
      gate.rows.unpack_into(gate.reader, {gate.read});
      products += own;
      ++gates;
    }
    if (gates > 0)
      remarks.push_back(fmt::format("Gates: rows that are multiplied by zero are skipped in {} before {}.",
                                    count_words(products, "product"), count_words(gates, "gate")));
    if (obstacle)
      remarks.push_back(fmt::format("Gates: rows that are multiplied by zero are computed, since all of {} is needed.",
                                    place_of(*obstacle)));
    return editor_.finish();
  }

 private:
  /// Whether zeros are written into it by design: by a scatter into zeros, a selection or a conversion of flags.
  bool has_zeros(const Expr& e, int depth = 0) const {
    const auto operand = [&](const Expr& arg) { return has_zeros(arg, depth + 1); };
    if (depth > 16) return false;
    switch (e->op) {
      case Op::Const: return same(e, number(e->dtype, 0));
      case Op::Cast:
        return e[0]->dtype == DType::Bool || (!is_float(e[0]->dtype) && editor_.is_early(e)) || operand(e[0]);
      case Op::Select: return operand(e[1]) || operand(e[2]);
      case Op::Mul: return operand(e[0]) || operand(e[1]);
      case Op::Div: return operand(e[0]);
      case Op::Load: break;
      default: return false;
    }
    const Node* node = editor_.producer(e->buffer);
    if (const Tensor* tensor = editor_.constant(e->buffer))
      return tensor->bytes.view().find_first_not_of('\0') == std::string_view::npos;
    if (!node) return false;
    if (node->has(Trait::Scatter)) return operand(node->as<Loops>()->stages[0].body->args[0]);
    // A sum over the chosen experts of one-hot vectors.
    if (folds_by(*node, Op::Add)) return !node->has(Trait::Contraction) && operand(node->as<Compute>()->value);
    return node->has(Trait::Elementwise) && operand(node->as<Compute>()->value);
  }

  /// A value belongs to a gate as long as all its readers do.
  void claim(const Buffer& buffer, Gate* gate) {
    const auto [entry, is_new] = owners_.try_emplace(buffer, gate);
    if (is_new || entry->second == gate) return;
    const Node* node = editor_.producer(buffer);
    if (node && node->has(Trait::MatrixProduct)) obstacles_[gate ? gate : entry->second] = node;
    entry->second = nullptr;
  }

  void note_reads(const Node& node) {
    if (!is_plain(node)) {
      for (const Value& input : node.inputs) claim(input.buffer, nullptr);
      return;
    }
    // A view that its readers look through has none.
    const auto owner = owners_.find(node.outputs[0].buffer);
    if (owner == owners_.end()) return;
    Gate* gate = owner->second;
    if (const Compute* compute = gate && !editor_.is_early(owner->first) ? gate->rows.for_one_row(node) : nullptr) {
      gate->packed.push_back(&node);
      const Facts facts = gate->rows.facts().inside(loops_in(*compute));
      for (const Expr& read : loads_in(*compute))
        claim(read->buffer, gate->rows.reads_row(read, gate->rows.row, facts) ? gate : nullptr);
      return;
    }
    const Op op = node.as<Compute>()->value->op;
    gate = op == Op::Mul || op == Op::Select ? find_gate(node) : nullptr;
    Compute seen = *node.as<Compute>();
    seen.value = gate ? editor_.flat(node).value : editor_.through_views(seen.value);
    for (const Expr& read : loads_in(seen)) claim(read->buffer, gate && same(read, gate->read) ? gate : nullptr);
  }

  Gate* find_gate(const Node& node) {
    const Expr& plain = node.as<Compute>()->value;
    if (editor_.is_early(node.outputs[0].buffer) || node.as<Compute>()->init ||
        std::ranges::none_of(plain->args, [&](const Expr& arg) { return has_zeros(arg); }))
      return nullptr;
    const Compute& compute = editor_.flat(node);
    const std::vector<Loop> loops = loops_in(compute);
    if (count_of(loops)->has_load || !is_box(loops)) return nullptr;
    const auto is_gate = [&](const Expr& e) { return e->dtype == DType::Bool || has_zeros(e); };
    for (const Expr& read : loads_in(compute.value)) {
      if (editor_.is_early(read->buffer)) continue;
      const Expr is_shut =
          editor_.resolve(discarded_where(compute.value, read, is_gate), editor_.facts().inside(loops));
      std::vector<Loop> gated;
      std::vector<Loop> rest;
      for (const Loop& loop : loops) {
        if (uses(is_shut, loop.var) || uses(read, loop.var)) (uses(is_shut, loop.var) ? gated : rest).push_back(loop);
      }
      if (gated.empty() || gated.size() > 2 || rest.empty() || editor_.inputs_behind(is_shut).empty()) continue;
      if (gated.size() == 1) gated.insert(gated.begin(), {variable(""), 1});

      Gate& gate = gates_.emplace_back(editor_, node, gated[0].extent, gated[1].extent);
      const Substitution at(vars_of(gated), {gate.rows.current_group(), gate.rows.row.var});
      const Facts facts = gate.rows.facts().inside(rest);
      if (!gate.rows.reads_row(facts.simplify(at(read)), gate.rows.row, facts)) {
        gates_.pop_back();
        continue;
      }
      gate.read = read;
      gate.is_open = ~at(is_shut);
      gate.is_mask = editor_.is_early(is_shut);
      return &gate;
    }
    return nullptr;
  }

  Editor editor_;
  std::list<Gate> gates_;
  std::unordered_map<Buffer, Gate*> owners_;  ///< Null for a value that is needed whole.
  std::unordered_map<const Gate*, const Node*> obstacles_;
};

}  // namespace

Graph skip_idle_experts(Graph graph, Remarks& remarks) {
  for (Node& node : graph.nodes)
    node.definition.rewrite_bodies([&](Graph inner) { return skip_idle_experts(std::move(inner), remarks); });
  const auto is_product = [](const Node& node) { return node.has(Trait::MatrixProduct); };
  if (std::ranges::none_of(graph.nodes, is_product)) return graph;
  graph = GateSkipper(std::move(graph)).run(remarks);

  remark_on_experts(graph, remarks);
  return graph;
}

}  // namespace treadle
