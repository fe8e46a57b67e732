#pragma once

// The options that change what a model takes and gives: hooks, padding and state.

#include "driver/compile.h"

namespace treadle {

struct Interface {
  /// The tensors of its state come before its other inputs and outputs, as docs/format.md describes.
  Graph graph;
  std::vector<StateInfo> states;  ///< With only the names of their tensors, and none in place yet.
  size_t carried = 0;             ///< So many of the first may be updated in place.
  size_t state_outputs = 0;
  std::vector<FinalStores> scheduled_stores;  ///< Those that the graph lacks, since they go into scheduled kernels.
};

Interface interface_of(const Graph& source, const CompileOptions& options);

/// Lines for `td.explain`: how the plan updates the state.
std::vector<std::string> remarks_on_state(const Interface& interface, const Plan& plan);

/// Moves the state's tensors from the inputs and outputs of the graph's signature to its states.
void describe_state(Signature& signature, const Interface& interface, const Plan& plan);

}  // namespace treadle
