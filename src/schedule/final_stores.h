#pragma once

// A tensor's final store is the one that gives an element the value that its readers see. A reduction has none of its
// own, since its last update looks like any other, so one is added.

#include <functional>

#include "ir/stage.h"

namespace treadle {

class Schedule;

/// A user's change to each element of a named tensor.
struct FinalStores {
  std::string tensor;
  /// What to store, from the computed value and its indices in the tensor's logical shape.
  std::function<Expr(const Expr& value, const Exprs& indices)> change;

  /// As it starts an error.
  std::string place() const;
};

/// The stage that reads each element of `from`, and stores its changed value in `to`. They may be one buffer.
Stage final_stage(const FinalStores& stores, const Buffer& from, const Buffer& to);

/// Adds a stage that changes each element of `buffer` once: after its last update, before its first use, and inside the
/// loops that the two share. It is an `Error` if the schedule may compute an element twice, or never.
void add_final_stage(Schedule& schedule, const Buffer& buffer, const FinalStores& stores);

}  // namespace treadle
