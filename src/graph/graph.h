#pragma once

// The graph IR. Each node carries its own definition in loop IR, over the buffers of the values that it reads, so no
// pass needs to know an op by name in order to fuse, fold or run it.

#include <array>
#include <variant>

#include "arith/facts.h"
#include "graph/control_flow.h"
#include "graph/traits.h"
#include "graph/value.h"
#include "ir/stage.h"
#include "ir/visit.h"

namespace treadle {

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

using Branch = BranchOf<Graph>;
using Repeat = RepeatOf<Graph>;

/// Where a node came from, for errors and profiles.
struct Origin {
  std::string name;
  std::string place;  ///< As it starts an error: `node "a/b" (MatMul)`.
  std::string op;
  uint64_t serial = 0;  ///< Shared by the nodes that one source node became.
};

struct Node {
  OpKind op;
  Values inputs;
  Values outputs;
  WorkOrControl<Graph, Compute, Loops> definition;
  Origin origin;
  Attributes attributes;

  template <class Definition>
  const Definition* as() const {
    return std::get_if<Definition>(&definition);
  }
  bool has(Trait trait) const;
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
/// Whether an element is just one of another tensor's.
bool is_view(const Expr& value);
/// Whether a node is a plain reduction by this operation, from its identity.
bool folds_by(const Node& node, Op reducer);
/// Of a node that is nothing but a routine; else null.
const Routine* routine_of(const Node& node);
bool is_attention(const Node& node);
/// The axis along which a concatenation joins its inputs, which are its parts in order; or else -1.
int joined_axis(const Node& concatenation);
/// The symbols that a node binds.
Exprs bound_symbols(const Node& node);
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
