#pragma once

#include <memory>
#include <vector>

#include "support/bytes.h"

namespace treadle {

/// Hands out output buffers, and takes back those that the caller drops: faulting in fresh pages can cost more than
/// the kernel that fills them.
class Recycler : public std::enable_shared_from_this<Recycler> {
 public:
  /// Keeps at most `capacity` idle buffers.
  explicit Recycler(size_t capacity) : capacity_(capacity) { idle_.reserve(capacity + 1); }

  Bytes allocate(int64_t size);

 private:
  void take_back(Bytes block);

  size_t capacity_;
  std::vector<Bytes> idle_;
};

}  // namespace treadle
