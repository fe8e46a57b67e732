#pragma once

// Reads definitions across the nodes of one graph, and collects changes to it.

#include <deque>
#include <unordered_set>

#include "graph/graph.h"

namespace treadle {

/// The graph's own nodes stay as they are until `finish`, so analyses can go on while changes are made.
class Editor {
 public:
  explicit Editor(Graph graph);
  Editor(const Editor&) = delete;
  Editor& operator=(const Editor&) = delete;

  const Graph& graph() const { return graph_; }
  const Facts& facts() const { return graph_.facts; }
  /// Null for an input, a constant or a captured value.
  const Node* producer(const Buffer& buffer) const;
  const Tensor* constant(const Buffer& buffer) const { return values_.at(buffer).constant.get(); }

  /// Whether it could be computed before the first product: masks and positions are, and activations are not.
  bool is_early(const Buffer& buffer) const { return !late_.contains(buffer); }
  bool is_early(const Expr& e) const;
  /// The names of the inputs that an expression depends on.
  std::vector<std::string> inputs_behind(const Expr& e) const;

  /// What a load reads, if an elementwise node that no schedule names makes it. Else null.
  Expr definition_of(const Expr& read) const;
  /// Replaces the loads that pass the test by their definitions, and so on in those, up to a limit on the size.
  Expr expand(const Expr& e, const std::function<bool(const Expr& read, const Expr& definition)>& is_wanted) const;
  Expr through_views(const Expr& e) const;
  /// An early expression in terms of positions, inputs and the results of loops.
  Expr resolve(const Expr& e, const Facts& facts) const;
  /// A Compute node's definition through views, simplified.
  const Compute& flat(const Node& node);

  /// A new node goes right before the first that needs it. It has the origin and the attributes of `model`.
  Value add(const Node& model, const OpKind& op, Compute compute, const std::string& name = {});
  void add(const Node& model, const OpKind& op, const Values& outputs, Loops loops);
  Expr add_size(const Node& model, const std::string& name, const Expr& value, const Expr& most);
  /// Stores `e` for all values of those `loops` that it uses, and returns the load that stands for it. Equal
  /// expressions over the same variables share one table.
  Expr tabulate(const Node& model, const std::string& name, const Expr& e, std::span<const Loop> loops);
  /// The same for a fold of `e` over `folded`.
  Expr tabulate(const Node& model, const std::string& name, const Expr& e, std::span<const Loop> loops, Op reducer,
                std::vector<Loop> folded);
  /// Variables for `tabulate`, which are the same in every call.
  std::vector<Loop> standard_loops(const Exprs& extents, size_t first = 0) const;

  /// Gives a node another way to compute its result.
  void redefine(const Node& node, const OpKind& op, Compute compute);
  void redefine(const Node& node, const OpKind& op, Loops loops);

  Graph finish();

 private:
  struct Table {
    Expr key;
    Expr read;
  };

  Node make_node(const Node& model, const OpKind& op, const Values& outputs, decltype(Node::definition) definition);
  /// With pinned sizes, positions have become constants. This finds those again, and flags that are all the same.
  Expr formula_for(const Expr& read) const;
  void note_results(const Node& node);

  Graph graph_;
  std::deque<Node> added_;
  std::unordered_map<const Node*, Node> redefined_;
  std::unordered_map<Buffer, Value> values_;
  std::unordered_map<Buffer, const Node*> producers_;
  std::unordered_set<Buffer> late_;
  Exprs late_symbols_;
  std::unordered_map<const Node*, Compute> flat_;
  std::unordered_multimap<uint64_t, Table> tables_;
  Exprs standard_variables_;
};

/// Null for any other node.
const routines::Attention* attention_of(const Node& node);
/// The definition of an attention node, over variables of its own.
Loops loops_for(const routines::Attention& attention);
/// Whether it is a Compute that only its element's expression describes, and that no schedule names.
bool is_plain(const Node& node);
/// The axes, and then the loops of the reduction.
std::vector<Loop> loops_in(const Compute& compute);
/// Whether some load runs only under a condition, without which it might be out of bounds.
bool has_guarded_load(const Expr& e);
/// If `e` is a check, the same one with nothing to say, which compares equal to those of other nodes.
Expr without_message(const Expr& e);
inline Expr without_messages(const Expr& e) { return rewrite(e, without_message); }
/// A node's kind, without the traits that promise something about the shapes of its inputs.
OpKind general_kind(const Node& node);
/// Simplifies each factor of a product by itself, since generators look for the two.
Expr simplify_term(const Compute& compute, const Facts& facts);
/// As it starts an error, or else by its name.
std::string place_of(const Node& node);
/// As "1 product" and "2 products".
std::string count_words(int64_t count, const std::string& noun);

}  // namespace treadle
