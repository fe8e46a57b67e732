// Exporters spell attention out in many ways. All are a matrix product of a softmax of a matrix product, with only
// views and elementwise ops between, so composing those ops' definitions gives its parts.

#include <algorithm>
#include <unordered_set>

#include "graph/uses.h"
#include "ir/visit.h"
#include "ops/attention.h"
#include "passes/passes.h"

namespace treadle {
namespace {

constexpr int kLongestChain = 12;

class Matcher {
 public:
  Matcher(const Graph& graph, const Uses& uses, const Node& last)
      : graph_(graph), uses_(uses), last_(last), parts_{&last} {}

  std::optional<Node> run() {
    const Compute& pv = *last_.as<Compute>();
    if (!is_product(last_) || pv.axes.size() < 2) return std::nullopt;
    const Facts facts = graph_.facts.inside(pv.axes).inside(pv.reduction);
    const Node* softmax = find_before(pv.value[0], Trait::Softmax);
    const Node* highest = softmax ? maximum_in(*softmax) : nullptr;
    if (!highest) return std::nullopt;
    const Expr weight = facts.simplify(without_rounding(inline_down_to(*softmax, pv.value[0])));
    const Expr probability = only_read(weight, *softmax);
    if (!probability) return std::nullopt;
    const bool zeroes_nan = same(weight, select(ne(probability, probability), 0.0, probability));
    const Loop& key = pv.reduction[0];
    if ((!zeroes_nan && !same(weight, probability)) || !runs_along(probability, key, facts)) return std::nullopt;

    const Expr input = highest->inputs[0](probability->args);
    const Node* scores = find_before(input, Trait::MatrixProduct);
    if (!scores || !is_product(*scores)) return std::nullopt;
    const Expr logit = facts.simplify(inline_down_to(*scores, input));
    const Expr read = only_read(logit, *scores);
    if (!read || logit->has_check || !is_private()) return std::nullopt;

    const Compute& qk = *scores->as<Compute>();
    const Exprs factors = Substitution(vars_of(qk.axes), read->args)(qk.value->args);
    const auto independent = [](const Loop& loop) { return Loop{loop.var, loop.extent}; };
    routines::Attention a{.heads = {pv.axes.begin(), pv.axes.end() - 2},
                          .query = pv.axes.end()[-2],
                          .key = independent(key),
                          .head_dim = independent(qk.reduction[0]),
                          .value_dim = pv.axes.back(),
                          .q = facts.simplify(factors[0]),
                          .k = facts.simplify(factors[1]),
                          .v = facts.simplify(unmasked(pv.value[1], input, facts)),
                          .result = address(last_.outputs[0].buffer, vars_of(pv.axes)),
                          .score = variable("score", DType::F32, Sort::Data),
                          .zeroes_nan = zeroes_nan};
    a.logit = facts.simplify(rewrite(logit, [&](const Expr& e) { return same(e, read) ? a.score : e; }));
    if (reads_buffer(a.v, input->buffer) || uses_any(a.q, {key.var, a.value_dim.var}) ||
        uses_any(a.k, {a.query.var, a.value_dim.var}) || uses(a.v, a.query.var) || uses(a.logit, a.value_dim.var))
      return std::nullopt;
    return node_for(a);
  }

 private:
  static bool is_product(const Node& node) {
    const Compute& compute = *node.as<Compute>();
    return node.has(Trait::MatrixProduct) && node.has(Trait::Contraction) && compute.value->dtype == DType::F32 &&
           !compute.value->has_check;
  }

  /// A model in 16-bit floats rounds the probabilities. The fused node never has them, and is the more accurate for it.
  static Expr without_rounding(const Expr& weight) {
    bool only_selects = true;
    visit(weight, [&](const Expr& e) {
      only_selects &= !is_half(e->dtype) || e->op == Op::Cast || e->op == Op::Const || e->op == Op::Select;
    });
    return only_selects ? in_float32(weight) : weight;
  }

  static Expr in_float32(const Expr& e) {
    if (e->op == Op::Const && is_half(e->dtype)) return cast(DType::F32, e);
    if (e->op == Op::Load) return e;
    Exprs args = e->args;
    std::ranges::transform(args, args.begin(), in_float32);
    return e->op == Op::Cast && is_half(e->dtype) ? cast(DType::F32, args[0]) : with_args(e, std::move(args));
  }

  static bool is_elementwise(const Node* node) { return node && node->has(Trait::Elementwise); }

  /// The values of `ops::masked_product`, without its test of `logit`. The fused node skips hidden keys by itself.
  static Expr unmasked(const Expr& value, const Expr& logit, const Facts& facts) {
    if (value->op != Op::Select) return value;
    const Expr masked = select(eq(logit, identity_of(Op::Max, logit->dtype)), 0.0, value[2]);
    return same(facts.simplify(value), facts.simplify(masked)) ? value[2] : value;
  }

  const Node* producer(const Expr& read) const { return uses_.producer({read->buffer}); }

  /// The nearest node with this trait that `e` reads through elementwise nodes.
  const Node* find_before(const Expr& e, Trait trait) const {
    Exprs reads = loads_in(e);
    for (int distance = 0; distance < kLongestChain; ++distance) {
      Exprs next;
      for (const Expr& read : reads) {
        const Node* node = producer(read);
        if (node && node->has(trait) && node->as<Compute>()) return node;
        for (const Value& input : is_elementwise(node) ? node->inputs : Values()) {
          if (std::ranges::count(next, input.buffer, [](const Expr& n) { return n->buffer; }) == 0)
            next.push_back(input({}));
        }
      }
      reads = std::move(next);
    }
    return nullptr;
  }

  /// Writes the definitions of the elementwise nodes between `source` and `e` into `e`.
  Expr inline_down_to(const Node& source, const Expr& e) {
    parts_.insert(&source);
    std::unordered_set<const Node*> after = {&source};
    for (const Node* node = &source + 1; node < &last_; ++node) {
      const auto follows = [&](const Value& input) { return after.contains(uses_.producer(input)); };
      if (is_elementwise(node) && std::ranges::any_of(node->inputs, follows)) after.insert(node);
    }
    const ExprRewriter expand = [&](const Expr& read) {
      const Node* node = read->op == Op::Load ? producer(read) : nullptr;
      if (node == &source || !after.contains(node) || parts_.size() > 4 * kLongestChain) return read;
      parts_.insert(node);
      return rewrite(Substitution(vars_of(node->as<Compute>()->axes), read->args)(node->as<Compute>()->value), expand);
    };
    return rewrite(e, expand);
  }

  /// The one element of a node's result that `e` reads.
  static Expr only_read(const Expr& e, const Node& node) {
    Exprs reads = loads_in(e);
    std::erase_if(reads, [&](const Expr& read) { return read->buffer != node.outputs[0].buffer; });
    return !reads.empty() && std::ranges::all_of(reads, [&](const Expr& read) { return same(read, reads[0]); })
               ? reads[0]
               : Expr();
  }

  /// The node that finds the maxima for a softmax, if that is over the last axis alone.
  const Node* maximum_in(const Node& softmax) {
    // A hook, or a rewrite of the graph, may have put other nodes among those of `ops::softmax`.
    const auto before = [&](const Node* node, size_t input, Op op) -> const Node* {
      const Node* found = node && input < node->inputs.size() ? uses_.producer(node->inputs[input]) : nullptr;
      const bool does_op =
          is_elementwise(found) ? found->as<Compute>()->value->op == op : found && folds_by(*found, op);
      return does_op ? *parts_.insert(found).first : nullptr;
    };
    const Node* highest = before(before(before(&softmax, 0, Op::Exp), 0, Op::Sub), 1, Op::Max);
    const Node* total = before(before(&softmax, 1, Op::Div), 0, Op::Add);
    return highest && total && highest->has(Trait::RowWise) && total->has(Trait::RowWise) ? highest : nullptr;
  }

  /// Whether `key` runs over the whole last axis of a read, and over no other.
  static bool runs_along(const Expr& read, const Loop& key, const Facts& facts) {
    return read->args.back().is(key.var) &&
           std::ranges::none_of(std::span(read->args).first(read->args.size() - 1),
                                [&](const Expr& i) { return uses(i, key.var); }) &&
           facts.proves_equal(read->buffer->shape.back(), key.extent);
  }

  /// Whether nothing else needs what the parts compute, and no attribute or schedule would be lost with them.
  bool is_private() const {
    return std::ranges::all_of(parts_, [&](const Node* part) {
      const Value& result = part->outputs[0];
      const auto is_part = [&](const Node* node) { return parts_.contains(node); };
      if (part->has(Trait::AsWritten)) return false;
      return part == &last_ || (part->attributes == last_.attributes && !uses_.is_output(result) &&
                                std::ranges::all_of(uses_.consumers(result), is_part));
    });
  }

  Node node_for(const routines::Attention& routine) const {
    Node node{"attention",     {}, last_.outputs, Loops{{ops::attention_stage(routine)}, {}}, last_.origin,
              last_.attributes};
    for (const Buffer& buffer : free_buffers(invoke("", operands_of({routine})))) {
      for (const Node* part : parts_) {
        const auto input = std::ranges::find(part->inputs, buffer, &Value::buffer);
        if (input == part->inputs.end()) continue;
        node.inputs.push_back(*input);
        break;
      }
    }
    return node;
  }

  const Graph& graph_;
  const Uses& uses_;
  const Node& last_;
  std::unordered_set<const Node*> parts_;
};

}  // namespace

Graph find_attention(Graph graph) {
  const Uses uses(graph);
  std::vector<Node> nodes;
  for (const Node& node : graph.nodes) {
    nodes.push_back((node.as<Compute>() ? Matcher(graph, uses, node).run() : std::nullopt).value_or(node));
    nodes.back().definition.rewrite_bodies(find_attention);
  }
  graph.nodes = std::move(nodes);
  remove_dead_nodes(graph);
  return graph;
}

}  // namespace treadle
