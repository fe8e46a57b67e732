#pragma once

#include "graph/graph.h"

namespace treadle {

/// The graph with a call of each hook, on a writable copy of the tensor that it is listed under. Everything that read
/// that tensor reads the copy. A name that the graph lacks is an `Error`.
Graph with_hooks(const Graph& graph, const std::map<std::string, std::shared_ptr<const Callee>>& hooks);

}  // namespace treadle
