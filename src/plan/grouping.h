#pragma once

// The decisions of fusion: what is inlined, and what runs together. fuse.cpp turns them into kernels.

#include "graph/graph.h"
#include "plan/layout.h"

namespace treadle {

/// A Compute node whose result is computed once and kept, with inlined producers written into its definition.
struct FusedNode {
  Buffer result;
  Compute compute;
  std::vector<int> loop_order;
  OpKind op;
  std::vector<std::string> sources;
};

/// One loop nest: a single reduction, or elementwise members of one shape that read each other at the same element.
using LoopNest = std::vector<FusedNode>;

struct FusionGroup {
  enum class Kind : uint8_t {
    Elementwise,  ///< One nest.
    Reduction,    ///< A reduction, and maybe an elementwise nest after it.
    Rows,         ///< Nests that share their first `rows` dimensions, and read each other only within a row.
    Single,       ///< A node that is not a Compute, or one whose inputs are computed in their places in its result.
  };
  Kind kind = Kind::Single;
  std::vector<LoopNest> nests;
  Exprs rows;
  Attributes attributes;
  std::optional<Node> node;          ///< Of a Single, with inlined producers written into its definition.
  std::vector<std::string> sources;  ///< Of a Single.
  std::vector<Exprs> corners;  ///< For each input that is computed in its place, the indices of its first element.
};

/// In the order in which they run. `carried` are the graph's inputs if it is the body of a loop.
std::vector<FusionGroup> group_nodes(const Graph& graph, const Layouts& layouts, const Values& carried);

}  // namespace treadle
