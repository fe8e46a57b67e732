#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "support/bytes.h"

namespace treadle {

/// Hands out buffers, and takes back those that are dropped: faulting in fresh pages can cost more than the kernel that
/// fills them.
class Recycler : public std::enable_shared_from_this<Recycler> {
 public:
  /// Keeps at most `capacity` idle buffers. They are in the host's memory, unless `make` gives another.
  explicit Recycler(size_t capacity, std::function<Bytes(int64_t)> make = {})
      : capacity_(capacity), make_(std::move(make)) {
    idle_.reserve(capacity + 1);
  }

  Bytes allocate(int64_t size);
  /// Frees the buffers that have been idle since the last trim.
  void trim();

 private:
  struct Idle {
    Bytes block;
    bool is_stale = false;
  };

  void take_back(Bytes block);

  size_t capacity_;
  std::function<Bytes(int64_t)> make_;
  std::vector<Idle> idle_;  ///< The most recently used come first.
};

}  // namespace treadle
