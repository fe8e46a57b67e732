#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "support/bytes.h"

namespace treadle {

/// Hands out output buffers, and takes back those that the caller drops: faulting in fresh pages can cost more than
/// the kernel that fills them.
class Recycler : public std::enable_shared_from_this<Recycler> {
 public:
  /// Keeps at most `capacity` idle buffers. They are in the host's memory, unless `make` gives another.
  explicit Recycler(size_t capacity, std::function<Bytes(int64_t)> make = {})
      : capacity_(capacity), make_(std::move(make)) {
    idle_.reserve(capacity + 1);
  }

  Bytes allocate(int64_t size);

 private:
  void take_back(Bytes block);

  size_t capacity_;
  std::function<Bytes(int64_t)> make_;
  std::vector<Bytes> idle_;
};

}  // namespace treadle
