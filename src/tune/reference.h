#pragma once

#include <map>
#include <set>

#include "runtime/externals.h"

namespace treadle::tune {

/// What each kernel with knobs computes with its usual picks, to hold candidates to.
class Reference {
 public:
  enum class Mode : uint8_t { Off, Remember, Compare };

  /// For the next call of a model.
  void set_mode(Mode mode);
  /// A `CompileOptions::watcher`. After comparing a result it puts the remembered one in its place, so that each kernel
  /// gets the same inputs as before, and is judged alone. With no arguments, it says whether it wants to see any.
  uint64_t watch(std::span<const CallbackArgument> arguments, DType returned);

  /// The places of the kernels whose results differed.
  const std::set<size_t>& wrong() const { return wrong_; }

 private:
  Mode mode_ = Mode::Off;
  std::map<size_t, std::vector<Tensor>> results_;
  std::map<size_t, size_t> seen_;
  std::set<size_t> wrong_;
  int64_t bytes_ = 0;
};

}  // namespace treadle::tune
