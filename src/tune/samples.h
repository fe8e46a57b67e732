#pragma once

#include <functional>

#include "graph/graph.h"
#include "runtime/format/signature.h"

namespace treadle::tune {

/// The given inputs, and made-up ones for the rest. `size_of` is asked for each dimension that nothing fixes.
std::vector<Tensor> complete_inputs(const Signature& signature, std::vector<std::optional<Tensor>> given, Pins pins,
                                    const std::function<int64_t(const std::string&)>& size_of);

}  // namespace treadle::tune
