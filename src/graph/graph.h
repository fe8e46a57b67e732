#pragma once

// The graph IR. Each node carries its own definition in loop IR, over the buffers of the values that it reads, so no
// pass needs to know an op by name in order to fuse, fold or run it.

#include <array>
#include <atomic>
#include <variant>

#include "arith/facts.h"
#include "ir/stage.h"
#include "ir/visit.h"
#include "support/tensor.h"

namespace treadle {

/// A value is identified by its buffer, which holds its name, dtype and logical shape. Its physical layout is chosen
/// when the graph is fused.
struct Value {
  Buffer buffer;
  std::shared_ptr<const Tensor> constant;
  /// For a small tensor that is computed from sizes: each element as an expression over symbols, or null.
  std::shared_ptr<const Exprs> elements;
  /// If not empty, this input holds the stored elements of a sparse tensor of this shape. Its indices and its row
  /// pointers are the next two inputs.
  Exprs sparse_shape;
  /// For a constant, and shared by its copies: whether an op has taken elements of it by value, out of a hook's reach.
  std::shared_ptr<std::atomic<bool>> is_inlined;

  explicit operator bool() const { return buffer != nullptr; }
  const std::string& name() const { return buffer->name; }
  DType dtype() const { return buffer->dtype; }
  const Exprs& shape() const { return buffer->shape; }
  int rank() const { return static_cast<int>(shape().size()); }
  /// One element.
  Expr operator()(Exprs indices) const { return load(buffer, std::move(indices)); }
};

using Values = std::vector<Value>;

struct Graph;

/// One output, given by an expression for each element: `value`, or `value` folded over `reduction` by `reducer`.
struct Compute {
  std::vector<Loop> axes;
  std::vector<Loop> reduction;
  Op reducer = Op::Add;
  Expr value;
  std::shared_ptr<const Reducer> custom;  ///< A user's reducer, in place of `reducer`.
  Expr init;                              ///< What a reduction starts from, if not its identity.
  /// If not empty, the result is stored, with its axes in this order from the outermost.
  std::vector<int> order;
  std::shared_ptr<const Routine> routine;
};

/// Any number of outputs, written by explicit loops.
struct Loops {
  std::vector<Stage> stages;
  std::vector<Buffer> temporaries;
};

/// Gives a symbol its value at run time. This is how a shape depends on data.
struct Bind {
  Expr symbol;
  Expr value;
};

/// Fails the call unless a condition on symbols holds. `check` is a Check expression.
struct Require {
  Expr check;
};

/// Runs the first subgraph if the condition holds, else the second. They capture the node's inputs.
struct Branch {
  Expr condition;
  std::array<std::shared_ptr<const Graph>, 2> arms;
  Exprs symbols;  ///< The dimensions of the outputs that depend on the arm, and are bound here.
};

/// Runs a subgraph again and again. Its inputs are the carried values. Its outputs are their next values, and then
/// those that are stacked, one for each iteration. The node's outputs are in the same order.
struct Repeat {
  Expr limit;      ///< The most iterations.
  Expr iteration;  ///< The symbol that counts them.
  Expr proceeds;   ///< Whether another may follow, in terms of the body's symbols.
  Values initial;
  std::shared_ptr<const Graph> body;
  Exprs varying;  ///< The dimensions of the body's inputs that change, and are bound in each iteration.
  Exprs symbols;  ///< The dimensions of the outputs that are bound here.
};

/// Where a node came from, for errors and profiles.
struct Origin {
  std::string name;
  std::string place;  ///< As it starts an error: `node "a/b" (MatMul)`.
  std::string op;
  uint64_t serial = 0;  ///< Shared by the nodes that one source node became.
};

struct Node {
  std::string op;
  Values inputs;
  Values outputs;
  std::variant<Compute, Loops, Bind, Require, Branch, Repeat> definition;
  Origin origin;
  Attributes attributes;

  template <class Definition>
  const Definition* as() const {
    return std::get_if<Definition>(&definition);
  }
};

struct Output {
  std::string name;
  Value value;
};

struct Graph {
  Values inputs;  ///< Each dimension is a constant or a symbol. A branch has none.
  std::vector<Node> nodes;
  std::vector<Output> outputs;
  Facts facts;          ///< Each holds from where its newest symbol is bound and checked.
  Substitution pinned;  ///< Symbols of the inputs that must have one size.
  std::map<std::string, std::string> metadata;
  std::vector<std::string> defaulted_inputs;  ///< Inputs of the source whose default value is a constant here.
};

/// The stage that fills `output` by a Compute.
Stage stage_of(const Compute& compute, const Buffer& output);
/// Everything in a Compute, the extents of its reduction included, for analyses to look through.
Stmt code_of(const Compute& compute);
Exprs loads_in(const Compute& compute);
Compute rewrite_exprs(Compute compute, const ExprRewriter& rewriter);
/// The stages of a Compute or Loops node.
Loops loops_of(const Node& node);
/// The symbols that a node binds.
Exprs bound_symbols(const Node& node);
/// Those of a Branch or a Repeat.
std::span<const std::shared_ptr<const Graph>> subgraphs(const Node& node);
void rewrite_subgraphs(Node& node, const std::function<Graph(Graph)>& rewriter);
/// Whether a node calls a user's function. A Compute never does: one that would is made a Loops.
bool has_effects(const Node& node);

/// Drops the nodes that call no function, and that neither an output nor a symbol depends on.
void remove_dead_nodes(Graph& graph);

/// Sizes that a caller fixes: symbols by name, and whole inputs by name.
struct Pins {
  std::map<std::string, int64_t> dims;
  std::map<std::string, std::vector<int64_t>> shapes;
};

/// The values that `pins` gives the symbols of `inputs`. A name or size that does not fit them is an `Error`.
Substitution resolve(const Pins& pins, const Values& inputs);
Graph pin(Graph graph, const Pins& pins);

std::string str(const Graph& graph);

/// Runs the graph node by node in the interpreter, with no optimisation: the oracle for the compiler.
std::vector<Tensor> interpret(const Graph& graph, const std::vector<Tensor>& inputs);

}  // namespace treadle
