#pragma once

// A value that a loop carries, or that a model keeps as state, is an input with an output for its next value. These
// passes give its update a form from which `update_in_place` can drop the copy.

#include "graph/graph.h"
#include "support/state_update.h"

namespace treadle {

struct CarriedState {
  StateUpdate update;
  /// Of one that is overwritten: the first of those rows, and minus their end. It is computed before they are written.
  Value range;
};

/// For the graph's first `count` inputs and outputs, which it replaces by their stored forms. With `may_halve`, float32
/// rows that only matrix products read are stored as float16.
std::vector<CarriedState> prepare_state(Graph& graph, size_t count, bool may_halve);

/// Where a loop appends to a value along an inner axis, makes that axis the outermost.
Graph prepare_loops(Graph graph);

}  // namespace treadle
