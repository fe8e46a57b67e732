// A quantized model converts its integers to floats, and multiplies those. Where the scales do not change along the
// sum, they can wait until after it.

#include <algorithm>
#include <unordered_set>

#include "arith/facts.h"
#include "graph/uses.h"
#include "ir/visit.h"
#include "passes/passes.h"

namespace treadle {
namespace {

/// The longest sum of products of two differences of bytes that cannot overflow an int32.
constexpr int64_t kLongestSum = (int64_t{1} << 31) / (255 * 255);

/// (bytes - zero) * scale. An integer tensor has no scale.
struct Quantized {
  Expr bytes;
  Expr zero;
  Expr scale;
  bool is_constant = false;

  Expr difference() const { return cast(DType::I32, bytes) - zero; }
  bool varies_with(const Exprs& vars) const { return uses_any(zero, vars) || (scale && uses_any(scale, vars)); }
};

class Rewriter {
 public:
  explicit Rewriter(const Graph& graph) : uses_(graph) {}

  std::vector<Node> run(const std::vector<Node>& nodes) {
    for (const Node& node : nodes) {
      for (const Value& input : node.inputs) values_[input.buffer] = input;
      const auto is_fixed = [&](const Value& value) { return value.constant || fixed_.contains(value.buffer); };
      if (node.as<Compute>() && std::ranges::all_of(node.inputs, is_fixed)) fixed_.insert(node.outputs[0].buffer);
      const bool is_product = node.has(Trait::MatrixProduct) || node.has(Trait::Convolution);
      if (!is_product || !node.has(Trait::Contraction) || node.has(Trait::AsWritten) || !rewrite_product(node))
        nodes_.push_back(node);
      if (node.has(Trait::Elementwise)) follow_product(nodes_.back());
      nodes_.back().definition.rewrite_bodies(find_quantized_products);
    }
    return std::move(nodes_);
  }

 private:
  Value add(const Node& model, const OpKind& op, const Value& output, Compute compute) {
    Values inputs;
    for (const Buffer& buffer : free_buffers(code_of(compute))) inputs.push_back(values_.at(buffer));
    nodes_.push_back({op, inputs, {output}, std::move(compute), model.origin, model.attributes});
    return values_[output.buffer] = output;
  }

  /// A division takes longer than a short sum of bytes. Where such a sum is quantized again, the scale's reciprocal
  /// does as well: the sum already differs from that of floats in its last digit.
  void follow_product(Node& node) {
    if (std::ranges::none_of(node.inputs, [&](const Value& input) { return rescaled_.contains(input.buffer); })) return;
    rescaled_.insert(node.outputs[0].buffer);
    if (size_of(node.outputs[0].dtype()) != 1 || !is_integer(node.outputs[0].dtype())) return;
    node.definition = rewrite_exprs(*node.as<Compute>(), [](const Expr& e) {
      const bool is_moderate = e->op == Op::Div && e->dtype == DType::F32 && e[1]->op == Op::Const &&
                               e[1]->value.f > 0x1p-100 && e[1]->value.f < 0x1p100;
      return is_moderate ? e[0] * (1 / e[1]->value.f) : e;
    });
  }

  static Value like(const Node& node, DType dtype) {
    return {make_buffer(node.outputs[0].name(), dtype, node.outputs[0].shape())};
  }

  static std::optional<Quantized> parse_dequantize(const Expr& value, bool is_constant) {
    const bool is_scaled = value->op == Op::Mul && value->dtype == DType::F32 && value[0]->op == Op::Cast;
    const Expr difference = is_scaled ? value[0][0] : value;
    const Expr widened = difference->op == Op::Sub ? difference[0] : difference;
    if (widened->op != Op::Cast || widened->dtype != DType::I32 || widened[0]->op != Op::Load ||
        size_of(widened[0]->dtype) != 1)
      return std::nullopt;
    return Quantized{widened[0], difference->op == Op::Sub ? difference[1] : number(DType::I32, 0),
                     is_scaled ? value[1] : Expr(), is_constant};
  }

  /// A node's result in terms of its own axes. Views and padding of floats are made again, of bytes.
  std::optional<Quantized> of_node(const Node& node) {
    const Compute& compute = *node.as<Compute>();
    const Expr& value = compute.value;
    if (node.has(Trait::Dequantize)) return parse_dequantize(value, fixed_.contains(node.outputs[0].buffer));
    const bool pads = value->op == Op::If && !value[0]->has_load && same(value[2], number(value->dtype, 0));
    auto q = compute.reduction.empty() && loads_in(value).size() == 1 && !value->has_check
                 ? of_read(pads ? value[1] : value)
                 : std::nullopt;
    if (!q || (pads && q->varies_with(vars_of(compute.axes)))) return std::nullopt;
    const Expr bytes = pads ? if_else(value[0], q->bytes, cast(q->bytes->dtype, q->zero)) : q->bytes;
    q->bytes =
        add(node, node.op, like(node, bytes->dtype), {.axes = compute.axes, .value = bytes})(vars_of(compute.axes));
    return q;
  }

  std::optional<Quantized> of_read(const Expr& read) {
    const Node* node = read->op == Op::Load ? uses_.producer({read->buffer}) : nullptr;
    if (!node || !node->as<Compute>() || node->has(Trait::Scheduled)) return std::nullopt;
    if (!known_.contains(node)) known_.emplace(node, of_node(*node));
    std::optional<Quantized> q = known_.at(node);
    if (!q) return q;
    const Substitution at(vars_of(node->as<Compute>()->axes), read->args);
    return Quantized{at(q->bytes), at(q->zero), q->scale ? at(q->scale) : Expr(), q->is_constant};
  }

  bool rewrite_product(const Node& node) {
    Compute compute = *node.as<Compute>();
    const auto factor = [&](size_t i) {
      const auto q = of_read(Facts().inside(compute.reduction).simplify(compute.value[i]));
      return q && !q->varies_with(vars_of(compute.reduction)) ? q : std::nullopt;
    };
    const auto b = factor(1);
    const auto a = b ? factor(0) : std::nullopt;
    Expr scale;
    if (a && !a->scale) {
      compute.value = a->difference() * b->difference();
      add(node, node.op, node.outputs[0], compute);
      return true;
    }
    if (a && as_int(count_of(compute.reduction)).value_or(kMaxSize) <= kLongestSum) {
      compute.value = a->difference() * b->difference();
      scale = a->scale * b->scale;
    } else if (b && b->scale && b->is_constant) {
      compute.value = compute.value[0] * cast(DType::F32, b->difference());
      scale = b->scale;
    } else {
      return false;
    }
    if (is_integer(compute.value->dtype)) rescaled_.insert(node.outputs[0].buffer);
    const Value sums = add(node, node.op, like(node, compute.value->dtype), compute);
    add(node, "rescale", node.outputs[0],
        {.axes = compute.axes, .value = cast(DType::F32, sums(vars_of(compute.axes))) * scale});
    return true;
  }

  Uses uses_;
  std::vector<Node> nodes_;
  std::unordered_map<Buffer, Value> values_;
  std::unordered_set<Buffer> fixed_;     ///< Computed from constants alone.
  std::unordered_set<Buffer> rescaled_;  ///< Computed element by element from a sum of integers.
  std::unordered_map<const Node*, std::optional<Quantized>> known_;
};

}  // namespace

Graph find_quantized_products(Graph graph) {
  graph.nodes = Rewriter(graph).run(graph.nodes);
  remove_dead_nodes(graph);
  return graph;
}

}  // namespace treadle
