#pragma once

// Tile fusion. A chain of layers runs a band of rows at a time, so what each hands to the next never leaves the cache,
// and the threads do not wait for each other in between. The rows that two bands share are computed twice.
//
// A layer is any kernel that can compute some of its rows alone, from a known range of the rows of the layer before:
// a convolution, a window, a matrix product, a norm or an elementwise one.

#include "kernels/implementation.h"
#include "schedule/choices.h"

namespace treadle {

/// Whether the layers can run as a chain, and the cost model says that it pays. Each but the last has one result, which
/// only the next one reads.
bool gains_as_chain(std::span<const StagedKernel> layers, const Target& target);

Implementation implement_chain(std::span<const StagedKernel> layers, const ConstantOf& constant_of,
                               const Target& target, Choices& choices);

}  // namespace treadle
