#pragma once

// Cache blocking across two layers. A convolution and the window after it run a band of rows at a time, so the image
// between them never leaves the cache. The rows that two bands share are computed twice.

#include "kernels/implementation.h"
#include "schedule/choices.h"

namespace treadle {

struct Bands {
  StagedKernel producer;  ///< For one band, like the consumer.
  StagedKernel consumer;
  Loop band;
  Stmts opening;  ///< Allocates a band, and says where it is.
};

/// Empty unless the cost model says that it pays. Nothing but `consumer` reads `image`, the one result of `producer`.
std::optional<Bands> plan_bands(const StagedKernel& producer, const Buffer& image, const StagedKernel& consumer,
                                const Target& target);

Implementation implement_bands(const Bands& bands, const ConstantOf& constant_of, const Target& target,
                               Precision precision, Choices& choices);

}  // namespace treadle
