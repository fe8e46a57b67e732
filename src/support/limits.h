#pragma once

// Bounds on what input may ask for. They lie far above what real models bring; docs/deploy.md lists them for users.

#include <cstddef>
#include <cstdint>

namespace treadle {

/// No dimension, and no tensor's count of elements, may exceed this. It keeps index arithmetic from overflowing.
constexpr int64_t kMaxSize = int64_t{1} << 47;
constexpr size_t kMaxRank = 32;

/// Of a model, with each call of a function counted as the function's nodes.
constexpr int64_t kMaxNodes = 200'000;
/// The attributes, tensors, inputs and outputs of a model file, together.
constexpr int64_t kMaxEntries = 1'000'000;
/// The inputs, or the outputs, of one node; and the length of a vector of sizes or axes.
constexpr int64_t kMaxOperands = 4096;
/// Of subgraphs and function calls.
constexpr int kMaxNesting = 32;

/// The passes recurse along an expression, so its depth is bounded by the stack.
constexpr uint32_t kMaxExpressionDepth = 1000;

/// Of a constant that a file describes without holding it, such as a sparse initializer.
constexpr int64_t kMaxExpandedBytes = int64_t{1} << 32;

/// Raises an `Error` if the rank is over `kMaxRank`.
void check_rank(size_t rank);

}  // namespace treadle
