// A file spells a quantized weight as ops that turn small integers into floats. Folding those would store the floats.
// Written into the node that reads the weight, they run as it reads, or become part of a kernel's own packing.

#include <algorithm>
#include <unordered_set>

#include "ir/picks.h"
#include "kernels/match/quantized.h"
#include "passes/passes.h"

namespace treadle {
namespace {

constexpr uint32_t kLargestDefinition = 600;

int64_t bytes_of(const Buffer& buffer) { return *as_int(product(buffer->shape)) * size_of(buffer->dtype); }

class Inliner {
 public:
  /// It gets the nodes of one graph, in order.
  void see(Node& node) {
    for (const Value& input : node.inputs) values_[input.buffer] = input;
    auto* compute = std::get_if<Compute>(&node.definition);
    if (!compute || compute->routine) return;
    if (std::ranges::all_of(node.inputs, [&](const Value& input) { return is_fixed(input.buffer); })) {
      remember(node, *compute);
      return;
    }
    if (node.has(Trait::AsWritten)) return;
    const Expr value = node.has(Trait::MatrixProduct) && node.has(Trait::Contraction) ? in_product(*compute)
                       : node.has(Trait::Elementwise)                                 ? in_gather(compute->value)
                                                                                      : Expr();
    if (!value) return;
    compute->value = value;
    node.inputs.clear();
    for (const Buffer& buffer : free_buffers(code_of(*compute))) node.inputs.push_back(values_.at(buffer));
  }

 private:
  bool is_fixed(const Buffer& buffer) const { return fixed_.contains(buffer) || values_.at(buffer).constant; }

  void remember(const Node& node, const Compute& compute) {
    const Value& result = node.outputs[0];
    if (!as_ints(result.shape()) || !free_variables(nest(stage_of(compute, result.buffer))).empty()) return;
    fixed_.insert(result.buffer);
    // Codes that are computed, as by a quantizer, are left to be folded.
    if (!node.has(Trait::Elementwise) || node.has(Trait::Scheduled) || compute.value->has_check ||
        (size_of(result.dtype()) == 1 && !node.has(Trait::View)))
      return;
    const Expr value = inlined(compute.value);
    if (value->size <= kLargestDefinition) definitions_[result.buffer] = {.axes = compute.axes, .value = value};
  }

  Expr inlined(const Expr& e) const {
    return rewrite(e, [&](const Expr& read) {
      const auto found = read->op == Op::Load ? definitions_.find(read->buffer) : definitions_.end();
      if (found == definitions_.end()) return read;
      return Substitution(vars_of(found->second.axes), read->args)(found->second.value);
    });
  }

  Expr in_product(const Compute& product) const {
    const auto picked = match_picked_matrix(product.value[1]);
    const Expr& factor = picked ? picked->factor : product.value[1];
    if (product.axes.empty() || !uses(factor, product.axes.back().var) ||
        !std::ranges::all_of(loads_in(factor), [&](const Expr& read) { return is_fixed(read->buffer); }))
      return {};
    Facts facts = Facts().inside(product.axes).inside(product.reduction);
    if (picked) facts.enter(picked->matrix);
    const Expr weight = facts.simplify(inlined(factor));
    if (!match_quantized(weight, product.reduction)) return {};
    return product.value[0] * (picked ? Substitution(picked->matrix.var, picked->pick)(weight) : weight);
  }

  /// A read of a table at positions that depend on data, if the table is made from small integers.
  Expr in_gather(const Expr& read) const {
    if (const Expr inner = read->op == Op::Cast ? in_gather(read[0]) : Expr()) return cast(read->dtype, inner);
    const auto found = read->op == Op::Load ? definitions_.find(read->buffer) : definitions_.end();
    if (found == definitions_.end() || !std::ranges::any_of(read->args, [](const Expr& i) { return i->has_load; }))
      return {};
    const Compute& table = found->second;
    const Expr element = Facts().inside(table.axes).simplify(table.value);
    int64_t bytes = 0;
    bool has_codes = false;
    for (const Buffer& source : free_buffers(invoke("", {element}))) {
      bytes += bytes_of(source) * bits_of(source->dtype) / 8 / size_of(source->dtype);
      has_codes |= size_of(source->dtype) == 1;
    }
    if (!has_codes || bytes * 3 > bytes_of(read->buffer) * 2) return {};
    return Substitution(vars_of(table.axes), read->args)(element);
  }

  std::unordered_map<Buffer, Value> values_;
  std::unordered_set<Buffer> fixed_;  ///< Computed from constants alone.
  std::unordered_map<Buffer, Compute> definitions_;
};

}  // namespace

Graph keep_weights_quantized(Graph graph) {
  Inliner inliner;
  for (Node& node : graph.nodes) {
    node.definition.rewrite_bodies(keep_weights_quantized);
    inliner.see(node);
  }
  remove_dead_nodes(graph);
  return graph;
}

}  // namespace treadle
