// A scatter that folds its updates becomes a reduction: each element of the result folds the updates of its segment, in
// their order. The elementwise nodes that make the updates are written into that, so no tensor of edges by features is
// stored. Only what belongs to an edge as a whole, such as its source, is stored, in sorted order.

#include <fmt/core.h>

#include <algorithm>

#include "ops/gather.h"
#include "passes/skipping/segments.h"
#include "passes/skipping/skipping.h"

namespace treadle {
namespace {

/// With fewer edges, the sort's kernels take longer to start than a plain scatter takes.
constexpr int64_t kFewestEdges = 256;

/// A scatter, with its loops cut into those that choose a place and those that only run alongside.
struct Edges {
  ops::FoldingScatter scatter;
  std::vector<Loop> loops;
  std::vector<Loop> features;
  std::vector<size_t> key_axes;  ///< Of the result.
  Exprs key_shape;
  Loop edge;  ///< All of `loops` as one.
  Substitution at_edge;
  Expr key;  ///< In terms of `edge`.
};

class SegmentFinder {
 public:
  SegmentFinder(Graph graph, bool is_body) : editor_(std::move(graph)), is_body_(is_body) {}

  Graph run(Remarks& remarks) {
    std::vector<std::pair<const Node*, Edges>> alone;
    for (const Node& node : editor_.graph().nodes) {
      if (node.has(Trait::Reduction) && is_plain(node) && count_of(node.as<Compute>()->reduction)->has_load)
        inline_terms(node);
      const std::optional<Edges> edges = edges_of(node, remarks);
      if (!edges) continue;
      // One pass over single numbers is faster than a sort that nothing else needs.
      if (edges->features.empty() && edges->scatter.update->has_load) {
        alone.emplace_back(&node, *edges);
      } else {
        rewrite_scatter(node, *edges);
      }
    }
    for (const auto& [node, edges] : alone) {
      if (sorts_.contains(keys_of(*node, edges))) rewrite_scatter(*node, edges);
    }
    if (scatters_ > 0)
      remarks.push_back(fmt::format("Segments: {} over {} of the keys.",
                                    count_words(scatters_, "scatter") + (scatters_ == 1 ? " runs" : " run"),
                                    count_words(std::ssize(sorts_), "sort")));
    if (folds_ > 0)
      remarks.push_back(
          fmt::format("Segments: the terms are computed in place in {}.", count_words(folds_, "reduction")));
    return editor_.finish();
  }

 private:
  /// Whether an elementwise node exists to give its result a layout, as ROI ops do to put the channels last.
  bool is_laid_out(const Buffer& buffer) const {
    return is_float(buffer->dtype) && !editor_.producer(buffer)->as<Compute>()->order.empty();
  }

  /// `e`, with the definitions of the elementwise nodes that have a row for each edge.
  Expr with_edge_functions(const Expr& e, const std::vector<Loop>& edges, const std::vector<Loop>& all) const {
    const Exprs vars = vars_of(edges);
    // Such as the start of a segment.
    const auto is_offset = [&](const Expr& read) { return !uses_any(read, vars); };
    const auto is_of_edge = [&](const Expr& index) { return std::ranges::all_of(loads_in(index), is_offset); };
    const Expr expanded = editor_.expand(e, [&](const Expr& read, const Expr& definition) {
      if (is_laid_out(read->buffer) || !uses_any(read, vars) || !std::ranges::all_of(read->args, is_of_edge))
        return false;
      // Indices that take work to make stay stored, since each check repeats them several times.
      const Exprs sources = loads_in(definition);
      return is_float(read->dtype) || std::ranges::all_of(sources, [&](const Expr& each) {
               return is_offset(each) || same(each, sources.back());
             });
    });
    return editor_.facts().inside(all).simplify(expanded);
  }

  /// For a reduction whose segments are given, as those of an embedding bag are.
  void inline_terms(const Node& node) {
    Compute compute = *node.as<Compute>();
    const auto is_term = [&](const Value& input) {
      return is_float(input.dtype()) && editor_.definition_of(input(Exprs(input.rank(), 0))) &&
             !is_laid_out(input.buffer);
    };
    if (compute.axes.empty() || compute.init || std::ranges::none_of(node.inputs, is_term)) return;
    compute.value = with_edge_functions(compute.value, compute.reduction, compute.axes);
    editor_.redefine(node, general_kind(node), compute);
    ++folds_;
  }

  /// The one value of all that `e` may read, or else `e`.
  Expr as_number(const Expr& e) const {
    if (e->op == Op::Cast) return cast(e->dtype, as_number(e[0]));
    const Tensor* tensor = e->op == Op::Load ? editor_.constant(e->buffer) : nullptr;
    if (tensor && tensor->count() == 1) return {tensor->dtype, tensor->get(0)};
    const Expr definition = editor_.definition_of(e);
    const Expr number = definition ? as_number(definition) : e;
    return number->op == Op::Const ? number : e;
  }

  std::optional<Edges> edges_of(const Node& node, Remarks& remarks) const {
    const auto scatter = node.has(Trait::AsWritten) ? std::nullopt : ops::as_folding_scatter(node);
    if (!scatter || is_half(scatter->update->dtype) || scatter->update->dtype == DType::Bool) return std::nullopt;
    Edges edges{*scatter};
    ops::FoldingScatter& s = edges.scatter;
    s.start = as_number(s.start);
    s.update = as_number(s.update);
    const Node* before = s.start->op == Op::Load ? editor_.producer(s.start->buffer) : nullptr;
    // In place, each of a series of scatters costs only its own updates.
    if (s.start->has_load && (is_body_ || (before && before->has(Trait::Scatter)))) return std::nullopt;

    const Exprs shape = editor_.facts().simplify(node.outputs[0].shape());
    for (Expr& index : s.place) index = with_edge_functions(index, s.loops, s.loops);
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      const auto loop =
          std::ranges::find(s.loops, s.place[axis].get(), [](const Loop& each) { return each.var.get(); });
      const auto uses_loop = [&](const Expr& index) { return uses(index, loop->var); };
      if (loop != s.loops.end() && std::ranges::count_if(s.place, uses_loop) == 1 &&
          editor_.facts().proves_equal(loop->extent, shape[axis])) {
        edges.features.push_back(*loop);
      } else if (!is_int(shape[axis], 1) || s.place[axis]->has_load) {
        edges.key_axes.push_back(axis);
        edges.key_shape.push_back(shape[axis]);
      }
    }
    std::ranges::copy_if(s.loops, std::back_inserter(edges.loops),
                         [&](const Loop& loop) { return !uses_any(loop.var, vars_of(edges.features)); });
    edges.edge = editor_.standard_loops({count_of(edges.loops)})[0];
    if (as_int(edges.edge.extent).value_or(kFewestEdges) < kFewestEdges) return std::nullopt;
    // A sort takes time and memory for each key, used or not.
    if (as_int(edges.edge.extent) && as_int(product(edges.key_shape)) > *as_int(edges.edge.extent) * 4)
      return std::nullopt;
    if (edges.key_axes.size() > 1 && edges.features.empty()) {
      remarks.push_back(
          fmt::format("Segments: {} stays a scatter, since each element has a place of its own.", place_of(node)));
      return std::nullopt;
    }
    edges.at_edge = at_position(edges.loops, edges.edge.var);
    Exprs key;
    for (const size_t axis : edges.key_axes) key.push_back(s.place[axis]);
    edges.key = editor_.facts().inside({&edges.edge, 1}).simplify(edges.at_edge(linearize(key, edges.key_shape)));
    return uses(edges.key, edges.edge.var) ? std::optional(edges) : std::nullopt;
  }

  /// Keys that differ only in the messages of their checks are the same. The first to be computed raises its own.
  Buffer keys_of(const Node& node, const Edges& edges) {
    const Exprs form = {without_messages(edges.key), edges.edge.extent, product(edges.key_shape)};
    for (const auto& [known, keys] : keys_) {
      if (same(known, form)) return keys;
    }
    const Value keys = editor_.add(node, "keys", {.axes = {edges.edge}, .value = edges.key, .order = {0}});
    return keys_.emplace_back(form, keys.buffer).second;
  }

  /// Stores the parts of a term that depend on its edge alone, in sorted order.
  Expr with_edge_tables(const Node& node, const Expr& e, const Edges& edges, const Segments& segments,
                        const Exprs& axes, const Expr& place) {
    const Expr& edge = edges.edge.var;
    if (!uses(e, edge)) return e;
    if (e->has_load && !uses_any(e, axes)) {
      const Exprs form = {without_messages(e), segments.order({0})};
      auto known = std::ranges::find_if(tables_, [&](const auto& table) { return same(table.first, form); });
      if (known == tables_.end()) {
        const Expr sorted = Substitution(edge, segments.order({edge}))(e);
        known = tables_.emplace(known, form, editor_.tabulate(node, "of_edges", sorted, {&edges.edge, 1}));
      }
      return Substitution(edge, place)(known->second);
    }
    if (e->op == Op::Var || e->op == Op::If) return Substitution(edge, segments.order({place}))(e);
    Exprs args = e->args;
    for (Expr& arg : args) arg = with_edge_tables(node, arg, edges, segments, axes, place);
    return with_args(e, std::move(args));
  }

  void rewrite_scatter(const Node& node, const Edges& edges) {
    const ops::FoldingScatter& s = edges.scatter;
    const Buffer keys = keys_of(node, edges);
    if (!sorts_.contains(keys))
      sorts_.emplace(keys, sort_into_segments(editor_, node, keys, editor_.facts().simplify(product(edges.key_shape))));
    const Segments& segments = sorts_.at(keys);
    ++scatters_;

    Compute fold{.axes = make_loops("i", editor_.facts().simplify(node.outputs[0].shape())), .reducer = s.reducer};
    const Exprs axes = vars_of(fold.axes);
    Exprs key;
    for (const size_t axis : edges.key_axes) key.push_back(axes[axis]);
    const Expr segment = linearize(key, edges.key_shape);
    const Expr first = segments.starts({segment});
    const Expr length = segments.starts({segment + 1}) - first;
    const Expr start = Substitution(vars_of(s.axes), axes)(s.start);
    if (s.reducer == Op::Add && s.update->op == Op::Const) {
      const Expr one = number(s.update->dtype, 1);
      const Expr count = cast(one->dtype, length);
      fold.value = same(s.update, one) ? start + count : select(length > 0, start + count * s.update, start);
      return editor_.redefine(node, "count", fold);
    }

    // What the term gathers by the key, as a softmax does its maxima, it finds at the segment's own place.
    Expr term = rewrite(with_edge_functions(s.update, s.loops, s.loops), [&](const Expr& e) {
      for (const size_t axis : edges.key_axes) {
        if (e->op == Op::Check && same(without_messages(e), without_messages(s.place[axis]))) return axes[axis];
      }
      return e;
    });
    for (size_t axis = 0; axis < axes.size(); ++axis) {
      if (std::ranges::count(edges.key_axes, axis) == 0 && s.place[axis]->op == Op::Var)
        term = Substitution(s.place[axis], axes[axis])(term);
    }
    term = editor_.facts().inside(fold.axes).inside({&edges.edge, 1}).simplify(edges.at_edge(term));
    fold.reduction = {{variable("edge"), length, LoopMark::Reduction}};
    fold.value = with_edge_tables(node, term, edges, segments, axes, first + fold.reduction[0].var);
    if (!same(start, identity_of(s.reducer, start->dtype))) fold.init = start;
    editor_.redefine(node, "segments", fold);
  }

  Editor editor_;
  bool is_body_;
  std::vector<std::pair<Exprs, Buffer>> keys_;
  std::vector<std::pair<Exprs, Expr>> tables_;
  std::unordered_map<Buffer, Segments> sorts_;
  int64_t scatters_ = 0;
  int64_t folds_ = 0;
};

Graph find_in(Graph graph, Remarks& remarks, bool is_body) {
  for (Node& node : graph.nodes)
    node.definition.rewrite_bodies([&](Graph inner) { return find_in(std::move(inner), remarks, true); });
  const auto is_ragged = [](const Node& node) {
    return node.has(Trait::Reduction) && count_of(node.as<Compute>()->reduction)->has_load;
  };
  const auto scatters =
      std::ranges::count_if(graph.nodes, [](const Node& n) { return ops::as_folding_scatter(n).has_value(); });
  if (scatters > 1) graph = share_repeated_nodes(std::move(graph));
  if (scatters == 0 && std::ranges::none_of(graph.nodes, is_ragged)) return graph;
  return SegmentFinder(std::move(graph), is_body).run(remarks);
}

}  // namespace

Graph find_segments(Graph graph, Remarks& remarks) { return find_in(std::move(graph), remarks, false); }

}  // namespace treadle
