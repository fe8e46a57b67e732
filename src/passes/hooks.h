#pragma once

#include <set>

#include "graph/graph.h"

namespace treadle {

/// The graph with a call of each hook, on a writable copy of the tensor that it is listed under. Everything that read
/// that tensor reads the copy. A name that the graph lacks is an `Error`.
///
/// The copy is read-only where a change could not be honoured: if ops have the tensor's values compiled in, or use them
/// as a sparse tensor's indices without a check. Each hook's `Callee` gets its tensor's name as its `library`.
Graph with_hooks(const Graph& graph, const std::map<std::string, std::shared_ptr<const Callee>>& hooks);

/// The names of the tensors whose hooks get a read-only copy.
std::set<std::string> unchangeable_tensors(const Graph& graph);

/// The names that are closest to `wanted` by their common beginning and end.
std::vector<std::string> closest_names(const std::string& wanted, const std::set<std::string>& names);

}  // namespace treadle
