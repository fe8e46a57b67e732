// Exporters spell attention out in many ways. All are a matrix product of a softmax of a matrix product, with only
// views and elementwise ops between, so composing those ops' definitions gives its parts.

#include <algorithm>
#include <unordered_set>

#include "ir/visit.h"
#include "ops/attention.h"
#include "transform/passes.h"
#include "transform/uses.h"

namespace treadle {
namespace {

constexpr int kLongestChain = 12;

class Matcher {
 public:
  Matcher(const Graph& graph, const Uses& uses, const Node& last)
      : graph_(graph), uses_(uses), last_(last), parts_{&last} {}

  std::optional<Node> run() {
    const Compute& mixing = *last_.as<Compute>();
    if (!is_product(last_) || mixing.axes.size() < 2) return std::nullopt;
    const Facts facts = graph_.facts.inside(mixing.axes).inside(mixing.reduction);
    const Node* softmax = find_before(mixing.value[0], "softmax");
    const Node* highest = softmax ? maximum_in(*softmax) : nullptr;
    if (!highest) return std::nullopt;
    const Expr weight = facts.simplify(inline_down_to(*softmax, mixing.value[0]));
    const Expr chance = only_read(weight, *softmax);
    if (!chance) return std::nullopt;
    const bool zeroes_nan = same(weight, select(ne(chance, chance), 0.0, chance));
    const Loop& key = mixing.reduction[0];
    if ((!zeroes_nan && !same(weight, chance)) || !runs_along(chance, key, facts)) return std::nullopt;

    const Expr input = highest->inputs[0](chance->args);
    const Node* scores = find_before(input, "matmul");
    if (!scores || !is_product(*scores)) return std::nullopt;
    const Expr logit = facts.simplify(inline_down_to(*scores, input));
    const Expr read = only_read(logit, *scores);
    if (!read || logit->has_check || !is_private()) return std::nullopt;

    const Compute& scoring = *scores->as<Compute>();
    const Exprs factors = Substitution(vars_of(scoring.axes), read->args)(scoring.value->args);
    const Expr& query = mixing.axes.end()[-2].var;
    const Expr& width = mixing.axes.back().var;
    const Expr score = variable("score", DType::F32, Sort::Data);
    Routine routine{Routine::Kind::Attention,
                    {mixing.axes.begin(), mixing.axes.end() - 1},
                    facts.simplify({factors[0], factors[1], unmasked(mixing.value[1], input, facts),
                                    rewrite(logit, [&](const Expr& e) { return same(e, read) ? score : e; })}),
                    {address(last_.outputs[0].buffer, vars_of(mixing.axes))},
                    {score, zeroes_nan}};
    for (const Loop& loop : {key, scoring.reduction[0], mixing.axes.back()})
      routine.axes.push_back({loop.var, loop.extent});
    const ops::Attention a(routine);
    if (reads_buffer(a.v, input->buffer) || uses(a.q, key.var) || uses(a.k, query) || uses(a.v, query) ||
        uses(a.logit, width) || uses(a.q, width) || uses(a.k, width))
      return std::nullopt;
    return node_for(routine);
  }

 private:
  static bool is_product(const Node& node) {
    const Compute& compute = *node.as<Compute>();
    return node.op == "matmul" && compute.value->op == Op::Mul && compute.value->dtype == DType::F32 &&
           !compute.value->has_check;
  }

  static bool is_elementwise(const Node* node) {
    return node && node->as<Compute>() && node->as<Compute>()->reduction.empty();
  }

  /// The values of `ops::masked_product`, without its test of `logit`. The fused node skips hidden keys by itself.
  static Expr unmasked(const Expr& value, const Expr& logit, const Facts& facts) {
    if (value->op != Op::Select) return value;
    const Expr masked = select(eq(logit, identity_of(Op::Max, logit->dtype)), 0.0, value[2]);
    return same(facts.simplify(value), facts.simplify(masked)) ? value[2] : value;
  }

  const Node* producer(const Expr& read) const { return uses_.producer({read->buffer}); }

  /// The nearest node of this op that `e` reads through elementwise nodes.
  const Node* find_before(const Expr& e, std::string_view op) const {
    Exprs reads = loads_in(e);
    for (int distance = 0; distance < kLongestChain; ++distance) {
      Exprs next;
      for (const Expr& read : reads) {
        const Node* node = producer(read);
        if (node && node->op == op && node->as<Compute>()) return node;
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
    const auto before = [&](const Node* node, size_t input, std::string_view op) -> const Node* {
      const Node* found = node && input < node->inputs.size() ? uses_.producer(node->inputs[input]) : nullptr;
      return found && found->op == op && found->as<Compute>() ? *parts_.insert(found).first : nullptr;
    };
    const Node* highest = before(before(before(&softmax, 0, "exp"), 0, "subtract"), 1, "max");
    if (!highest || !before(before(&softmax, 1, "reciprocal"), 0, "sum")) return nullptr;
    const Compute& compute = *highest->as<Compute>();
    const bool is_last = compute.value->op == Op::Load && compute.reduction.size() == 1 &&
                         compute.value->args.back().is(compute.reduction[0].var);
    return is_last ? highest : nullptr;
  }

  /// Whether `key` runs over the whole last axis of a read, and over no other.
  static bool runs_along(const Expr& read, const Loop& key, const Facts& facts) {
    return read->args.back().is(key.var) &&
           std::ranges::none_of(std::span(read->args).first(read->args.size() - 1),
                                [&](const Expr& i) { return uses(i, key.var); }) &&
           facts.proves_equal(read->buffer->shape.back(), key.extent);
  }

  /// Whether nothing else needs what the parts compute, and no attribute would be lost with them.
  bool is_private() const {
    return std::ranges::all_of(parts_, [&](const Node* part) {
      const Value& result = part->outputs[0];
      const auto is_part = [&](const Node* node) { return parts_.contains(node); };
      return part == &last_ || (part->attributes == last_.attributes && !uses_.is_output(result) &&
                                std::ranges::all_of(uses_.consumers(result), is_part));
    });
  }

  Node node_for(const Routine& routine) const {
    Node node{"attention",     {}, last_.outputs, Loops{{ops::attention_stage(routine)}, {}}, last_.origin,
              last_.attributes};
    for (const Buffer& buffer : free_buffers(invoke("", routine.operands))) {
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
    rewrite_subgraphs(nodes.back(), find_attention);
  }
  graph.nodes = std::move(nodes);
  remove_dead_nodes(graph);
  return graph;
}

}  // namespace treadle
