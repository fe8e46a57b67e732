#pragma once

// Kernels that differ only in their sizes, their buffers and a few numbers get one piece of code. It is generated and
// compiled once, from short expressions, however deep in the model its sizes are derived.

#include "plan/plan.h"

namespace treadle {

/// The work of a kernel step, over parameters.
class GenericWork {
 public:
  GenericWork(const KernelStep& kernel, const ConstantOf& constant_of);

  /// Equal for work that the same code can do. Empty for work that needs its own.
  const std::string& key() const { return key_; }

  /// The layers to generate code from, for all of `alike`, which have this key. A number that they agree on is in it.
  std::vector<StagedKernel> layers_for(std::span<const GenericWork* const> alike) const;

  /// How to call `code`, which was generated from the layers of `model`, for this work.
  Arguments arguments_for(const GenericWork& model, const Implementation& code) const;

 private:
  std::vector<StagedKernel> layers_;
  Kernel signature_;  ///< Its scalars and buffers are the parameters.
  Arguments own_;
  std::string key_;
};

}  // namespace treadle
