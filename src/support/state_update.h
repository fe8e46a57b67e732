#pragma once

#include <cstdint>

namespace treadle {

/// A larger number is stored as this, if it is finite.
constexpr double kLargestHalf = 65504;

/// What a call does to one tensor of a model's state.
struct StateUpdate {
  enum class Kind : uint8_t {
    Appended,     ///< It adds rows along `axis`, and leaves the others as they are.
    Overwritten,  ///< It changes a range of rows along `axis`, and may add some.
    Replaced,
    Kept,
  };
  Kind kind = Kind::Replaced;
  int axis = -1;
  bool grows = false;      ///< Then it is stored with `axis` outermost, so new rows follow the old ones in memory.
  bool is_halved = false;  ///< Whether its float32 elements are stored as float16.

  /// Where `axis` is in the stored form.
  int stored_axis() const { return grows ? 0 : axis; }
};

}  // namespace treadle
