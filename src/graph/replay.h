#pragma once

#include <span>

#include "graph/builder.h"

namespace treadle {

/// Builds the nodes of other graphs again, on other operands, and under the builder's own facts. Assembling a graph
/// from fragments, calling one from another, rewriting and hooking are all replays.
class Replay {
 public:
  explicit Replay(GraphBuilder& builder) : g_(&builder) {}

  /// New names for results, by their old buffers.
  std::unordered_map<Buffer, std::string> names;
  /// If set, each new result passes through it.
  std::function<Value(GraphBuilder&, const Value&)> after;

  /// Whether a value that it has not seen stands for itself, as in a subgraph that captures it.
  bool captures = false;

  /// Goes on in another builder.
  void move_to(GraphBuilder& builder) { g_ = &builder; }
  /// Makes an input like `old`. Symbols of one name become one symbol.
  Value add_input(const Value& old);
  /// Lets `value` stand for the input `old`, whose symbols take its dimensions.
  void bind_input(const Value& old, const Value& value);
  /// Lets `value`, which must have its dtype and shape, stand for `old` from now on.
  void replace(const Value& old, const Value& value);
  Value value(const Value& old);
  void run(std::span<const Node> nodes);

 private:
  Expr translate(const Expr& e) const;
  Values build(const Node& node);
  Values build_loops(const Node& node);
  Values build_branch(const Branch& branch, const Values& old_outputs);
  Values build_repeat(const Repeat& repeat, const Values& old_outputs);
  Values run_subgraph(const Graph& graph);
  void follow_symbols(const Exprs& symbols, const Values& old_values, const Values& values);
  std::vector<Loop> renew(std::vector<Loop> loops);

  GraphBuilder* g_;
  std::unordered_map<Buffer, Value> values_;
  Substitution variables_;
  std::map<std::string, Expr> input_symbols_;
};

/// The nodes that one op of the source became.
struct SourceOp {
  size_t first = 0;
  size_t end = 0;
  Origin origin;
  Attributes attributes;
  Values inputs;
  Values outputs;  ///< Those that later ops or the caller read.
};

/// In order, and covering every node.
std::vector<SourceOp> source_ops(const Graph& graph);

}  // namespace treadle
