#pragma once

// The decisions of fusion: what is inlined, and what runs together. fuse.cpp turns them into kernels.

#include "graph/graph.h"
#include "transform/layout.h"
#include "transform/program.h"

namespace treadle {

/// A Compute node whose result is computed once and kept, with inlined producers written into its definition.
struct Member {
  Buffer result;
  Compute compute;
  std::vector<int> loop_order;
  std::string op;
  std::vector<std::string> sources;
};

/// One loop nest: a single reduction, or elementwise members of one shape that read each other at the same element.
using Cluster = std::vector<Member>;

struct Grouping {
  enum class Kind : uint8_t {
    Elementwise,  ///< One cluster.
    Anchored,     ///< A reduction, and maybe an elementwise cluster after it.
    Rows,         ///< Clusters that share their first `rows` dimensions, and read each other only within a row.
    Single,       ///< A node that is not a Compute, or a concatenation whose inputs are computed in their places.
  };
  Kind kind = Kind::Single;
  std::vector<Cluster> clusters;
  Exprs rows;
  Attributes attributes;
  std::optional<Node> node;          ///< Of a Single, with inlined producers written into its definition.
  std::vector<std::string> sources;  ///< Of a Single.
};

/// The axis along which a concatenation joins its inputs, which are its parts in order; or else -1.
int joined_axis(const Node& concatenation);

/// In the order in which they run. `carried` are the graph's inputs if it is the body of a loop.
std::vector<Grouping> group_nodes(const Graph& graph, const Layouts& layouts, const Values& carried,
                                  const FuseOptions& options);

}  // namespace treadle
